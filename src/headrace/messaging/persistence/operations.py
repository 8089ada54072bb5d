"""Operator commands. Long ones use many transactions, so that admission runs between them."""

from collections.abc import Mapping, Set
from itertools import islice
from typing import Any

from headrace.database.client import Client
from headrace.domain.limit_key import make_queue_key
from headrace.engine import limit_operations
from headrace.engine.lock import run_locked
from headrace.engine.transaction import AdmissionTransaction
from headrace.messaging.persistence import ranges
from headrace.messaging.persistence.hooks import ConsumerHooks
from headrace.messaging.persistence.transitions import RANGES_PER_TRANSACTION, LockedQueueRepository
from headrace.messaging.policy.batching import CHUNK_SIZE, PENDING_STAGES, MessageRange, Stage
from headrace.policy.limits.caps import MAX_CONCURRENCY
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.settings import parse_setting


def get_repository(
    transaction: AdmissionTransaction, local_manifest: AppManifest | None = None
) -> LockedQueueRepository:
    """Return the one repository of `transaction`, which the consumer hooks save on flush."""
    queues = transaction.hooks.select_hooks(ConsumerHooks)[0].queues
    queues.local_manifest = local_manifest or queues.local_manifest
    return queues


def drain_send_log(client: Client) -> None:
    """Drain the send log, so that the queues' counts include every message sent so far."""
    while run_locked(client, lambda transaction: get_repository(transaction).drain_send_log()):
        pass


def purge_queue(client: Client, name: str) -> int:
    """Delete the messages that were sent before this call, and return their count."""

    def begin_purge(transaction: AdmissionTransaction) -> int:
        get_repository(transaction)[name].last_purge = (transaction.now, False)
        return transaction.tx.allocate_ids(1)[0] * CHUNK_SIZE

    def purge_slice(transaction: AdmissionTransaction) -> int:
        queues = get_repository(transaction)
        removed = _remove_ranges(queues, name, id_limit)
        queues[name].last_purge = (queues[name].last_purge[0], not removed)
        return sum(map(len, removed))

    id_limit, total = run_locked(client, begin_purge), 0
    drain_send_log(client)
    while count := run_locked(client, purge_slice):
        total += count
    return total


def delete_queue(client: Client, name: str) -> None:
    """Delete a queue that no code declares, with its messages and its settings."""

    def delete_if_empty(transaction: AdmissionTransaction) -> bool:
        queues = get_repository(transaction)
        if queues.drain_send_log() or any(queues[name].counts):
            return False
        queues.delete_record(name)
        limit_key = make_queue_key(name)
        limit_operations.set_overrides(
            transaction,
            limit_key,
            dict.fromkeys(transaction.limits.get_record(limit_key).overrides),
        )
        limit_operations.set_paused(transaction, limit_key, False)
        return True

    while not run_locked(client, delete_if_empty):
        purge_queue(client, name)


def purge_messages(queues: LockedQueueRepository, name: str, ids: Set[int]) -> set[int]:
    """Delete the messages `ids` without counting them as acknowledged. Return the ids found."""
    purged_ids: set[int] = set()
    for message_range in ranges.load_by_chunk(queues.tx, name, ids):
        if ids.isdisjoint(message_range.ids):
            continue
        queues.remove_range(name, message_range)
        for is_purged, part in message_range.split_by_key(id in ids for id in message_range.ids):
            if is_purged:
                purged_ids.update(part.ids)
            else:
                queues.put_range(name, part)
    if purged_ids:
        queues.cancel_pending(name)
    return purged_ids


def _remove_ranges(queues: LockedQueueRepository, name: str, id_limit: int) -> list[MessageRange]:
    """Remove and return one transaction's worth of ranges with ids below `id_limit`."""
    candidates = (
        message_range
        for stage in Stage
        for message_range in queues.scan_ranges(name, stage, RANGES_PER_TRANSACTION)
        if message_range.first_id < id_limit
    )
    removed = list(islice(candidates, RANGES_PER_TRANSACTION))
    for message_range in removed:
        queues.remove_range(name, message_range)
    if any(message_range.stage in PENDING_STAGES for message_range in removed):
        queues.cancel_pending(name)
    return removed


def set_overrides(
    transaction: AdmissionTransaction,
    name: str,
    settings: Mapping[str, Any],
    source: str | None = None,
) -> None:
    """Store validated `settings` as overrides from `source`. None removes an override."""
    queues = get_repository(transaction)
    record = queues[name]
    for key, value in settings.items():
        if key == MAX_CONCURRENCY:
            caps = None if value is None else parse_setting(key, value, f'the queue "{name}"')
            limit_operations.set_overrides(transaction, make_queue_key(name), {key: caps}, source)
            continue
        record.sources.pop(key, None)
        record.overrides.pop(key, None)
        if value is not None:
            record.overrides[key] = value
            if source is not None:
                record.sources[key] = source
    if dead_letter_queue := settings.get("dead_letter_queue"):
        queues[dead_letter_queue].created = True
    record.modified_at = transaction.now
    queues.cancel_pending(name)
    transaction.wakeups.request_notification()
