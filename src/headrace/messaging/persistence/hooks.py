"""The engine hooks that create a job for each due batch and apply its outcome to the messages.

An invocation starts as a pending job with no messages, so that admission treats it like any other
job. It gets its batch when it is claimed. The job is never retried, and is deleted when it ends.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Final

import msgspec
from msgspec.structs import replace

from headrace.database.transaction import Rows
from headrace.domain.limit_key import make_queue_key
from headrace.domain.records import ExitReason, JobTransition, NewJob, StoredJob
from headrace.engine.hooks import (
    AttemptHook,
    ClaimHook,
    CycleHook,
    FinishHook,
    FlushHook,
    LateAckHook,
    MaintenanceHook,
    ProducerHook,
)
from headrace.engine.transaction import AdmissionTransaction
from headrace.messaging.persistence import ranges, samples
from headrace.messaging.persistence.batches import (
    NextBatches,
    count_due_batches,
    estimate_earliest_due,
)
from headrace.messaging.persistence.pull import apply_acks
from headrace.messaging.persistence.send import SELECT_QUEUES
from headrace.messaging.persistence.transitions import (
    DRAIN_SEND_LOG,
    SEND_LOG_PAGE_SIZE,
    LockedQueueRepository,
)
from headrace.messaging.policy import dispositions
from headrace.messaging.policy.batching import ACK, PENDING_STAGES, MessageRange, Stage
from headrace.messaging.policy.delivery import DeliverySettings, get_declared_queues
from headrace.messaging.policy.dispositions import Decisions
from headrace.messaging.records import Lease
from headrace.policy import autoscale
from headrace.policy.limits.manifest import AppManifest
from headrace.serialization.rows import decode_spec, to_json

SELECT_MAINTAINED_QUEUES: Final = (
    "SELECT name, body FROM headrace_queues WHERE needs_maintenance = 1"
)

_decode_decisions: Final = msgspec.json.Decoder(Decisions | None).decode


def _select_invocations(transitions: Sequence[JobTransition]) -> list[JobTransition]:
    return [t for t in transitions if t.job.spec.partition.kind == "batch"]


def _encode_batch(batch: list[MessageRange], bodies: dict[int, list[str]]) -> str:
    """Build an invocation's `args`: one line of `RangeHeader`s, then one line per body."""
    headers = [(r.first_id, len(r), r.attempts + 1, r.sent_at, r.headers) for r in batch]
    return "\n".join([to_json(headers), *["\n".join(bodies[r.first_id]) for r in batch]])


