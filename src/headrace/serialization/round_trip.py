"""Compares a value with the result of encoding and decoding it. Equality is not sufficient.

Three conversions are allowed. A tuple may become a list, and a numpy scalar the equal Python one.
A value may become the annotated type, from its JSON form (a dict for a dataclass, a string for a
UUID) or from a subclass of a JSON type (a `StrEnum` for `str`), provided that nothing is dropped.
"""

from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

from headrace.domain.validation import format_value
from headrace.serialization.emit import Emit
from headrace.serialization.pairing import DROPPED, DictKey, Location, find_annotation, pair_items
from headrace.serialization.record_types import (
    get_fields_set,
    is_numpy_scalar_class,
    is_record_class,
    is_secret,
)
from headrace.serialization.time_zones import describe_zone, is_same_time
from headrace.serialization.type_hints import index_alternatives, is_untyped

_SCALARS = frozenset({str, int, float, bool, type(None)})


class Change(NamedTuple):
    original: Any
    decoded: Any
    path: str = ""
    effect: str = ""  # It replaces the default description, which shows both values.
    advice: str = ""

    def __str__(self) -> str:
        location = f"at {self.path}, " if self.path else ""
        if self.effect:
            return location + self.effect
        effect = "be dropped" if self.decoded is DROPPED else f"become {format_value(self.decoded)}"
        return f"{location}{format_value(self.original)} would {effect}"


def find_first_change(original: Any, decoded: Any, location: Location) -> Change | None:
    """Return the first difference between `original` and `decoded`, or `None`."""
    if type(original) is type(decoded):
        if type(original) in _SCALARS and original == decoded:
            return None
        if change := _find_model_change(original, decoded):
            return change
    elif decoded is DROPPED:
        return Change(original, decoded)
    elif _is_type_lost(original, decoded, location):
        names = type(original).__name__, type(decoded).__name__
        effect = "{} would change type from {} to {}".format(format_value(original), *names)
        return Change(original, decoded, effect=effect)
    pairs = pair_items(original, decoded)
    if pairs is None:
        return _find_leaf_change(original, decoded)
    for key, original_item, decoded_item in pairs:
        if change := find_first_change(original_item, decoded_item, (location, decoded, key)):
            return change._replace(path=_format_step(original, key) + change.path)
    return None


def is_equal(original: Any, decoded: Any) -> bool:
    """`==`, but false if the comparison raises, as for a signalling NaN or an array."""
    try:
        return bool(original == decoded)
    except Exception:
        return False


def _format_step(container: Any, key: Any) -> str:
    if is_record_class(type(container)):
        return f".{key}"
    return f"[{format_value(key.key if isinstance(key, DictKey) else key)}]"


def _is_type_lost(original: Any, decoded: Any, location: Location) -> bool:
    """Whether the change of type is one that the annotation at `location` does not ask for."""
    cls = type(original)
    if cls is Emit or is_numpy_scalar_class(cls):
        return False
    if is_secret(decoded):
        return True
    annotation = find_annotation(location)
    if cls.__name__ in index_alternatives(annotation):
        return True
    is_subclass = cls not in _SCALARS and cls not in (dict, list, tuple)
    return (
        is_subclass
        and isinstance(original, str | int | float | dict | list | tuple)
        and is_untyped(annotation)
    )


def _find_model_change(original: Any, decoded: Any) -> Change | None:
    """Compare the state that a pydantic model has besides its fields."""
    if (fields_set := get_fields_set(original)) is None:
        return None
    if fields_set != get_fields_set(decoded):
        return Change(original, decoded, effect="model_fields_set would differ")
    decoded_attributes = decoded.__pydantic_private__ or {}
    for name, value in (original.__pydantic_private__ or {}).items():
        decoded_value = decoded_attributes.get(name, DROPPED)
        if type(value) is not type(decoded_value) or not is_equal(value, decoded_value):
            effect = f"the private attribute {name} would be reset"
            return Change(original, decoded, effect=effect, advice="Make it a field.")
    return None


def _find_leaf_change(original: Any, decoded: Any) -> Change | None:
    if isinstance(original, datetime | time) and type(original) is type(decoded):
        if is_same_time(original, decoded):
            return None
        if original.tzinfo is not None and describe_zone(original.tzinfo) is None:
            effect = f"the time zone {format_value(original.tzinfo)} would be lost"
            advice = "Use a zoneinfo.ZoneInfo with a key, or a datetime.timezone."
            return Change(original, decoded, effect=effect, advice=advice)
        return Change(original, decoded)
    return None if _is_same_leaf(original, decoded) else Change(original, decoded)


def _is_same_leaf(original: Any, decoded: Any) -> bool:
    if is_numpy_scalar_class(type(original)):
        # numpy would round the other operand to the precision of `original`.
        original = original.item()
    if isinstance(decoded, Enum) and not isinstance(original, Enum):
        return bool(original == decoded.value)
    if type(original) is str and not isinstance(decoded, str):
        # A string that happens to be valid base64 must not silently become bytes.
        return not isinstance(decoded, bytes | bytearray | memoryview)
    if isinstance(original, Decimal | float) and isinstance(decoded, Decimal):
        return str(original) == str(decoded)
    return is_equal(original, decoded)
