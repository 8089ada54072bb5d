"""Message queue endpoints."""

from typing import Any

from msgspec import Struct

from headrace import App, MessageStatus, QueueStatus
from headrace.web.api.common import Count, PageSize
from headrace.web.endpoint import LARGE_BODY_BYTES, Endpoints

endpoints = Endpoints()


class Sent(Struct):
    ids: list[str]


@endpoints.get("/api/queues")
def list_queues(app: App) -> list[QueueStatus]:
    """List the queues that have messages or a consumer."""
    return app.message_queues()


@endpoints.get("/api/queue")
def get_queue(app: App, name: str) -> QueueStatus:
    """Show a queue's backlog, its concurrency, and the reason for that."""
    return app.messages(name).status()


@endpoints.get("/api/messages")
def peek(
    app: App, queue: str, failed: bool | None = None, limit: PageSize = 20, offset: int = 0
) -> list[MessageStatus]:
    """Show a queue's messages after the first `offset`, and change nothing."""
    return app.messages(queue).peek(limit=limit, failed=failed, offset=offset)


@endpoints.post("/api/messages", LARGE_BODY_BYTES)
def send(app: App, queue: str, bodies: list[Any], delay: float | str | None = None) -> Sent:
    """Send messages, all or none."""
    return Sent(app.messages(queue).send_batch(bodies, delay=delay))


@endpoints.post("/api/messages/redrive")
def redrive(app: App, queue: str, to: str | None = None, to_source: bool = False) -> Count:
    """Give failed messages fresh deliveries.

    With `to`, they and the waiting ones move to that queue. If its dead letters come here, those of
    other queues stay. With `to_source`, each dead letter returns to the queue that it came from.
    """
    return Count(app.messages(queue).redrive(to=to, to_source=to_source))


@endpoints.post("/api/messages/purge")
def purge(app: App, queue: str) -> Count:
    """Delete all of a queue's messages."""
    return Count(app.messages(queue).purge())
