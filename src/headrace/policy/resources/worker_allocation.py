"""Assigns admitted jobs to workers, and records which jobs lack a worker, memory or time."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Final

from msgspec import Struct

from headrace.domain.records import Partition
from headrace.domain.units import format_duration
from headrace.policy.resources.footprint import JobType
from headrace.policy.resources.headroom import MIB
from headrace.policy.resources.memory import UNLIMITED, MemoryAdmission
from headrace.policy.resources.runnable_profile import RunnableProfile

MAX_PREFETCH_JOB_BYTES: Final = 16 * MIB
MAX_INSTANT_BATCH: Final = 32


class WorkerSnapshot(Struct, gc=False):
    """One worker's load at the start of an admission cycle, plus what the cycle assigns to it."""

    worker_id: int
    job_count: int  # Running and prefetched.
    is_async: bool | None  # Of those jobs. A worker never mixes `def` and `async def` jobs.
    slot_count: int
    closed: bool = False  # Accepts no jobs.
    has_slow_job: bool = False  # Holds a job that is not eligible for prefetch.
    remaining_jobs: int = UNLIMITED  # Under `--max-jobs`.
    available_bytes: int = UNLIMITED  # Under `--max-worker-memory`.


class Requirements(Struct, gc=False):
    """What one partition's jobs require of a worker."""

    placement_key: str
    job_type: JobType
    required_bytes: int
    is_async: bool
    isolated: bool
    slot_count: int
    prefetch_count: int
    exceeds_time_limit: bool


class Assignment(Struct, gc=False):
    """Sends the next `job_count` admitted jobs to one worker."""

    worker_id: int
    job_count: int
    requirements: Requirements
    prefetchable: bool


