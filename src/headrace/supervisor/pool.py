"""A supervisor's workers: sends them jobs, stops jobs, and collects their outcomes."""

import asyncio
import time
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Final

from msgspec.structs import replace

from headrace.domain.records import (
    ExitReason,
    Meters,
    Outcome,
    StoredJob,
    compute_excess,
    compute_max_meters,
)
from headrace.engine.cycle import CycleReply
from headrace.engine.outcomes import EndedAttempt
from headrace.policy.limits.reported import CapacityReport
from headrace.policy.resources.runnable_profile import RunnableProfile
from headrace.policy.resources.worker_allocation import WorkerAllocator
from headrace.supervisor.affinity import AssignedJobs, WorkerAffinity
from headrace.supervisor.dispatch import assign_jobs, snapshot_worker
from headrace.supervisor.draining import kill_if_drained
from headrace.supervisor.job_samples import record_samples
from headrace.supervisor.job_stopper import STOP_TIMEOUT, JobStopper, StopCause
from headrace.supervisor.lease import Lease
from headrace.supervisor.lost_jobs import build_lost_outcomes
from headrace.supervisor.memory_monitor import MemoryMonitor
from headrace.supervisor.permit_relay import PermitRelay
from headrace.supervisor.scaler import QUIT_TIMEOUT, PoolScaler
from headrace.supervisor.shared_history import SharedHistory
from headrace.supervisor.stalls import StallDetector
from headrace.supervisor.successors import Successors
from headrace.supervisor.worker_handles import MessageHandler, Worker
from headrace.tasks.registry import Registry
from headrace.worker.flags import Flags
from headrace.worker.protocol import (
    ExecuteJobs,
    JobBatch,
    JobLingering,
    Ping,
    Pong,
    RecallJobs,
    Report,
    StartupResult,
    WorkerMessage,
)

PING_INTERVAL: Final = 0.5
DUPLICATE_RETRY_DELAY: Final = 1.0


