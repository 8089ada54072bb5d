"""Records the spend logs of a lost supervisor, before or after it is reaped.

Charges are cumulative, and only their excess over what is already counted is added. So any process
may record a log at any time, any number of times, and each charge counts once.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from headrace.domain.records import Meters, Partition, Spend, add_meters, compute_excess
from headrace.engine import outcomes
from headrace.engine.hooks import LateAckHook, LateChargeHook, RunningJobHook
from headrace.engine.repositories import lost_attempts
from headrace.engine.repositories.lost_attempts import LostAttempt
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.claims import ClaimUpdate

type SpendLogs = Mapping[tuple[int, float], Spend]  # By attempt: (job id, `claimed_at`).
type SpendLogReader = Callable[[str], SpendLogs]  # Takes a supervisor id.


def record_spend_logs(
    transaction: AdmissionTransaction, supervisor_id: str, logs: SpendLogs
) -> bool:
    """Record `logs`, except those of attempts whose outcome their supervisor stored.

    Return false if this database has no record of `supervisor_id`.
    """
    if supervisor := transaction.supervisors.records.get(supervisor_id):
        matches = [
            (claim.partition, spend)
            for claim in supervisor.claims
            for job_id in claim.ids
            if (spend := logs.get((job_id, claim.claimed_at)))
        ]
        charges = {spend.job_id: spend.charged for _, spend in matches if spend.charged}
        record_running_charges(transaction, supervisor_id, charges)
    elif (attempts := lost_attempts.load_attempts(transaction.tx, supervisor_id)) is not None:
        matches = []
        for attempt in attempts:
            if spend := logs.get((attempt.job_id, attempt.claimed_at)):
                matches.append((attempt.partition, spend))
                _record_late_charge(transaction, attempt, spend.charged)
        lost_attempts.update_attempts(transaction.tx, supervisor_id, attempts)
    else:
        return False
    _record_acks(transaction, matches)
    return True


def record_running_charges(
    transaction: AdmissionTransaction, supervisor_id: str, charges: Mapping[int, Meters]
) -> set[int]:
    """Record `charges` outside a cycle, in the supervisor's claims. Return the job ids to stop."""
    supervisor = transaction.supervisors.records[supervisor_id]
    update = outcomes.release_claims(supervisor, [], transaction.now, charges=charges)
    outcomes.update_limits(transaction, update)
    supervisor.save_changes(supervisor.serial)
    return report_charges(transaction, charges)


def report_charges(transaction: AdmissionTransaction, charges: Mapping[int, Meters]) -> set[int]:
    """Pass the `charges` of running jobs to the features, and return the job ids to stop."""
    hooks = transaction.hooks.select_hooks(RunningJobHook) if charges else ()
    return {job_id for hook in hooks for job_id in hook.on_charge(charges)}


def _record_late_charge(
    transaction: AdmissionTransaction, attempt: LostAttempt, charged: Meters
) -> None:
    """Raise `attempt.cost` to `charged`, and count the difference."""
    if excess := compute_excess(charged, attempt.cost):
        add_meters(attempt.cost, excess)
        outcomes.update_limits(transaction, ClaimUpdate(rate_usage=[(attempt.partition, excess)]))
        for hook in transaction.hooks.select_hooks(LateChargeHook):
            hook.on_late_charge(attempt, excess)


def _record_acks(
    transaction: AdmissionTransaction, matches: Sequence[tuple[Partition, Spend]]
) -> None:
    ids_by_queue: dict[str, list[int]] = defaultdict(list)
    for partition, spend in matches:
        if spend.acked_ids:
            ids_by_queue[partition.queue] += spend.acked_ids
    for hook in transaction.hooks.select_hooks(LateAckHook):
        hook.on_late_acks(ids_by_queue)
