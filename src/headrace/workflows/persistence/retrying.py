"""Resuming a run after a failure, when either the run or one of its jobs is retried.

No body requests a detached job again, so a retry has to find those itself.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from headrace.database.transaction import Transaction
from headrace.domain.errors import BudgetExceeded, InvalidState
from headrace.domain.records import State, StoredJob
from headrace.engine.repositories import timers
from headrace.engine.repositories.job_state import STATE_CODES
from headrace.engine.repositories.jobs import load_results
from headrace.serialization.rows import to_json
from headrace.workflows.persistence.budget_accounting import compute_cost, is_cleanup
from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.persistence.repository import load_descendants
from headrace.workflows.persistence.rewinding import Rewind, find_retry_refusal
from headrace.workflows.policy.job_kind import is_run
from headrace.workflows.policy.journal import (
    CallKind,
    JournalEntry,
    RunRecord,
    select_failed_entries,
)


def change_budgets(
    coordinator: RunCoordinator, record: RunRecord, overrides: Mapping[str, Any]
) -> None:
    """Apply `overrides`, keeping the old budgets for the positions that a replay revisits."""
    budgets = record.budgets.apply_retry_overrides(overrides, str(record))
    if budgets != record.budgets:
        record.budget_history.append((record.retry_position, record.budgets))
        record.budgets = budgets
        record.epoch += 1  # Fence an activation that is running with the old budgets.
        coordinator.repository.mark_dirty(record)


def find_refused_detached_jobs(tx: Transaction, run_id: int) -> list[int]:
    """Return the detached jobs that this run's budgets refused.

    Only a retry of this run can raise those budgets, even if the run itself has succeeded.
    """
    all_descendants = load_descendants(tx, [run_id])
    failed = [
        descendant.id
        for descendant in all_descendants
        if descendant.state == STATE_CODES[State.FAILED] and not descendant.step
    ]
    return [
        id
        for id, job_result in load_results(tx, failed).items()
        if job_result.failure and job_result.failure.budget_run_id == str(run_id)
    ]


def charge_retries(coordinator: RunCoordinator, jobs: Sequence[StoredJob]) -> list[StoredJob]:
    """Prepay each job's next attempt, and return the jobs whose runs could pay.

    One exhausted budget must not block a bulk retry, so this raises only for a single job.
    """
    run_ids = [job.id for job in jobs if is_run(job.spec.partition.kind)]
    coordinator.repository.load_rows([*run_ids, *[job.run_id for job in jobs if job.run_id]])
    paid = []
    for job in jobs:
        record = coordinator.repository.records.get(job.run_id or 0)
        if refusal := find_retry_refusal(coordinator, job.id, job.run_id, job.step):
            if len(jobs) == 1 and job.id not in coordinator.calls.prepaid_job_ids:
                raise InvalidState(refusal.message)
            continue
        if record and is_cleanup(job):
            coordinator.accounting.add_shared_usage(record, compute_cost([job]))
        elif (
            record
            and not is_run(job.spec.partition.kind)
            and job.id not in coordinator.calls.prepaid_job_ids
        ):
            try:
                coordinator.accounting.charge_shared(
                    record, compute_cost([job]), f"retry of job {job.id}"
                )
            except BudgetExceeded:
                if len(jobs) == 1:
                    raise
                continue
        paid.append(job)
    return paid


def record_retries(coordinator: RunCoordinator, jobs: Sequence[StoredJob]) -> None:
    """Update the runs among `jobs`, and the runs that own them, now that `jobs` wait again."""
    repository = coordinator.repository
    runs = [job.id for job in jobs if is_run(job.spec.partition.kind)]
    by_run: dict[int, list[StoredJob]] = defaultdict(list)
    for job in jobs:
        if job.run_id and job.id not in coordinator.calls.prepaid_job_ids:
            by_run[job.run_id].append(job)
    repository.load_rows([*runs, *by_run])
    for id in runs:
        _resume_run(coordinator, repository.records[id])
    for id, owned in by_run.items():
        if record := repository.records.get(id):
            _reopen_calls(coordinator, record, owned)


def resume_jobs(coordinator: RunCoordinator, ids: Sequence[int]) -> int:
    """Retry the jobs `ids`, withdrawing any pending stop request. Return how many continue."""
    transaction, repository = coordinator.transaction, coordinator.repository
    stopping = transaction.supervisors.global_state.stopping
    runs = [row for row in transaction.jobs.load_rows(ids) if is_run(row.kind)] if ids else []
    repository.load_rows(row.id for row in runs)
    refused_ids = {r.id for r in runs if find_retry_refusal(coordinator, r.id, r.run_id, r.step)}
    ids = [id for id in ids if id not in refused_ids]
    still_running = transaction.jobs.load_unfinished(
        {id for id in ids if stopping.get(id) is False}
    )
    for job in still_running:
        del stopping[job.id]
    for job in still_running:
        if (owner := repository.find_record(job.run_id or 0)) and job.id in owner.stopping_job_ids:
            owner.stopping_job_ids.remove(job.id)
            repository.mark_dirty(owner)
        if is_run(job.spec.partition.kind):
            _resume_run(coordinator, repository.get_record(job.id))
    try:
        return len(still_running) + (len(transaction.jobs.retry(ids)) if ids else 0)
    except BudgetExceeded:  # A job that a budget still refuses stays failed.
        return len(still_running)


def _resume_run(coordinator: RunCoordinator, record: RunRecord) -> None:
    """Rewind the run to before its failure, void the failed calls, and retry its detached jobs."""
    rewind = Rewind(coordinator, record)
    rewind.apply_changes()
    retry_position = rewind.position
    results = coordinator.repository.load_results_after(record, retry_position)
    record.unseen_results = {entry.number: entry.position or 0 for entry in results}
    for entry in select_failed_entries(record, results):
        coordinator.journal.void_entry(record, entry)
    record.budget_history = [
        (min(until, retry_position), budgets) for until, budgets in record.budget_history
    ]
    record.seen_position = retry_position
    record.problem_position = None
    record.problem = None
    record.consecutive_refusals = 0
    if record.timeout is not None:
        record.timeout_at = coordinator.transaction.now + record.timeout
        timers.set_deadlines(coordinator.transaction.tx, [(record.id, record.timeout_at)])
    record.ended, record.resuming = False, True
    coordinator.reconciler.cascaded_run_ids.discard(record.id)
    coordinator.journal.post_result(record, CallKind.RETRY, "", to_json(asdict(record.budgets)))
    detached_ids, record.cancelled_detached_ids = record.cancelled_detached_ids, []
    resume_jobs(coordinator, detached_ids)


def load_failed_entries(coordinator: RunCoordinator, record: RunRecord) -> list[JournalEntry]:
    """Return the failed calls that a retry would make again."""
    results = coordinator.repository.load_results_after(record, record.retry_position)
    return select_failed_entries(record, results)


def _reopen_calls(
    coordinator: RunCoordinator, record: RunRecord, jobs: Sequence[StoredJob]
) -> None:
    """Reopen the calls that failed because of `jobs`, and resume the run if it had ended."""
    repository, calls, journal = coordinator.repository, coordinator.calls, coordinator.journal
    counts = Counter(job.step for job in jobs if job.step and job.step >= record.first_call_number)
    repository.load_rows((), [(record.id, number) for number in counts])
    for number, count in counts.items():
        if (entry := repository.entries[record.id, number]).is_open:
            entry.pending += count
            repository.mark_dirty(record, entry)
    if record.ended and not record.problem:
        return
    ids = {job.id for job in jobs}
    failed_entries = load_failed_entries(coordinator, record)
    if not (entries := [entry for entry in failed_entries if not ids.isdisjoint(entry.job_ids)]):
        return  # The body has handled that failure, so no call awaits the retried job.
    record.epoch += 1
    # Reopen them now. The body might find that the job has failed again, and retry it twice.
    for entry in entries:
        journal.void_entry(record, entry)
        journal.reopen_entry(record, entry)
    for entry in entries:
        calls.retry_call(record, entry)
    if record.ended:
        coordinator.transaction.jobs.retry([record.id])
