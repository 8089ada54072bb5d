"""Holds the jobs that were claimed as successors, and starts each when a predecessor has ended."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Container, Sequence

from headrace.domain.records import (
    ExitReason,
    Outcome,
    Partition,
    StoredJob,
    compute_excess,
)
from headrace.engine.outcomes import EndedAttempt
from headrace.policy.admission.handover import SUCCESSOR_TIMEOUT

# Starts as many as possible of one partition's jobs, and returns how many. It also takes the ids
# of those that are rate-limited.
type JobStarter = Callable[[Sequence[StoredJob], Container[int]], int]


class Successors:
    """See `policy.admission.handover`. A successor that does not start is returned as unstarted."""

    def __init__(self, release_attempts: Callable[[list[EndedAttempt]], None]) -> None:
        self.jobs: dict[Partition, list[StoredJob]] = {}  # Oldest first. No list is empty.
        self._release_attempts = release_attempts
        self._expiry_times: dict[int, float] = {}  # By job id.
        self._rate_limited_ids: set[int] = set()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def job_ids(self) -> Collection[int]:
        return self._expiry_times.keys()

    def add_jobs(
        self, jobs: Sequence[StoredJob], rate_limited_ids: Container[int], requested_at: float
    ) -> None:
        """`requested_at` is a monotonic time before the cycle that claimed `jobs`."""
        for job in jobs:
            self.jobs.setdefault(job.spec.partition, []).append(job)
            until_deadline = math.inf if job.deadline is None else job.deadline - job.claimed_at
            self._expiry_times[job.id] = requested_at + min(SUCCESSOR_TIMEOUT, until_deadline)
            if job.id in rate_limited_ids:
                self._rate_limited_ids.add(job.id)
        if self._timer is None:
            self._release_expired()

    def replace_predecessors(
        self, ended: Sequence[EndedAttempt], start_jobs: JobStarter
    ) -> list[EndedAttempt]:
        """Start a successor for each of `ended`, which no cycle has seen, and note it there.

        Return the successors that must not start. The caller records them with `ended`, or else a
        later job of their partition could overtake them.
        """
        if self._get_remaining_seconds() <= 0 or not all(map(_allows_handover, ended)):
            return self._pop_jobs(list(self.jobs))
        unstarted = []
        for partition, queue in list(self.jobs.items()):
            predecessors = [
                (job, outcome)
                for job, outcome in ended
                if job.spec.partition == partition and not outcome.successor_id
            ]
            if not (jobs := queue[: len(predecessors)]):
                continue
            costs = [job.spec.cost for job in (*jobs, *[job for job, _ in predecessors])]
            is_uniform = costs.count(costs[0]) == len(costs)
            count = start_jobs(jobs, self._rate_limited_ids) if is_uniform else 0
            for job, (_, outcome) in zip(jobs[:count], predecessors, strict=False):
                outcome.successor_id = job.id
                self._remove_job(job)
            del queue[:count]
            if count < len(predecessors) or not queue:
                unstarted += self._pop_jobs([partition])
        return unstarted

    def release_jobs(self) -> None:
        """Give every successor back."""
        if self.jobs:
            self._release_attempts(self._pop_jobs(list(self.jobs)))

    def _release_expired(self) -> None:
        self._timer = None
        if (remaining := self._get_remaining_seconds()) > 0:
            self._timer = asyncio.get_running_loop().call_later(remaining, self._release_expired)
        else:
            self.release_jobs()

    def _get_remaining_seconds(self) -> float:
        return min(self._expiry_times.values(), default=0.0) - time.monotonic()

    def _pop_jobs(self, partitions: list[Partition]) -> list[EndedAttempt]:
        jobs = [job for partition in partitions for job in self.jobs.pop(partition)]
        for job in jobs:
            self._remove_job(job)
        return [(job, Outcome(job.id, ExitReason.UNSTARTED)) for job in jobs]

    def _remove_job(self, job: StoredJob) -> None:
        del self._expiry_times[job.id]
        self._rate_limited_ids.discard(job.id)


def _allows_handover(attempt: EndedAttempt) -> bool:
    """A failure, a throttle or a charge above the declared cost may change what admission does."""
    job, outcome = attempt
    return outcome.exit_reason is ExitReason.RETURNED and not (
        outcome.charged and compute_excess(outcome.charged, job.spec.cost)
    )
