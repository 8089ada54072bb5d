"""Builds the function that decodes JSON to an annotated type.

pydantic decodes the annotations that mention it, and msgspec the others. msgspec rejects a union
whose members have the same JSON type, such as two dataclasses. An annotation that contains one is
split into its components here, down to those that msgspec accepts.
"""

import math
from collections import abc
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache, lru_cache
from types import GenericAlias
from typing import Any, TypeAliasType, get_args, is_typeddict

import msgspec
from msgspec import Raw

from headrace.serialization.record_types import from_builtin, is_record_class
from headrace.serialization.type_hints import (
    get_class,
    get_field_annotations,
    list_members,
    walk_annotation,
)

type Decoder = Callable[[Any], Any]  # It takes `str`, `bytes` or `Raw`.

decode_untyped = msgspec.json.Decoder().decode
split_object = msgspec.json.Decoder(dict[str, Raw]).decode
_split_array = msgspec.json.Decoder(list[Raw]).decode

_COLLECTIONS: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    frozenset: frozenset,
    tuple: tuple,
}


def build_decoder(annotation: Any) -> Decoder:
    """Return the decoder for `annotation`. Raises `TypeError` if JSON cannot represent it."""
    if mentions_pydantic(annotation):
        from pydantic import TypeAdapter

        validate = TypeAdapter(annotation).validate_json
        return lambda text: validate(text if isinstance(text, str) else bytes(text), by_name=True)
    if any(isinstance(part, TypeAliasType) for part in walk_annotation(annotation)):
        # msgspec does not support a recursive alias, such as `type Json = list[Json] | ...`.
        return decode_untyped
    try:
        return msgspec.json.Decoder(annotation, dec_hook=from_builtin).decode
    except TypeError:
        if decoder := _build_composite_decoder(annotation):
            return decoder
        raise


def mentions_pydantic(annotation: Any) -> bool:
    return any(map(_is_pydantic, walk_annotation(annotation)))


def _is_pydantic(part: Any) -> bool:
    is_constraint = type(part).__module__.startswith("pydantic.")
    return is_constraint or hasattr(part, "__get_pydantic_core_schema__")


def _build_composite_decoder(annotation: Any) -> Decoder | None:
    members = list_members(annotation)
    if len(members) > 1:
        return _build_union_decoder(members)
    cls, arguments = get_class(members[0]), get_args(members[0])
    if _is_object_class(cls):
        return _build_object_decoder(cls)
    if cls in (dict, abc.Mapping, abc.MutableMapping):
        split = build_decoder(GenericAlias(dict, (arguments[0], Raw)))
        decode_value = build_decoder(arguments[1])
        return lambda text: {key: decode_value(raw) for key, raw in split(text).items()}
    if cls is tuple and ... not in arguments:
        decoders = list(map(build_decoder, arguments))
        return lambda text: tuple(
            decode(raw) for decode, raw in zip(decoders, _split_array(text), strict=True)
        )
    if collect := _COLLECTIONS.get(cls):
        decode_item = build_decoder(arguments[0])
        return lambda text: collect(map(decode_item, _split_array(text)))
    return None


def _build_union_decoder(members: list[Any]) -> Decoder:
    """Try each member, starting with the one that has the JSON's own type or closest fields."""
    candidates = [
        (cls, _map_json_keys(cls).keys() if _is_object_class(cls) else None, build_decoder(member))
        for member in members
        for cls in [get_class(member)]
    ]

    def decode_union(text: Any) -> Any:
        value = decode_untyped(text)

        def rank_candidate(candidate: tuple[Any, Any, Decoder]) -> tuple[float, float]:
            cls, keys, _ = candidate
            if keys is not None and isinstance(value, dict):
                return len(value.keys() - keys), len(keys - value.keys())
            return 0, (0.5 if cls is type(value) else math.inf)

        first_error = None
        for _, _, decode_member in sorted(candidates, key=rank_candidate):
            try:
                return decode_member(text)
            except (ValueError, TypeError) as error:
                first_error = first_error or error
        raise ValueError(f"no member of the union matches ({first_error})")

    return decode_union


def _is_object_class(cls: Any) -> bool:
    return is_record_class(cls) or is_typeddict(cls)


def _map_json_keys(cls: Any) -> dict[str, tuple[str, str]]:
    """Return (field name, constructor keyword) by JSON key. A Struct's tag has no keyword."""
    if issubclass(cls, msgspec.Struct):
        names = zip(cls.__struct_encode_fields__, cls.__struct_fields__, strict=True)
        tag_field = cls.__struct_config__.tag_field
        tag = {tag_field: (tag_field, "")} if tag_field else {}
        return tag | {key: (name, name) for key, name in names}
    if is_dataclass(cls):
        return {field.name: (field.name, field.name if field.init else "") for field in fields(cls)}
    if hasattr(cls, "__attrs_attrs__"):
        return {
            field.name: (field.name, field.alias if field.init else "")
            for field in cls.__attrs_attrs__
        }
    return {name: (name, name) for name in get_field_annotations(cls)}


@lru_cache(maxsize=1024)
def _build_object_decoder(cls: Any) -> Decoder:
    @cache  # Built at first use, because a field may refer to `cls`.
    def get_field_decoders() -> dict[str, tuple[str, Decoder]]:
        annotations = get_field_annotations(cls)
        return {
            key: (keyword, build_decoder(annotations.get(name, Any)))
            for key, (name, keyword) in _map_json_keys(cls).items()
            if keyword
        }

    def decode_object(text: Any) -> Any:
        raw_fields = split_object(text)
        return cls(
            **{
                keyword: decode_field(raw_fields[key])
                for key, (keyword, decode_field) in get_field_decoders().items()
                if key in raw_fields
            }
        )

    return decode_object
