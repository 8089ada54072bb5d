"""Encoding of published events, and the link from handles to the streams feature."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Protocol

from headrace.database.client import Client
from headrace.domain.errors import InvalidValue
from headrace.domain.events import Event, validate_event_size
from headrace.domain.validation import validate_integer
from headrace.serialization.value import get_class_codec
from headrace.tasks.current_job import require_outside_workflow


class EventSource(Protocol):
    def __iter__(self) -> Iterator[Event]: ...

    def __aiter__(self) -> AsyncIterator[Event]: ...


type EventSourceFactory = Callable[[Client, int, int | None], EventSource]

_create_event_source: EventSourceFactory


def register_event_source(factory: EventSourceFactory) -> None:
    global _create_event_source
    _create_event_source = factory


def open_event_source(client: Client, job_id: int, after: int | str | None) -> EventSource:
    """`after` is an event's id, also as the text of a `Last-Event-ID` header."""
    require_outside_workflow()
    if isinstance(after, str) and after.isascii() and after.isdigit() and len(after) < 16:
        after = int(after)
    after_id = None if after is None else validate_integer(after, "`after`, the id of an event,")
    return _create_event_source(client, job_id, after_id)


def encode_event(value: object) -> str:
    value_type: type = type(value)
    return validate_event_size(get_class_codec(value_type).encode_bytes(value, "The event"))


def encode_progress(done: int, total: int) -> str:
    done, total = validate_integer(done, "`done`"), validate_integer(total, "`total`")
    if done > total:
        raise InvalidValue(f"set_progress has done={done}, which is more than total={total}.")
    return f'{{"done":{done},"total":{total}}}'
