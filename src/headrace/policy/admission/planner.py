"""The planner: selects the jobs to start, and assigns the other partitions to wait lists."""

from collections.abc import Callable, Collection, Mapping, Sequence
from heapq import heappop, heappush
from itertools import islice
from typing import Final, Literal

from msgspec.structs import replace

from headrace.domain.limit_key import LimitKey
from headrace.domain.records import JOBS, Meters
from headrace.policy.admission.alternatives import Selection, select_limits
from headrace.policy.admission.fairness import StrideScheduler
from headrace.policy.admission.handover import find_handovers
from headrace.policy.admission.plan import AdmittedJobs, WorkerCapacity
from headrace.policy.admission.rechecks import compute_recheck_time
from headrace.policy.admission.reservations import (
    ReservationRequest,
    build_request,
    get_reserved_keys,
    update_reservations,
)
from headrace.policy.admission.wait_lists import (
    Candidate,
    HeadJob,
    WaitList,
    WaitListKey,
    get_any_of_key,
    get_blocked_key,
    get_ready_key,
)
from headrace.policy.limits.claims import Claim
from headrace.policy.limits.feedback import record_demand
from headrace.policy.limits.holds import lend_capacity
from headrace.policy.limits.state import Block

MAX_PLAN_BYTES: Final = 8 << 20  # A plan ends once the arguments of its jobs reach this size.
MAX_REFUSED_JOBS: Final = 2_000  # In one plan, so that a refused backlog delays no other tenant.
_AFTER_ALL_JOB_IDS: Final = 1 << 63

type Quanta = Mapping[str, int]  # See `fairness.compute_quanta`.
type SortKey = tuple[int, int, int]  # The negated priority, the offset, and the oldest job's id.
# A `SortKey`, a sequence number that breaks ties, and the item. A wait list is a placeholder for
# its partitions that are not loaded yet.
type HeapEntry = tuple[int, int, int, int, Candidate | WaitList]
# The result for the first request of a workerless candidate, or the blocks that it waits for.
type RequestResult = Literal["admitted", "skipped"] | Sequence[Block]


