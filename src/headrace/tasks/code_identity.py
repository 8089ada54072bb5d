"""The default name of an app, and the digests that tell versions of its code apart."""

import sys
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from itertools import chain
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType
from typing import Any, Final

CONSTANT_TYPES: Final = (int, float, str, bytes, type(None))


def infer_app_name(app: object) -> str:
    """Return the top-level package or module whose code is constructing `app`."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is app:
        frame = frame.f_back
    scope = frame.f_globals
    name: str = getattr(scope.get("__spec__"), "name", None) or scope.get("__name__", "__main__")
    if name in ("__main__", "__mp_main__"):
        return PurePath(scope.get("__file__") or "__main__").stem
    return name.partition(".")[0]


def compute_code_digest(*parts: object) -> str:
    """Digest `parts`: constants, containers and functions. It is the same in every process."""
    return blake2b(repr(_describe_value(parts, {})).encode(), digest_size=6).hexdigest()


def _describe_value(value: Any, seen: dict[int, object]) -> object:
    """Describe a function by its code and what that refers to, and other objects by their type."""
    if type(value) in CONSTANT_TYPES or type(value) is bool:
        return value
    if type(value) in (list, dict, FunctionType):  # Only these can form a cycle.
        if id(value) in seen:
            return None
        seen[id(value)] = value  # Kept alive, so that its id is not reused.
    match value:
        case tuple() | list():
            return [_describe_value(item, seen) for item in value]
        case frozenset() | set():
            return sorted(repr(_describe_value(item, seen)) for item in value)
        case dict():
            return sorted(repr(_describe_value(item, seen)) for item in value.items())
        case CodeType():
            return _describe_value((value.co_code, value.co_names, value.co_consts), seen)
        case partial():
            return _describe_value((value.func, value.args, value.keywords), seen)
        case FunctionType():
            return _describe_value(_list_references(value), seen)
    return type(value).__qualname__


def _list_references(fn: FunctionType) -> list[object]:
    """Return the code of `fn`, its defaults, and the constants and helpers that it names.

    A global counts if it is a function of the same module or has an upper-case name. Any other
    may be mutable state, which would differ between processes.
    """
    constants = {
        name: value
        for name in _list_names(fn.__code__)
        if (value := fn.__globals__.get(name)) is not None
        and (name.isupper() or (type(value) is FunctionType and value.__module__ == fn.__module__))
    }
    closure = []
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            if isinstance(cell.cell_contents, (*CONSTANT_TYPES, FunctionType, partial)):
                closure.append(cell.cell_contents)
    return [fn.__code__, fn.__defaults__, fn.__kwdefaults__, constants, closure]


def _list_names(code: CodeType) -> list[str]:
    nested = [_list_names(constant) for constant in code.co_consts if type(constant) is CodeType]
    return [*code.co_names, *chain.from_iterable(nested)]