class WorkerAllocator:
    """Allocates a pool's capacity for one admission cycle. It mutates `workers` and `memory`."""

    def __init__(
        self,
        workers: Sequence[WorkerSnapshot],
        profiles: Mapping[str, RunnableProfile],
        memory: MemoryAdmission,
        previously_starved: Mapping[str, int | None],
        remaining_seconds: float,
        core_count: int = UNLIMITED,
    ) -> None:
        self.workers, self.memory = workers, memory
        self.assignments: list[Assignment] = []
        self.started_counts: Counter[JobType] = Counter()  # Excludes prefetched jobs.
        self.worker_demand: dict[JobType, int] = {}  # Additional workers that each could use.
        self.bloated_worker_ids: set[int] = set()  # Idle, but too large to accept a waiting job.
        # The next four are indexed by placement key.
        self.refusal_reasons: dict[str, str] = {}  # The reason, for display.
        self.blocked_on_memory: dict[str, JobType] = {}
        self.blocked_on_time: dict[str, JobType] = {}
        # Keys that found no slot, each with the worker being drained for it, if it needs one.
        self.starved: dict[str, int | None] = {}
        self._profiles, self._previously_starved = profiles, previously_starved
        self._remaining_seconds, self._core_count = remaining_seconds, core_count
        self._requirements: dict[tuple[object, ...], Requirements] = {}  # Shared by tenants.
        self._had_idle_worker = any(not w.job_count and not w.closed for w in workers)

    def has_capacity(self) -> bool:
        """Return whether any worker has a free slot."""
        return any(
            not worker.closed and worker.remaining_jobs > 0 and worker.job_count < worker.slot_count
            for worker in self.workers
        )

    def deduct_peer_memory(self, get_reserved_bytes: Callable[[str], int]) -> None:
        scopes = self.memory.list_scopes()
        self.memory.deduct_peer_reservations({scope: get_reserved_bytes(scope) for scope in scopes})

    def get_reserved_bytes(self) -> dict[str, int]:
        return self.memory.get_reserved_bytes()

    def is_freeing_capacity(self, partition: Partition) -> bool:
        """Return whether memory or a worker is being freed for the refused `partition`.

        It then keeps its capacity reservation in its limits, or it might never hold both at once.
        """
        if job_type := self.blocked_on_memory.get(partition.placement_key):
            return self.memory.is_waiting(job_type)
        return self.starved.get(partition.placement_key) is not None

    def accepts_successors(self, partition: Partition) -> bool:
        """A successor keeps a worker's slot, so there are none while other jobs wait for one."""
        profile = self._profiles.get(partition.runnable_key)
        return (
            profile is not None
            and profile.gains_from_handover
            and not (partition.isolated or partition.at_most_once or partition.budgeted)
            and not self.refusal_reasons
            # A cycle in progress has counted on each worker's remainder of `--max-jobs`.
            and all(worker.remaining_jobs > UNLIMITED // 2 for worker in self.workers)
        )

    @property
    def fits_when_idle(self) -> bool:
        """Whether a refused job would start in an idle pool of this size."""
        usable = min(self.memory.available, self.memory.max_job_bytes)
        sizes = map(self.memory.get_required_bytes, self.blocked_on_memory.values())
        return bool(self.worker_demand) or any(size <= usable for size in sizes)

    @property
    def is_instant_batch(self) -> bool:
        """Whether all assigned jobs should end in less time than an admission cycle takes."""
        job_count = sum([assignment.job_count for assignment in self.assignments])
        return 0 < job_count <= MAX_INSTANT_BATCH and all(
            self._is_instant(assignment.requirements) for assignment in self.assignments
        )

    def allocate_slots(self, partition: Partition, count: int, limited: bool) -> int:
        """Assign up to `count` jobs of `partition` to workers, and return how many were assigned.

        `limited` jobs hold capacity in a limit, so they are never prefetched.
        """
        inputs = (
            *(partition.kind, partition.task, partition.memory),
            *(partition.isolated, partition.at_most_once, partition.budgeted),
        )
        if (requirements := self._requirements.get(inputs)) is None:
            requirements = self._requirements[inputs] = self._build_requirements(partition)
        key, job_type = requirements.placement_key, requirements.job_type
        if requirements.exceeds_time_limit:
            duration = format_duration(self.memory.history[job_type.runnable_key].high_duration)
            self.blocked_on_time[key] = job_type
            self.refusal_reasons[key] = (
                f"a slow job takes {duration}, and --time-limit leaves too little"
            )
            return 0
        if not (count := min(count, self.memory.count_admissible(job_type))):
            self.blocked_on_memory[key] = job_type
            self.refusal_reasons[key] = self.memory.defer_job(job_type)
            return 0
        prefetchable = bool(requirements.prefetch_count) and not limited
        workers = self._select_workers(requirements)
        # Filling the busiest first leaves empty workers for jobs with the other `is_async`.
        workers.sort(key=lambda worker: -worker.job_count)
        if assigned := self._assign_jobs(workers, requirements, count, prefetchable):
            self.memory.start_jobs(job_type, assigned)
            self.started_counts[job_type] += assigned
        if prefetchable and assigned < count:
            assigned += self._prefetch_jobs(workers, requirements, count - assigned)
        if not assigned:
            needs_empty_worker = requirements.isolated or not workers
            self._record_refusal(requirements, count, prefetchable, needs_empty_worker)
        return assigned

    def extend_assignment(self, assignment: Assignment, worker_id: int, count: int) -> int:
        """Return how many of `count` jobs like those of `assignment` can move to `worker_id`.

        They need no more memory there, since jobs are prefetched only when every slot is reserved.
        """
        requirements, prefetchable = assignment.requirements, assignment.prefetchable
        workers = [w for w in self._select_workers(requirements) if w.worker_id == worker_id]
        assignment_count = len(self.assignments)
        moved_count = self._assign_jobs(workers, requirements, count, prefetchable)
        if prefetchable:
            moved_count += self._prefetch_jobs(workers, requirements, count - moved_count)
        del self.assignments[assignment_count:]
        return moved_count

    def _select_workers(self, requirements: Requirements) -> list[WorkerSnapshot]:
        draining_ids = self._get_draining_worker_ids(requirements.placement_key)
        return [
            worker
            for worker in self.workers
            if not worker.closed
            and worker.available_bytes >= requirements.required_bytes
            and worker.worker_id not in draining_ids
            and (not worker.job_count or worker.is_async in (None, requirements.is_async))
        ]

    def _prefetch_jobs(
        self, workers: Sequence[WorkerSnapshot], requirements: Requirements, count: int
    ) -> int:
        # Prefetched jobs take every slot that frees, which would prolong any starvation.
        if self.starved or self._previously_starved:
            return 0
        fast_workers = [worker for worker in workers if not worker.has_slow_job]
        return self._assign_jobs(fast_workers, requirements, count, True, prefetch=True)

    def _build_requirements(self, partition: Partition) -> Requirements:
        runnable_key = partition.runnable_key
        profile, history = self._profiles[runnable_key], self.memory.history.get(runnable_key)
        job_type = profile.get_job_type(partition)
        required_bytes = self.memory.get_required_bytes(job_type)
        isolated = partition.isolated or self.memory.needs_isolation(job_type)
        is_large = required_bytes > MAX_PREFETCH_JOB_BYTES
        may_prefetch = not (isolated or is_large or partition.at_most_once or partition.budgeted)
        fits_time_limit = history is None or history.finishes_within(self._remaining_seconds)
        return Requirements(
            *(partition.placement_key, job_type, required_bytes, profile.is_async, isolated),
            slot_count=1 if isolated else profile.slot_count,
            prefetch_count=profile.prefetch_count if may_prefetch else 0,
            exceeds_time_limit=not fits_time_limit,
        )

    def _is_instant(self, requirements: Requirements) -> bool:
        return self._profiles[requirements.job_type.runnable_key].is_instant

    def _get_draining_worker_ids(self, placement_key: str) -> set[int | None]:
        """Return the workers that are being drained for keys other than `placement_key`."""
        starved = {**self._previously_starved, **self.starved}
        return {worker_id for key, worker_id in starved.items() if key != placement_key}

    def _assign_jobs(
        self,
        workers: Sequence[WorkerSnapshot],
        requirements: Requirements,
        requested_count: int,
        prefetchable: bool,
        prefetch: bool = False,
    ) -> int:
        """Fill the slots of `workers` in order, or with `prefetch` their prefetch buffers."""
        remaining = requested_count
        max_jobs = requirements.slot_count + (requirements.prefetch_count if prefetch else 0)
        # A prefetched job reuses the memory of the job that it follows.
        job_bytes = 0 if prefetch else requirements.required_bytes
        for worker in workers:
            memory_bound = worker.available_bytes // job_bytes if job_bytes else remaining
            count = min(remaining, max_jobs - worker.job_count, worker.remaining_jobs, memory_bound)
            if count > 0:
                worker.job_count += count
                worker.remaining_jobs -= count
                worker.available_bytes -= count * job_bytes
                worker.is_async, worker.slot_count = requirements.is_async, requirements.slot_count
                worker.closed = requirements.isolated
                worker.has_slow_job |= not prefetchable
                self.assignments.append(
                    Assignment(worker.worker_id, count, requirements, prefetchable)
                )
                remaining -= count
        return requested_count - remaining

    def _record_refusal(
        self, requirements: Requirements, count: int, prefetchable: bool, needs_empty_worker: bool
    ) -> None:
        """Record that `count` jobs found no worker, and choose one to drain if they need it."""
        key, job_type = requirements.placement_key, requirements.job_type
        self.refusal_reasons[key] = f"every worker is busy (there are {len(self.workers)})"
        # If a worker ran out of short jobs, the database is the bottleneck, not the pool.
        demand = (
            int(not self._had_idle_worker) if prefetchable else -(-count // requirements.slot_count)
        )
        is_cpu_bound = self._profiles[job_type.runnable_key].is_cpu_bound
        if prefetchable and not needs_empty_worker and is_cpu_bound:
            fast_count = sum(not w.has_slow_job and not w.closed for w in self.workers)
            if fast_count >= self._core_count:
                demand = 0  # CPU-bound jobs gain nothing from more workers than cores.
        self.worker_demand[job_type] = max(self.worker_demand.get(job_type, 0), demand)
        self.bloated_worker_ids.update(
            worker.worker_id
            for worker in self.workers
            if not worker.job_count and worker.available_bytes < requirements.required_bytes
        )
        if needs_empty_worker:
            # Two keys that drained the same worker would exclude each other from it.
            draining_ids = self._get_draining_worker_ids(key)
            previous_id = self._previously_starved.get(key)
            selected = min(
                (w for w in self.workers if not w.closed and w.worker_id not in draining_ids),
                key=lambda worker: (worker.worker_id != previous_id, worker.job_count),
                default=None,
            )
            self.starved[key] = selected.worker_id if selected else None
        elif not prefetchable:
            self.starved.setdefault(key, None)
