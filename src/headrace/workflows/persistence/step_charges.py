"""Charging a run for the detached jobs and runs that one of its steps enqueues."""

from collections.abc import Sequence

from headrace.database.transaction import EnqueueResult
from headrace.domain.errors import Cancelled
from headrace.domain.records import NewJob
from headrace.engine.enqueue import enqueue_jobs
from headrace.engine.transaction import AdmissionTransaction
from headrace.workflows.persistence.budget_accounting import compute_cost
from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.persistence.inheritance import apply_inheritance


def charge_jobs(
    transaction: AdmissionTransaction,
    step_id: int,
    attempt: int,
    run_id: int,
    jobs: Sequence[NewJob],
) -> None:
    """Charge the run for `jobs` and assign them to it. Raise `Cancelled` if `attempt` is stale."""
    coordinator = RunCoordinator.for_transaction(transaction)
    rows = transaction.jobs.load_rows([step_id])
    if not rows or rows[0].run_id != run_id:
        return  # The step belongs to another database.
    current = [
        job for job in transaction.jobs.load_unfinished([step_id]) if job.attempts + 1 == attempt
    ]
    stopping = transaction.supervisors.global_state.stopping
    record = coordinator.repository.find_record(run_id)
    if (
        not current
        or step_id not in transaction.supervisors.get_running_jobs()
        or step_id in stopping
        or record is None
    ):
        raise Cancelled(f"This attempt of job {step_id} has been stopped, so it may start no work.")
    if jobs:
        subject = f'work that job {step_id} makes for "{jobs[0].spec.partition.task}"'
        coordinator.accounting.validate_meters(record, jobs)
        coordinator.accounting.charge_shared(record, compute_cost(jobs), subject)
        coordinator.accounting.mark_budgeted(record, jobs)
        apply_inheritance(record, jobs, None)
    for job in jobs:
        job.run_id = run_id


def charge_and_enqueue(
    transaction: AdmissionTransaction,
    step_id: int,
    attempt: int,
    run_id: int,
    jobs: Sequence[NewJob],
) -> list[EnqueueResult]:
    """Charge and enqueue in one transaction. On PostgreSQL, `jobs` must have no unique key."""
    charge_jobs(transaction, step_id, attempt, run_id, jobs)
    stored = enqueue_jobs(transaction.tx, jobs)
    refund_jobs(transaction, run_id, select_unstored(jobs, stored))
    return stored


def select_unstored(jobs: Sequence[NewJob], stored: Sequence[EnqueueResult]) -> list[NewJob]:
    """Return the `jobs` that a unique key deduplicated."""
    return [job for job, (_, created) in zip(jobs, stored, strict=True) if not created]


def refund_jobs(transaction: AdmissionTransaction, run_id: int, jobs: Sequence[NewJob]) -> None:
    """Refund the charge for `jobs`, which were not stored."""
    coordinator = RunCoordinator.for_transaction(transaction)
    if jobs and (record := coordinator.repository.find_record(run_id)):
        coordinator.accounting.refund_usage(record, compute_cost(job for job in jobs if job.run_id))
