"""The admission cycle: one transaction that records a supervisor's outcomes and claims its jobs."""

import math
import time
from collections.abc import Collection
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.domain.permits import PermitDecision, PermitReport
from headrace.domain.records import Meters, Partition, StoredJob
from headrace.engine import outcomes, redeclaration
from headrace.engine.admission import AdmissionPass
from headrace.engine.hooks import (
    ClaimHook,
    CycleHook,
    MaintenanceHook,
    PrefetchHook,
    ProducerHook,
)
from headrace.engine.maintenance.job_pruner import prune_jobs
from headrace.engine.maintenance.job_timers import expire_overdue_jobs, queue_due_jobs
from headrace.engine.maintenance.limit_pruner import prune_limits
from headrace.engine.maintenance.supervisor_reaper import reap_supervisors
from headrace.engine.permit_admission import answer_query, list_decisions
from headrace.engine.permit_reports import PermitRecorder
from headrace.engine.placement import Placement, SlotAllocator
from headrace.engine.repositories import partitions, timers
from headrace.engine.repositories.limits import LimitCache
from headrace.engine.repositories.ready_queue import ReadyQueue
from headrace.engine.repositories.supervisors import (
    SupervisorMetadata,
    SupervisorRecord,
)
from headrace.engine.repositories.wait_lists import WaitListCache
from headrace.engine.setting_changes import detect_manifest_changes
from headrace.engine.spend import SpendLogReader, report_charges
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.admission.fairness import compute_quanta
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.reported import CapacityReport

# From this many supervisors with one manifest, they share maintenance and idle polling.
MIN_PEER_GROUP_SIZE: Final = 4


class CycleRequest(Struct):
    """What a supervisor reports to a cycle, and what it asks for."""

    serial: int  # 1 more than that of the last cycle known to have changed its claims.
    metadata: SupervisorMetadata
    expected_claim_count: int = 0  # An estimate that sizes the reads. With 0, no job is claimed.
    attempts: list[outcomes.EndedAttempt] = []
    # Attempts that end while the request waits for the lock. Another thread appends to this list.
    late_attempts: list[outcomes.EndedAttempt] = []
    started_ids: set[int] = set()  # Rate-limited jobs whose start the workers have confirmed.
    charges: dict[int, Meters] = {}  # The cumulative charges of running jobs, by job id.
    capacity_reports: list[CapacityReport] = []
    permit_reports: list[PermitReport] = []
    late_permit_reports: list[PermitReport] = []  # Like `late_attempts`.
    build_spec: redeclaration.SpecBuilder | None = None
    may_reap: bool = True
    read_spend_logs: SpendLogReader = lambda supervisor_id: {}
    run_maintenance: bool = False
    # Whether it is idle, and exits if the reply's `is_drained` is true.
    exits_when_idle: bool = False
    deregister: bool = False

    @property
    def is_required(self) -> bool:
        """False if it only looks for jobs, which an equivalent supervisor could do in its place."""
        reports = (self.attempts, self.started_ids, self.charges, self.capacity_reports)
        has_reports = any(reports) or bool(self.late_permit_reports)
        return has_reports or self.exits_when_idle or not self.expected_claim_count


class CycleReply(Struct):
    serial: int
    # In the order in which their worker slots were allocated. Successors, which have none, follow.
    jobs: list[StoredJob] = []
    rate_limited_ids: set[int] = set()  # The ids in `jobs` whose start must be confirmed.
    stopping_ids: list[int] = []  # Running jobs that were cancelled, or have overdrawn a budget.
    permit_decisions: list[PermitDecision] = []
    wait_seconds: float = math.inf  # Seconds until a timer requires the next cycle.
    has_more_maintenance: bool = False
    dead_rows: int = 0  # An estimate of those left in the high-churn tables, to schedule a vacuum.
    peer_count: int = 1  # Itself, and the supervisors with its manifest that are not draining.
    is_drained: bool = False  # With `exits_when_idle`: whether no work remains to wait for.
    # Shared by the supervisors that can run the same jobs, if there are many.
    equivalence_key: str = ""


class SupervisorReaped(Exception):
    """This supervisor was declared lost and is fenced, so it may change nothing."""


class CycleAlreadyCommitted(Exception):
    """The cycle with this serial has already committed, but its reply was lost."""


