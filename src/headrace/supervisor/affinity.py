"""Sends a job to the worker that has its state in memory, as a run's worker has its body."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from msgspec.structs import replace

from headrace.domain.records import StoredJob
from headrace.policy.resources.worker_allocation import Assignment, WorkerAllocator
from headrace.supervisor.worker_handles import Worker

MAX_TRACKED_JOBS: Final = 10_000
MAX_IDLE_SECONDS: Final = 1.0  # A worker that is idle for longer attracts no job, so it can retire.

type AssignedJobs = tuple[Assignment, Sequence[StoredJob]]


class WorkerAffinity:
    """A preference only: a job whose worker has no capacity runs where it was allocated."""

    def __init__(self, workers: Mapping[int, Worker]) -> None:
        self._workers = workers
        self._worker_ids: OrderedDict[int, int] = OrderedDict()  # By job id, oldest first.

    def record_worker(self, jobs: Iterable[StoredJob], worker_id: int) -> None:
        worker_ids = self._worker_ids
        for job in jobs:
            worker_ids[job.id] = worker_id
            worker_ids.move_to_end(job.id)
        while len(worker_ids) > MAX_TRACKED_JOBS:
            worker_ids.popitem(last=False)

    def reassign_jobs(
        self, assigned: list[AssignedJobs], allocator: WorkerAllocator
    ) -> list[AssignedJobs]:
        """Redistribute the jobs that have equal requirements among the workers."""
        if not self._worker_ids or len(allocator.workers) < 2:
            return assigned
        groups: dict[tuple[int, bool], list[AssignedJobs]] = {}
        for assignment, jobs in assigned:
            key = (id(assignment.requirements), assignment.prefetchable)
            groups.setdefault(key, []).append((assignment, jobs))
        return [
            pair for group in groups.values() for pair in self._reassign_group(group, allocator)
        ]

    def _reassign_group(
        self, group: list[AssignedJobs], allocator: WorkerAllocator
    ) -> list[AssignedJobs]:
        jobs = [job for _, assigned in group for job in assigned]
        preferred_ids = [self._worker_ids.get((job.continuation or job).id) for job in jobs]
        if not any(preferred_ids):
            return group
        template, now = group[0][0], time.monotonic()
        allocated_counts = dict.fromkeys([snapshot.worker_id for snapshot in allocator.workers], 0)
        for assignment, _ in group:
            allocated_counts[assignment.worker_id] += assignment.job_count
        # By worker id: how many it accepts of the jobs that prefer it, and of the other jobs. The
        # second is negative for a worker that accepts more jobs than it was allocated.
        preferred_counts, other_counts = {}, {}
        for worker_id, allocated_count in allocated_counts.items():
            worker, count = self._workers.get(worker_id), preferred_ids.count(worker_id)
            if count > allocated_count:
                is_active = worker and (worker.jobs or now - worker.idle_since < MAX_IDLE_SECONDS)
                extra_count = count - allocated_count if is_active else 0
                count = allocated_count + allocator.extend_assignment(
                    template, worker_id, extra_count
                )
            preferred_counts[worker_id], other_counts[worker_id] = count, allocated_count - count
        other_ids = (id for id, count in other_counts.items() for _ in range(count))
        jobs_by_worker: dict[int, list[StoredJob]] = {}
        for job, preferred_id in zip(jobs, preferred_ids, strict=True):
            if preferred_id and preferred_counts.get(preferred_id):
                preferred_counts[worker_id := preferred_id] -= 1
            else:
                worker_id = next(other_ids)
            jobs_by_worker.setdefault(worker_id, []).append(job)
        return [
            (replace(template, worker_id=worker_id, job_count=len(worker_jobs)), worker_jobs)
            for worker_id, worker_jobs in jobs_by_worker.items()
        ]
