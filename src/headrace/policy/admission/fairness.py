"""Fairness between tenants, by stride scheduling.

Each admitted job advances its tenant's *virtual time* by a *stride*, and the tenant with the
lowest virtual time is served next. The stride is the job's cost in the contended meter, or else in
units, divided by the tenant's weight. Backlogged tenants of one queue and priority therefore share
what is scarce in proportion to their weights, however many jobs or partitions each has.

There is no global virtual clock. Each wait list keeps a *base time* for each priority, and a
partition's *offset* is its virtual time minus that base. The planner compares offsets, and a
partition keeps its offset when it changes wait list. So a list that is served often cannot
starve the new partitions of one that is served rarely.

A start updates only the partitions that are loaded. So a wait list also keeps the offsets of the
tenants that it served last, which take precedence over those of their partitions.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Final

from headrace.domain.records import UNITS, Meters, Outcome, StoredJob
from headrace.policy.admission.contention import (
    find_contended_cap,
    get_resource_id,
    list_shared_caps,
    mark_blocking_cap,
)
from headrace.policy.admission.tenants import resolve_tenant
from headrace.policy.admission.wait_lists import (
    MAX_STRIDE_UNITS,
    UNIT_STRIDE,
    Candidate,
    Level,
    Tenant,
    WaitList,
    WaitListKey,
    get_ready_key,
)
from headrace.policy.limits.state import Block

MAX_STRIDE: Final = UNIT_STRIDE * MAX_STRIDE_UNITS
# By wait list. A tenant that is served less often than this can gain a turn for each partition.
MAX_RECENT_TENANTS: Final = 64
SHORT_JOB_SECONDS: Final = 0.005
JOBS_PER_QUANTUM_STEP: Final = 16  # Each 16 jobs that end in one cycle add 1 to the quantum.
MAX_QUANTUM: Final = 8

_make_level: Final = lru_cache(maxsize=1024)(Level)  # Identical keys skip hashing and comparison.


def compute_quanta(ended_jobs: Sequence[tuple[StoredJob, Outcome]]) -> dict[str, int]:
    """Return, by task, how many jobs a partition may start in a row where that is more than 1.

    The quantum grows for short jobs that end at a high rate, as counted in the `ended_jobs` of one
    cycle. Visiting a partition costs more than such a job, and the unfairness lasts milliseconds.
    """
    if (quantum := min(len(ended_jobs) // JOBS_PER_QUANTUM_STEP, MAX_QUANTUM)) < 2:
        return {}
    sample = [
        (job.spec.partition.task, outcome.wall_seconds) for job, outcome in ended_jobs[::quantum]
    ]
    slow_tasks = {task for task, wall_seconds in sample if wall_seconds > SHORT_JOB_SECONDS}
    return {task: quantum for task, _ in sample if task not in slow_tasks}


class StrideScheduler:
    """The tenants' offsets during one plan."""

    def __init__(self, now: float) -> None:
        self.offsets: dict[Tenant, int] = {}
        self._now = now
        self._served_offsets: dict[Level, int] = {}  # The highest at which a job started.
        # For a level whose contended cap blocked a tenant: that tenant's offset, and how far
        # beyond it the tenants that use the remaining capacity can be charged.
        self._blocks: dict[Level, tuple[int, int]] = {}
        self._last_served: dict[Tenant, Candidate] = {}  # The most recent is last.

    def add_candidates(
        self, candidates: Iterable[Candidate], wait_lists: Iterable[WaitList]
    ) -> None:
        """Set the tenant of each of `candidates`, and load the offsets that are not known yet."""
        offsets = self.offsets
        for wait_list in wait_lists:
            for tenant, offset in wait_list.tenant_offsets.items():
                offsets[tenant] = max(offsets.get(tenant, 0), offset)
        for candidate in sorted(candidates, key=lambda candidate: candidate.offset):
            partition, head_jobs = candidate.partition, candidate.head_jobs
            name, candidate.weight, candidate.shared_limits = resolve_tenant(
                partition, candidate.limits
            )
            resource = ""
            if shared_caps := list_shared_caps(candidate.shared_limits):
                candidate.shared_caps, cost = shared_caps, head_jobs[0].cost if head_jobs else {}
                if contended := find_contended_cap(candidate, cost, self._now):
                    resource = get_resource_id(*contended[:2])
            candidate.tenant = Tenant(
                _make_level(partition.queue, partition.priority, resource), name
            )
            offsets.setdefault(candidate.tenant, candidate.offset)

    def charge_jobs(self, candidate: Candidate, cost: Meters, count: int) -> None:
        """Advance the tenant of `candidate` for `count` jobs of this `cost`."""
        tenant, stride = candidate.tenant, self._get_stride(candidate, cost)
        level, previous = tenant.level, self.offsets[tenant]
        offset = previous + stride * count
        served_offset = offset - stride
        if block := self._blocks.get(level):
            # Bound how far this tenant falls behind the blocked one, so that it does not starve.
            blocked_offset, max_charge = block
            served_offset = min(served_offset, blocked_offset)
            offset = max(min(offset, blocked_offset + max_charge // candidate.weight), previous)
        self.offsets[tenant] = offset
        self._served_offsets[level] = max(self._served_offsets.get(level, 0), served_offset)
        self._last_served.pop(tenant, None)
        self._last_served[tenant] = candidate

    def record_block(self, candidate: Candidate, block: Block) -> None:
        """Note that `block` holds back `candidate`, which later starts must not overtake freely."""
        if block.reason not in ("rate", "full"):
            return
        contention = mark_blocking_cap(candidate, block, self._now)
        level, cap = candidate.tenant.level, block.cap
        if contention and cap and level.resource == get_resource_id(block.limit, cap):
            max_charge = min(cap.capacity * UNIT_STRIDE // contention.max_cost, MAX_STRIDE)
            max_charge *= contention.max_units
            self._blocks.setdefault(level, (self.offsets[candidate.tenant], max_charge))
            self._served_offsets.setdefault(level, 0)

    def advance_virtual_times(
        self, wait_lists: Mapping[WaitListKey, WaitList], candidates: Collection[Candidate]
    ) -> list[Candidate]:
        """Advance base times and virtual times after a plan, and return the candidates to store.

        Those are the ones whose wait list or offset changed. The `wait_lists` that they are
        assigned to must be loaded.
        """
        offsets = self._assign_offsets([c for c in candidates if not c.is_empty])
        changed: list[Candidate] = []
        steps: dict[tuple[WaitListKey, int], int] = {}  # By wait list and priority.
        min_offsets: dict[tuple[WaitListKey, int], int] = {}  # Likewise, of the unchanged.
        for candidate in candidates:
            position = (candidate.stored_key, candidate.partition.priority)
            steps[position] = max(steps.get(position, 0), self._get_step(candidate.tenant.level))
            if (offset := offsets.get(candidate.id)) is None:
                continue
            if candidate.wait_list_key != candidate.stored_key or offset != candidate.offset:
                changed.append(candidate)
            else:
                min_offsets[position] = min(min_offsets.get(position, offset), offset)

        # A base time advances to the last offset served, but never past a partition whose stored
        # virtual time stays as it is: one that is unchanged, or one that was not loaded.
        for (key, priority), step in steps.items():
            if not (wait_list := wait_lists[key]).loaded:
                continue
            bound = min_offsets.get((key, priority), step)
            if wait_list.has_more and (last := wait_list.last_loaded):
                last_priority = last.partition.priority
                if priority <= last_priority:
                    bound = min(bound, last.offset if priority == last_priority else 0)
            wait_list.base_times[priority] += min(step, bound)

        for candidate in changed:
            base_times = wait_lists[candidate.wait_list_key].base_times
            offset = max(offsets[candidate.id] - self._get_step(candidate.tenant.level), 0)
            candidate.virtual_time = base_times.setdefault(candidate.partition.priority, 0) + offset
        self._save_tenant_offsets(wait_lists)
        return changed

    def get_next_offset(self, tenant: Tenant) -> int:
        """Return the offset with which `tenant` begins the next plan. Call it after this one."""
        return max(self.offsets[tenant] - self._get_step(tenant.level), 0)

    def _get_stride(self, candidate: Candidate, cost: Meters) -> int:
        """Return the virtual time that one job of this `cost` consumes.

        The costliest job of a contended cap counts as the most `units` of any of its jobs. On that
        common scale, an offset stays valid when a cap becomes contended or ceases to be, and its
        tenants still get workers beside those whose jobs use no such cap.
        """
        stride = max(cost.get(UNITS, 1), 1) * UNIT_STRIDE
        if candidate.shared_caps and (contended := find_contended_cap(candidate, cost, self._now)):
            _, cap, contention = contended
            max_stride = contention.max_units * UNIT_STRIDE
            stride = cap.get_required(cost) * max_stride // contention.max_cost
        return max(min(stride, MAX_STRIDE) // candidate.weight, 1)

    def _get_step(self, level: Level) -> int:
        """Return how far the offsets of `level` fall after this plan."""
        if (step := self._served_offsets.get(level)) is None:
            # Its jobs waited only for workers, for which they compete with the other resources'.
            step = max(
                [
                    offset
                    for other, offset in self._served_offsets.items()
                    if (other.queue, other.priority) == (level.queue, level.priority)
                ],
                default=0,
            )
            self._served_offsets[level] = step
        return step

    def _assign_offsets(self, candidates: list[Candidate]) -> dict[int, int]:
        """Return the offset to store for each of `candidates`, by partition id.

        A tenant's partitions in one wait list are spaced a stride apart. At equal offsets, a plan
        would have to load all of them to reach the next tenant.
        """
        offsets: dict[int, int] = {}
        previous: dict[tuple[Tenant, WaitListKey], Candidate] = {}
        for candidate in sorted(candidates, key=Candidate.get_oldest_id):
            position = (candidate.tenant, candidate.wait_list_key)
            offset = self.offsets[candidate.tenant]
            if sibling := previous.get(position):
                offset = offsets[sibling.id]
                if sibling.head_jobs:
                    offset += self._get_stride(sibling, sibling.head_jobs[0].cost)
            offsets[candidate.id], previous[position] = offset, candidate
        return offsets

    def _save_tenant_offsets(self, wait_lists: Mapping[WaitListKey, WaitList]) -> None:
        """Update `tenant_offsets` in the lists where this plan's tenants compete with others."""
        by_limit: dict[tuple[str, str], list[WaitList]] = {}
        for key, wait_list in wait_lists.items():
            if key.limit and (wait_list.loaded or wait_list.closed):
                by_limit.setdefault((key.queue, key.limit), []).append(wait_list)
        served: dict[WaitList, list[Tenant]] = defaultdict(list)
        for tenant, candidate in list(self._last_served.items())[-MAX_RECENT_TENANTS:]:
            if ready_list := wait_lists.get(get_ready_key(candidate.partition)):
                served[ready_list].append(tenant)
            for limit in candidate.shared_limits:
                for wait_list in by_limit.get((tenant.level.queue, limit.key), ()):
                    served[wait_list].append(tenant)
        for wait_list in wait_lists.values():
            if not (stored := wait_list.tenant_offsets) and wait_list not in served:
                continue
            newest_first = dict.fromkeys(reversed([*stored, *served.get(wait_list, ())]))
            wait_list.tenant_offsets = {
                tenant: stored[tenant]
                if (offset := self.offsets.get(tenant)) is None
                else max(offset - self._get_step(tenant.level), 0)
                for tenant in reversed(list(newest_first)[:MAX_RECENT_TENANTS])
            }
