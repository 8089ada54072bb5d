"""A runnable's measured durations on this supervisor, and the prefetch count that follows."""

from typing import Final

from msgspec import Struct

from headrace.domain.records import Partition
from headrace.policy.resources.footprint import JobType

MAX_PREFETCH_DURATION: Final = 0.005  # Jobs with a longer mean duration are not prefetched.
PREFETCH_SECONDS: Final = 0.03  # The total duration of the jobs prefetched into one worker.
MAX_PREFETCH_COUNT: Final = 1_000
INSTANT_DURATION: Final = 0.0001  # Too short to include I/O, so the job is CPU-bound.
# A shorter job ends before the cycle that claims its successor. For a longer one, a cycle is minor.
MIN_HANDOVER_DURATION: Final = 0.002
MAX_HANDOVER_DURATION: Final = 0.15
MIN_HANDOVER_SAMPLES: Final = 8


class RunnableProfile(Struct, gc=False):
    is_async: bool
    declared_bytes: int
    slot_count: int  # Jobs of this runnable that one worker runs concurrently.
    fixed_prefetch_count: int | None = None
    recent_mean: float = 0.0  # Seconds: a moving average over about 20 jobs.
    long_term_mean: float = 0.0  # Over about 2,000 jobs, so that one stall barely changes it.
    sample_count: int = 0

    def record_durations(self, total_seconds: float, job_count: int) -> None:
        recent_weight = min(self.sample_count, 20) + job_count
        long_term_weight = min(self.sample_count, 2000) + job_count
        self.recent_mean += (total_seconds - self.recent_mean * job_count) / recent_weight
        self.long_term_mean += (total_seconds - self.long_term_mean * job_count) / long_term_weight
        self.sample_count += job_count

    def get_job_type(self, partition: Partition) -> JobType:
        return JobType(partition.runnable_key, max(self.declared_bytes, partition.memory))

    @property
    def is_instant(self) -> bool:
        return self.sample_count > 0 and self.long_term_mean < INSTANT_DURATION

    @property
    def is_cpu_bound(self) -> bool:
        """Only activations have a fixed prefetch count. They are CPU-bound at any duration."""
        return self.is_instant or self.fixed_prefetch_count is not None

    @property
    def gains_from_handover(self) -> bool:
        return (
            self.sample_count >= MIN_HANDOVER_SAMPLES
            and MIN_HANDOVER_DURATION <= self.recent_mean <= MAX_HANDOVER_DURATION
        )

    @property
    def prefetch_count(self) -> int:
        """How many jobs may wait in a worker, beyond those in its slots."""
        if self.fixed_prefetch_count is not None:
            return self.fixed_prefetch_count
        if self.recent_mean > MAX_PREFETCH_DURATION:
            return 0
        count = int(PREFETCH_SECONDS / (self.recent_mean + 1e-6))
        return min(self.sample_count * 2, MAX_PREFETCH_COUNT, count)
