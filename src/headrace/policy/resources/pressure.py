"""Memory pressure: how often to sample, which worker to kill, and what to reserve afterwards."""

from collections.abc import Iterable
from dataclasses import dataclass

from headrace.policy.resources.footprint import Estimator, Footprint, JobType
from headrace.policy.resources.headroom import MIB

_MAX_ALLOCATION_RATE = 5000 * MIB  # Roughly the bytes of new pages that a core touches per second.
_MIN_VICTIM_GROWTH = 16 * MIB


def compute_sample_interval(free_bytes: int, core_count: int) -> float:
    """Return the seconds until the next reading: less than jobs need to allocate `free_bytes`."""
    return min(0.25, max(0.005, free_bytes / (_MAX_ALLOCATION_RATE * max(1, core_count))))


@dataclass(frozen=True, slots=True)
class VictimCandidate[Worker]:
    worker: Worker
    growth: int  # Bytes since its jobs started.
    recent_growth: int  # Bytes since the last reading with free memory.
    reserved: int
    repeatable: bool  # False if it holds an at-most-once job.


def choose_victim[Worker](candidates: Iterable[VictimCandidate[Worker]]) -> Worker | None:
    """Return the worker to kill when memory is exhausted, or None if no worker is growing.

    Jobs that allocate nothing more are not interrupted because another program took the memory.
    """
    growing = [c for c in candidates if c.recent_growth > MIB and c.growth >= _MIN_VICTIM_GROWTH]
    if not growing:
        return None
    return max(growing, key=lambda c: (c.growth > c.reserved, c.repeatable, c.recent_growth)).worker


def infer_requirements(
    victim: Footprint, estimate: Estimator, max_job_bytes: int
) -> dict[JobType, int]:
    """Return the bytes to reserve for the next attempt of each job type in a killed worker."""
    if victim.slot_count == 1 or sum(usage.job_count for usage in victim.usage.values()) == 1:
        observed = sum(usage.peak_per_job for usage in victim.usage.values())
        return dict.fromkeys(victim.usage, escalate_requirement(observed, max_job_bytes))
    # A few of the concurrent jobs may have caused all the growth. Quadrupling the mean spreads
    # them over workers quickly, and the 80% cap keeps any from being excluded from this machine.
    return {
        job_type: escalate_requirement(
            min(usage.peak_per_job * 4, max_job_bytes * 8 // 10), max_job_bytes
        )
        for job_type, usage in victim.usage.items()
        if usage.peak_per_job > (estimate(job_type) or 0)
    }


def escalate_requirement(observed_bytes: int, max_job_bytes: int) -> int:
    """Return the bytes to reserve for a job that was killed at `observed_bytes`, still growing.

    The result exceeds `max_job_bytes` only if the job already used over 90% of that. It is
    rounded because each distinct requirement creates a partition.
    """
    if observed_bytes > max_job_bytes * 0.9:
        return _round_up_size(max(observed_bytes, max_job_bytes) * 11 // 10)
    return min(_round_up_size(observed_bytes * 3 // 2), max_job_bytes * 9 // 10 // MIB * MIB)


def _round_up_size(size: int) -> int:
    """Round up to four significant bits, and to a multiple of 1 MiB."""
    step = 1 << max(20, size.bit_length() - 4)
    return -(-size // step) * step