class ConsumerHooks(
    CycleHook,
    ProducerHook,
    ClaimHook,
    AttemptHook,
    LateAckHook,
    FinishHook,
    MaintenanceHook,
    FlushHook,
):
    # The queues that this cycle's supervisor has a consumer for.
    _served_queues: Sequence[str] = ()
    _manifest: AppManifest | None = None
    _queries: tuple[Callable[[], Rows], Callable[[], Rows]] | None = None
    _has_pending_work = False

    def __init__(self, transaction: AdmissionTransaction) -> None:
        self.transaction = transaction

    @cached_property
    def queues(self) -> LockedQueueRepository:
        """The repository, created at first use so that other transactions pay nothing for it."""
        queues = LockedQueueRepository(self.transaction)
        queues.local_manifest = self._manifest
        if self._queries:
            queues.cache_records(self._queries[0](), self._served_queues)
            queues.apply_send_log(send_log_rows := self._queries[1]())
            if len(send_log_rows) == SEND_LOG_PAGE_SIZE:
                self.transaction.wakeups.schedule_wakeup(self.transaction.now)
        return queues

    def on_cycle_start(self, manifest: AppManifest) -> None:
        self._manifest = manifest
        declared = get_declared_queues(manifest).items()
        self._served_queues = [
            name for name, settings in declared if "spec" in settings and name in manifest.queues
        ]
        if self._served_queues:
            tx, names = self.transaction.tx, [(name,) for name in self._served_queues]
            self._queries = tx.submit_query(SELECT_QUEUES, r=names), tx.submit_query(DRAIN_SEND_LOG)

    def on_attempts_ended(self, transitions: Sequence[JobTransition]) -> None:
        if not (ended := _select_invocations(transitions)):
            return
        job_ids = [transition.job.id for transition in ended]
        ranges_by_job = defaultdict(list)
        for message_range in ranges.load_by_holder(self.transaction.tx, job_ids):
            ranges_by_job[message_range.holder_id].append(message_range)
        names = {transition.job.spec.partition.queue for transition in ended}
        deliveries = {name: self.queues.resolve_settings(name) for name in names}
        for transition in ended:
            job = transition.job
            concurrency = self.queues[job.spec.partition.queue].running.pop(job.id, 1)
            if batch := ranges_by_job[job.id]:
                self._apply_outcome(
                    transition, batch, concurrency, deliveries[job.spec.partition.queue]
                )
            transition.state = None  # The engine stores no state: the job is deleted on flush.
            self.queues.discard_job(job.id, job.spec.partition)

    def _apply_outcome(
        self,
        transition: JobTransition,
        batch: list[MessageRange],
        concurrency: int,
        delivery: DeliverySettings,
    ) -> None:
        """Apply an invocation's outcome to its `batch`, and report it to the autoscaler."""
        name, outcome = transition.job.spec.partition.queue, transition.outcome
        assert outcome is not None
        record = self.queues[name]
        default = dispositions.decide_default(outcome, isolated=batch[0].isolated)
        report = _decode_decisions(outcome.result or "null") or Decisions(outcome.acked_ids or [])
        decisions = report.others | ({} if default is ACK else dict.fromkeys(report.acked, ACK))
        batch_size, crashed = sum(map(len, batch)), dispositions.is_worker_crash(outcome)
        for message_range in batch:
            self.queues.remove_range(name, message_range)
            if crashed or outcome.exit_reason in (ExitReason.RETURNED, ExitReason.RAISED):
                message_range.isolated = crashed
            settings = delivery
            if delivery.retry_delay is None and report.delays:
                retry_delay = report.delays.get(message_range.attempts + 1)
                settings = replace(delivery, retry_delay=retry_delay)
            parts = [(default, message_range)]
            if decisions:
                keys = [decisions.get(message_id, default) for message_id in message_range.ids]
                parts = list(message_range.split_by_key(keys))
            for decision, part in parts:
                failed_batch_size = batch_size if decision is default else 0
                self.queues.apply_decision(name, part, decision, settings, failed_batch_size)
        if default.error:
            record.errors, record.last_error = record.errors + 1, default.error
        if default.action in ("ack", "retry"):
            span = min(part.first_id for part in batch), max(part.last_id for part in batch)
            is_redelivery = any(message_range.attempts for message_range in batch)
            invocation = autoscale.Invocation(
                default is not ACK, batch[0].due_at, concurrency, span, is_redelivery
            )
            record.autoscaler.record_invocation(invocation, self.transaction.now)

    def on_late_acks(self, ids_by_queue: Mapping[str, Sequence[int]]) -> None:
        for name, ids in ids_by_queue.items():
            # An acknowledgement is valid under any holder id.
            apply_acks(self.queues, name, {Lease(message_id, 0): ACK for message_id in ids})

    def on_finish(self, transitions: Sequence[JobTransition]) -> None:
        """Forget pending invocations that an operator cancelled. They held no messages."""
        for transition in _select_invocations(transitions):
            if transition.state:
                partition = transition.job.spec.partition
                self._remove_pending(partition.queue, transition.job.id)
                self.queues.discard_job(transition.job.id, partition, transition.state)

    def _remove_pending(self, name: str, job_id: int) -> Stage:
        """Remove `job_id` from the queue's pending invocations, and return its stage."""
        pending = self.queues[name].pending_invocations
        stage = Stage.ISOLATED if job_id in pending.get(Stage.ISOLATED, ()) else Stage.WAITING
        if remaining := [other for other in pending.pop(stage, ()) if other != job_id]:
            pending[stage] = remaining
        return stage

    def before_admission(self, manifest: AppManifest, exits_when_idle: bool) -> None:
        if not self._served_queues:
            return
        declared = get_declared_queues(manifest)
        for name in self._served_queues:
            self.queues[name].dead_letter_queue = declared[name].get("dead_letter_queue")
        backlogged = [name for name in self._served_queues if self.queues[name].backlog > 0]
        self.transaction.limits.load_records(map(make_queue_key, backlogged))
        for name in backlogged:
            self._create_invocations(name, declared[name]["spec"], exits_when_idle)

    def _create_invocations(self, name: str, spec: str, exits_when_idle: bool) -> None:
        """Create a pending invocation for each due batch, up to the ceiling."""
        transaction = self.transaction
        record, delivery = self.queues[name], self.queues.resolve_settings(name)
        autoscaler, now = record.autoscaler, transaction.now
        if not record.pending_invocations and self.queues.expire_ranges(name, delivery):
            self._has_pending_work = True
            transaction.wakeups.schedule_wakeup(now)
            return
        if len(record.running) >= autoscaler.ceiling < delivery.effective_max_concurrency:
            self._raise_ceiling(name, delivery)
        if autoscaler.backoff_until > now:
            transaction.wakeups.schedule_wakeup(autoscaler.backoff_until)
        allowed_count = autoscaler.get_allowed_count(now, delivery.effective_max_concurrency)
        if record.limited_leases:
            allowed_count = min(
                allowed_count, delivery.effective_max_concurrency - record.count_leases(now)
            )
        capacity = max(allowed_count - len(record.running), 0)
        self.queues.cancel_pending(name, keep=capacity if record.spec == spec else 0)
        record.spec = spec
        capacity -= sum(map(len, record.pending_invocations.values()))
        for stage in PENDING_STAGES:
            # If invocations are still pending, admission is the bottleneck, so add no more.
            if stage in record.pending_invocations:
                continue
            if not capacity and not exits_when_idle:
                break
            wake_at = estimate_earliest_due(self.queues, name, stage, delivery)
            if wake_at > now and not exits_when_idle:
                transaction.wakeups.schedule_wakeup(wake_at)
                continue
            next_batches = NextBatches(self.queues, name, stage, delivery, max(capacity, 1))
            transaction.wakeups.schedule_wakeup(next_batches.next_due_at)
            if count := min(next_batches.count_due(ignore_timeout=exits_when_idle), capacity):
                job = NewJob(decode_spec(spec), "null")
                if stage is Stage.ISOLATED:
                    job.spec = job.spec.replace_partition(isolated=True)
                record.pending_invocations[stage] = transaction.jobs.add([job] * count)
                capacity -= count
            self._has_pending_work |= bool(next_batches.batches) and not record.pending_invocations

    def _raise_ceiling(self, name: str, delivery: DeliverySettings) -> None:
        """At the ceiling, try to raise it if a batch is due, and wake up for the next ramp step."""
        autoscaler = self.queues[name].autoscaler
        if count_due_batches(self.queues, name, delivery, 1):
            autoscaler.raise_ceiling(self.transaction.now, delivery.effective_max_concurrency)
            if (wake_at := autoscaler.changed_at + autoscale.RAMP_SECONDS) > self.transaction.now:
                self.transaction.wakeups.schedule_wakeup(wake_at)

    def on_claim(self, jobs: Sequence[StoredJob]) -> None:
        claimed: dict[tuple[str, Stage], list[StoredJob]] = defaultdict(list)
        for job in jobs if self._served_queues else ():
            if job.spec.partition.kind == "batch":
                name = job.spec.partition.queue
                claimed[name, self._remove_pending(name, job.id)].append(job)
        for (name, stage), claimed_jobs in claimed.items():
            self._assign_batches(name, stage, claimed_jobs)

    def _assign_batches(self, name: str, stage: Stage, jobs: list[StoredJob]) -> None:
        """Assign the next batches to the claimed `jobs`, or empty ones if too few are due."""
        now = self.transaction.now
        record, delivery = self.queues[name], self.queues.resolve_settings(name)
        # Read one batch more than needed, to learn whether the ceiling delays any.
        next_batches = NextBatches(self.queues, name, stage, delivery, len(jobs) + 1)
        batches = [packed.message_ranges for packed in next_batches.batches[: len(jobs)]]
        parts = list(chain.from_iterable(batches))
        bodies = ranges.load_bodies(self.transaction.tx, parts)
        for index, job in enumerate(jobs):
            batch = batches[index] if index < len(batches) else []
            job.args = _encode_batch(batch, bodies)
            record.running[job.id] = len(record.running) + 1
            for part in batch:
                part.stage, part.holder_id, part.due_at = Stage.DELIVERING, job.id, now
        self.queues.replace_slices(name, next_batches.scanned_ranges, parts)
        record.peak_concurrency = max(record.peak_concurrency, len(record.running))
        has_more = len(next_batches.batches) > len(jobs) and next_batches.batches[-1].due_at <= now
        if has_more and len(record.running) >= record.autoscaler.ceiling:
            record.autoscaler.raise_ceiling(now, delivery.effective_max_concurrency)
        allowed_count = record.autoscaler.get_allowed_count(now, delivery.effective_max_concurrency)
        if allowed_count > len(record.running) and stage not in record.pending_invocations:
            self.transaction.wakeups.schedule_wakeup(now if has_more else next_batches.next_due_at)

    def run_maintenance(self) -> bool:
        """Drain the send log, expire messages and take samples. Return whether work remains."""
        fetch_records = self.transaction.tx.submit_query(SELECT_MAINTAINED_QUEUES)
        has_more = not self._queries and self.queues.drain_send_log()
        self.queues.cache_records(fetch_records())
        backlogged = [name for name, record in self.queues.records.items() if record.backlog > 0]
        self.transaction.limits.load_records(map(make_queue_key, backlogged))
        for name in backlogged:
            has_more |= self.queues.expire_ranges(name, self.queues.resolve_settings(name))
        for name, record in self.queues.records.items():
            if record.peak_concurrency:
                self.queues.advance_min_enqueued_at(name)
        samples.record_samples(self.queues)
        return has_more

    def flush_writes(self) -> bool:
        if not self._queries and "queues" not in vars(self):
            return False
        self.queues.save_changes()
        discarded, self.queues.discarded = self.queues.discarded, []
        return bool(discarded and self.transaction.jobs.delete(discarded))

    def has_pending_work(self) -> bool:
        return self._has_pending_work
