"""One worker's memory size, and the attribution of its growth to the jobs that it runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class JobType(NamedTuple):
    """A class of jobs that share one memory estimate."""

    runnable_key: str
    min_bytes: int = 0  # The declared `memory`, or the requirement learned from an interruption.

    @property
    def name(self) -> str:
        return self.runnable_key.split(":", 1)[-1]


type Estimator = Callable[[JobType], int | None]
"""Returns the bytes that one job is expected to need, or None if there is no estimate."""


@dataclass(slots=True)
class JobTypeUsage:
    """The part of a worker's growth that is attributed to its jobs of one type."""

    job_count: int = 0
    current_bytes: int = 0
    peak_bytes: int = 0
    max_running: int = 1  # The highest number of these jobs that ran concurrently.

    @property
    def peak_per_job(self) -> int:
        return self.peak_bytes // self.max_running


@dataclass(slots=True)
class Footprint:
    """Growth is measured from `baseline`, so no job is charged for what earlier jobs leaked."""

    size: int
    baseline: int
    slot_count: int = 1  # Jobs that run concurrently. Any further jobs are prefetched.
    usage: dict[JobType, JobTypeUsage] = field(default_factory=dict)

    @property
    def growth(self) -> int:
        return self.size - self.baseline

    def count_running(self, usage: JobTypeUsage) -> int:
        return min(usage.job_count, self.slot_count)

    def add_jobs(self, job_type: JobType, count: int, slot_count: int) -> None:
        self.slot_count = slot_count
        usage = self.usage.setdefault(job_type, JobTypeUsage())
        usage.job_count += count
        usage.max_running = max(usage.max_running, self.count_running(usage))

    def record_size(self, size: int, peak: int, estimate: Estimator) -> None:
        """Record the worker's current `size`, and its `peak` since the previous reading."""
        self.size = size
        self.baseline = min(self.baseline, size) if self.usage else size
        for usage, attributed in self._attribute_growth(peak - self.baseline, estimate):
            usage.peak_bytes = max(usage.peak_bytes, attributed)
        for usage, attributed in self._attribute_growth(size - self.baseline, estimate):
            usage.current_bytes = attributed

    def remove_jobs(self, job_type: JobType, count: int) -> int:
        """Remove `count` ended jobs and return their peak bytes per job, as last recorded."""
        usage = self.usage[job_type]
        peak_per_job, running = usage.peak_per_job, self.count_running(usage)
        leaked = max(0, usage.current_bytes - peak_per_job * max(0, running - count))
        self.baseline += leaked
        usage.current_bytes -= leaked
        usage.job_count -= count
        if usage.job_count:
            usage.peak_bytes, usage.max_running = usage.current_bytes, self.count_running(usage)
        else:
            del self.usage[job_type]
        return peak_per_job

    def sum_reserved_bytes(self, estimate: Estimator) -> int:
        """Return the bytes needed if the largest of the worker's jobs fill its slots."""
        total, free_slots = 0, self.slot_count
        jobs = ((estimate(key) or 0, usage.job_count) for key, usage in self.usage.items())
        for job_bytes, job_count in sorted(jobs, reverse=True):
            total += job_bytes * min(job_count, free_slots)
            free_slots -= min(job_count, free_slots)
        return total

    def get_pending_bytes(self, estimate: Estimator) -> int:
        """Return the reserved bytes that the jobs have not allocated yet."""
        return max(0, self.sum_reserved_bytes(estimate) - self.growth)

    def _attribute_growth(self, growth: int, estimate: Estimator) -> list[tuple[JobTypeUsage, int]]:
        """Split `growth` among the job types, first in proportion to their estimates.

        The excess over all estimates is split equally among the running jobs that have no
        estimate, or among all running jobs if each has one.
        """
        rows = [
            (usage, estimate(key), self.count_running(usage)) for key, usage in self.usage.items()
        ]
        expected = sum((job_bytes or 0) * running for _, job_bytes, running in rows)
        explained = min(growth, expected)
        has_unknown = any(job_bytes is None for _, job_bytes, _ in rows)
        weights = [
            0 if has_unknown and job_bytes is not None else running
            for _, job_bytes, running in rows
        ]
        return [
            (
                usage,
                explained * (job_bytes or 0) * running // max(expected, 1)
                + (growth - explained) * weight // sum(weights),
            )
            for (usage, job_bytes, running), weight in zip(rows, weights, strict=True)
        ]
