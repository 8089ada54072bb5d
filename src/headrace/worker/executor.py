"""Runs a worker's jobs: `async def` jobs on an event loop, and `def` jobs on threads."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any, Final

from headrace.domain.records import ExitReason, Outcome
from headrace.tasks.current_job import JobContext
from headrace.tasks.registry import Registry, Runnable
from headrace.tasks.result_waits import abort_waits, list_awaited_ids
from headrace.worker.attempt import Attempt, MiddlewareStack
from headrace.worker.continuation import ContinuationRunner
from headrace.worker.cpu import StartedCoroutine
from headrace.worker.environment import discard_output_after_hangup
from headrace.worker.flags import Flags
from headrace.worker.loop_monitor import LOOP_BLOCKED_TIMEOUT, LoopMonitor
from headrace.worker.protocol import (
    AbortWaits,
    Command,
    ExecuteJobs,
    JobBatch,
    JobLingering,
    JobRequest,
    PermitDecisions,
    Ping,
    Pong,
    RecallJobs,
    StopJob,
    WorkerMessage,
)
from headrace.worker.reporter import Reporter
from headrace.worker.shared_state import DEQUEUED_COUNT, PAUSED, SharedState, get_slot_indexes
from headrace.worker.threads import has_pending_calls, install_thread_tracking

TICK_INTERVAL: Final = 0.01
BACKGROUND_POLL_INTERVAL: Final = 0.05
MIN_SUBPROCESS_DURATION: Final = 0.001  # A shorter job cannot have run a subprocess.
MAX_STARTS_PER_CALLBACK: Final = 256  # Bounds how long jobs that never await occupy the loop.

type QueuedJob = tuple[JobRequest, JobBatch, Runnable, MiddlewareStack]


class Executor:
    """The public methods are thread-safe."""

    def __init__(
        self,
        registry: Registry,
        loop: asyncio.AbstractEventLoop,
        flags: Flags,
        shared_state: SharedState,
        send_message: Callable[[WorkerMessage], None],
        spend_log_directory: str,
    ) -> None:
        install_thread_tracking()
        # A worker process replaces these four. The defaults suit a process shared with other code.
        self.interrupt_sync_job: Callable[[Attempt], None] = lambda attempt: None
        self.has_background_work: Callable[[Attempt], bool] = lambda attempt: False
        self.cpu_clock: Callable[[], float] = time.thread_time  # For `def` jobs.
        self.collect_subprocess_cpu: Callable[[], float] = float
        self._registry, self._loop = registry, loop
        self._attempts: dict[int, Attempt] = {}  # The running ones, by job id.
        self._thread_count = flags.threads
        self._concurrency = self._free_async_slots = flags.concurrency
        self._shared_state, self._free_slot_indexes = shared_state, list(get_slot_indexes(flags))
        self._context: Context = copy_context()
        self._async_queue: deque[QueuedJob] = deque()
        self._sync_queue: deque[QueuedJob] = deque()
        self._dequeue_lock = threading.Lock()
        self._sync_queue_changed = threading.Condition()
        self._ticker_wakeup = threading.Event()
        self._reporter = Reporter(
            registry, send_message, spend_log_directory, self._is_running, self._ticker_wakeup.set
        )
        # Bound once, not for each job.
        self._on_spend = self._reporter.record_spend
        self._on_capacity_report = self._reporter.add_capacity_report
        self._loop_monitor = LoopMonitor(loop, self._reporter)
        self._continuations = ContinuationRunner(registry, self._reporter.send_message)
        self._loop_cpu_seconds = 0.0
        self._start_scheduled = self._closed = False
        threading.Thread(target=self._run_ticker, name="headrace-ticker", daemon=True).start()

    def list_running_jobs(self) -> list[Attempt]:
        return list(self._attempts.values())

    def handle_command(self, command: Command) -> None:
        match command:
            case ExecuteJobs():
                self._enqueue_jobs(command.batches)
            case PermitDecisions():
                self._reporter.permit_channel.resolve_requests(command.decisions)
            case StopJob():
                self._stop_job(command.job_id, command.timed_out)
            case RecallJobs():
                discard_output_after_hangup()  # A shutdown begins with this command.
                self._return_queued_jobs()
            case Ping():
                waits = list_awaited_ids().items()
                pong = Pong({job.job_id: ids for job, ids in waits if self._is_running(job)})
                self._reporter.send_message(pong)
            case AbortWaits():
                if attempt := self._attempts.get(command.job_id):
                    abort_waits(attempt, command.message)
            case _:
                self.close()

    def _enqueue_jobs(self, batches: list[JobBatch]) -> None:
        for batch in batches:
            runnable = self._registry.runnables[batch.spec.partition.runnable_key]
            queue = self._async_queue if runnable.is_async else self._sync_queue
            middleware = self._registry.get_middleware(batch.spec)
            queue.extend([(request, batch, runnable, middleware) for request in batch.requests])
        if self._async_queue:
            self._loop.call_soon_threadsafe(self._start_async_jobs)
        if self._sync_queue:
            with self._sync_queue_changed:
                self._sync_queue_changed.notify(len(self._sync_queue))
        self._ticker_wakeup.set()

    def _stop_job(self, job_id: int, timed_out: bool) -> None:
        """Interrupt `job_id`. If it is not running it may be queued, so return all queued jobs."""
        if job_id not in self._attempts:
            self._return_queued_jobs()
        if (attempt := self._attempts.get(job_id)) and not attempt.cancelled:
            attempt.timed_out, attempt.cancelled = timed_out, True
            if self._registry.runnables[attempt.spec.partition.runnable_key].is_async:
                self._loop.call_soon_threadsafe(attempt.cancel_task)
            else:
                self.interrupt_sync_job(attempt)

    def _return_queued_jobs(self) -> None:
        with self._dequeue_lock:
            for queue in (self._async_queue, self._sync_queue):
                while queue:
                    self._shared_state[DEQUEUED_COUNT] += 1
                    job_id = queue.popleft()[0].job_id
                    self._reporter.outcomes.append(Outcome(job_id, ExitReason.UNSTARTED))
        self._reporter.send_report()

    def close(self) -> None:
        with self._sync_queue_changed:
            self._closed = True
            self._sync_queue_changed.notify_all()
        self._reporter.permit_channel.close()
        self._ticker_wakeup.set()

    def start_extra_threads(self) -> None:
        """Start all but one of `--threads`. The caller's thread is to be the last."""
        for _ in range(self._thread_count - 1):
            threading.Thread(target=self.run_sync_jobs, name="headrace-jobs", daemon=True).start()

    def run_sync_jobs(self) -> None:
        """Run `def` jobs on this thread until `close` is called."""
        # Reading a CPU clock is a system call, so one job's end reading also starts the next job.
        cpu_seconds = self.cpu_clock()
        while not self._closed:
            if not (job := self._dequeue_job(self._sync_queue)):
                self._reporter.send_report()
                with self._sync_queue_changed:
                    self._sync_queue_changed.wait_for(lambda: self._sync_queue or self._closed)
                cpu_seconds = self.cpu_clock()
                continue
            request, batch, runnable, middleware = job
            attempt = self._begin_attempt(request, batch)
            # A copied context keeps one job's context variables from reaching the next.
            outcome = self._context.copy().run(attempt.run_sync, runnable, request.args, middleware)
            if self._begin_lingering(attempt, outcome):
                while self._is_lingering(attempt):
                    time.sleep(BACKGROUND_POLL_INTERVAL)
            previous, cpu_seconds = cpu_seconds, self.cpu_clock()
            outcome.cpu_seconds = cpu_seconds - previous
            ended_at = time.monotonic()
            if request.continuation and _prepare_continuation(attempt, outcome):
                self._continuations.run_sync(outcome, *request.continuation)
                cpu_seconds = self.cpu_clock()
            self._end_attempt(attempt, outcome, ended_at)

    def _start_async_jobs(self) -> None:
        self._start_scheduled, self._loop_cpu_seconds = False, time.thread_time()
        for _ in range(MAX_STARTS_PER_CALLBACK):
            if not self._free_async_slots or not (job := self._dequeue_job(self._async_queue)):
                break
            request, batch, runnable, middleware = job
            self._free_async_slots -= 1
            attempt = self._begin_attempt(request, batch)
            task = asyncio.Task(
                self._run_async_job(
                    attempt, request, attempt.run_async(runnable, request.args, middleware)
                ),
                loop=self._loop,
                context=self._context.copy(),
                eager_start=True,
            )
            attempt.asyncio_task = None if task.done() else task
        if not self._async_queue:
            self._reporter.send_report()

    async def _run_async_job(
        self, attempt: Attempt, request: JobRequest, coroutine: Coroutine[Any, Any, Outcome]
    ) -> None:
        attempt.cpu_seconds = 0.0
        # The first step runs directly, so a job that never suspends needs no metering wrapper.
        try:
            awaited = coroutine.send(None)
        except StopIteration as stop:
            outcome = stop.value
            outcome.cpu_seconds = self._measure_first_step()
        else:
            first_step_seconds = self._measure_first_step()
            outcome = await StartedCoroutine(coroutine, attempt, awaited)
            outcome.cpu_seconds = first_step_seconds + attempt.cpu_seconds
        if self._begin_lingering(attempt, outcome):
            while self._is_lingering(attempt):
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(BACKGROUND_POLL_INTERVAL)
        ended_at = time.monotonic()
        if request.continuation and _prepare_continuation(attempt, outcome):
            await self._continuations.run_async(outcome, *request.continuation)
        attempt.asyncio_task = None
        self._free_async_slots += 1
        self._end_attempt(attempt, outcome, ended_at)
        if not self._start_scheduled:
            self._start_scheduled = True
            self._loop.call_soon(self._start_async_jobs)

    def _begin_lingering(self, attempt: Attempt, outcome: Outcome) -> bool:
        """Return whether `attempt` must hold its limits while its background work continues.

        A job that returned without being stopped has left any such work running on purpose.
        """
        if not attempt.cancelled and outcome.exit_reason is ExitReason.RETURNED:
            return False
        is_lingering = self._is_lingering(attempt)
        if is_lingering and outcome.exit_reason is not ExitReason.INTERRUPTED:
            self._reporter.send_message(JobLingering([outcome]))
        return is_lingering

    def _is_lingering(self, attempt: Attempt) -> bool:
        return has_pending_calls(attempt) or (
            attempt.cancelled and self.has_background_work(attempt)
        )

    def _measure_first_step(self) -> float:
        """Return the loop thread's CPU seconds since the previous job's first step ended."""
        previous, self._loop_cpu_seconds = self._loop_cpu_seconds, time.thread_time()
        return self._loop_cpu_seconds - previous

    def _dequeue_job(self, queue: deque[QueuedJob]) -> QueuedJob | None:
        """Pop the next job. If the supervisor has paused this worker, give all jobs back."""
        with self._dequeue_lock:
            if not queue:
                return None
            job = queue.popleft()
            self._shared_state[DEQUEUED_COUNT] += 1
        # Read after the count is written, so that the supervisor never revokes a job that runs.
        if not self._shared_state[PAUSED]:
            return job
        self._reporter.outcomes.append(Outcome(job[0].job_id, ExitReason.UNSTARTED))
        self._return_queued_jobs()
        return None

    def _begin_attempt(self, request: JobRequest, batch: JobBatch) -> Attempt:
        job_id = request.job_id
        attempt = Attempt(
            job_id, batch.spec, request.attempt, request.run_id, request.step, self._on_spend
        )
        attempt.attempt_offset, attempt.interruptible = request.attempt_offset, False
        attempt.claimed_at, attempt.chosen_groups = batch.claimed_at, batch.chosen_groups
        attempt.on_capacity_report = self._on_capacity_report
        attempt.permit_channel = self._reporter.permit_channel
        self._attempts[job_id] = attempt
        slot_index = attempt.slot_index = self._free_slot_indexes.pop()
        self._shared_state[slot_index] = job_id
        if batch.spec.timeout is not None:
            # Sent before the job starts, because its code may never release the GIL.
            self._reporter.send_report(timed_job_ids=[job_id])
        attempt.started_at = time.monotonic()
        if batch.rate_limited:
            self._reporter.rate_limited_starts.append(attempt)
        return attempt

    def _end_attempt(self, attempt: Attempt, outcome: Outcome, ended_at: float) -> None:
        """`ended_at` precedes any continuation."""
        outcome.started_monotonic = attempt.started_at
        outcome.wall_seconds = ended_at - attempt.started_at
        if outcome.wall_seconds > MIN_SUBPROCESS_DURATION:
            outcome.cpu_seconds += self.collect_subprocess_cpu()
        if attempt.permits:
            attempt.permits.close()
        outcome.charged = attempt.charged
        del self._attempts[attempt.job_id]
        self._shared_state[attempt.slot_index] = 0
        self._free_slot_indexes.append(attempt.slot_index)
        self._reporter.outcomes.append(outcome)
        if ended_at > self._reporter.next_report_at:
            self._reporter.send_report()

    def _is_running(self, job: JobContext) -> bool:
        return self._attempts.get(job.job_id) is job

    def _run_ticker(self) -> None:
        """Send the reports that a long job would delay, and check that the loop responds."""
        while not self._closed:
            has_jobs = (self._async_queue or self._sync_queue) and not self._shared_state[PAUSED]
            if not has_jobs and not self._reporter.has_unsent_items:
                self._ticker_wakeup.wait(LOOP_BLOCKED_TIMEOUT / 2 if self._is_loop_busy else None)
            self._ticker_wakeup.clear()
            time.sleep(TICK_INTERVAL)
            if self._closed:
                return
            self._loop_monitor.check_loop(self._is_loop_busy)
            self._reporter.send_report()

    @property
    def _is_loop_busy(self) -> bool:
        return self._free_async_slots < self._concurrency


def _prepare_continuation(attempt: Attempt, outcome: Outcome) -> bool:
    """Add the charges that a continuation reads to `outcome`, and return whether one may run."""
    outcome.charged = attempt.charged
    return outcome.exit_reason is ExitReason.RETURNED and not attempt.cancelled
