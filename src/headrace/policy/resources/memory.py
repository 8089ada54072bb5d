"""Memory admission: how many more jobs of a type this machine can start."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct, field
from msgspec.structs import replace

from headrace.domain.units import format_size
from headrace.policy.resources.footprint import Footprint, JobType
from headrace.policy.resources.headroom import MIB, Headroom
from headrace.policy.resources.history import History

UNLIMITED = 2**62
ISOLATION_THRESHOLD = 128 * MIB  # A job this large runs alone in a worker, so its peak is exact.
ESTIMATE_FACTOR = 1.05
SLOW_START_BYTES = 2048 * MIB
SLOW_START_HALF_LIFE = 0.06
SLOW_START_RESET_GROWTH = 4 * MIB
WAITER_TTL = 3.0


@dataclass(slots=True)
class SlowStart:
    """A provisional estimate for a job type with no history, while its first jobs run.

    It starts at `SLOW_START_BYTES` and decays exponentially while the jobs do not grow. Large
    jobs thus reveal their size before many have started, and small ones wait under a second.
    """

    last_growth_at: float
    observed_bytes: int = 0

    def estimate_bytes(self, now: float) -> int:
        return int(SLOW_START_BYTES * 0.5 ** ((now - self.last_growth_at) / SLOW_START_HALF_LIFE))


@dataclass(slots=True)
class MemoryReservation:
    """Memory reserved for the job type that has waited longest.

    Other jobs backfill only the memory that it will not need, so it fits once `predecessors`, the
    jobs that were running when the reservation was made, have ended.
    """

    job_type: JobType
    predecessors: Counter[JobType]


class MemoryAdmission(Struct):
    """The pool's memory accounts, in bytes. `apply_readings` refreshes them."""

    history: Mapping[str, History]
    min_workers: int = 1
    max_worker_bytes: int | None = None
    new_worker_bytes: int = 0  # The size of a worker that has run no job.
    measures_jobs: bool = True  # False if jobs share a process with other code.
    headroom: Headroom | None = None  # The limit with the fewest free bytes.
    capacity: int = UNLIMITED  # What one job could use if no other job ran.
    available: int = UNLIMITED  # Free and not reserved for running jobs.
    reservation: MemoryReservation | None = None
    # By `Headroom.scope`: what other supervisors' jobs have reserved and not yet allocated.
    peer_reserved_bytes: Mapping[str, int] = {}
    _readings: Sequence[Headroom] = ()
    _pending_bytes: int = 0  # The same for this pool's jobs and starting workers.
    _now: float = 0.0
    _waiters: dict[JobType, float] = field(default_factory=dict)  # FIFO; time of the last request.
    _running: Counter[JobType] = field(default_factory=Counter)
    _observed_bytes: dict[JobType, int] = field(default_factory=dict)
    _slow_starts: dict[JobType, SlowStart] = field(default_factory=dict)

    def copy(self) -> MemoryAdmission:
        """Return a copy for an admission cycle, which runs on another thread and may roll back."""
        reservation = self.reservation
        return replace(
            self,
            reservation=reservation
            and MemoryReservation(reservation.job_type, reservation.predecessors.copy()),
            _waiters=self._waiters.copy(),
            _running=self._running.copy(),
            _slow_starts=self._slow_starts.copy(),
        )

    @property
    def max_job_bytes(self) -> int:
        """The size of the largest job that this machine could run."""
        if self.max_worker_bytes is None:
            return max(0, self.capacity)
        return max(0, min(self.capacity, self.max_worker_bytes - self.new_worker_bytes))

    def estimate_bytes(self, job_type: JobType) -> int | None:
        """Estimate one job's size from its history and declaration. None if it has neither."""
        history = self.history.get(job_type.runnable_key)
        if history is None or not history.peaks:
            return job_type.min_bytes or (None if self.measures_jobs else 0)
        return max(job_type.min_bytes, int(history.high_peak * ESTIMATE_FACTOR))

    def get_required_bytes(self, job_type: JobType) -> int:
        """Return the bytes to reserve for one job. Only a lower bound can pass `max_job_bytes`."""
        observed = int(self._observed_bytes.get(job_type, 0) * ESTIMATE_FACTOR)
        estimate = max(self.estimate_bytes(job_type) or 0, observed)
        # An estimate is capped at 90%, so that jitter in the readings cannot exclude the job.
        return max(self._get_lower_bound(job_type), min(estimate, self.max_job_bytes * 9 // 10))

    def _get_lower_bound(self, job_type: JobType) -> int:
        history = self.history.get(job_type.runnable_key)
        return max(job_type.min_bytes, history.min_peak) if history else job_type.min_bytes

    def needs_isolation(self, job_type: JobType) -> bool:
        return self.measures_jobs and (self.estimate_bytes(job_type) or 0) >= ISOLATION_THRESHOLD

    def apply_readings(
        self, readings: Sequence[Headroom], workers: list[Footprint], startup_bytes: int, now: float
    ) -> None:
        """Recompute the accounts. `startup_bytes` is the growth still due from starting workers."""
        self._now, self._readings = now, readings
        self._running, self._observed_bytes = Counter(), {}
        for worker in workers:
            for job_type, usage in worker.usage.items():
                self._running[job_type] += worker.count_running(usage)
                peak = usage.peak_per_job if self.measures_jobs else 0
                self._observed_bytes[job_type] = max(self._observed_bytes.get(job_type, 0), peak)
        self._update_slow_starts()
        self.headroom = min(readings, key=lambda reading: reading.free, default=None)
        if self.headroom is not None:
            free, pool_bytes = self.headroom.free, sum(worker.size for worker in workers)
            pending = sum(worker.get_pending_bytes(self.get_required_bytes) for worker in workers)
            self.capacity = free + pool_bytes - self.min_workers * self.new_worker_bytes
            self._pending_bytes = startup_bytes + pending
            self.deduct_peer_reservations(self.peer_reserved_bytes)
        # A waiter that is no longer requested has started on another machine, or was cancelled.
        self._waiters = {
            job_type: requested_at
            for job_type, requested_at in self._waiters.items()
            if now - requested_at < WAITER_TTL
            and self._get_lower_bound(job_type) <= self.max_job_bytes
        }
        self._update_reservation()
        if self.reservation is not None:
            self.reservation.predecessors &= self._running

    def list_scopes(self) -> list[str]:
        return [reading.scope for reading in self._readings if reading.scope]

    def deduct_peer_reservations(self, peer_reserved_bytes: Mapping[str, int]) -> None:
        """Recompute `available`, given what other supervisors have reserved in each scope."""
        self.peer_reserved_bytes = peer_reserved_bytes
        if self._readings:
            free = min([r.free - peer_reserved_bytes.get(r.scope, 0) for r in self._readings])
            self.available = free - self._pending_bytes

    def get_reserved_bytes(self) -> dict[str, int]:
        """Return this pool's reservations by scope, in whole MiB, for its peers to deduct."""
        size = self._pending_bytes // MIB * MIB
        return dict.fromkeys(self.list_scopes(), size) if size else {}

    def count_admissible(self, job_type: JobType) -> int:
        """Return how many more jobs of `job_type` may run concurrently."""
        required = self.get_required_bytes(job_type)
        if required > self.max_job_bytes or self.available < 0:
            return 0
        usable = min(self.available, self._get_backfill_bytes(job_type))
        count = usable // required if required else UNLIMITED
        if self.estimate_bytes(job_type) is None:
            running, slow_start = self._running[job_type], self._slow_starts.get(job_type)
            provisional = slow_start.estimate_bytes(self._now) if slow_start else SLOW_START_BYTES
            provisional = max(required, provisional, 1)
            usable = min(self.available, self.max_job_bytes) - running * (provisional - required)
            count = min(count, max(usable // provisional, 0 if running else 1))
        return count

    def get_worker_available_bytes(self, worker: Footprint) -> int:
        """Return the bytes under `--max-worker-memory` that are neither used nor reserved."""
        if self.max_worker_bytes is None:
            return UNLIMITED
        pending = worker.get_pending_bytes(self.get_required_bytes)
        return self.max_worker_bytes - worker.size - pending

    def start_jobs(self, job_type: JobType, count: int) -> None:
        """Reserve memory for `count` more running jobs."""
        size = count * self.get_required_bytes(job_type)
        self.available -= size
        self._pending_bytes += size
        self._running[job_type] += count
        if self.estimate_bytes(job_type) is None:
            self._slow_starts.setdefault(job_type, SlowStart(self._now))
        if self._waiters.pop(job_type, None) is not None:
            self._update_reservation()

    def end_jobs(self, job_type: JobType, count: int) -> None:
        # Assumes that jobs end oldest first. If these were backfilled, the waiter starts sooner.
        if self.reservation is not None:
            self.reservation.predecessors -= Counter({job_type: count})

    def is_waiting(self, job_type: JobType) -> bool:
        """Return whether `job_type` waits only for memory that this pool's jobs will release."""
        if job_type not in self._waiters:
            return False
        return 0 < self.get_required_bytes(job_type) <= self.max_job_bytes

    def renew_waiter(self, job_type: JobType) -> None:
        """Keep the queue position of a waiter that has the memory but no worker yet."""
        if job_type in self._waiters:
            self._waiters[job_type] = self._now

    def defer_job(self, job_type: JobType) -> str:
        """Return why `job_type` cannot start, and queue it if it lacks memory but could fit."""
        required = self.get_required_bytes(job_type)
        if required > self.max_job_bytes:
            source = "--max-worker-memory"
            if self.headroom and self.max_job_bytes == self.capacity:
                source = self.headroom.source
            return (
                f"it needs {format_size(required)} of memory, and the most that a job can have "
                "here "
                f"is {format_size(self.max_job_bytes)} ({source})"
            )
        if required <= min(self.available, self._get_backfill_bytes(job_type)):
            return "its task is new, so its jobs start a few at a time until their memory is known"
        self._waiters[job_type] = self._now
        self._update_reservation()
        if required <= self.available and self.reservation is not None:
            waiter = self.reservation.job_type
            reserved = format_size(self.get_required_bytes(waiter))
            return f'{reserved} of memory is reserved for an earlier job of "{waiter.name}"'
        if self.available <= 0:
            return f"memory is full: nothing is free of {self.headroom}"
        return (
            f"it needs {format_size(required)} of memory, "
            f"and {format_size(self.available)} is free of {self.headroom}"
        )

    def _update_reservation(self) -> None:
        """Give the reservation to the first waiter."""
        first = next(iter(self._waiters), None)
        if first is None:
            self.reservation = None
        elif self.reservation is None or self.reservation.job_type != first:
            self.reservation = MemoryReservation(first, self._running.copy())

    def _get_backfill_bytes(self, job_type: JobType) -> int:
        """Return the bytes that `job_type` may use without delaying the reservation's job."""
        reservation = self.reservation
        if reservation is None or reservation.job_type == job_type:
            return UNLIMITED
        reserved = self.get_required_bytes(reservation.job_type)
        if not reservation.predecessors and self.available < reserved:
            return 0  # It also needs the memory of the workers that backfilled jobs keep busy.
        backfilled = self._running - reservation.predecessors
        used = sum(self.get_required_bytes(other) * count for other, count in backfilled.items())
        return max(0, self.capacity - reserved - used)

    def _update_slow_starts(self) -> None:
        """Drop the slow starts with no running job, and restart the decay of those that grew."""
        self._slow_starts = {
            job_type: slow_start
            for job_type, slow_start in self._slow_starts.items()
            if job_type in self._running
        }
        for job_type, slow_start in self._slow_starts.items():
            observed = self._observed_bytes[job_type]
            if observed > slow_start.observed_bytes + SLOW_START_RESET_GROWTH:
                slow_start.observed_bytes, slow_start.last_growth_at = observed, self._now
