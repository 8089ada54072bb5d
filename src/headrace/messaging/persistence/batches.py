"""Reading the next batches of a queue, and counting those that are due."""

from collections.abc import Iterator
from math import inf
from typing import Final

from headrace.domain.records import JobSpec
from headrace.messaging.persistence.queues import QueueRepository
from headrace.messaging.policy.batching import (
    BATCH_BYTES,
    CHUNK_SIZE,
    PENDING_STAGES,
    MessageRange,
    PackedBatch,
    Stage,
    pack_batches,
)
from headrace.messaging.policy.delivery import MAX_BATCH_SIZE, DeliverySettings, get_declared_queues

# With `BATCH_BYTES`, this bounds how much of a queue one admission cycle reads.
MAX_MESSAGES: Final = 3 * MAX_BATCH_SIZE


class NextBatches:
    """Up to `max_batches` batches, full or partial, packed from the due messages in `stage`."""

    def __init__(
        self,
        queues: QueueRepository,
        name: str,
        stage: Stage,
        delivery: DeliverySettings,
        max_batches: int,
    ) -> None:
        self.scanned_ranges: list[MessageRange] = []
        self.next_at = inf  # The first delayed range's `due_at`, if the scan reached one.
        self._now = queues.tx.now
        size = delivery.max_batch_size
        self._max_per_cycle = MAX_MESSAGES // size
        max_batches = min(max_batches, self._max_per_cycle + 1)
        message_ranges = queues.scan_ranges(name, stage, max_batches * size // CHUNK_SIZE + 2)
        # Isolated messages have already waited for `max_batch_timeout` once.
        timeout = 0 if stage is Stage.ISOLATED else delivery.max_batch_timeout
        self.batches: list[PackedBatch] = pack_batches(
            self._scan_due_ranges(message_ranges), size, timeout, max_batches
        )

    def _scan_due_ranges(self, message_ranges: Iterator[MessageRange]) -> Iterator[MessageRange]:
        for message_range in message_ranges:
            if message_range.due_at > self._now:
                self.next_at = message_range.due_at
                return
            self.scanned_ranges.append(message_range)
            yield message_range

    def count_due(self, ignore_timeout: bool = False) -> int:
        """Return how many batches should start now. `ignore_timeout` includes partial ones."""
        count = size = 0
        for batch in self.batches[: self._max_per_cycle]:
            size += batch.byte_count
            if (batch.due_at > self._now and not ignore_timeout) or (count and size > BATCH_BYTES):
                break
            count += 1
        return count

    @property
    def next_due_at(self) -> float:
        """When the next batch becomes due if no message arrives."""
        timeouts = [batch.due_at for batch in self.batches if batch.due_at > self._now]
        return min([self.next_at, *timeouts])


def estimate_earliest_due(
    queues: QueueRepository, name: str, stage: Stage, delivery: DeliverySettings
) -> float:
    """Return a lower bound on when a batch in `stage` is due, from the queue's record alone.

    Without it, a large batch that fills slowly would be read again for each new message.
    """
    record = queues[name]
    if record.counts[stage] <= 0:
        return inf
    is_full = record.counts[stage] >= delivery.max_batch_size or record.backlog_bytes > BATCH_BYTES
    waits_for_timeout = not is_full and stage is Stage.WAITING and not record.capped_count
    head_due_at = (record.min_positions[stage][0] - 1) / 1e6
    return head_due_at + (delivery.max_batch_timeout if waits_for_timeout else 0)


def count_due_batches(
    queues: QueueRepository, name: str, delivery: DeliverySettings, max_batches: int
) -> int:
    """Return how many batches should start now, counting up to `max_batches`."""
    count = 0
    for stage in PENDING_STAGES:
        if (
            count < max_batches
            and estimate_earliest_due(queues, name, stage, delivery) <= queues.tx.now
        ):
            count += NextBatches(queues, name, stage, delivery, max_batches - count).count_due()
    return count


def list_due_invocations(queues: QueueRepository) -> Iterator[tuple[JobSpec, int]]:
    """Yield each consumer's spec, with how many more invocations could start than have jobs."""
    declared = {name for manifest in queues.manifests for name in get_declared_queues(manifest)}
    queues.load_records(declared)
    for name in declared:
        if (record := queues[name]).backlog > 0 and (spec := queues.get_consumer_spec(name)):
            delivery = queues.resolve_settings(name)
            ceiling = min(record.autoscaler.ceiling, delivery.effective_max_concurrency)
            capacity = ceiling - len(record.running)
            pending_count = sum(map(len, record.pending_invocations.values()))
            yield spec, max(count_due_batches(queues, name, delivery, capacity) - pending_count, 0)