def run_admission_cycle(
    transaction: AdmissionTransaction,
    manifest: AppManifest,
    request: CycleRequest,
    allocator: SlotAllocator,
) -> CycleReply:
    """Run one cycle for the supervisor of `transaction`, which serves `manifest`."""
    finish_validation = transaction.tx.begin_validation(
        lambda: _prefetch_rows(transaction, request),
        # Any other cycle is looking for others' changes.
        may_speculate=bool(request.attempts or request.late_permit_reports),
        must_reload=request.run_maintenance,  # So that a change made by hand takes effect.
    )
    for hook in transaction.hooks.select_hooks(CycleHook):
        hook.on_cycle_start(manifest)
    finish_validation()
    fetch_timers = timers.query_next_timers(transaction.tx)
    supervisors, wakeups = transaction.supervisors, transaction.wakeups
    supervisor = check_fencing(transaction, request)
    supervisor.metadata = request.metadata
    _include_late_reports(request)
    permits = PermitRecorder(transaction)
    overdrawing_ids = _record_reports(transaction, supervisor, request, permits)
    if request.deregister:
        transaction.flush_hooks()  # They may read this supervisor's record.
        supervisors.remove_supervisor(supervisor)
        wakeups.request_notification()
        return CycleReply(request.serial)

    detect_manifest_changes(transaction)
    redeclaration.unblock_stale_partitions(transaction)
    overdue_jobs_remain = _fire_timers(transaction, *fetch_timers())
    peer_count = supervisors.count_peers(supervisor)
    reply = CycleReply(supervisor.serial, peer_count=peer_count)
    if request.run_maintenance and (
        peer_count < MIN_PEER_GROUP_SIZE or _acquire_maintenance(transaction, supervisor)
    ):
        reply.has_more_maintenance = _run_maintenance(transaction)

    # While overdue jobs are still queued, claiming could start one of them.
    expected_count = 0 if overdue_jobs_remain else request.expected_claim_count
    if expected_count:
        transaction.flush_hooks()
        for producer in transaction.hooks.select_hooks(ProducerHook):
            producer.before_admission(manifest, request.exits_when_idle)
    transaction.flush_hooks()
    placement = Placement(supervisors, supervisor, allocator)
    quanta = compute_quanta(request.attempts)
    admission = AdmissionPass(transaction, placement, manifest, quanta, request.build_spec)
    reply.jobs = admission.claim_jobs(expected_count)
    _record_claims(transaction, supervisor, admission, reply)
    supervisor.metadata = replace(
        supervisor.metadata,
        refusal_reasons=allocator.refusal_reasons,
        reserved_bytes=allocator.get_reserved_bytes(),
        awaiting_capacity=sorted(placement.awaiting_capacity),
    )
    if expected_count:
        wakeups.cancel_notification()  # This cycle has planned the new work.
        _recruit_supervisors(transaction, placement, admission.unclaimed_work.values())
    for claim_hook in transaction.hooks.select_hooks(ClaimHook) if reply.jobs else ():
        claim_hook.on_claim(reply.jobs)

    reply.permit_decisions = list_decisions(supervisor)
    reply.permit_decisions += [answer_query(transaction, *query) for query in permits.queries]
    has_reports = request.attempts or request.started_ids or request.charges
    if reply.jobs or has_reports or request.permit_reports:
        reply.serial = request.serial
    supervisor.save_changes(reply.serial)
    reply.wait_seconds = wakeups.next_at - transaction.now
    reply.stopping_ids = [*supervisors.global_state.stopping, *overdrawing_ids]
    if peer_count >= MIN_PEER_GROUP_SIZE:
        reply.equivalence_key = " ".join(
            [supervisor.manifest_digest, *sorted(allocator.refusal_reasons)]
        )
    if request.exits_when_idle and not reply.jobs and reply.wait_seconds > 0:
        reply.is_drained = not _has_pending_work(transaction, manifest)
    return reply


def _prefetch_rows(transaction: AdmissionTransaction, request: CycleRequest) -> None:
    """Submit, for one round trip, the reads of all that a cycle needs if the backlog is small."""
    tx = transaction.tx
    transaction.supervisors.prefetch_rows()
    tx.get_cache(WaitListCache).prefetch_table()
    tx.get_cache(LimitCache).prefetch_table()
    tx.get_cache(ReadyQueue).prefetch_rows()
    if ended_jobs := [job for job, _ in request.attempts]:
        for hook in transaction.hooks.select_hooks(PrefetchHook):
            hook.prefetch_rows(ended_jobs)


def check_fencing(transaction: AdmissionTransaction, request: CycleRequest) -> SupervisorRecord:
    """Return the supervisor's record if `request` is its next one, and raise otherwise."""
    if (supervisor := transaction.supervisors.records.get(transaction.supervisor_id)) is None:
        raise SupervisorReaped
    if supervisor.serial >= request.serial:
        raise CycleAlreadyCommitted
    if supervisor.serial < request.serial - 1:
        # A replica that lacks the supervisor's last claims was promoted, and may reuse their ids.
        raise SupervisorReaped
    return supervisor


def _include_late_reports(request: CycleRequest) -> None:
    """Take over the late attempts that fit, and then the permit reports that preceded them."""
    if request.late_attempts:
        count = max(
            outcomes.count_recordable(request.attempts + request.late_attempts)
            - len(request.attempts),
            0,
        )
        request.attempts += request.late_attempts[:count]
        del request.late_attempts[:count]
    if count := len(request.late_permit_reports):
        request.permit_reports += request.late_permit_reports[:count]
        del request.late_permit_reports[:count]