class Planner:
    """One admission plan: a merge of the wait lists, with a heap for each queue.

    The planner does no I/O. Call `add_candidates`, then alternate between `admit_jobs` and loading
    what it returns. It updates the candidates, wait lists, limits and `queue_rotation` in place.
    """

    def __init__(
        self,
        workers: WorkerCapacity,
        queue_rotation: list[str],
        now: float,
        quanta: Quanta | None = None,
    ) -> None:
        self.workers = workers
        self.queue_rotation = queue_rotation  # The least recently served queue is first.
        self.now = now
        self.quanta = quanta or {}
        self.wait_lists: dict[WaitListKey, WaitList] = {}
        self.candidates: dict[int, Candidate] = {}  # By partition id.

        self.admissions: list[AdmittedJobs] = []
        self.admitted_bytes = 0
        self.oversized_jobs: list[tuple[Candidate, HeadJob]] = []  # Over a cap's capacity.
        self.refused_jobs: list[tuple[Candidate, HeadJob, Block]] = []  # By a spent quota.
        self.released_limits: set[LimitKey] = set()  # Limits whose blocked lists need another plan.
        self.scheduler = StrideScheduler(now)

        self._heaps: dict[str, list[HeapEntry]] = {}  # By queue. None is empty.
        self._push_count = 0
        self._workerless: dict[Candidate, Callable[[], RequestResult]] = {}
        self._blocked_by_reservation: list[tuple[Candidate, LimitKey]] = []  # With the limit's key.
        self._outranked_holders: set[tuple[int, LimitKey]] = set()  # Whose reservation was removed.

    def add_candidates(
        self, candidates: Collection[Candidate], wait_lists: Collection[WaitList] = ()
    ) -> None:
        """Add newly loaded `candidates`, and the `wait_lists` of which a page was loaded."""
        self.scheduler.add_candidates(candidates, wait_lists)
        for candidate in candidates:
            self.candidates[candidate.id] = candidate
            self._push_candidate(candidate)
        for wait_list in wait_lists:
            if wait_list.has_more and (last_loaded := wait_list.last_loaded):
                sort_key = (-last_loaded.partition.priority, last_loaded.offset, _AFTER_ALL_JOB_IDS)
                self._push_entry(last_loaded.partition.queue, sort_key, wait_list)

    def add_workerless(self, candidate: Candidate, admit_next: Callable[[], RequestResult]) -> None:
        """Add requests for capacity that take turns with jobs but need no worker, as permits do.

        They are the `head_jobs` of `candidate`, which is in no wait list and is not stored. In each
        of its turns `admit_next` checks the first, and counts it in its limits if it fits.
        """
        self._workerless[candidate] = admit_next
        self.scheduler.add_candidates([candidate], ())
        self._push_candidate(candidate)

    def admit_jobs(self) -> Candidate | WaitList | None:
        """Admit jobs in scheduling order, and return `None` when the plan is complete.

        Returns early with a candidate whose next jobs, or a wait list whose next page, must be
        loaded before the order is known.
        """
        while self.admitted_bytes < MAX_PLAN_BYTES and (queue := self._select_queue()) is not None:
            heap = self._heaps[queue]
            _, offset, _, _, item = heappop(heap)
            if not heap:
                del self._heaps[queue]
            if isinstance(item, WaitList):
                if not item.closed and not item.stalled:
                    return item
            elif item.is_empty:
                self._release_reservations(item)
            elif (
                (wait_list := self.wait_lists.get(item.wait_list_key))
                and wait_list.closed
                and not get_reserved_keys(item)  # A reservation must be confirmed or released.
            ):
                continue
            elif not item.head_jobs:
                self._push_candidate(item)
                return item
            elif offset < self.scheduler.offsets[item.tenant]:
                # The entry is stale: another partition of the tenant has since been served.
                self._push_candidate(item)
            elif item in self._workerless:
                self._visit_workerless(item)
            else:
                self._visit_candidate(item)
        self._release_unreserved_limits()
        handovers = find_handovers(self.candidates.values(), self._list_handover_claims, self.now)
        for candidate, count in handovers:
            self._admit_successors(candidate, count)
        return None

    def _release_unreserved_limits(self) -> None:
        """Request another plan for the jobs that waited only for a reservation that is now gone."""
        for candidate, limit_key in self._blocked_by_reservation:
            outranked_ids = self._find_outranked_ids(candidate)
            if not isinstance(self._select_limits(candidate, 1, outranked_ids).allowed, Block):
                self.released_limits.add(limit_key)
        # This plan may have skipped such jobs, or not loaded them.
        for holder_id, limit_key in self._outranked_holders:
            if limit_key not in get_reserved_keys(self.candidates[holder_id]):
                self.released_limits.add(limit_key)

    def _list_handover_claims(self, candidate: Candidate) -> list[Claim]:
        if (claims := self.workers.list_handover_claims(candidate.partition)) is None:
            return []
        admitted = [batch for batch in self.admissions if batch.candidate is candidate]
        return claims + [batch.build_claim(self.now) for batch in admitted]

    def _admit_successors(self, candidate: Candidate, predecessor_count: int) -> None:
        """Admit the jobs that could start if `predecessor_count` of the partition had ended."""
        if not (count := min(predecessor_count, self._count_next_jobs(candidate))):
            return
        cost = candidate.head_jobs[0].cost
        for limit in candidate.limits:
            limit.add_running_jobs(cost, -count, has_rate=False)
        selection = self._select_limits(candidate, count, [])
        if not isinstance(selection.allowed, Block):
            self._start_jobs(candidate, selection, selection.allowed, [])
            self.admissions[-1].is_successor = True
            count -= selection.allowed
        for limit in candidate.limits:
            limit.add_running_jobs(cost, count, has_rate=False)

    def _select_queue(self) -> str | None:
        """Return the least recently served of the queues that have the highest priority waiting."""
        heaps = self._heaps
        if len(heaps) < 2:
            return next(iter(heaps), None)
        top_rank = min([heap[0][0] for heap in heaps.values()])
        return next(
            queue
            for queue in self.queue_rotation
            if queue in heaps and heaps[queue][0][0] == top_rank
        )

    def _get_sort_key(self, candidate: Candidate) -> SortKey:
        offset = self.scheduler.offsets[candidate.tenant]
        return -candidate.partition.priority, offset, candidate.get_oldest_id()

    def _push_candidate(self, candidate: Candidate) -> None:
        self._push_entry(candidate.partition.queue, self._get_sort_key(candidate), candidate)

    def _push_entry(self, queue: str, sort_key: SortKey, item: Candidate | WaitList) -> None:
        if queue not in self._heaps and queue not in self.queue_rotation:
            self.queue_rotation.insert(0, queue)
        self._push_count += 1
        heappush(self._heaps.setdefault(queue, []), (*sort_key, self._push_count, item))

    def _visit_candidate(self, candidate: Candidate) -> None:
        """Start the next jobs of `candidate`, or else assign it to the list in which it waits."""
        partition, workers = candidate.partition, self.workers
        for limit in candidate.limits:
            if limit.attributes.adaptive:
                record_demand(limit, self.now)
        outranked_ids = self._find_outranked_ids(candidate)
        selection = self._select_limits(candidate, self._count_next_jobs(candidate), outranked_ids)
        limits, allowed = selection.limits, selection.allowed
        if isinstance(allowed, Block):
            if workers.is_served(partition):
                self._block_candidate(candidate, selection, allowed, outranked_ids)
            else:
                # No supervisor could start it, so it must not withhold capacity from others.
                self._release_reservations(candidate)
                candidate.wait_list_key = get_ready_key(partition)
        elif not workers.can_run(partition):
            if workers.expects_capacity(partition):
                # Reserve for the supervisor that runs it. Otherwise the supervisor that releases
                # capacity would always reclaim it for its own tasks.
                request = {limit.key: False for limit in limits if limit.caps}
                self._update_reservations(candidate, request, outranked_ids)
                self._get_wait_list(candidate.wait_list_key).stalled = True
            else:
                self._release_reservations(candidate)
            candidate.wait_list_key = get_ready_key(partition)
        elif count := workers.allocate_slots(
            partition, allowed, any(limit.caps for limit in limits)
        ):
            self._start_jobs(candidate, selection, count, outranked_ids)
            if not candidate.is_empty:
                self._push_candidate(candidate)
        else:
            # No worker has a slot for it, nor therefore for the rest of its ready list.
            if not workers.expects_capacity(partition):
                self._release_reservations(candidate)
            self._get_wait_list(candidate.wait_list_key).stalled = True
            candidate.wait_list_key = get_ready_key(partition)
            self._get_wait_list(candidate.wait_list_key).closed = True

    def _visit_workerless(self, candidate: Candidate) -> None:
        if isinstance(result := self._workerless[candidate](), str):
            request = candidate.head_jobs.popleft()
            if result == "admitted":
                self._advance_scheduler(candidate, request.cost, 1)
            if candidate.head_jobs:
                self._push_candidate(candidate)
            return
        limits = {limit.key: limit for limit in candidate.limits}
        for block in result:  # Its limit may be a copy, and contention compares by identity.
            self.scheduler.record_block(candidate, replace(block, limit=limits[block.limit.key]))

    def _select_limits(
        self, candidate: Candidate, count: int, outranked_ids: list[int]
    ) -> Selection:
        partition, limits, cost = candidate.partition, candidate.limits, candidate.head_jobs[0].cost
        return select_limits(partition, limits, candidate.id, cost, count, self.now, outranked_ids)

    def _find_outranked_ids(self, candidate: Candidate) -> list[int]:
        """Return the partitions of its queue that have a reservation but are scheduled after it."""
        return [
            reservation.partition_id
            for limit in candidate.limits
            for reservation in limit.record.reservations
            if reservation.queue == candidate.partition.queue
            and self._get_sort_key(self.candidates[reservation.partition_id])
            > self._get_sort_key(candidate)
        ]

    def _count_next_jobs(self, candidate: Candidate) -> int:
        """Return how many jobs of equal cost `candidate` may start in a row.

        That is at most one quantum if anything of the same or a higher priority is waiting.
        """
        rank, head_jobs = -candidate.partition.priority, candidate.head_jobs
        max_count = len(head_jobs)
        for heap in self._heaps.values():
            if heap[0][0] <= rank:
                max_count = self.quanta.get(candidate.partition.task, 1)
                break
        count, total_bytes, cost = 0, self.admitted_bytes, head_jobs[0].cost
        for job in islice(head_jobs, max_count):
            if job.cost != cost or total_bytes >= MAX_PLAN_BYTES:
                break
            count += 1
            total_bytes += job.args_size
        return count

    def _start_jobs(
        self, candidate: Candidate, selection: Selection, count: int, outranked_ids: list[int]
    ) -> None:
        """Admit the first `count` jobs, and charge them to their limits, tenant and queue."""
        partition = candidate.partition
        jobs = [candidate.head_jobs.popleft() for _ in range(count)]
        cost, has_rate = jobs[0].cost, any(limit.has_rate for limit in selection.limits)
        for limit in selection.limits:
            limit.add_running_jobs(cost, count, has_rate)
            self._outranked_holders.discard((candidate.id, limit.key))
            if partition.hold_ids:  # A hold lends to one job at a time, so `count` is then 1.
                lend_capacity(limit, partition.hold_ids, cost | {JOBS: 1})
            if reservations := limit.record.reservations:
                self._outranked_holders.update(
                    (entry.partition_id, limit.key)
                    for entry in reservations
                    if entry.partition_id in outranked_ids
                )
                removed_ids = (candidate.id, *outranked_ids)
                reservations[:] = [
                    entry for entry in reservations if entry.partition_id not in removed_ids
                ]
        if partition.alternatives:
            self._release_reservations(candidate)  # In the members that were not chosen.
        ids = [job.id for job in jobs]
        adaptive_keys = tuple([lim.key for lim in selection.limits if lim.attributes.adaptive])
        self.admissions.append(
            AdmittedJobs(candidate, cost, ids, has_rate, selection.partition, adaptive_keys)
        )
        self.admitted_bytes += sum([job.args_size for job in jobs])
        candidate.min_job_id = jobs[-1].id + 1
        if not candidate.head_jobs or candidate.head_jobs[0].cost != cost:
            # What blocks the rest of its wait list may not block its next job.
            candidate.wait_list_key = get_ready_key(partition)
        self._advance_scheduler(candidate, cost, count)

    def _advance_scheduler(self, candidate: Candidate, cost: Meters, count: int) -> None:
        self.scheduler.charge_jobs(candidate, cost, count)
        if self.queue_rotation[-1] != (queue := candidate.partition.queue):
            self.queue_rotation.remove(queue)
            self.queue_rotation.append(queue)

    def _block_candidate(
        self, candidate: Candidate, selection: Selection, block: Block, outranked_ids: list[int]
    ) -> None:
        """Move `candidate` to the blocked list for `block`, and close that list for this plan."""
        if block.reason == "too big" and not candidate.partition.oversized_cost:
            self.oversized_jobs.append((candidate, self._skip_head_job(candidate)))
            return
        if block.is_refusal and candidate.partition.is_refusable:
            candidate.wait_list_key = get_ready_key(candidate.partition)
            if len(self.refused_jobs) < MAX_REFUSED_JOBS:
                self.refused_jobs.append((candidate, self._skip_head_job(candidate), block))
            return
        blocks = selection.member_blocks or [block]
        for entry in blocks:
            if entry.reserved:
                self._blocked_by_reservation.append((candidate, entry.limit.key))
            self.scheduler.record_block(candidate, entry)
        request = build_request(candidate, selection.limits, block, outranked_ids)
        self._update_reservations(candidate, request, outranked_ids, block.until or 0.0)
        candidate.wait_list_key = (
            get_any_of_key(candidate.partition, blocks, candidate.head_jobs[0].cost)
            if selection.member_blocks
            else get_blocked_key(candidate.partition, block)
        )
        wait_list = self._get_wait_list(candidate.wait_list_key)
        times = [compute_recheck_time(entry, self.now) for entry in blocks]
        times += [wait_list.recheck_at] if wait_list.closed else []
        wait_list.closed = True
        wait_list.recheck_at = min([at for at in times if at is not None], default=None)

    def _skip_head_job(self, candidate: Candidate) -> HeadJob:
        """Remove and return a first job that cannot start, so that the jobs behind it can."""
        self._release_reservations(candidate)
        job = candidate.head_jobs.popleft()
        candidate.min_job_id = job.id + 1
        self._push_candidate(candidate)
        return job

    def _get_wait_list(self, key: WaitListKey) -> WaitList:
        if key not in self.wait_lists:
            self.wait_lists[key] = WaitList(key)
        return self.wait_lists[key]

    def _update_reservations(
        self,
        candidate: Candidate,
        request: ReservationRequest,
        outranked_ids: Collection[int],
        start_at: float = 0.0,
    ) -> None:
        self.released_limits.update(
            update_reservations(candidate, request, outranked_ids, start_at)
        )

    def _release_reservations(self, candidate: Candidate) -> None:
        self._update_reservations(candidate, {}, ())
