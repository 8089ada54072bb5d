"""Leasing messages to pull consumers, and applying their acknowledgements and retries."""

from collections.abc import Iterator, Mapping
from itertools import takewhile

from msgspec.structs import replace

from headrace.messaging.persistence import pull_limits, ranges
from headrace.messaging.persistence.queues import QueueRepository
from headrace.messaging.persistence.transitions import LockedQueueRepository
from headrace.messaging.policy.batching import (
    CHUNK_SIZE,
    PENDING_STAGES,
    Decision,
    MessageRange,
    PackedBatch,
    Stage,
)
from headrace.messaging.records import Lease, RemoteMessage
from headrace.serialization import decode_json
from headrace.serialization.envelope import unwrap_json


def lease_messages(
    queues: LockedQueueRepository, name: str, max_count: int, visibility_timeout: float | None
) -> list[RemoteMessage]:
    """Lease up to `max_count` due messages, for the queue's `visibility_timeout` by default."""
    limits = pull_limits.load_pull_limits(queues, name)
    now, delivery = queues.tx.now, queues.resolve_settings(name)
    if queues.expire_ranges(name, delivery):
        return []  # More remain to expire, and those must not be delivered.
    if not pull_limits.has_pull_capacity(queues, name, limits, delivery):
        return []
    originals, batch = _pack_due_ranges(queues, name, max_count)
    if not batch:
        return []
    [holder_id] = queues.tx.allocate_ids(1)
    expires_at = now + (visibility_timeout or delivery.visibility_timeout)
    pull_limits.acquire_pull_limits(queues, name, limits, delivery, holder_id, expires_at)
    leased = [
        replace(message_range, stage=Stage.LEASED, holder_id=holder_id, due_at=expires_at)
        for message_range in batch
    ]
    messages = _load_messages(queues, leased)
    queues.replace_slices(name, originals, leased)
    queues.cancel_pending(name)
    return messages


def peek_due_messages(queues: QueueRepository, name: str, max_count: int) -> list[RemoteMessage]:
    """Return up to `max_count` messages that are due and not leased, and change nothing."""
    return _load_messages(queues, _pack_due_ranges(queues, name, max_count)[1])


def _pack_due_ranges(
    queues: QueueRepository, name: str, max_count: int
) -> tuple[list[MessageRange], list[MessageRange]]:
    """Return the due ranges that were read, and the slices of them that form one batch."""
    batch, originals = PackedBatch(max_count, queues.tx.now), []
    for message_range in _scan_due_ranges(queues, name, max_count // CHUNK_SIZE + 2):
        originals.append(message_range)
        batch.add_range(message_range)
        if batch.is_full:
            break
    return originals, batch.message_ranges


def _load_messages(queues: QueueRepository, batch: list[MessageRange]) -> list[RemoteMessage]:
    bodies = ranges.load_bodies(queues.tx, batch)
    return [
        RemoteMessage(
            message_id,
            message_range.holder_id,
            decode_json(body) if message_range.is_text else unwrap_json(body),
            message_range.is_text,
            message_range.attempts + (message_range.stage is Stage.LEASED),
            message_range.sent_at,
        )
        for message_range in batch
        for message_id, body in zip(message_range.ids, bodies[message_range.first_id], strict=True)
    ]


def _scan_due_ranges(queues: QueueRepository, name: str, page_size: int) -> Iterator[MessageRange]:
    for stage in PENDING_STAGES:
        yield from takewhile(
            lambda message_range: message_range.due_at <= queues.tx.now,
            queues.scan_ranges(name, stage, page_size),
        )


def apply_acks(
    queues: LockedQueueRepository, name: str, decisions: Mapping[Lease, Decision]
) -> set[Lease]:
    """Apply the `decisions` that are still valid, and return their leases.

    An ack of an expired lease is valid, because the work was done. A retry is not, because the
    expiry has already retried the message.
    """
    delivery = queues.resolve_settings(name)
    delivery = replace(delivery, retry_delay=delivery.retry_delay or 0.0)
    by_message: dict[int, list[Lease]] = {}
    for lease in decisions:
        by_message.setdefault(lease.message_id, []).append(lease)
    applied: set[Lease] = set()

    def find_decision(message_id: int, holder_id: int | None) -> Decision | None:
        for lease in by_message.get(message_id, ()):
            if decisions[lease].action == "ack" or lease.holder_id == holder_id:
                applied.add(lease)
                return decisions[lease]
        return None

    for message_range in ranges.load_by_chunk(queues.tx, name, by_message):
        holder_id = message_range.holder_id if message_range.stage is Stage.LEASED else None
        range_decisions = [find_decision(message_id, holder_id) for message_id in message_range.ids]
        if not any(range_decisions):
            continue
        queues.remove_range(name, message_range)
        for decision, part in message_range.split_by_key(range_decisions):
            if decision is None:
                queues.put_range(name, part)
            else:
                queues.apply_decision(name, part, decision, delivery)
        if message_range.stage in PENDING_STAGES:
            queues.cancel_pending(name)
    return applied