class WorkerPool:
    def __init__(
        self,
        registry: Registry,
        flags: Flags,
        lease: Lease,
        history: SharedHistory,
        create_worker: Callable[[MessageHandler], Worker],
        request_cycle: Callable[[], None],
        exit_deadline: float,
    ) -> None:
        self.lease = lease
        self.workers: dict[int, Worker] = {}
        # What the next admission cycle will record.
        self.ended_jobs: list[EndedAttempt] = []
        self.started_job_ids: set[int] = set()
        self.charges: dict[int, Meters] = {}
        self.capacity_reports: list[CapacityReport] = []
        self.permits = PermitRelay()
        self._registry, self._flags = registry, flags
        self._create_worker, self._request_cycle = create_worker, request_cycle
        self._monitor = MemoryMonitor(
            flags, self.workers, history, lease.has_watchdog, request_cycle
        )
        self.scaler = PoolScaler(self._monitor, self._spawn_worker)
        self._stall_detector = StallDetector(self.workers, self._collect_revoked_jobs)
        self._affinity = WorkerAffinity(self.workers)
        self._loop = asyncio.get_running_loop()
        self._worker_tasks: set[asyncio.Task[None]] = set()
        self._profiles = {
            key: RunnableProfile(
                runnable.is_async,
                runnable.memory or 0,
                flags.concurrency if runnable.is_async else flags.threads,
                runnable.prefetch_count,
            )
            for key, runnable in registry.runnables.items()
        }
        self._starved: dict[str, int | None] = {}  # From the last allocator.
        self._was_resizing = False  # At the last snapshot.
        self._snapshot_at = 0.0
        self._remaining_seconds = 0.0  # Until `--time-limit`, at the last snapshot.
        self._successors = Successors(self._release_attempts)
        self._stopper = JobStopper(registry, lease.has_watchdog, exit_deadline)
        self._ping_timer = self._loop.call_later(PING_INTERVAL, self._ping_workers)

    @property
    def has_jobs(self) -> bool:
        return any(worker.jobs for worker in self.workers.values())

    @property
    def can_claim(self) -> bool:
        """True for an empty pool too, because a refused claim is what makes it grow."""
        return not self.workers or any(worker.ready for worker in self.workers.values())

    def list_held_job_ids(self) -> set[int]:
        """Return the jobs whose outcomes are not stored. It is complete only between cycles."""
        ended_ids = {job.id for job, _ in self.ended_jobs}
        ended_ids.update(self._successors.job_ids)
        return ended_ids.union(*(worker.jobs for worker in self.workers.values()))

    def get_awaited_ids(self) -> dict[int, list[int]]:
        """Return the jobs' waits in `result()`. There are none while capacity may be added."""
        waits = {
            job_id: ids
            for worker in self.workers.values()
            for job_id, ids in worker.awaited_ids.items()
            if job_id in worker.jobs
        }
        return {} if waits and self.scaler.is_resizing else waits

    def _spawn_worker(self) -> None:
        worker = self._create_worker(self._handle_message)
        self.workers[worker.id] = worker
        task = asyncio.create_task(self._supervise_worker(worker))
        self._worker_tasks.add(task)
        task.add_done_callback(self._worker_tasks.discard)

    def snapshot_capacity(self, remaining_seconds: float) -> Callable[[], WorkerAllocator]:
        """Return a factory of allocators over the current capacity, one per transaction attempt.

        The snapshot stays safe to use, because no worker gains a job before `dispatch_jobs`.
        """
        self._was_resizing, self._remaining_seconds = self.scaler.is_resizing, remaining_seconds
        self._snapshot_at = time.monotonic()
        return self._snapshot_workers(self.workers.values())

    def _snapshot_workers(self, workers: Iterable[Worker]) -> Callable[[], WorkerAllocator]:
        memory, starved = self._monitor.refresh_admission().copy(), self._starved
        snapshots = [
            snapshot_worker(worker, memory, self._flags.max_jobs)
            for worker in workers
            if worker.ready and not worker.stopping
        ]
        return lambda: WorkerAllocator(
            [replace(snapshot) for snapshot in snapshots],
            self._profiles,
            memory.copy(),
            starved,
            self._remaining_seconds,
            self._monitor.core_count,
        )

    def dispatch_jobs(
        self, reply: CycleReply, allocator: WorkerAllocator, accepts_jobs: bool
    ) -> None:
        """Send `reply.jobs` to their assigned workers, or give them back if that is impossible."""
        self._starved = allocator.starved
        batches_by_worker: dict[int, list[JobBatch]] = {}
        offset, assigned = 0, list[AssignedJobs]()
        for assignment in allocator.assignments:
            assigned.append((assignment, reply.jobs[offset : offset + assignment.job_count]))
            offset += assignment.job_count
        for assignment, jobs in self._affinity.reassign_jobs(assigned, allocator):
            worker = self.workers.get(assignment.worker_id)
            if not (accepts_jobs and worker and worker.ready) or worker.stopping or worker.paused:
                self.ended_jobs += [(job, Outcome(job.id, ExitReason.UNSTARTED)) for job in jobs]
                continue
            if duplicate_ids := worker.find_duplicate_ids(jobs):
                for job in jobs:
                    delay = DUPLICATE_RETRY_DELAY if job.id in duplicate_ids else None
                    outcome = Outcome(job.id, ExitReason.UNSTARTED, retry_after=delay)
                    self.ended_jobs.append((job, outcome))
                continue
            batches = batches_by_worker.setdefault(worker.id, [])
            assign_jobs(worker, jobs, assignment, reply.rate_limited_ids, batches)
            if self._registry.runnables[assignment.requirements.job_type.runnable_key].caches_state:
                self._affinity.record_worker(jobs, worker.id)
        for worker_id, batches in batches_by_worker.items():
            self.workers[worker_id].send_command(ExecuteJobs(batches))
        if batches_by_worker:
            self._stall_detector.schedule_check()
        self._monitor.apply_allocation(allocator)
        if successors := reply.jobs[offset:]:
            self._successors.add_jobs(successors, reply.rate_limited_ids, self._snapshot_at)
            if not accepts_jobs:
                self._successors.release_jobs()
            start_jobs = partial(self._start_successors, self.workers.values())
            self.ended_jobs += self._successors.replace_predecessors(self.ended_jobs, start_jobs)

    def _start_successors(
        self, workers: Iterable[Worker], jobs: Sequence[StoredJob], rate_limited_ids: Container[int]
    ) -> int:
        """During a cycle, pass only the predecessors' worker: its snapshot counts their slots."""
        workers = [worker for worker in workers if not worker.find_duplicate_ids(jobs)]
        allocator = self._snapshot_workers(workers)()
        count = allocator.allocate_slots(jobs[0].spec.partition, len(jobs), limited=True)
        self._monitor.apply_started_jobs(allocator)
        remaining = iter(jobs)
        for assignment in allocator.assignments:
            worker, batches = self.workers[assignment.worker_id], list[JobBatch]()
            assigned = list(islice(remaining, assignment.job_count))
            assign_jobs(worker, assigned, assignment, rate_limited_ids, batches)
            worker.send_command(ExecuteJobs(batches))
        return count

    def _release_attempts(self, attempts: list[EndedAttempt]) -> None:
        self.ended_jobs += attempts
        self._request_cycle()

    def expects_capacity(self, allocator: WorkerAllocator) -> bool:
        """Return whether a job that `allocator` refused could still start in this idle pool."""
        if allocator.fits_when_idle:
            return True
        # A starting or stopping worker holds memory that the allocator could not use.
        return bool(allocator.blocked_on_memory) and (self._was_resizing or self.scaler.is_resizing)

    def stop_jobs(self, job_ids: Iterable[int], cause: StopCause) -> None:
        for job_id in job_ids:
            if job_id in self._successors.job_ids:
                self._successors.release_jobs()
            for worker in self.workers.values():
                self._stopper.stop_job(worker, job_id, cause)

    def _ping_workers(self) -> None:
        self._ping_timer = self._loop.call_later(PING_INTERVAL, self._ping_workers)
        for worker in self.workers.values():
            if worker.jobs:
                worker.send_command(Ping())
                kill_if_drained(worker)
            else:
                worker.responsive_at = time.monotonic()

    def recall_queued_jobs(self) -> None:
        self._successors.release_jobs()
        for worker in self.workers.values():
            worker.send_command(RecallJobs())

    def stop_all_jobs(self) -> None:
        self._successors.release_jobs()
        job_ids = [job_id for worker in self.workers.values() for job_id in worker.jobs]
        self.stop_jobs(job_ids, "shutdown")

    async def close(self, kill: bool) -> None:
        """Stop every worker, with no grace if `kill` is set, and wait until all have exited."""
        self.stop_all_jobs()
        has_hooks = self._registry.start_hooks or self._registry.stop_hooks
        for worker in self.workers.values():
            is_graceful = not kill and (worker.ready or has_hooks)
            timeout = self._stopper.clamp_timeout(QUIT_TIMEOUT) if is_graceful else 0
            self.scaler.stop_worker(worker, timeout)
        if self._worker_tasks:
            await asyncio.wait(self._worker_tasks)
        self._ping_timer.cancel()
        self._monitor.close()
        self._stall_detector.close()

    def _handle_message(self, worker: Worker, message: WorkerMessage) -> None:
        match message:
            case Report():
                self._handle_report(worker, message)
            case JobLingering():
                for outcome in message.outcomes:
                    worker.lingering_outcomes[outcome.id] = outcome
                    self._stopper.limit_lingering(worker, outcome)
            case Pong():
                worker.awaited_ids = message.awaited_ids
                if not worker.loop_blocked:
                    worker.responsive_at = time.monotonic()
            case StartupResult():
                self._handle_startup(worker, message)

    def _handle_startup(self, worker: Worker, result: StartupResult) -> None:
        worker.reported_cpu = result.cpu_seconds
        if result.error:
            worker.startup_error = result.error
            # Threads that the app started may keep the process from exiting.
            self._loop.call_later(STOP_TIMEOUT, worker.kill)
        else:
            self.scaler.mark_ready(worker)
        self._request_cycle()

    def _handle_report(self, worker: Worker, report: Report) -> None:
        has_job_updates = report.outcomes or report.started_job_ids or report.charges
        has_limit_updates = report.capacity_reports or report.permit_reports
        if has_job_updates or has_limit_updates or worker.loop_blocked != report.loop_blocked:
            self._request_cycle()
        worker.reported_cpu, worker.loop_blocked = report.cpu_seconds, report.loop_blocked
        for job_id in report.timed_job_ids:
            self._stopper.schedule_timeout(worker, job_id)
        self.started_job_ids.update(report.started_job_ids)
        self.capacity_reports += report.capacity_reports
        if report.permit_reports:
            self.permits.add_reports(worker, report.permit_reports)
        if report.charges:
            self._add_charges(worker, report.charges)
        if outcomes := self._stall_detector.discard_revoked(worker, report.outcomes):
            self._monitor.sample_after_jobs(worker)
            self._collect_outcomes(worker, outcomes)
            kill_if_drained(worker)

    def _add_charges(self, worker: Worker, charges: dict[int, Meters]) -> None:
        """Buffer `charges`, by job id. One above its job's declared cost ends any handover."""
        self.charges |= charges
        worker.charges |= charges
        if self._successors.jobs and any(
            compute_excess(charged, job.spec.cost)
            for job_id, charged in charges.items()
            if (job := worker.jobs.get(job_id))
        ):
            self._successors.release_jobs()

    def _collect_revoked_jobs(self, worker: Worker, job_ids: list[int]) -> None:
        self._collect_outcomes(
            worker, [Outcome(job_id, ExitReason.UNSTARTED) for job_id in job_ids]
        )
        self._request_cycle()

    def _collect_outcomes(self, worker: Worker, outcomes: list[Outcome]) -> None:
        """Move the jobs of `outcomes` from `worker` to `ended_jobs`, and start their successors."""
        ended = worker.remove_jobs(outcomes)
        if worker.charges:
            self._merge_charges(worker, outcomes)
        self._stopper.finish_attempts(ended)
        record_samples(worker, ended, self._monitor, self._profiles)
        if self._successors.jobs:
            start_jobs = partial(self._start_successors, [worker])
            ended += self._successors.replace_predecessors(ended, start_jobs)
        self.ended_jobs += ended
        if not worker.jobs:
            worker.idle_since = time.monotonic()

    def _merge_charges(self, worker: Worker, outcomes: list[Outcome]) -> None:
        """Add to each of `outcomes` what its job reported earlier, which a crash would lose."""
        for outcome in outcomes:
            if reported := worker.charges.pop(outcome.id, None):
                outcome.charged = compute_max_meters(reported, outcome.charged or {})
                self.charges.pop(outcome.id, None)  # Or it could count for the job's next attempt.

    async def _supervise_worker(self, worker: Worker) -> None:
        """Wait for `worker` to exit, then remove it and collect the jobs that it still held."""
        exit_description = await worker.run_until_exit()
        del self.workers[worker.id]
        self.permits.remove_worker(worker)
        was_killed = bool(worker.kill_reason) or not self.lease.remaining_seconds
        if worker.startup_error or not (was_killed or worker.stopping):
            self.scaler.handle_unexpected_exit(worker, exit_description)
        outcomes = build_lost_outcomes(worker, exit_description, was_killed)
        for outcome in outcomes:
            if spend := self.lease.spend_logs.read_spend(worker.jobs[outcome.id]):
                outcome.charged, outcome.acked_ids = spend.charged, spend.acked_ids
        self._collect_outcomes(worker, outcomes)
        self._request_cycle()
