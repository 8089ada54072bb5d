"""The size and depth limits of a value.

They are checked before encoding, because shared references expand exponentially: 60 nested lists
that each contain the next one twice take a few kilobytes in memory and exabytes as JSON.
"""

from math import isfinite
from typing import Any

from headrace.domain.errors import InvalidValue
from headrace.serialization.record_types import get_fields, is_secret

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 200

_NATIVE_TYPES = frozenset({dict, list, tuple, str, int, float, bool, type(None)})


def build_size_error(label: str) -> InvalidValue:
    return InvalidValue(
        f"{label} is larger than {MAX_BYTES >> 20} MiB as JSON. "
        "Store the data elsewhere, and pass its key or its path."
    )


def check_bounds(value: Any, label: str) -> Contents:
    """Reject a `value` that exceeds a limit or contains NaN. Return what it contains."""
    return Contents(value, label)


class Contents:
    """The kinds of object in a value, found by a traversal that measures each object once."""

    __slots__ = ("_label", "_measured", "has_secrets", "has_sets", "is_native")

    def __init__(self, value: Any, label: str) -> None:
        self._label = label
        # Size and height by `id()`. The entry references the object, so that its id is not reused.
        self._measured: dict[int, tuple[int, int, Any]] = {}
        self.is_native = True  # Only the exact JSON types and tuples, for which `==` is sufficient.
        self.has_sets = self.has_secrets = False
        self._measure_value(value, 0)

    def _measure_value(self, value: Any, depth: int) -> tuple[int, int]:
        """Return a lower bound on the JSON size of `value` in bytes, and its height."""
        if (measured := self._measured.get(id(value))) and depth + measured[1] <= MAX_DEPTH:
            return measured[0], measured[1]
        if type(value) not in _NATIVE_TYPES:
            self.is_native = False
        items: Any
        if isinstance(value, dict):
            items = [*value, *value.values()] if len(value) < MAX_BYTES else value
        elif isinstance(value, (list, tuple)):
            items = value
        elif isinstance(value, (str, bytes, bytearray, memoryview)):
            if len(value) > MAX_BYTES:
                raise build_size_error(self._label)
            return len(value), 0
        elif isinstance(value, float):
            if not isfinite(value):
                raise InvalidValue(f"{self._label} holds {value}, and JSON has no NaN or infinity.")
            return 1, 0
        elif isinstance(value, (set, frozenset)):
            self.has_sets = True
            items = value
        elif (fields := get_fields(value)) is not None:
            items = fields.values()
        else:
            self.has_secrets |= is_secret(value)
            return 1, 0
        if depth >= MAX_DEPTH:
            raise InvalidValue(
                f"{self._label} is nested deeper than {MAX_DEPTH} levels, or contains itself."
            )
        size, height = 2 * len(items), 0
        for item in items:
            if size > MAX_BYTES:
                break
            item_type = type(item)
            if item_type is str:
                size += len(item)
            elif item_type is int:
                size += item.bit_length() >> 3
            elif not (item is None or item_type is bool or (item_type is float and isfinite(item))):
                item_size, item_height = self._measure_value(item, depth + 1)
                size += item_size - 1
                height = max(height, item_height)
        if size > MAX_BYTES:
            raise build_size_error(self._label)
        self._measured[id(value)] = size, height + 1, value
        return size, height + 1
