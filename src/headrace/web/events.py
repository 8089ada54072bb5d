"""A job's or run's event stream as server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Final, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from headrace import Job, Run
from headrace.domain.errors import HeadraceError, InvalidValue
from headrace.domain.events import Event

KEEPALIVE_INTERVAL = 15.0  # Proxies close a connection that is silent for about a minute.
HEADERS: Final = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class EventStream(NamedTuple):
    """What an endpoint returns to be answered with `create_event_response`."""

    run_or_job: Run[Any] | Job[Any]


def create_event_response(run_or_job: Run[Any] | Job[Any], request: Request) -> Response:
    """Stream the events after the request's `Last-Event-ID`, and then an `end` event."""
    try:
        events = run_or_job.aread_events(after=request.headers.get("last-event-id") or None)
    except InvalidValue as error:
        return Response(str(error), 400, media_type="text/plain")
    return StreamingResponse(
        _format_stream(events), headers=HEADERS, media_type="text/event-stream"
    )


async def _format_stream(events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
    """Yield the messages of all the events that are available as one chunk."""
    messages: list[bytes] = []
    is_last = False
    while not is_last:
        next_message = asyncio.create_task(_read_message(events), eager_start=True)
        try:
            if messages and not next_message.done():
                yield b"".join(messages)
                messages.clear()
            while not next_message.done():
                if not (await asyncio.wait([next_message], timeout=KEEPALIVE_INTERVAL))[0]:
                    yield b":\n\n"
        finally:
            next_message.cancel()
        message, is_last = next_message.result()
        messages.append(message)
    yield b"".join(messages)


async def _read_message(events: AsyncIterator[Event]) -> tuple[bytes, bool]:
    """Return the next message, and whether it is the last.

    JSON has no line break, so no value can end its message early.
    """
    try:
        event = await anext(events, None)
    except HeadraceError as error:
        return b"event: end\ndata: %b\n\n" % msgspec.json.encode({"error": str(error)}), True
    if event is None:
        return b"event: end\ndata: {}\n\n", True
    return b"id: %d\ndata: %b\n\n" % (event.id, msgspec.json.encode(event)), False
