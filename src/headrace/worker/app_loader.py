"""Imports the user's app."""

import os
import sys
from importlib import import_module

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value
from headrace.tasks.app_core import AppCore


def load_app(target: str) -> AppCore:
    """Import `module:attribute`. The working directory is added to `sys.path`."""
    path, _, attribute = target.partition(":")
    name = path.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in name.split(".")):
        raise InvalidValue(
            f'Name the app as "module:attribute", such as "tasks:app", not {format_value(target)}.'
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        parent, _, last = name.rpartition(".")
        is_dotted_app = isinstance(getattr(sys.modules.get(parent), last, None), AppCore)
        hint = f' Did you mean "{parent}:{last}"?' if is_dotted_app else ""
        raise InvalidValue(
            f'There is no module "{name}" in {os.getcwd()} or on the path.{hint}'
        ) from None
    app = getattr(module, attribute or "app", None)
    if not isinstance(app, AppCore):
        apps = [key for key, value in vars(module).items() if isinstance(value, AppCore)]
        hint = f' Did you mean "{name}:{apps[0]}"?' if apps else ""
        local_path, module_path = f"{name}.py", getattr(module, "__file__", None) or ""
        if os.path.exists(local_path) and os.path.realpath(local_path) != os.path.realpath(
            module_path
        ):
            origin = module_path or "a built-in module"
            hint = f" That is {origin}, which hides your {local_path}. Rename yours."
        raise InvalidValue(f'"{name}" has no App named "{attribute or "app"}".{hint}')
    return app
