"""Brings waiting jobs up to date with the declarations of the live supervisors.

A partition is *stale* while its `CodeRequirements.declarations` differ from the live ones, and then
none of its jobs starts. It waits in a ready list of its own, from which each version of the code
takes a bounded batch of jobs per cycle and applies its declaration to them.
"""

import time
from collections.abc import Callable, Sequence
from typing import Final

from headrace.domain.failure import Failure
from headrace.domain.records import JobSpec, JobTransition, State, StoredJob
from headrace.engine import enqueue
from headrace.engine.hooks import CostHook
from headrace.engine.repositories import declarations, partitions
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.admission.planner import MAX_PLAN_BYTES
from headrace.policy.admission.routing import add_rejection
from headrace.policy.admission.wait_lists import Candidate, WaitList
from headrace.policy.limits.manifest import AppManifest, DeclaredNames
from headrace.policy.limits.redeclaration import (
    Declarations,
    apply_declaration,
    move_to_extra_queue,
)

# These bound how long one cycle holds the admission lock. Cost functions are user code.
MAX_BATCH_JOBS: Final = 1_000
MAX_BATCH_LISTS: Final = 20
MAX_BATCH_SECONDS: Final = 0.05
BATCH_INTERVAL: Final = 0.02  # Seconds between batches, in which others can take the lock.
SCAN_CURSOR: Final = "stale_partitions"

# Returns the spec that this supervisor's code gives a job with the same arguments. If it cannot
# compute all of that, it returns the constant part and the reason.
type SpecBuilder = Callable[[StoredJob], tuple[JobSpec, str]]


def record_manifests(transaction: AdmissionTransaction, manifests: Sequence[AppManifest]) -> None:
    """Remember the names and retentions in the live `manifests`, for when they have stopped."""
    retentions: dict[str, float] = {}
    names: set[str] = set()
    for manifest in manifests:
        if name := manifest.app_name:
            retentions[name] = max(retentions.get(name, 0), manifest.keep_finished)
        names.update(manifest.limits, [identity.declaration for identity in manifest.code.values()])
    transaction.supervisors.global_state.app_retentions |= retentions
    declarations.add_declared_names(transaction.tx, names - {""})


def request_partition_scan(transaction: AdmissionTransaction) -> None:
    transaction.supervisors.global_state.cursors[SCAN_CURSOR] = -1


def unblock_stale_partitions(transaction: AdmissionTransaction) -> None:
    """Continue the requested scan, if any, that moves stale partitions to their ready lists.

    The planner reads only the front of a blocked list, so it would not find them.
    """
    tx, supervisors = transaction.tx, transaction.supervisors
    cursors = supervisors.global_state.cursors
    if (after_id := cursors.pop(SCAN_CURSOR, None)) is None:
        return
    rows, router = declarations.scan_partitions(tx, after_id), supervisors.build_router()
    if stale := [
        (partition_id, min_job_id, partition)
        for partition_id, min_job_id, key, partition in rows
        if key.limit and router.is_stale(partition.runnable_key, partition.code)
    ]:
        partitions.delete_partitions(tx, [partition_id for partition_id, _, _ in stale])
        enqueue.announce_partitions(tx, [row[1:] for row in stale])
        transaction.wakeups.request_recheck(key for row in stale for key in row[2].limit_keys)
    if len(rows) == declarations.SCAN_BATCH_SIZE:
        cursors[SCAN_CURSOR] = rows[-1][0]
        transaction.wakeups.schedule_wakeup(tx.now)


