"""The result with which a state's action sends an event to its own machine."""

from collections.abc import Mapping
from typing import Any, Self

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value, validate_name

EMIT_KEY = "$emit"


class Emit(dict[str, Any]):
    """Return it from an action to send `event`, with `data` to merge.

    It is a dict so that it is serializable whether or not the action has annotations.
    """

    def __init__(self, event: str, data: Mapping[str, Any] | None = None) -> None:
        super().__init__(
            {EMIT_KEY: validate_name(event, "An event's name"), "data": validate_machine_data(data)}
        )

    def __repr__(self) -> str:
        return f"Emit({self.event!r}, {self.data!r})"

    @property
    def event(self) -> str:
        return str(self[EMIT_KEY])

    @property
    def data(self) -> dict[str, Any]:
        return dict(self["data"])

    @classmethod
    def from_result(cls, result: object) -> Self | None:
        """Return the `Emit` that an action's decoded `result` represents, or `None`."""
        if isinstance(result, dict) and EMIT_KEY in result:
            return cls(result[EMIT_KEY], result.get("data"))
        return None


def validate_machine_data(data: object) -> dict[str, Any]:
    """Return `data` as a dict that can be merged into a machine's data."""
    if data is None:
        return {}
    if not isinstance(data, Mapping):
        raise InvalidValue(f"A machine's data must be a dict, not {format_value(data)}.")
    # Otherwise a sender could inject an event through an action that returns its input.
    if EMIT_KEY in data:
        raise InvalidValue(
            f'A machine\'s data cannot have the key "{EMIT_KEY}", which is reserved.'
        )
    return dict(data)
