"""Resolves a function's annotations one by one, so that an undefined name affects no other."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import partial
from types import GenericAlias, SimpleNamespace
from typing import Any, ParamSpecArgs, ParamSpecKwargs, Unpack, get_args, get_origin, get_type_hints

from headrace.domain.errors import InvalidValue
from headrace.serialization.emit import Emit
from headrace.serialization.value import Codec


def get_signature(fn: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `fn`, even if its annotations use names that are not yet defined."""
    return inspect.signature(fn, annotation_format=Format.FORWARDREF)


def _unwrap_callable(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that runs when a `partial` or an object with `__call__` is called."""
    while isinstance(fn, partial):
        fn = fn.func
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else type(fn).__call__


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(_unwrap_callable(fn))


def reject_unbound_method(fn: Callable[..., Any], subject: str) -> None:
    """Raise `InvalidValue` if `fn` is defined in a class and expects `self` or `cls`."""
    scope = getattr(fn, "__qualname__", "").rpartition(".")[0]
    if not scope or scope.endswith("<locals>"):
        return
    if (first := next(iter(get_signature(fn).parameters), None)) in ("self", "cls"):
        raise InvalidValue(
            f"{subject} is a method of {scope.rpartition('.')[2]}, but a worker has no value to "
            f"pass as `{first}`. Declare a module-level function that takes the object's id."
        )


def build_codec(fn: Callable[..., Any], annotation: Any, kind: object = None) -> Codec:
    """Return the codec for an `annotation` of `fn`. `kind` is the `inspect.Parameter.kind`."""
    advice = ""
    try:
        annotation = (
            Any if annotation is inspect.Parameter.empty else _resolve_annotation(fn, annotation)
        )
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        annotation = Any
        advice = (
            f"Its annotation cannot be used at run time ({error}), so only JSON's own types can "
            "be sent. Import the type outside `if TYPE_CHECKING`."
        )
    if get_origin(annotation) is Unpack:
        annotation = get_args(annotation)[0]
    elif isinstance(annotation, ParamSpecArgs | ParamSpecKwargs):
        annotation = Any
    elif Emit in (annotation, *get_args(annotation)):
        annotation = Any  # msgspec cannot tell it from the `dict` beside it in a union.
    elif kind is inspect.Parameter.VAR_POSITIONAL:
        annotation = GenericAlias(list, annotation)
    elif kind is inspect.Parameter.VAR_KEYWORD:
        annotation = GenericAlias(dict, (str, annotation))
    return Codec(annotation, advice=advice)


def _resolve_annotation(fn: Callable[..., Any], annotation: Any) -> Any:
    fn = inspect.unwrap(_unwrap_callable(inspect.unwrap(fn)))
    holder = SimpleNamespace(
        __annotations__={"value": annotation}, __type_params__=getattr(fn, "__type_params__", ())
    )
    return get_type_hints(holder, getattr(fn, "__globals__", {}), include_extras=True)["value"]
