"""Message state changes under the admission lock, shared by consumers, pulls and operators."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from headrace.domain.records import Partition, State
from headrace.domain.units import format_duration
from headrace.engine.repositories.job_state import JobRow
from headrace.messaging.persistence import ranges
from headrace.messaging.persistence.queues import QueueRecord, QueueRepository
from headrace.messaging.policy import dispositions
from headrace.messaging.policy.batching import Decision, MessageRange, Stage
from headrace.messaging.policy.dead_letters import list_dead_letter_chain
from headrace.messaging.policy.delivery import DeliverySettings

if TYPE_CHECKING:
    from headrace.engine.transaction import AdmissionTransaction

RANGES_PER_TRANSACTION: Final = 1_000  # For purges, redrives and expiry.
SEND_LOG_PAGE_SIZE: Final = 5_000

# Delete the visible rows instead of keeping a watermark, because a lower id may commit later.
DRAIN_SEND_LOG: Final = f"""
DELETE FROM headrace_send_log WHERE id <= (
    SELECT max(id) FROM (SELECT id FROM headrace_send_log ORDER BY id LIMIT {SEND_LOG_PAGE_SIZE}) a)
RETURNING queue, due, id, messages, size
"""


class LockedQueueRepository(QueueRepository):
    """The repository for the holder of the admission lock, which alone may change queues."""

    def __init__(self, transaction: AdmissionTransaction) -> None:
        super().__init__(transaction.limits)
        self.transaction = transaction
        self.discarded: list[JobRow] = []  # Invocations whose jobs are to be deleted.
        self._jitter = random.random()

    def drain_send_log(self) -> bool:
        """Move send log rows into the queues' counts. Return whether more may remain."""
        self.apply_send_log(rows := self.tx.fetch_rows(DRAIN_SEND_LOG))
        return len(rows) == SEND_LOG_PAGE_SIZE

    def save_changes(self) -> None:
        for record in self.records.values():
            if record.limited_leases:
                self._release_ended_leases(record)
        super().save_changes()

    def _release_ended_leases(self, record: QueueRecord) -> None:
        """Release the limits of each pulled batch that has no leased message left."""
        for holder_id, lease in list(record.limited_leases.items()):
            if not lease.message_count:
                del record.limited_leases[holder_id]
                for key in lease.limit_keys:
                    self.limits.get_record(key).leases.pop(holder_id, None)
                self.transaction.wakeups.request_recheck(lease.limit_keys)

    def replace_slices(
        self, name: str, originals: Sequence[MessageRange], slices: Iterable[MessageRange]
    ) -> None:
        """Replace parts of `originals` with the changed `slices`, and keep the other parts."""
        slices_by_id = {message_range.first_id: message_range for message_range in slices}
        starts = sorted(slices_by_id)
        for message_range in originals:
            low = bisect_left(starts, message_range.first_id)
            contained_ids = starts[low : bisect_right(starts, message_range.last_id)]
            if not contained_ids:
                continue
            self.remove_range(name, message_range)
            offset = 0
            for start in contained_ids:
                if gap := message_range.slice_messages(offset, start - message_range.first_id):
                    self.put_range(name, gap)
                self.put_range(name, slices_by_id[start])
                offset = start - message_range.first_id + len(slices_by_id[start])
            if remainder := message_range.slice_messages(offset):
                self.put_range(name, remainder)

    def apply_decision(
        self,
        name: str,
        message_range: MessageRange,
        decision: Decision,
        delivery: DeliverySettings,
        failed_batch_size: int = 0,
    ) -> None:
        """Apply `decision` to a delivered range that `remove_range` has removed."""
        record, now = self[name], self.tx.now
        if decision.action == "release":
            self.put_range(name, dispositions.release_range(message_range, decision.delay, now))
            return
        if decision.action == "ack":
            record.acked += len(message_range)
        else:
            message_range = dispositions.retry_range(
                message_range, decision, delivery, now, self._jitter, failed_batch_size
            )
            if message_range.stage is Stage.FAILED and delivery.dead_letter_queue:
                self._dead_letter_range(name, message_range, delivery.dead_letter_queue)
            else:
                self.put_range(name, message_range)
            if message_range.stage is not Stage.FAILED:
                return
        record.flow.record_messages(now, left=len(message_range))

    def _dead_letter_range(self, name: str, message_range: MessageRange, target: str) -> None:
        """Move a removed range from `name` to `target`, or keep it as failed if that is a cycle.

        No single change may create a cycle, but new code and older overrides together can.
        """
        if name in list_dead_letter_chain(name, self.get_dead_letter_queue):
            self.put_range(name, replace(message_range, stage=Stage.FAILED, due_at=self.tx.now))
        else:
            self.move_range(target, message_range, message_range.source_queue or name)

    def move_range(self, name: str, message_range: MessageRange, source_queue: str | None) -> None:
        """Put a removed range in the queue `name`, with its attempts reset."""
        self.put_range(name, dispositions.reset_range(message_range, self.tx.now, source_queue))
        self[name].sent += len(message_range)
        self[name].flow.record_messages(self.tx.now, entered=len(message_range))
        self.transaction.wakeups.request_notification(urgent=True)

    def expire_ranges(self, name: str, delivery: DeliverySettings) -> bool:
        """Expire leases, and messages past `retention`. Return whether more may remain."""
        now = self.tx.now
        leases = self.scan_ranges(name, Stage.LEASED, 16)
        leased = takewhile(lambda lease: lease.due_at <= now, leases)
        expired = list(islice(leased, RANGES_PER_TRANSACTION))
        for message_range in expired:
            self.remove_range(name, message_range)
            retry = Decision("retry", 0, "It was pulled, and not acknowledged within its lease.")
            self.apply_decision(name, message_range, retry, delivery)
        return self._expire_messages(name, delivery) or len(expired) == RANGES_PER_TRANSACTION

    def _expire_messages(self, name: str, delivery: DeliverySettings) -> bool:
        if delivery.retention is None:
            return False
        self.flush_ranges()
        start, until = self[name].min_enqueued_at, self.tx.now - delivery.retention
        expired = ranges.load_oldest(
            self.tx, name, start, until, Stage.ISOLATED, RANGES_PER_TRANSACTION
        )
        error = f'It expired after {format_duration(delivery.retention)} in the queue "{name}".'
        for message_range in expired:
            self.remove_range(name, message_range)
            self[name].expired += len(message_range)
            if target := delivery.dead_letter_queue:
                self._dead_letter_range(name, replace(message_range, error=error), target)
        if expired:
            self.cancel_pending(name)
        return len(expired) == RANGES_PER_TRANSACTION

    def cancel_pending(self, name: str, keep: int = 0) -> None:
        """Cancel the pending invocations after the first `keep`, as their batches may be gone."""
        pending, cancelled_ids = self[name].pending_invocations, []
        for stage, job_ids in list(pending.items()):
            cancelled_ids += job_ids[keep:]
            del job_ids[keep:]
            keep -= len(job_ids)
            if not job_ids:
                del pending[stage]
        self.transaction.jobs.dequeue(jobs := self.transaction.jobs.load_unfinished(cancelled_ids))
        for job in jobs:
            self.discard_job(job.id, job.spec.partition)

    def discard_job(self, job_id: int, partition: Partition, state: State = State.WAITING) -> None:
        """Mark an invocation's job for deletion at the next flush."""
        self.discarded.append(
            JobRow(job_id, partition.kind, partition.queue, partition.task, None, None, state)
        )
