"""The scaling policy: how many workers a pool should have, and why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from headrace.domain.units import format_duration, format_size


@dataclass(frozen=True, slots=True)
class PoolBounds:
    minimum: int
    maximum: int
    idle_grace: float


@dataclass(frozen=True, slots=True)
class PoolState:
    size: int  # Workers that are not stopping, including `starting_count`.
    idle_seconds: Sequence[float]  # One entry for each idle worker.
    available_bytes: int
    new_worker_bytes: int
    starting_count: int = 0  # Workers that the last admission cycle could not use yet.


@dataclass(frozen=True, slots=True)
class WorkerDemand:
    """What the last admission cycle could not place."""

    worker_count: int  # Additional workers that the refused jobs could use.
    job_bytes: int = 0  # The memory that one of those jobs requires.
    blocked_on_workers: bool = False
    blocked_on_memory: bool = False


@dataclass(frozen=True, slots=True)
class ScalingDecision:
    change: int  # Workers to spawn or, if negative, idle workers to stop.
    reason: str


def get_default_max_workers(core_count: int) -> int:
    # Most jobs wait on I/O, so even one core keeps several workers busy.
    return max(4, core_count)


def decide_scaling(bounds: PoolBounds, pool: PoolState, demand: WorkerDemand) -> ScalingDecision:
    """Return the next change to the pool's size, and the reason that its status shows."""
    if pool.size < bounds.minimum:
        return ScalingDecision(bounds.minimum - pool.size, "starting up to the minimum")
    if demand.worker_count:
        return _decide_growth(bounds, pool, demand)
    grace = format_duration(bounds.idle_grace)
    expired_count = sum(seconds >= bounds.idle_grace for seconds in pool.idle_seconds)
    if stop_count := min(expired_count, pool.size - bounds.minimum):
        return ScalingDecision(-stop_count, f"shrinking, after {grace} idle")
    if demand.blocked_on_memory:
        reason = "jobs wait for memory, not for a worker"
    elif demand.blocked_on_workers and pool.size < bounds.maximum:
        reason = "its jobs are so brief that more workers would not help"
    elif bounds.minimum == bounds.maximum:
        reason = "its size is fixed"
    elif pool.size == bounds.minimum:
        reason = "at the minimum, and no job waits for a worker"
    elif pool.idle_seconds:
        reason = f"idle workers leave after {grace}"
    else:
        reason = "all are busy, and no job waits for a worker"
    return ScalingDecision(0, reason)


def _decide_growth(bounds: PoolBounds, pool: PoolState, demand: WorkerDemand) -> ScalingDecision:
    """Spawn the workers in `demand` that are not starting yet, as far as memory allows."""
    required = pool.new_worker_bytes + demand.job_bytes
    available = pool.available_bytes - pool.starting_count * demand.job_bytes
    spawn_count = min(
        demand.worker_count - pool.starting_count,
        bounds.maximum - pool.size,
        available // max(required, 1),
    )
    if spawn_count > 0 or pool.starting_count:
        return ScalingDecision(max(0, spawn_count), "growing, because jobs wait for a worker")
    if bounds.minimum == bounds.maximum:
        return ScalingDecision(0, "its size is fixed")
    if pool.size >= bounds.maximum:
        return ScalingDecision(0, "at the maximum, and jobs wait for a worker")
    return ScalingDecision(
        0,
        f"jobs wait for a worker, but another needs {format_size(required)} of memory and "
        f"{format_size(max(0, available))} is free",
    )


def select_workers_to_reclaim[Worker](
    idle_sizes: Mapping[Worker, int], new_worker_bytes: int, surplus_count: int, shortfall: int
) -> list[Worker]:
    """Return idle workers whose exit frees `shortfall` bytes, or none if that is impossible.

    Up to `surplus_count` of them need no replacement; a replacement costs `new_worker_bytes`.
    One idle worker is always kept or replaced, to run the waiting job.
    """
    selected: list[Worker] = []
    for worker in sorted(idle_sizes, key=idle_sizes.__getitem__, reverse=True):
        is_replaced = len(selected) >= min(surplus_count, len(idle_sizes) - 1)
        freed = idle_sizes[worker] - (new_worker_bytes if is_replaced else 0)
        if shortfall > 0 and freed > 0:
            selected.append(worker)
            shortfall -= freed
    return selected if shortfall <= 0 else []
