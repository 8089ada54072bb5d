"""Giving failed messages new attempts, and moving messages out of a dead-letter queue."""

from collections.abc import Callable
from itertools import islice

from headrace.database.client import Client
from headrace.engine.lock import run_locked
from headrace.engine.transaction import AdmissionTransaction
from headrace.messaging.persistence import ranges
from headrace.messaging.persistence.operations import drain_send_log, get_repository
from headrace.messaging.persistence.queues import QueueRepository
from headrace.messaging.persistence.ranges import Position
from headrace.messaging.persistence.transitions import RANGES_PER_TRANSACTION
from headrace.messaging.policy.batching import CHUNK_SIZE, PENDING_STAGES, Stage
from headrace.messaging.policy.dead_letters import list_dead_letter_chain

# Maps a range's `source_queue` to the queue to move it to, or to None to leave it in place.
type Router = Callable[[str | None], str | None]


def build_router(queues: QueueRepository, name: str, to: str | None, to_source: bool) -> Router:
    """Return the router for a redrive of `name`.

    A queue whose own dead letters go to `name` must not receive those of other queues.
    """
    if to_source:
        return lambda source: source
    if to is None or to == name:
        return lambda source: name
    sources = queues[name].dead_letter_counts
    if to not in sources and name not in list_dead_letter_chain(to, queues.get_dead_letter_queue):
        return lambda source: to
    accepted_sources = {None, to} | {
        source
        for source in sources
        if to in list_dead_letter_chain(source, queues.get_dead_letter_queue)
    }
    return lambda source: to if source in accepted_sources else None


def redrive_messages(client: Client, name: str, router: Router, include_pending: bool) -> int:
    """Move the failed messages, and the pending ones if `include_pending`. Return their count."""

    def begin_redrive(transaction: AdmissionTransaction) -> tuple[int, list[int]]:
        counts = get_repository(transaction)[name].counts
        return transaction.tx.allocate_ids(1)[0] * CHUNK_SIZE, list(counts)

    def move_slice(
        transaction: AdmissionTransaction, stage: Stage, start: Position
    ) -> tuple[int, int, Position]:
        """Return the counts of scanned and of moved messages, and the next slice's start."""
        queues, scanned_count, moved_count = get_repository(transaction), 0, 0
        scan = ranges.scan_ranges(queues.tx, name, stage, start, RANGES_PER_TRANSACTION)
        for message_range in list(islice(scan, RANGES_PER_TRANSACTION)):
            start = ranges.get_next_position(message_range)
            source = message_range.source_queue
            if message_range.first_id >= id_limit:
                continue
            scanned_count += len(message_range)
            if target := router(source):
                queues.remove_range(name, message_range)
                queues.move_range(target, message_range, source if target == name else None)
                moved_count += len(message_range)
        if moved_count and stage in PENDING_STAGES:
            queues.cancel_pending(name)
        return scanned_count, moved_count, start

    drain_send_log(client)
    (id_limit, remaining_counts), total = run_locked(client, begin_redrive), 0
    for stage in [Stage.FAILED, *(PENDING_STAGES if include_pending else ())]:
        start = (0, 0)
        # Stop at the initial count: messages that fail again must not prolong the loop.
        while remaining_counts[stage] > 0:
            scanned_count, moved_count, next_start = run_locked(client, move_slice, stage, start)
            if next_start == start:
                break
            remaining_counts[stage] -= scanned_count
            total, start = total + moved_count, next_start
    return total