def _record_reports(
    transaction: AdmissionTransaction,
    supervisor: SupervisorRecord,
    request: CycleRequest,
    permits: PermitRecorder,
) -> set[int]:
    """Record the starts, charges and outcomes in `request`, and the jobs of lost supervisors.

    Return the ids of the running jobs that must stop because of what they have charged.
    """
    now, attempts = transaction.now, request.attempts
    clock_offset = now - time.monotonic()
    charges = permits.record_reports(supervisor, request.permit_reports, request.charges, attempts)
    updates = [outcomes.release_claims(supervisor, attempts, now, request.started_ids, charges)]
    lost = reap_supervisors(transaction, request.read_spend_logs) if request.may_reap else ()
    for reaped, interrupted in lost:
        permits.close_accounts(reaped, interrupted)
        updates.append(outcomes.release_claims(reaped, interrupted, now))
        attempts = attempts + interrupted  # Not in place: `request` may be retried.
    for update in updates:
        outcomes.update_limits(transaction, update)
    permits.update_limits()
    if request.capacity_reports:
        outcomes.record_capacity_reports(transaction, request.capacity_reports)
    overdrawing_ids = report_charges(transaction, charges)
    if attempts:
        outcomes.record_outcomes(transaction, attempts, clock_offset)
    if overdrawing_ids:  # An ended job may be claimed again, and that attempt must not be stopped.
        overdrawing_ids.difference_update(job.id for job, _ in attempts)
    return overdrawing_ids


def _fire_timers(
    transaction: AdmissionTransaction, next_due_at: float | None, next_deadline: float | None
) -> bool:
    """Expire overdue jobs and queue due ones. Return whether overdue jobs may remain."""
    now = transaction.now
    # `next_deadline` was read before this cycle requeued any job.
    has_overdue = transaction.jobs.requeued_overdue or (
        next_deadline is not None and next_deadline <= now
    )
    overdue_jobs_remain = has_overdue and expire_overdue_jobs(transaction)
    if next_due_at is not None and next_due_at <= now and queue_due_jobs(transaction):
        transaction.wakeups.schedule_wakeup(now)
    return overdue_jobs_remain


def _acquire_maintenance(transaction: AdmissionTransaction, supervisor: SupervisorRecord) -> bool:
    """Return whether `supervisor` was the first of its peers to ask in the current second."""
    owners, second = transaction.supervisors.global_state.maintenance_owners, int(transaction.now)
    owner = owners.get(supervisor.manifest_digest)
    if owner is None or owner[0] != second:
        owner = owners[supervisor.manifest_digest] = (second, supervisor.id)
    return owner[1] == supervisor.id


def _run_maintenance(transaction: AdmissionTransaction) -> bool:
    """Run one batch of every periodic duty, and return whether any has more to do."""
    has_more = [prune_jobs(transaction), prune_limits(transaction)]
    has_more += [hook.run_maintenance() for hook in transaction.hooks.select_hooks(MaintenanceHook)]
    return any(has_more)


def _record_claims(
    transaction: AdmissionTransaction,
    supervisor: SupervisorRecord,
    admission: AdmissionPass,
    reply: CycleReply,
) -> None:
    """Add the jobs that `admission` claimed to `supervisor`, and describe them in `reply`."""
    admitted, now = admission.planner.admissions, transaction.now
    supervisor.add_claims([batch.build_claim(now) for batch in admitted])
    for job in reply.jobs:
        job.claimed_at = now
    if resolved := [batch for batch in admitted if batch.candidate.partition.alternatives]:
        groups_by_id = {id: batch.partition.groups for batch in resolved for id in batch.ids}
        for job in reply.jobs:
            job.chosen_groups = groups_by_id.get(job.id, ())
    reply.rate_limited_ids = {
        job_id for batch in admitted if batch.has_rate for job_id in batch.ids
    }
    reply.dead_rows = 10 + admission.log_entry_count + len(admission.planner.candidates)


def _recruit_supervisors(
    transaction: AdmissionTransaction, placement: Placement, work: Collection[Partition]
) -> None:
    """Ask a few others to claim `work`. Notifying all would only add contention for the lock."""
    state, records = transaction.supervisors.global_state, transaction.supervisors.records
    pending_ids = {id for id in state.recruit_ids if id in records} - {transaction.supervisor_id}
    recruit_ids = placement.select_recruits(work, pending_ids)
    transaction.wakeups.recipient_ids |= recruit_ids
    state.recruit_ids = sorted(pending_ids | recruit_ids)


def _has_pending_work(transaction: AdmissionTransaction, manifest: AppManifest) -> bool:
    """Return whether `manifest` serves due work that will be admitted with no operator's help."""
    producers = transaction.hooks.select_hooks(ProducerHook)
    if any(producer.has_pending_work() for producer in producers):
        return True
    blocks = partitions.list_temporary_blocks(
        transaction.tx, manifest.queues, manifest.runnable_keys
    )
    # A run may hold a limit until a signal or a timer, so wait only while a job runs under it.
    limits, supervisors = transaction.limits, transaction.supervisors.records.values()
    limits.load_records(key for key, _ in blocks)
    return any(
        reason not in ("full", "lent")
        or not limits.records[key].holds
        or any(key in supervisor.usage.running for supervisor in supervisors)
        for key, reason in blocks
    )