class BacklogUpdate:
    """One batch of updates by the supervisor that serves `manifest`. Call `update_jobs` once."""

    def __init__(
        self, transaction: AdmissionTransaction, manifest: AppManifest, build_spec: SpecBuilder
    ) -> None:
        self._transaction, self._tx = transaction, transaction.tx
        self._manifest, self._build_spec = manifest, build_spec
        self._router = transaction.supervisors.build_router()
        self._live_limits = DeclaredNames(transaction.limits.rules.declared_keys)
        self._history = DeclaredNames(declarations.load_declared_names(self._tx))
        self._changes: list[tuple[StoredJob, JobSpec]] = []  # Each job with its new spec.

    def update_jobs(self, wait_lists: Sequence[WaitList]) -> None:
        """Update the oldest jobs of the stale ready `wait_lists`, which share the batch equally."""
        selected = wait_lists[:MAX_BATCH_LISTS]
        is_emptied = [self._update_wait_list(wait_list, len(selected)) for wait_list in selected]
        self._save_changes()
        has_backlog = not all(is_emptied) and not self._manifest.exits_when_drained
        self._transaction.wakeups.schedule_wakeup(self._tx.now + BATCH_INTERVAL * has_backlog)

    def _update_wait_list(self, wait_list: WaitList, list_count: int) -> bool:
        """Dequeue a share of the batch from `wait_list`, and return whether that emptied it."""
        tx, key, max_count = self._tx, wait_list.key, MAX_BATCH_JOBS // list_count
        [rows] = partitions.load_pages(tx, [wait_list], max_count)
        candidates = [
            Candidate(partition_id, partition, min_job_id, virtual_time, 0, key, key)
            for _, virtual_time, partition_id, min_job_id, partition in rows
        ]
        if candidates:
            partitions.query_head_jobs(tx, candidates, max_count // len(candidates) + 1)()
        candidate_by_job_id, remaining_bytes = {}, MAX_PLAN_BYTES // list_count
        for candidate in candidates:
            for head in candidate.head_jobs:
                if remaining_bytes > 0:
                    candidate_by_job_id[head.id] = candidate
                    remaining_bytes -= head.args_size
        jobs = declarations.load_jobs(tx, candidate_by_job_id)
        stop_at, dequeued = time.monotonic() + MAX_BATCH_SECONDS / list_count, []
        for job in sorted(jobs, key=lambda job: job.id):
            self._changes.append((job, self._compute_spec(job)))
            candidate = candidate_by_job_id[job.id]
            candidate.head_jobs.popleft()
            candidate.min_job_id = job.id + 1
            dequeued.append((candidate.id, job.id))
            if time.monotonic() > stop_at:
                break
        partitions.dequeue_jobs(tx, dequeued)
        remaining = [candidate for candidate in candidates if not candidate.is_empty]
        partitions.update_partitions(tx, remaining)
        partitions.delete_partitions(tx, [c.id for c in candidates if c.is_empty])
        if remaining or len(rows) == max_count:
            return False
        wait_list.loaded, wait_list.has_more = True, False
        return True

    def _compute_spec(self, job: StoredJob) -> JobSpec:
        spec, runnable_key = job.spec, job.spec.partition.runnable_key
        identity = self._manifest.code[runnable_key]
        declared, reason = self._build_spec(job)
        live_digests = self._router.list_live_declarations(runnable_key, spec.partition.code)
        context = Declarations(live_digests, self._live_limits, self._history)
        if not reason:
            spec = apply_declaration(spec, declared, identity.declaration, context)
            rejected_by = spec.partition.code.rejected_by
            if rejected_by and identity.version not in rejected_by:
                return move_to_extra_queue(spec, declared.partition.queue)
            return spec
        # Under the code's version, so that any change of the code computes the limits again.
        spec = apply_declaration(spec, declared, identity.version, context)
        return add_rejection(spec, identity.version, reason, self._tx.now)

    def _save_changes(self) -> None:
        """Requeue the jobs with their new specs, and fail those whose new cost a hook refuses."""
        transaction, failures = self._transaction, dict[int, Failure]()
        repriced = [(job, spec.cost) for job, spec in self._changes if spec.cost != job.spec.cost]
        for hook in transaction.hooks.select_hooks(CostHook) if repriced else ():
            failures |= hook.on_cost_change(repriced)
        transitions, moves, released_keys = [], [], set[str]()
        for job, spec in self._changes:
            old = job.spec.partition
            released_keys.update(old.limit_keys)
            if failure := failures.get(job.id):
                transitions.append(JobTransition(job, State.FAILED, failure=failure))
                continue
            job.spec = spec
            transitions.append(JobTransition(job, State.WAITING))
            moves.append((job, old))
        transaction.jobs.record_moves(moves)
        transaction.jobs.apply_transitions(transitions)
        transaction.wakeups.request_recheck(released_keys)  # The old partitions may have reserved.
