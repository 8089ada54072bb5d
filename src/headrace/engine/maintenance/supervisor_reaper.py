"""Removes lost supervisors, and recovers the jobs that they had claimed."""

from collections.abc import Iterator

from headrace.domain.failure import Failure
from headrace.domain.records import ExitReason, Outcome, add_meters, compute_max_meters
from headrace.engine.outcomes import EndedAttempt
from headrace.engine.repositories.lost_attempts import LostAttempt, insert_attempts
from headrace.engine.repositories.supervisors import SupervisorRecord
from headrace.engine.repositories.timers import SUSPENDED_DEADLINE
from headrace.engine.spend import SpendLogReader, SpendLogs
from headrace.engine.transaction import AdmissionTransaction


def reap_supervisors(
    transaction: AdmissionTransaction, read_spend_logs: SpendLogReader
) -> Iterator[tuple[SupervisorRecord, list[EndedAttempt]]]:
    """Remove each lost supervisor, and yield it with the interrupted attempts of its jobs."""
    supervisors = transaction.supervisors
    for supervisor in list(supervisors.records.values()):
        if supervisor.id != transaction.supervisor_id and supervisor.is_dead:
            attempts = _interrupt_attempts(transaction, supervisor)  # Reads the row, so is first.
            if supervisors.remove_supervisor(
                supervisor, if_expired=transaction.tx.database.uses_leases
            ):
                _count_spend(transaction, supervisor, attempts, read_spend_logs(supervisor.id))
                yield supervisor, attempts


def _interrupt_attempts(
    transaction: AdmissionTransaction, supervisor: SupervisorRecord
) -> list[EndedAttempt]:
    metadata = supervisor.metadata
    message = f"Its supervisor (pid {metadata.pid} on {metadata.host}) was lost"
    failure = Failure("WorkerLost", message)
    jobs = transaction.jobs.load_unfinished(
        job_id for claim in supervisor.claims for job_id in claim.ids
    )
    for job in jobs:
        if job.deadline == SUSPENDED_DEADLINE:  # The real one was lost, but it has passed.
            job.deadline = transaction.now
    # A job that ran in the supervisor's own process may be what ended it.
    exit_reason = ExitReason.CRASHED if metadata.in_process else ExitReason.INTERRUPTED
    return [
        (job, Outcome(job.id, exit_reason, failure=failure, supervisor_lost=True)) for job in jobs
    ]


def _count_spend(
    transaction: AdmissionTransaction,
    supervisor: SupervisorRecord,
    attempts: list[EndedAttempt],
    logs: SpendLogs,
) -> None:
    """Make each attempt cost the greatest of its reservation, reported charges and spend log.

    `logs` is empty if `supervisor` ran on another host, which may record them later.
    """
    claims = {job_id: claim for claim in supervisor.claims for job_id in claim.ids}
    lost_attempts = []
    for job, outcome in attempts:
        claim = claims[job.id]
        job.chosen_groups, cost = claim.partition.groups, dict(claim.cost)
        add_meters(cost, claim.excess_charges.get(job.id, {}))
        if account := supervisor.permit_accounts.get(job.id):
            cost = compute_max_meters(cost, account.compute_lost_cost())
        outcome.confirmed = claim.charges.get(job.id, {})
        if spend := logs.get((job.id, claim.claimed_at)):
            cost, outcome.acked_ids = compute_max_meters(cost, spend.charged), spend.acked_ids
            outcome.confirmed = compute_max_meters(outcome.confirmed, spend.charged)
        if cost != job.spec.cost:
            outcome.charged = cost
        lost_attempts.append(
            LostAttempt(job.id, claim.claimed_at, claim.partition, job.run_id, cost)
        )
    insert_attempts(transaction.tx, supervisor.id, lost_attempts)
