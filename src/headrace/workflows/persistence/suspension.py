"""Scheduling a run's job between activations: ready, delayed until a timer, or suspended."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Final

from headrace.domain.records import JobSpec, Partition, StoredJob
from headrace.engine import enqueue
from headrace.engine.transaction import AdmissionTransaction
from headrace.workflows.persistence.repository import RunRepository
from headrace.workflows.policy.journal import RunRecord

ARGS_SIZE: Final = len("{}")  # A run's job stores no arguments.


def schedule_runs(
    transaction: AdmissionTransaction,
    repository: RunRepository,
    ids: Collection[int],
    deactivated: Mapping[int, StoredJob],
    forced_ids: Collection[int],
    rerouted_ids: Collection[int],
) -> bool:
    """Make ready, delay or suspend the job of each run in `ids`. Return whether any job moved.

    `deactivated` has the jobs whose activation has just ended. Runs in `forced_ids` become ready
    even with no new result, and those in `rerouted_ids` do so with their job's new spec.
    """
    if not ids:
        return False
    ready, requeued, delayed_ids = [], [], []
    for id in sorted(ids):
        record, job = repository.records.get(id), deactivated.get(id)
        if record is None or record.ended:
            continue
        wake_at = record.wake_at
        is_due = (
            id in forced_ids
            or _needs_activation(record)
            or (wake_at is not None and wake_at <= transaction.now)
        )
        if job is None:
            if not is_due or record.suspended_partition is None:
                continue
            if record.is_delayed:
                delayed_ids.append(id)
            else:
                ready.append((id, _build_spec(record.suspended_partition), ARGS_SIZE, True))
            record.suspended_partition, record.is_delayed = None, False
        elif job.crash_count or id in rerouted_ids:
            # Reset after a successful activation, or unrelated crashes would add up in a long run.
            job.crash_count, job.spec = 0, job.spec.replace_partition(isolated=False)
            requeued.append(job)
        elif is_due:
            ready.append((id, job.spec, ARGS_SIZE, True))
        else:
            record.suspended_partition, record.is_delayed = job.spec.partition, wake_at is not None
            if record.is_delayed:
                job.due_at = wake_at
                requeued.append(job)
        repository.mark_dirty(record)
    for job in transaction.jobs.load_unfinished(delayed_ids):
        # A job whose delay has expired is already in its partition.
        if job.due_at is not None:
            job.due_at = None
            requeued.append(job)
    transaction.jobs.requeue(requeued)
    if ready:
        enqueue.add_to_partitions(transaction.tx, ready)
        transaction.wakeups.request_notification()
    return bool(ready or requeued)


@lru_cache(maxsize=1024)
def _build_spec(partition: Partition) -> JobSpec:
    return JobSpec(partition, {})


def _needs_activation(record: RunRecord) -> bool:
    """Return whether the run has an unseen result, a pending retry, or an action to start."""
    action_due = record.machine_state is not None and record.machine_state.action_due
    return not record.is_restoring and (
        bool(record.unseen_results)
        or record.resuming
        or (action_due and not record.stopping_job_ids)
    )
