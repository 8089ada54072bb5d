"""The source of a task or workflow: a digest that tells versions apart, and its patch names.

The source is the project's imported modules and the installed packages' versions. The digest does
not depend on paths, so machines with the same code agree.
"""

import ast
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from inspect import getattr_static, unwrap
from pathlib import Path
from typing import Any, Final, NamedTuple
from weakref import WeakKeyDictionary

from headrace.tasks.code_identity import compute_code_digest
from headrace.tasks.registry import Registry

_PACKAGE_DIRECTORIES: Final = frozenset({"site-packages", "dist-packages"})
# Headrace imports lazily, so its own modules differ between processes.
_EXCLUDED_DIRECTORIES: Final = tuple(
    os.path.join(directory, "")
    for directory in (
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("scripts"),
        Path(__file__).parents[1],
    )
)


class Source(NamedTuple):
    digest: str
    patch_names: frozenset[str]  # Those that are literals or globals in a call of `patched`.


# An app's functions share one source, except that those of an installed package add its modules.
_sources: Final = WeakKeyDictionary[Registry, dict[str, Source]]()


def read_source(registry: Registry, function: Callable[..., Any] | None) -> Source:
    """Return the source of `function`. Call it soon after import: it reads files."""
    module_name = getattr(function, "__module__", None) or ""
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    package = module_name.partition(".")[0] if _is_installed(path) else ""
    sources = _sources.setdefault(registry, {})
    if package not in sources:
        parts, patch_names = {*_list_distributions()}, set[str]()
        for content, scope in _read_project_modules(package):
            parts.add(sha256(content).hexdigest())
            patch_names.update(_find_patch_names(content, scope))
        digest = compute_code_digest(sys.version_info[:2], parts)
        sources[package] = Source(digest, frozenset(patch_names))
    # The function's own code counts too, since one from a notebook or `exec` has no file.
    code = getattr(function and unwrap(function), "__code__", None)
    return sources[package]._replace(digest=compute_code_digest(sources[package].digest, code))


def _is_installed(path: str) -> bool:
    return path.startswith(_EXCLUDED_DIRECTORIES) or not _PACKAGE_DIRECTORIES.isdisjoint(
        path.split(os.sep)
    )


def _read_project_modules(package: str) -> Iterator[tuple[bytes, Mapping[str, object]]]:
    """Yield the file and globals of each imported module that is in `package` or not installed."""
    for name, module in sys.modules.copy().items():
        # Attribute access would load a lazy module, and `sys.modules` may hold any object.
        with suppress(AttributeError, KeyError, TypeError, OSError):
            scope = object.__getattribute__(module, "__dict__")
            path = os.fspath(scope["__file__"])
            if not _is_installed(path) or name.partition(".")[0] == package:
                yield Path(path).read_bytes(), scope


def _list_distributions() -> Iterator[str]:
    """Yield the name and version of each installed package, from its directory's name."""
    for directory in sys.path:
        for path in Path(directory).glob("*.dist-info"):
            yield path.name
            # One that was installed from a directory or a repository may change under one version.
            if (path / "direct_url.json").exists():
                with suppress(OSError), (path / "RECORD").open(encoding="utf-8") as record:
                    yield from (line for line in record if ".py," in line)


def _find_patch_names(content: bytes, scope: Mapping[str, object]) -> Iterator[str]:
    """Yield the names that the module with this `content` and `scope` passes to `patched`."""
    with suppress(SyntaxError, ValueError):  # A compiled module, or a file that is being replaced.
        for node in ast.walk(ast.parse(content)) if b".patched" in content else ():
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "patched":
                for argument in [*node.args, *[keyword.value for keyword in node.keywords]]:
                    if isinstance(name := _resolve_constant(argument, scope), str):
                        yield name


def _resolve_constant(node: ast.expr, scope: Mapping[str, object]) -> object:
    """Return the value of a literal, a global or an attribute of one, or else `None`."""
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return scope.get(node.id)
        case ast.Attribute():
            return getattr_static(_resolve_constant(node.value, scope), node.attr, None)
    return None
