"""Listing a queue's messages without delivering them."""

from datetime import datetime
from itertools import islice
from typing import Any, Final, Literal

from msgspec import Struct

from headrace.domain.units import to_datetime
from headrace.messaging.persistence import ranges
from headrace.messaging.persistence.queues import QueueRepository
from headrace.messaging.policy.batching import PENDING_STAGES, MessageRange, Stage
from headrace.serialization import decode_json

MAX_PEEK_BYTES: Final = 64 << 20

type MessageState = Literal["waiting", "delayed", "delivering", "failed"]


class MessageStatus(Struct, frozen=True, kw_only=True):
    id: str
    body: Any
    state: MessageState
    attempts: int  # Deliveries so far.
    timestamp: datetime
    error: str | None
    source_queue: str | None  # For a dead letter: the queue in which it first failed.


def peek_messages(
    queues: QueueRepository, name: str, limit: int, failed: bool | None, offset: int = 0
) -> list[MessageStatus]:
    """Return up to `limit` messages after `offset`, in the order delivering, pending, failed."""
    backlog = [Stage.DELIVERING, Stage.LEASED, *PENDING_STAGES]
    stages = [*backlog, Stage.FAILED] if failed is None else [Stage.FAILED] if failed else backlog
    selected: list[MessageRange] = []
    size = 0
    for stage in stages:
        for message_range in islice(queues.scan_ranges(name, stage, 32), offset + limit):
            if offset < len(message_range) and limit and size < MAX_PEEK_BYTES:
                selected.append(head := message_range.slice_messages(offset, offset + limit))
                limit, size = limit - len(head), size + sum(head.sizes)
            offset = max(0, offset - len(message_range))
    bodies = ranges.load_bodies(queues.tx, selected)
    return [
        MessageStatus(
            id=str(message_id),
            body=decode_json(body),
            state=_get_state(message_range, queues.tx.now),
            attempts=message_range.attempts,
            timestamp=to_datetime(message_range.sent_at),
            error=message_range.error,
            source_queue=message_range.source_queue,
        )
        for message_range in selected
        for message_id, body in zip(message_range.ids, bodies[message_range.first_id], strict=True)
    ]


def _get_state(message_range: MessageRange, now: float) -> MessageState:
    if message_range.stage in PENDING_STAGES:
        return "delayed" if message_range.due_at > now else "waiting"
    return "failed" if message_range.stage is Stage.FAILED else "delivering"
