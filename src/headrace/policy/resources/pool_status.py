"""The status of a worker pool, as its supervisor publishes it."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from msgspec import Struct, convert

type WorkerState = Literal["starting", "idle", "busy", "leaving"]


class WorkerStatus(Struct):
    pid: int
    state: WorkerState
    jobs: int
    memory: int


class MemoryStatus(Struct):
    """The tightest limit on a pool's memory, in bytes."""

    source: str
    limit: int
    used: int
    reserved: int  # For running jobs, beyond what they have allocated.


class PoolStatus(Struct):
    workers: list[WorkerStatus] = []
    min_workers: int = 0
    max_workers: int = 0
    reason: str = "starting"  # Why the pool has this size.
    memory: MemoryStatus | None = None
    pool_memory: int = 0

    @classmethod
    def from_details(cls, details: Mapping[str, Any]) -> Self:
        return convert(details, cls)
