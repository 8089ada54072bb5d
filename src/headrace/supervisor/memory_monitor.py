"""Samples a pool's memory, records task history, and kills a worker when memory is exhausted."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Final

from headrace.domain.records import OUT_OF_MEMORY, ExitReason, Outcome
from headrace.domain.units import format_size
from headrace.policy.resources.footprint import JobType
from headrace.policy.resources.headroom import MIB, Headroom
from headrace.policy.resources.history import History
from headrace.policy.resources.memory import UNLIMITED, MemoryAdmission
from headrace.policy.resources.pressure import (
    VictimCandidate,
    choose_victim,
    compute_sample_interval,
    infer_requirements,
)
from headrace.policy.resources.worker_allocation import WorkerAllocator
from headrace.supervisor.cgroup import Cgroups
from headrace.supervisor.memory_readings import (
    CurrentProcessGauge,
    count_usable_cores,
    read_system_memory,
)
from headrace.supervisor.shared_history import SharedHistory
from headrace.supervisor.worker_handles import Worker
from headrace.worker.flags import Flags

log = logging.getLogger("headrace")

IDLE_SAMPLE_INTERVAL: Final = 1.0
SLOW_START_SAMPLE_INTERVAL: Final = 0.02
SIZE_TOLERANCE: Final = 2 * MIB  # Workers that have leaked nothing differ by this much.
MIN_CPU_FOR_GROWTH: Final = 0.001  # CPU seconds in which a process can touch only a few MiB.
WATCHDOG_BYTES: Final = 10 * MIB

_COMPLETED: Final = (ExitReason.RETURNED, ExitReason.RAISED)


class MemoryMonitor:
    def __init__(
        self,
        flags: Flags,
        workers: Mapping[int, Worker],
        history: SharedHistory,
        uses_processes: bool,
        request_cycle: Callable[[], None],
    ) -> None:
        """Without `uses_processes`, jobs share this process and their memory is not measured."""
        self.flags, self.workers = flags, workers
        self.memory = MemoryAdmission(
            history.tasks,
            max(flags.min_workers, 1),
            flags.max_worker_memory,
            measures_jobs=uses_processes,
        )
        self.supervisor_bytes = 0
        self._history, self._uses_processes = history, uses_processes
        self._request_cycle = request_cycle
        self._loop = asyncio.get_running_loop()
        self._cgroups = Cgroups()
        self.core_count = count_usable_cores(self._cgroups)
        self._gauge = CurrentProcessGauge()
        self._system_readings: list[Headroom] = []
        self._pool_bytes_at_reading = 0
        self._system_read_at = self._all_sampled_at = -IDLE_SAMPLE_INTERVAL
        self._blocked_types: Sequence[JobType] = ()
        self._timer: asyncio.TimerHandle | None = None
        self._next_sample_at = 0.0
        self._sample_pool()
        # The estimate until a worker has started. It imports much the same modules.
        self.memory.new_worker_bytes = self.supervisor_bytes

    @property
    def pool_bytes(self) -> int:
        return self.supervisor_bytes + sum([w.footprint.size for w in self.workers.values()])

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def sample_new_worker(self, worker: Worker) -> None:
        self._sample_worker(worker)
        self.memory.new_worker_bytes = worker.footprint.size + SIZE_TOLERANCE

    def sample_after_jobs(self, worker: Worker) -> None:
        """Sample a worker whose jobs have ended, unless its size cannot have changed much."""
        cpu_seconds = worker.reported_cpu - worker.cpu_at_last_sample
        if cpu_seconds > MIN_CPU_FOR_GROWTH or worker.footprint.growth > SIZE_TOLERANCE:
            worker.cpu_at_last_sample = worker.reported_cpu
            self._sample_worker(worker, scan=False)

    def _sample_worker(self, worker: Worker, scan: bool = True) -> None:
        sample = worker.gauge.read_memory(scan)
        if sample.current:
            worker.footprint.record_size(sample.current, sample.peak, self.memory.estimate_bytes)

    def refresh_admission(self) -> MemoryAdmission:
        """Update `memory`, adjusting the last system readings by the pool's growth."""
        pool_bytes, workers = self.pool_bytes, self.workers.values()
        growth = pool_bytes - self._pool_bytes_at_reading
        readings = [
            Headroom(
                reading.source,
                reading.limit,
                reading.used + growth,
                reading.safety_margin,
                reading.scope,
            )
            for reading in self._system_readings
        ]
        if self.flags.max_memory is not None:
            readings.append(Headroom("--max-memory", self.flags.max_memory, pool_bytes))
        expected = self.memory.new_worker_bytes
        startup_bytes = sum([max(0, expected - w.footprint.size) for w in workers if not w.started])
        footprints = [worker.footprint for worker in workers]
        self.memory.apply_readings(readings, footprints, startup_bytes, time.monotonic())
        return self.memory

    def apply_allocation(self, allocator: WorkerAllocator) -> None:
        """Repeat on `memory` the changes that a committed `allocator` made to its copy."""
        self.memory.deduct_peer_reservations(allocator.memory.peer_reserved_bytes)
        self.apply_started_jobs(allocator)
        self._blocked_types = list(allocator.blocked_on_memory.values())
        for job_type in self._blocked_types:
            self.memory.defer_job(job_type)
        for job_type in allocator.worker_demand:
            self.memory.renew_waiter(job_type)
        if self._blocked_types:
            self._schedule_sample(is_busy=True)

    def apply_started_jobs(self, allocator: WorkerAllocator) -> None:
        """Reserve in `memory` what `allocator` reserved in its copy."""
        for job_type, count in allocator.started_counts.items():
            self.memory.start_jobs(job_type, count)
        if allocator.assignments:
            self._schedule_sample(is_busy=True)

    def record_outcomes(
        self, worker: Worker, job_type: JobType, outcomes: list[Outcome]
    ) -> list[float]:
        """Release ended jobs' memory and add a history sample. Call `sample_after_jobs` first.

        Returns the durations of the jobs that returned or raised.
        """
        peak = worker.footprint.remove_jobs(job_type, len(outcomes))
        self.memory.end_jobs(job_type, len(outcomes))
        completed = [outcome for outcome in outcomes if outcome.exit_reason in _COMPLETED]
        durations = [outcome.wall_seconds for outcome in completed]
        key, peaks = job_type.runnable_key, (peak,) if self._uses_processes else ()
        if completed:
            cpu_seconds = max([outcome.cpu_seconds for outcome in completed])
            sample = History((max(durations),), (cpu_seconds,), peaks, peaks, time.time())
            self._history.add_sample(key, sample)
        elif aborted := [
            o for o in outcomes if o.exit_reason in (ExitReason.INTERRUPTED, ExitReason.CRASHED)
        ]:
            # An aborted job gives only lower bounds, so record those that exceed the estimates.
            history = self._history.tasks.get(key) or History()
            duration = max(outcome.wall_seconds for outcome in aborted)
            sample = History(
                wall=(duration,) if duration > history.high_duration else (),
                peaks=peaks if peak > max(history.high_peak, SIZE_TOLERANCE) else (),
                updated_at=time.time(),
            )
            self._history.add_sample(key, sample)
        if required_bytes := worker.inferred_requirements.get(job_type):
            for outcome in outcomes:
                if outcome.failure and outcome.failure.type == OUT_OF_MEMORY:
                    outcome.memory = required_bytes
        return durations

    def _sample_pool(self) -> None:
        """Sample the busy workers, and the rest and the system when due. Then act on the result."""
        now, workers = time.monotonic(), self.workers.values()
        if sample_all := now - self._all_sampled_at >= IDLE_SAMPLE_INTERVAL:
            self._all_sampled_at = now
            if self._uses_processes:
                self.supervisor_bytes = self._gauge.read_memory().current + WATCHDOG_BYTES
        for worker in workers:
            if worker.jobs or sample_all or not worker.started:
                self._sample_worker(worker)
            if not self._uses_processes and not worker.jobs:
                self.memory.new_worker_bytes = worker.footprint.size
        free = min([reading.free for reading in self._system_readings], default=0)
        growth = self.pool_bytes - self._pool_bytes_at_reading
        is_due = now - self._system_read_at >= compute_sample_interval(
            free - growth, self.core_count
        )
        if is_due and not self.flags.no_system_memory:
            self._system_readings = read_system_memory(self._cgroups)
            self._system_read_at, self._pool_bytes_at_reading = now, self.pool_bytes
        memory = self.refresh_admission()
        self._relieve_pressure()
        if any(memory.count_admissible(job_type) for job_type in self._blocked_types):
            self._blocked_types = ()
            self._request_cycle()
        self._next_sample_at = float("inf")
        self._schedule_sample(is_busy=any(worker.jobs for worker in workers))

    def _schedule_sample(self, is_busy: bool) -> None:
        """Schedule `_sample_pool`, unless it is already scheduled to run sooner."""
        headroom, delay = self.memory.headroom, IDLE_SAMPLE_INTERVAL
        if is_busy:
            delay = compute_sample_interval(
                headroom.free if headroom else UNLIMITED, self.core_count
            )
            if any(
                self.memory.estimate_bytes(job_type) is None for job_type in self._blocked_types
            ):
                delay = min(delay, SLOW_START_SAMPLE_INTERVAL)
        if (sample_at := time.monotonic() + delay) < self._next_sample_at:
            self.close()
            self._next_sample_at = sample_at
            self._timer = self._loop.call_later(delay, self._sample_pool)

    def _relieve_pressure(self) -> None:
        """If memory is exhausted, kill one growing worker before the kernel's OOM killer acts."""
        memory, headroom, workers = self.memory, self.memory.headroom, self.workers.values()
        is_exhausted = headroom is not None and headroom.free < 0
        for worker in workers:
            if is_exhausted and worker.jobs:
                worker.size_before_pressure = min(
                    worker.size_before_pressure, worker.footprint.size
                )
            else:
                worker.size_before_pressure = worker.footprint.size
        if not is_exhausted or not self._uses_processes or any(w.kill_reason for w in workers):
            return
        victim = choose_victim(
            VictimCandidate(
                worker,
                worker.footprint.growth,
                worker.footprint.size - worker.size_before_pressure,
                worker.footprint.sum_reserved_bytes(memory.estimate_bytes),
                not any(job.spec.partition.at_most_once for job in worker.jobs.values()),
            )
            for worker in workers
            if worker.jobs
        )
        if victim:
            victim.kill(f"was stopped as memory ran out, at {headroom}")
            victim.killed_for_memory = True
            victim.inferred_requirements = infer_requirements(
                victim.footprint, memory.estimate_bytes, memory.max_job_bytes
            )
            log.warning(
                "Memory has run out, at %s. A worker that grew by %s is stopped, and its jobs of "
                "%s are requeued.",
                headroom,
                format_size(victim.footprint.growth),
                ", ".join(sorted({f'"{job_type.name}"' for job_type in victim.footprint.usage})),
                extra={"event": "memory.interrupted"},
            )
