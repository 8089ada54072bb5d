"""The records of event streams."""

from typing import Any, Final, Literal, NamedTuple

from msgspec import Struct

from headrace.domain.errors import InvalidValue

type EventType = Literal["data", "progress", "reset"]

MAX_EVENT_BYTES: Final = 1 << 20


class Event(Struct, frozen=True):
    """One event of a stream. After a "reset", discard the earlier events of its `job_id`."""

    id: int
    type: EventType
    value: Any
    job_id: str
    attempt: int


class JobProgress(NamedTuple):
    done: int
    total: int


class NewEvent(Struct, gc=False):
    stream_id: int
    job_id: int
    attempt: int
    type: EventType
    value: str  # JSON.


def validate_event_size(value: bytes) -> str:
    """Return the JSON `value` as text, or raise `InvalidValue` if it is too large."""
    if len(value) > MAX_EVENT_BYTES:
        raise InvalidValue(
            f"The event has {len(value):,} bytes of JSON, and the maximum is {MAX_EVENT_BYTES:,}. "
            "Split it, or publish a reference to it."
        )
    return value.decode()
