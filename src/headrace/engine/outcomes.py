"""The first phase of an admission cycle: release claims, and record the attempts that ended."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Final

from msgspec.structs import replace

from headrace.domain.failure import ErrorCode
from headrace.domain.limit_key import make_group_key
from headrace.domain.records import ExitReason, JobSpec, Meters, Outcome, State, StoredJob
from headrace.engine.hooks import AttemptHook
from headrace.engine.repositories.supervisors import SupervisorRecord
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.admission.routing import add_rejection
from headrace.policy.limits import feedback
from headrace.policy.limits.claims import ClaimUpdate, update_claims
from headrace.policy.limits.reported import CapacityReport
from headrace.policy.retries import decide_transition

# Characters of results in one cycle. PostgreSQL rejects a statement of over 1 GB.
MAX_RESULTS: Final = 8 << 20

type EndedAttempt = tuple[StoredJob, Outcome]


def count_recordable(attempts: Sequence[EndedAttempt]) -> int:
    """Return how many leading `attempts` one cycle records: up to the one that fills it."""
    sizes = [
        len(outcome.result or "")
        + len((outcome.continuation and outcome.continuation.result) or "")
        for _, outcome in attempts
    ]
    if sum(sizes) <= MAX_RESULTS:
        return len(attempts)
    return bisect_right(list(accumulate(sizes)), MAX_RESULTS) + 1


def release_claims(
    supervisor: SupervisorRecord,
    attempts: Sequence[EndedAttempt],
    now: float,
    started_ids: Collection[int] = (),
    charges: Mapping[int, Meters] | None = None,
) -> ClaimUpdate:
    """Remove the jobs of the ended `attempts` from the claims of `supervisor`.

    Call it before any limit is read, because a `Limit` caches the usage that it sums from claims.
    """
    outcomes = {job.id: outcome for job, outcome in attempts}
    update = update_claims(supervisor.claims, outcomes, started_ids, charges or {}, now)
    supervisor.replace_claims(update.claims)
    return update


def update_limits(transaction: AdmissionTransaction, update: ClaimUpdate) -> None:
    """Apply `update` to the rate windows, and request a recheck of the limits that it released."""
    limits = transaction.limits
    if partitions := [p for p, _ in update.rate_usage] + [p for p, _, _ in update.refunds]:
        limits.load_records(key for partition in partitions for key in partition.limit_keys)
    for partition, usage in update.rate_usage:
        for key in partition.limit_keys:
            limits[key].record_usage(usage, transaction.now)
    for partition, unused, recorded_at in update.refunds:
        for key in partition.limit_keys:
            limits[key].refund_usage(unused, recorded_at, transaction.now)
    if update.feedback:
        limits.load_records(update.feedback)
        for key, attempts in update.feedback.items():
            feedback.record_outcomes(limits[key], attempts, transaction.now)
    if update.released_limits:
        transaction.wakeups.request_recheck(update.released_limits)


def record_capacity_reports(
    transaction: AdmissionTransaction, reports: Sequence[CapacityReport]
) -> None:
    """Apply `reports` after the starts and charges that they may include, so none counts twice."""
    keys = [make_group_key(report.group) for report in reports]
    transaction.limits.load_records(keys)
    for key, report in zip(keys, reports, strict=True):
        if feedback.record_report(transaction.limits[key], report, transaction.now):
            transaction.wakeups.request_recheck([key])


def record_outcomes(
    transaction: AdmissionTransaction, attempts: Sequence[EndedAttempt], clock_offset: float
) -> None:
    """Decide and store the next state of the job of each attempt.

    `clock_offset` converts the supervisor's monotonic clock to the database's clock.
    """
    now, stopping = transaction.now, transaction.supervisors.global_state.stopping
    transitions, ids_to_delete = [], []
    for job, outcome in attempts:
        if outcome.failure and outcome.failure.code is ErrorCode.INCOMPATIBLE_CODE:
            job, outcome = _reroute_job(transaction, job, outcome)
        started_at = outcome.started_monotonic + clock_offset if outcome.started_monotonic else None
        # The job is copied because the transaction may fail and be retried with the same request.
        transition = decide_transition(replace(job), outcome, started_at, now)
        if outcome.exit_reason is ExitReason.THROTTLED and outcome.group:
            record = transaction.limits.get_record(make_group_key(outcome.group))
            record.throttled_until = max(record.throttled_until, now + (outcome.retry_after or 0))
            if any(outcome.group in entry for entry in job.spec.partition.alternatives):
                transition.job.due_at = None  # Another member may admit it at once.
        if job.id in stopping:
            transition.state, transition.result, transition.failure = State.CANCELLED, None, None
            if stopping.pop(job.id):
                ids_to_delete.append(job.id)
        transitions.append(transition)
    for hook in transaction.hooks.select_hooks(AttemptHook):
        hook.on_attempts_ended(transitions)
    transaction.jobs.apply_transitions(transitions)
    if ids_to_delete:
        transaction.jobs.delete(transaction.jobs.load_rows(ids_to_delete))


def _reroute_job(
    transaction: AdmissionTransaction, job: StoredJob, outcome: Outcome
) -> EndedAttempt:
    """Undo an attempt that this supervisor's code could not run, unless the job's wait is over."""
    assert outcome.failure is not None
    if (spec := reject_job(transaction, job.spec, outcome.failure.message)) is None:
        return job, outcome
    return replace(job, spec=spec), Outcome(job.id, ExitReason.UNSTARTED)


def reject_job(
    transaction: AdmissionTransaction, spec: JobSpec, reason: str, may_wait: bool = True
) -> JobSpec | None:
    """Return the spec that keeps a job from this supervisor's code, or `None` if it is to fail.

    Unless it `may_wait` for a deploy, the job goes only to other code that is live already.
    """
    supervisors, partition = transaction.supervisors, spec.partition
    manifest, key = supervisors.records[transaction.supervisor_id].manifest, partition.runnable_key
    spec = add_rejection(spec, manifest.get_code(key).version, reason, transaction.now)
    if not may_wait:
        spec = spec.replace_code(wait_until=partition.code.wait_until)
    router = supervisors.build_router()
    if router.can_run(manifest, partition.queue, key, spec.partition.code):
        return None
    if partition.extra_queues:
        # Other live code may serve only one of those. It moves the job as it updates it again.
        identity = manifest.get_code(key)
        own = {identity.declaration, identity.version}.intersection(partition.code.declarations)
        return spec.replace_code(declarations=tuple(sorted(own)) or partition.code.declarations)
    return spec
