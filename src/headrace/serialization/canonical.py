"""Identities of values that do not depend on set order, dict order or the hash seed.

JSON does not mark sets, so the encoder sorts them. Dicts are stored in their own order, which the
receiver sees, and are sorted only for an identity.
"""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import msgspec

from headrace.serialization.decoders import decode_untyped
from headrace.serialization.record_types import encode_json, get_fields

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def canonicalize_json(text: str | bytes) -> bytes:
    """Return the output of `Codec.encode` or `Signature.encode_arguments` with sorted keys."""
    return _encode_sorted(decode_untyped(text))


def compute_digest(text: str | bytes) -> str:
    """Return 16 hex digits that identify encoded arguments. They are stored, so never change it."""
    return blake2b(canonicalize_json(text), digest_size=8).hexdigest()


def sort_sets(value: Any, data: bytes) -> bytes:
    """Return `data`, the JSON of `value`, with each array that represents a set sorted."""
    tree = decode_untyped(data)
    _sort_arrays(value, tree)
    return encode_json(tree)


def sort_elements(elements: Iterable[Any]) -> list[Any]:
    """Return the elements of a set in the order in which they are stored."""

    def get_element_key(element: Any) -> tuple[int, Any]:
        tree = decode_untyped(encode_json(element))
        _sort_arrays(element, tree)
        return _get_sort_key(tree)

    return sorted(elements, key=get_element_key)


def _get_sort_key(tree: Any) -> tuple[int, Any]:
    return (0, tree) if isinstance(tree, int | float) else (1, _encode_sorted(tree))


def _sort_arrays(value: Any, tree: Any) -> None:
    """Sort in place. A custom serializer may give `tree` another shape, which is left as it is."""
    if not isinstance(tree, list | dict):
        return
    if getattr(value, "__pydantic_root_model__", False):
        return _sort_arrays(value.root, tree)
    pairs: Iterable[tuple[Any, Any]] = ()
    if (fields := get_fields(value)) is not None:
        if isinstance(tree, dict):
            keys = getattr(value, "__struct_encode_fields__", fields)
            pairs = zip(fields.values(), map(tree.get, keys), strict=True)
        elif isinstance(value, msgspec.Struct):
            pairs = zip(fields.values(), tree[value.__struct_config__.tag is not None :])  # noqa: B905
    elif isinstance(value, dict):
        if isinstance(tree, dict) and len(value) == len(tree):
            pairs = zip(value.values(), tree.values(), strict=True)
    elif isinstance(value, list | tuple | set | frozenset) and len(value) == len(tree):
        pairs = zip(value, tree, strict=True)
    for item, subtree in pairs:
        _sort_arrays(item, subtree)
    if isinstance(value, set | frozenset) and isinstance(tree, list):
        tree.sort(key=_get_sort_key)
