"""Matches the items of a value with those of its decoded copy."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from headrace.serialization.canonical import sort_elements
from headrace.serialization.record_types import get_fields, get_tag, map_aliases
from headrace.serialization.type_hints import get_item_annotation

DROPPED = object()

type Pair = tuple[Any, Any, Any]  # The key in the decoded container, the original, the decoded.
# (parent location, decoded container, key), or (None, annotation, None) for the whole value.
type Location = tuple[Location | None, Any, Any]


class DictKey(NamedTuple):
    """The key of a `Pair` whose items are a dict's key itself, and not the value under it."""

    key: Any


def find_annotation(location: Location) -> Any:
    """Return the annotation at `location`. It is computed on demand, as few items need it."""
    parent, container, key = location
    if parent is None:
        return container
    return get_item_annotation(find_annotation(parent), container, key, isinstance(key, DictKey))


def pair_items(original: Any, decoded: Any) -> Iterable[Pair] | None:
    """Return the pairs of items, or `None` if the values are not containers of the same shape."""
    if isinstance(original, dict):
        if isinstance(decoded, dict):
            return _pair_entries(original, decoded)
        if (fields := get_fields(decoded)) is not None:
            fields, aliases = get_tag(decoded) | fields, map_aliases(decoded)
            names: list[Any] = [key if key in fields else aliases.get(key, key) for key in original]
            items = (fields.get(name, DROPPED) for name in names)
            return zip(names, original.values(), items, strict=True)
    elif isinstance(original, (list, tuple, set, frozenset)):
        if isinstance(decoded, (set, frozenset)):
            original, decoded = sort_elements(original), sort_elements(decoded)
        elif isinstance(original, (set, frozenset)):
            return None
        if isinstance(decoded, (list, tuple)) and len(original) == len(decoded):
            return zip(range(len(original)), original, decoded, strict=True)
    elif type(original) is type(decoded) and (fields := get_fields(original)) is not None:
        decoded_fields = get_fields(decoded) or {}
        return ((name, item, decoded_fields.get(name, DROPPED)) for name, item in fields.items())
    return None


def _pair_entries(original: dict[Any, Any], decoded: dict[Any, Any]) -> Iterator[Pair]:
    """Match string keys by value, since a `TypedDict` may reorder them, and others by position."""
    if len(original) != len(decoded) or all(
        type(key) is str and key in decoded for key in original
    ):
        for key, item in original.items():
            yield key, item, decoded.get(key, DROPPED)
        return
    for (key, item), (new_key, new_item) in zip(original.items(), decoded.items(), strict=True):
        if type(key) is str and type(new_key) is str:
            yield key, item, decoded.get(key, DROPPED)
        else:
            yield DictKey(key if type(new_key) is str else new_key), key, new_key
            yield new_key, item, new_item
