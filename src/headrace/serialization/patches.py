"""Patches, which restore what JSON omits: zones, `fold`, `model_fields_set` and some classes.

A patch is a tree with the shape of its value. The part that does not fit a decoded value is
ignored, because the receiver of a signal or a message may use another annotation than its sender.
"""

from collections import Counter, OrderedDict, defaultdict
from datetime import datetime, time
from functools import partial
from typing import Any

from msgspec import Raw, Struct

from headrace.serialization.canonical import sort_elements
from headrace.serialization.decoders import build_decoder, decode_untyped
from headrace.serialization.pairing import DROPPED, DictKey, Location, find_annotation, pair_items
from headrace.serialization.record_types import (
    encode_json,
    get_fields,
    get_fields_set,
    is_record_class,
    set_field,
)
from headrace.serialization.time_zones import Zone, describe_zone, is_same_time, restore_zone
from headrace.serialization.type_hints import index_alternatives

_DICT_CLASSES: dict[str, Any] = {
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    **{
        f"defaultdict({factory.__name__})": partial(defaultdict, factory)
        for factory in (int, float, str, list, set, dict)
    },
}


class Patch(Struct, omit_defaults=True):
    """The field names are stored."""

    member: str | None = None  # The name of the value's class, to select the member of a union.
    dict_class: str | None = None  # A key of `_DICT_CLASSES`.
    zone: Zone | None = None
    fold: int = 0
    unset: list[str] | None = None  # The fields that are not in `model_fields_set`.
    items: dict[str, Patch] = {}  # By `_format_key`.


EMPTY_PATCH = Patch()


def build_patch(original: Any, decoded: Any, location: Location) -> Patch:
    """Return the patch that makes `decoded` as close to `original` as a patch can."""
    patch, cls = Patch(), type(original)
    if decoded is DROPPED:
        return patch
    # A record is named even if it decodes correctly, since a deploy may reorder the union.
    if cls is not type(decoded) or is_record_class(cls):
        members = index_alternatives(find_annotation(location))
        names = (base.__name__ for base in cls.__mro__)  # A `Path` is a `PosixPath`.
        if name := next(filter(members.__contains__, names), None):
            patch.member = name
            decoded = _select_member(decoded, name, location, original)
    if isinstance(original, datetime | time):
        if cls is type(decoded) and not is_same_time(original, decoded):
            patch.zone, patch.fold = describe_zone(original.tzinfo), original.fold
    elif isinstance(original, dict):
        if type(decoded) is dict:
            patch.dict_class = _name_dict_class(original)
    elif cls is type(decoded) and get_fields_set(original) != get_fields_set(decoded):
        patch.unset = sorted((get_fields(original) or {}).keys() - (get_fields_set(original) or ()))
    for key, original_item, decoded_item in pair_items(original, decoded) or ():
        item_patch = build_patch(original_item, decoded_item, (location, decoded, key))
        if item_patch != EMPTY_PATCH:
            patch.items[_format_key(key)] = item_patch
    return patch


def apply_patch(value: Any, patch: Patch, location: Location, data: bytes | Raw) -> Any:
    """Return `value`, which was decoded from `data`, with `patch` applied. It may be mutated."""
    return _patch_value(value, patch, location, decode_untyped(data) if patch.items else Raw(data))


def _patch_value(value: Any, patch: Patch, location: Location, source: Any) -> Any:
    """`source` is any object that has the JSON from which `value` was decoded."""
    if patch.member is not None:
        value = _select_member(value, patch.member, location, source)
    if patch.items:
        value = _patch_items(value, patch.items, location, source)
    if patch.dict_class is not None and type(value) is dict:
        return _DICT_CLASSES[patch.dict_class](value)
    if isinstance(value, datetime | time):
        return restore_zone(value, patch.zone, patch.fold)
    if patch.unset is not None and get_fields_set(value) is not None:
        names = (get_fields(value) or {}).keys() & (get_fields_set(value) or ())
        object.__setattr__(value, "__pydantic_fields_set__", names - set(patch.unset))
    return value


def _select_member(value: Any, class_name: str, location: Location, source: Any) -> Any:
    """Decode `source` as the union's member `class_name`, if `value` is another member."""
    if type(value).__name__ == class_name:
        return value
    member = index_alternatives(find_annotation(location)).get(class_name)
    if member is None:
        return value
    return build_decoder(member)(encode_json(source))


def _patch_items(container: Any, patches: dict[str, Patch], location: Location, source: Any) -> Any:
    def patch_item(key: Any, item: Any) -> Any:
        if (patch := patches.get(_format_key(key))) is None:
            return item
        item_source = _get_item_source(source, container, key, default=item)
        return _patch_value(item, patch, (location, container, key), item_source)

    if isinstance(container, dict):
        return {
            key if type(key) is str else patch_item(DictKey(key), key): patch_item(key, item)
            for key, item in container.items()
        }
    if isinstance(container, list | tuple | set | frozenset):
        items = sort_elements(container) if isinstance(container, set | frozenset) else container
        collect = getattr(type(container), "_make", type(container))
        return collect(patch_item(index, item) for index, item in enumerate(items))
    for name, item in (get_fields(container) or {}).items():
        if name in patches:
            set_field(container, name, patch_item(name, item))
    return container


def _get_item_source(source: Any, container: Any, key: Any, default: Any) -> Any:
    if getattr(container, "__pydantic_root_model__", False):
        return source
    if isinstance(source, list) and isinstance(key, int) and key < len(source):
        return source[key]
    if isinstance(container, Struct):
        key = container.__struct_encode_fields__[container.__struct_fields__.index(key)]
    return source.get(_format_key(key), default) if isinstance(source, dict) else default


def _format_key(key: Any) -> str:
    if isinstance(key, DictKey):
        return f"key {_format_key(key.key)}"
    return key if type(key) is str else encode_json(key).decode().strip('"')


def _name_dict_class(value: dict[Any, Any]) -> str | None:
    cls = type(value)
    if isinstance(value, defaultdict) and cls is defaultdict:
        factory = value.default_factory
        is_builtin = isinstance(factory, type) and factory.__module__ == "builtins"
        name = f"defaultdict({getattr(factory, '__name__', '')})"
        return name if is_builtin and name in _DICT_CLASSES else None
    return cls.__name__ if cls in (Counter, OrderedDict) else None
