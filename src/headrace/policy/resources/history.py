"""Resource samples from a task's recent jobs, and the estimates derived from them."""

from collections.abc import Sequence
from functools import cached_property
from heapq import nlargest

from msgspec import Struct, field
from msgspec.structs import replace

MAX_SAMPLES = 64
OUTLIER_WINDOW = 8  # Samples.
EXCLUSION_TTL = 3600.0  # Seconds.


def estimate_high(samples: Sequence[float]) -> float:
    """Return the maximum, ignoring one outlier if it precedes the last `OUTLIER_WINDOW` samples."""
    if len(samples) <= OUTLIER_WINDOW:
        return max(samples, default=0)
    return max(sorted(samples)[-2], *samples[-OUTLIER_WINDOW:])


class TaskHistory(Struct):
    """High estimates of one job's resource use, from the task's recent jobs."""

    task: str
    samples: int
    wall_seconds: float
    cpu_seconds: float
    memory_bytes: int


class History(Struct, frozen=True, dict=True, omit_defaults=True):
    """Samples, oldest first. Jobs that are reported together give one sample: their maximum."""

    wall: tuple[float, ...] = ()
    cpu: tuple[float, ...] = ()
    peaks: tuple[int, ...] = ()
    completed_peaks: tuple[int, ...] = field(
        default=(), name="whole"
    )  # Peaks of uninterrupted jobs.
    updated_at: float = field(default=0.0, name="at")  # The Unix time of the last sample.

    @cached_property
    def high_duration(self) -> float:
        """A high estimate of one job's duration, in seconds."""
        return estimate_high(self.wall)

    @cached_property
    def high_peak(self) -> int:
        """A high estimate of the bytes by which one job grows its worker."""
        return int(estimate_high(self.peaks))

    @cached_property
    def min_peak(self) -> int:
        """The bytes that every recent completed job needed, or 0 with fewer than two samples."""
        return min(self.completed_peaks) if len(self.completed_peaks) > 1 else 0

    def expire_exclusions(self, now: float) -> History:
        """Drop `min_peak` and the slowest duration after `EXCLUSION_TTL` without a sample.

        Either can exclude the task from every worker. An excluded task produces no samples, so
        it would stay excluded even after its code was fixed.
        """
        if now - self.updated_at <= EXCLUSION_TTL:
            return self
        second_slowest = min(nlargest(2, self.wall), default=0)
        wall = tuple(min(seconds, second_slowest) for seconds in self.wall)
        return replace(self, completed_peaks=(), wall=wall)

    def append_samples(self, newer: History) -> History:
        """Return these samples followed by `newer`, truncated to the most recent."""
        return History(
            (self.wall + newer.wall)[-MAX_SAMPLES:],
            (self.cpu + newer.cpu)[-MAX_SAMPLES:],
            (self.peaks + newer.peaks)[-MAX_SAMPLES:],
            (self.completed_peaks + newer.completed_peaks)[-OUTLIER_WINDOW:],
            max(self.updated_at, newer.updated_at),
        )

    def finishes_within(self, seconds: float) -> bool:
        """Return whether a slow job fits in `seconds`. With no samples, the duration is 0."""
        return self.high_duration * 1.1 < seconds
