"""Spawns and stops a pool's workers, as the scaling policy decides."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Final

from headrace.domain.errors import DatabaseUnavailable, HeadraceError, InvalidValue
from headrace.domain.units import format_duration, format_size
from headrace.policy.resources.pool_size import (
    PoolBounds,
    PoolState,
    WorkerDemand,
    decide_scaling,
    select_workers_to_reclaim,
)
from headrace.policy.resources.pool_status import MemoryStatus, PoolStatus, WorkerStatus
from headrace.policy.resources.worker_allocation import WorkerAllocator
from headrace.supervisor.memory_monitor import MemoryMonitor
from headrace.supervisor.worker_handles import Worker
from headrace.worker.protocol import Quit

log = logging.getLogger("headrace")

QUIT_TIMEOUT: Final = 10.0
MAX_START_FAILURES: Final = 5  # Consecutive. The supervisor then exits with an error.
MIN_UPTIME: Final = 2.0  # A worker that exits sooner, before any job, has failed to start.
SPAWN_RETRY_DELAY: Final = 2.0


class PoolScaler:
    def __init__(self, monitor: MemoryMonitor, spawn_worker: Callable[[], None]) -> None:
        self.fatal_error: HeadraceError | None = None
        self.reason = "starting"  # Why the pool has its current size.
        self._monitor, self._spawn_worker = monitor, spawn_worker
        flags = self._flags = monitor.flags
        self._workers, self._memory = monitor.workers, monitor.memory
        self._bounds = PoolBounds(flags.min_workers, flags.max_workers, flags.idle_grace)
        self._any_worker_started = False
        # Consecutive exits before a worker was ready, and within `MIN_UPTIME` after.
        self._startup_failure_count = self._early_exit_count = 0
        self._next_spawn_at = 0.0

    @property
    def is_resizing(self) -> bool:
        return any(worker.stopping or not worker.ready for worker in self._workers.values())

    def mark_ready(self, worker: Worker) -> None:
        worker.ready = worker.started = True
        worker.idle_since = time.monotonic()
        self._monitor.sample_new_worker(worker)
        self._startup_failure_count = 0
        if not self._any_worker_started:
            self._any_worker_started = True
            self._check_memory_flags(worker.footprint.size)

    def _check_memory_flags(self, idle_size: int) -> None:
        """Set `fatal_error` if idle workers of `idle_size` bytes already exceed a memory flag."""
        flags, count = self._flags, max(self._flags.min_workers, 1)
        if flags.max_worker_memory is not None and flags.max_worker_memory <= idle_size:
            self.fatal_error = InvalidValue(
                f"--max-worker-memory is {format_size(flags.max_worker_memory)}, "
                f"but an idle worker already takes {format_size(idle_size)}."
            )
        total = self._monitor.supervisor_bytes + count * idle_size
        if flags.max_memory is not None and flags.max_memory <= total:
            self.fatal_error = InvalidValue(
                f"--max-memory is {format_size(flags.max_memory)}, but the supervisor and its idle "
                f"workers ({count} of {format_size(idle_size)}) already take {format_size(total)}."
            )

    def handle_unexpected_exit(self, worker: Worker, exit_description: str) -> None:
        """Log the exit. After a failure to start, back off exponentially or set `fatal_error`."""
        is_early = not worker.accepted_count and time.monotonic() - worker.idle_since < MIN_UPTIME
        if worker.started and not is_early:
            self._early_exit_count = 0
            log.warning(
                "A worker %s, with %s jobs in it.",
                *(exit_description, len(worker.jobs)),
                extra={"event": "worker.died"},
            )
            return
        if worker.started:
            failure_count = self._early_exit_count = self._early_exit_count + 1
        else:
            failure_count = self._startup_failure_count = self._startup_failure_count + 1
        cause = worker.startup_error or f"It {exit_description}."
        message = f"A worker could not start.\n{cause}".rstrip()
        is_app_broken = worker.startup_error and not self._any_worker_started
        if failure_count >= MAX_START_FAILURES or is_app_broken:
            self.fatal_error = self.fatal_error or HeadraceError(message)
        elif not self.fatal_error:
            self._next_spawn_at = time.monotonic() + 0.1 * 2**failure_count
            log.warning("%s", message, extra={"event": "worker.not_started"})

    def resize_pool(self, allocator: WorkerAllocator) -> None:
        """Call this just after dispatching `allocator`, when no job is in transit to a worker."""
        self._recycle_workers(allocator.bloated_worker_ids)
        if not self.is_resizing:
            self._reclaim_memory()
        now = time.monotonic()
        active = [worker for worker in self._workers.values() if not worker.stopping]
        allocated_ids = {snapshot.worker_id for snapshot in allocator.workers}
        # A worker that became ready during the cycle has not been offered a job yet.
        idle = [worker for worker in self._get_idle_workers() if worker.id in allocated_ids]
        idle.sort(key=lambda worker: worker.idle_since)
        pool = PoolState(
            size=len(active),
            idle_seconds=[now - worker.idle_since for worker in idle],
            available_bytes=self._memory.available,
            new_worker_bytes=self._memory.new_worker_bytes,
            starting_count=sum(worker.id not in allocated_ids for worker in active),
        )
        decision = decide_scaling(self._bounds, pool, self._measure_demand(allocator))
        self.reason, change = decision.reason, decision.change
        for worker in idle[: max(0, -change)]:
            self._retire_worker(
                worker, f"it was idle for {format_duration(self._flags.idle_grace)}"
            )
        if active and active[-1].accepted_count:
            self._early_exit_count = 0
        if change > 0 and self.spawn_workers(change) and pool.size >= self._flags.min_workers:
            log.info(
                "Growing to %s workers, because jobs wait for one.",
                len(self._workers),
                extra={"event": "pool.grown"},
            )

    def _measure_demand(self, allocator: WorkerAllocator) -> WorkerDemand:
        # The maximum, not the sum: two job types may compete for the same capacity in a limit.
        demands = allocator.worker_demand
        job_type, worker_count = max(demands.items(), key=lambda item: item[1], default=(None, 0))
        return WorkerDemand(
            worker_count,
            job_bytes=self._memory.get_required_bytes(job_type) if job_type else 0,
            blocked_on_workers=bool(demands),
            blocked_on_memory=bool(allocator.blocked_on_memory),
        )

    def spawn_workers(self, count: int) -> int:
        """Return how many were spawned. Stopping workers count towards `--max-workers`."""
        initial_count = len(self._workers)
        if not self.fatal_error and time.monotonic() >= self._next_spawn_at:
            try:
                for _ in range(min(count, self._flags.max_workers - initial_count)):
                    self._spawn_worker()
            except (OSError, DatabaseUnavailable) as error:
                self._next_spawn_at = time.monotonic() + SPAWN_RETRY_DELAY
                log.warning(
                    "A worker could not start: %s", error, extra={"event": "worker.not_started"}
                )
        return len(self._workers) - initial_count

    def stop_worker(self, worker: Worker, timeout: float) -> None:
        """Ask `worker` to exit, and kill it after `timeout` seconds."""
        worker.stopping = True
        worker.send_command(Quit())
        asyncio.get_running_loop().call_later(timeout, worker.kill)

    def _retire_worker(self, worker: Worker, reason: str) -> None:
        log.info("Worker %s leaves: %s.", worker.pid, reason, extra={"event": "worker.retired"})
        self.stop_worker(worker, QUIT_TIMEOUT)

    def _get_idle_workers(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if worker.state == "idle"]

    def _recycle_workers(self, bloated_ids: set[int]) -> None:
        """Stop the idle workers that have reached `--max-jobs` or `--max-worker-memory`."""
        max_jobs, max_bytes = self._flags.max_jobs, self._flags.max_worker_memory
        for worker in self._get_idle_workers():
            size, job_count = worker.footprint.size, worker.accepted_count
            if max_jobs and job_count >= max_jobs:
                self._retire_worker(worker, f"it has run its --max-jobs of {max_jobs}")
            elif max_bytes and job_count and (size > max_bytes or worker.id in bloated_ids):
                bloated_ids.clear()  # One new worker may be enough for the waiting job.
                reason = f"it holds {format_size(size)} of its cap of {format_size(max_bytes)}"
                self._retire_worker(worker, reason)

    def _reclaim_memory(self) -> None:
        """Stop idle workers if their memory would let the job with the reservation start."""
        memory = self._memory
        if memory.reservation is None or not memory.measures_jobs:
            return
        sizes = {worker: worker.footprint.size for worker in self._get_idle_workers()}
        shortfall = memory.get_required_bytes(memory.reservation.job_type) - memory.available
        surplus = len(self._workers) - memory.min_workers
        for worker in select_workers_to_reclaim(sizes, memory.new_worker_bytes, surplus, shortfall):
            reason = f"a waiting job needs the {format_size(sizes[worker])} that it holds"
            self._retire_worker(worker, reason)

    def build_status(self) -> PoolStatus:
        """Sizes are rounded, so that an idle supervisor's status rarely needs to be rewritten."""
        memory_status = None
        if headroom := self._memory.headroom:
            used = _round_down_size(headroom.used)
            reserved = _round_down_size(headroom.free - self._memory.available)
            memory_status = MemoryStatus(headroom.source, headroom.limit, used, reserved)
        workers = [
            WorkerStatus(w.pid, w.state, len(w.jobs), _round_down_size(w.footprint.size))
            for w in self._workers.values()
        ]
        bounds = (self._flags.min_workers, self._flags.max_workers)
        pool_bytes = _round_down_size(self._monitor.pool_bytes)
        return PoolStatus(workers, *bounds, self.reason, memory_status, pool_bytes)


def _round_down_size(size: int) -> int:
    """Round down to eight significant bits, and to a multiple of 1 MiB."""
    shift = max(20, size.bit_length() - 8)
    return max(size, 0) >> shift << shift
