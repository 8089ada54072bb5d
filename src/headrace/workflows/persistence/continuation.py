"""Lets a worker activate a run on its step's result before that result is stored.

One cycle then records the step and the activation's progress, and claims the next step. The
activation's input is predicted, which is safe because a body has no side effects: the cycle accepts
the progress only if the stored run turns out to equal the prediction.
"""

import time
from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from headrace.domain.records import (
    ExitReason,
    JobTransition,
    Partition,
    StoredJob,
)
from headrace.engine import outcomes
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.state import Block, check_limits
from headrace.serialization.rows import to_json
from headrace.workflows.persistence.repository import RunRepository
from headrace.workflows.policy.journal import CallKind, JournalEntry, RunRecord
from headrace.workflows.policy.results import AwaitedStep, decode_predicted_progress

# Seconds that a run's last activation may have taken, including its wait for the body thread. A
# continuation delays its step's outcome, and if the step has limits, it holds them meanwhile.
MAX_ACTIVATION_DURATION: Final = 0.1
MAX_LIMITED_ACTIVATION_DURATION: Final = 0.02
# A wrong prediction raises the run's epoch, which costs a full replay. This bounds their number.
MAX_EPOCH: Final = 3


class Continuations:
    """Offers continuations with the steps that a cycle claims, and confirms those that ran."""

    def __init__(self, transaction: AdmissionTransaction, repository: RunRepository) -> None:
        self._transaction, self._repository = transaction, repository
        # The jobs and durations of those recorded in this cycle, by run id.
        self._short_activations: dict[int, tuple[StoredJob, float]] = {}
        self._has_caps_by_partition: dict[Partition, bool] = {}
        self._unconfirmed: list[JobTransition] = []  # Of steps whose continuation was started.

    def record_activation(self, transition: JobTransition) -> None:
        job, outcome = transition.job, transition.outcome
        if outcome and outcome.wall_seconds < MAX_ACTIVATION_DURATION:
            self._short_activations[job.id] = (job, outcome.wall_seconds)

    def record_step_attempt(self, record: RunRecord, transition: JobTransition) -> None:
        outcome = transition.outcome
        assert outcome is not None
        if outcome.continuation:
            self._unconfirmed.append(transition)
        elif outcome.supervisor_lost and outcome.exit_reason is ExitReason.CRASHED:
            # An in-process worker outlives its lease, and may cache a body that saw a lost result.
            self._discard_cached_bodies(record)

    def attach_to_steps(self, jobs: Sequence[StoredJob]) -> None:
        """Give a continuation to each claimed step that is all that its run is waiting for."""
        if not (steps := [job for job in jobs if job.run_id in self._short_activations]):
            return
        supervisors = self._transaction.supervisors
        manifest = supervisors.records[self._transaction.supervisor_id].manifest
        router, clock_offset = supervisors.build_router(), self._transaction.now - time.monotonic()
        eligible_partitions = {
            partition
            for partition in {run.spec.partition for run, _ in self._short_activations.values()}
            if router.can_run(manifest, partition.queue, partition.runnable_key, partition.code)
            and self._is_unlimited(partition)
        }
        for step in steps:
            run, duration = self._short_activations[step.run_id or 0]
            if duration > MAX_LIMITED_ACTIVATION_DURATION and self._has_caps(step.spec.partition):
                continue
            record, partition = self._repository.records.get(run.id), run.spec.partition
            entry = self._repository.entries.get((run.id, step.step or 0))
            if (
                partition in eligible_partitions
                and record
                and entry
                and _awaits_only(record, entry)
            ):
                args = to_json(AwaitedStep(record, entry, step.spec.cost, clock_offset))
                # An activation that suspends its run is not stored as an attempt.
                step.continuation = replace(run, args=args, attempts=run.attempts - 1)

    def confirm_predictions(self) -> None:
        """Record each correctly predicted activation. Call it once the steps are journaled."""
        if not (steps := self._unconfirmed):
            return
        self._unconfirmed, attempts = [], []
        partitions = {job.spec.partition for step in steps if (job := step.job.continuation)}
        unlimited_partitions = set(filter(self._is_unlimited, partitions))
        for step in steps:
            if record := self._repository.records.get(step.job.run_id or 0):
                if attempt := self._resume_run(record, step, unlimited_partitions):
                    attempts.append(attempt)
                else:
                    self._discard_cached_bodies(record)
        if attempts:
            clock_offset = self._transaction.now - time.monotonic()
            outcomes.record_outcomes(self._transaction, attempts, clock_offset)

    def _resume_run(
        self, record: RunRecord, step: JobTransition, unlimited_partitions: set[Partition]
    ) -> outcomes.EndedAttempt | None:
        """If the continuation of `step` saw what is stored, return it as the run's activation."""
        assert step.outcome is not None
        job, outcome = step.job.continuation, step.outcome.continuation
        if not (job and outcome and outcome.result and job.spec.partition in unlimited_partitions):
            return None
        predicted = decode_predicted_progress(outcome.result)
        # A body sees a buffered signal only as the result of a later `wait_for`.
        predicted.record.buffered_signal_count = record.buffered_signal_count
        entry = self._repository.entries[record.id, step.job.step or 0]
        if (record, entry.spent, entry.problem) != (predicted.record, predicted.record.spent, None):
            return None
        entry.ended_at, record.suspended_partition = predicted.ended_at, None
        self._repository.mark_dirty(record, entry)
        return job, replace(outcome, id=job.id, result=bytes(predicted.progress).decode())

    def _has_caps(self, partition: Partition) -> bool:
        if (has_caps := self._has_caps_by_partition.get(partition)) is None:
            limits = self._transaction.limits.get_partition_limits(partition)
            has_caps = self._has_caps_by_partition[partition] = any(limit.caps for limit in limits)
        return has_caps

    def _is_unlimited(self, partition: Partition) -> bool:
        """Return whether an activation in `partition` would be admitted, and hold no capacity."""
        limits = self._transaction.limits.get_partition_limits(partition)
        return not self._has_caps(partition) and not isinstance(
            check_limits(limits, 0, partition.priority, {}, 1, self._transaction.now), Block
        )

    def _discard_cached_bodies(self, record: RunRecord) -> None:
        record.epoch += 1
        self._repository.mark_dirty(record)


def _awaits_only(record: RunRecord, entry: JournalEntry) -> bool:
    """Return whether only the result of the step `entry` can wake the run."""
    return (
        entry.kind is CallKind.STEP
        and entry.is_open
        and record.open_call_count == 1
        and record.suspended_partition is not None
        and record.epoch < MAX_EPOCH
        and not (record.timers or record.stopping_job_ids or record.machine_state)
    )
