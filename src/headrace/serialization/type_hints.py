"""Inspection of annotations: their components, union members, and the types of their items."""

from collections.abc import Iterator
from dataclasses import InitVar
from functools import lru_cache
from types import NoneType
from typing import (
    Annotated,
    Any,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from headrace.serialization.record_types import is_record_class


def walk_annotation(
    annotation: Any, enclosing_aliases: tuple[TypeAliasType, ...] = ()
) -> Iterator[Any]:
    """Yield `annotation` and its components. Aliases are expanded, except where they recur."""
    if isinstance(annotation, TypeAliasType) and annotation not in enclosing_aliases:
        yield from walk_annotation(annotation.__value__, (*enclosing_aliases, annotation))
    else:
        yield annotation
        for argument in get_args(annotation):
            yield from walk_annotation(argument, enclosing_aliases)


def get_class(annotation: Any) -> Any:
    """Return `list` for `list[int]`, and any annotation without parameters unchanged."""
    return get_origin(annotation) or annotation


def list_members(annotation: Any) -> list[Any]:
    """Return the members of a union, or `[annotation]`, without aliases and `Annotated`."""
    if isinstance(annotation, TypeAliasType):
        return list_members(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return list_members(get_args(annotation)[0])
    if get_origin(annotation) is Union:
        return [member for argument in get_args(annotation) for member in list_members(argument)]
    return [annotation]


def index_alternatives(annotation: Any) -> dict[str, Any]:
    """Return a union's members by class name, or `{}` unless it has two besides `None`."""
    members = [member for member in list_members(annotation) if member is not NoneType]
    if len(members) < 2:
        return {}
    return {
        cls.__name__: member for member in members if isinstance(cls := get_class(member), type)
    }


def is_untyped(annotation: Any) -> bool:
    return any(member is Any or member is object for member in list_members(annotation))


def has_named_fields(cls: Any) -> bool:
    """Whether `cls` is a record class, a `TypedDict` or a `NamedTuple`."""
    return isinstance(cls, type) and (
        is_record_class(cls) or is_typeddict(cls) or hasattr(cls, "_fields")
    )


@lru_cache(maxsize=1024)
def get_field_annotations(cls: Any) -> dict[str, Any]:
    """Return the annotation of each field, for a class that `has_named_fields`."""
    if hasattr(cls, "__pydantic_fields__"):
        return {name: field.annotation for name, field in cls.__pydantic_fields__.items()}
    try:
        hints = get_type_hints(cls)
    except NameError:  # pydantic resolves local names in a nested dataclass, and `typing` cannot.
        return {}
    return {name: hint for name, hint in hints.items() if not isinstance(hint, InitVar)}


def has_record_union(annotation: Any) -> bool:
    """Whether a record is one of several alternatives anywhere in `annotation` or its fields."""
    pending, visited = [annotation], set()
    while pending:
        for part in walk_annotation(pending.pop()):
            if any(map(is_record_class, map(get_class, index_alternatives(part).values()))):
                return True
            if has_named_fields(cls := get_class(part)) and cls not in visited:
                visited.add(cls)
                pending += get_field_annotations(cls).values()
    return False


def get_item_annotation(annotation: Any, container: Any, key: Any, is_key: bool) -> Any:
    """Return the annotation of the item at `key` in `container`, a value of type `annotation`.

    With `is_key`, return that of the key itself.
    """
    cls: Any = type(container)
    if has_named_fields(cls):
        name = cls._fields[key] if isinstance(container, tuple) else key
        return get_field_annotations(cls).get(name, Any)
    for member in list_members(annotation):
        cls, arguments = get_class(member), get_args(member)
        if is_typeddict(cls):
            if isinstance(container, dict):
                return str if is_key else get_field_annotations(cls).get(key, Any)
        elif arguments and isinstance(cls, type) and isinstance(container, cls):
            if isinstance(container, dict):
                return arguments[0 if is_key else -1]
            return arguments[key if cls is tuple and ... not in arguments else 0]
    return Any
