"""Stops running jobs on a timeout, a cancellation or a shutdown."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Final, Literal

from headrace.domain.failure import Failure
from headrace.domain.records import ExitReason, Outcome, StoredJob
from headrace.engine.outcomes import EndedAttempt
from headrace.supervisor.draining import drain_worker
from headrace.supervisor.worker_handles import Worker
from headrace.tasks.registry import Registry
from headrace.worker.attempt import convert_to_timeout
from headrace.worker.protocol import StopJob

STOP_TIMEOUT: Final = 3.0  # From asking a job to stop until its worker is drained.
LINGER_TIMEOUT: Final = 30.0  # The same, from the failure of a job that has no timeout.

type StopCause = Literal["timeout", "cancel", "shutdown"]


class JobStopper:
    """Each job has at most one timer: first for its timeout, and then for draining its worker."""

    def __init__(self, registry: Registry, can_kill_workers: bool, exit_deadline: float) -> None:
        """`exit_deadline` is the monotonic time at which `--time-limit` ends."""
        self._registry, self._can_kill_workers = registry, can_kill_workers
        self._exit_deadline = exit_deadline
        self._causes: dict[int, StopCause] = {}  # By the id of each job that was asked to stop.
        self._timers: dict[int, asyncio.TimerHandle] = {}  # By job id.

    def stop_job(self, worker: Worker, job_id: int, cause: StopCause) -> None:
        """Ask the job to stop, and drain `worker` if it still runs after `STOP_TIMEOUT`."""
        if job_id in worker.jobs and job_id not in self._causes:
            self._causes[job_id] = cause
            worker.send_command(StopJob(job_id, timed_out=cause == "timeout"))
            self._schedule_drain(worker, job_id, self.clamp_timeout(STOP_TIMEOUT))

    def schedule_timeout(self, worker: Worker, job_id: int) -> None:
        """Start the timeout of a job that `worker` is about to start."""
        if (job := worker.jobs.get(job_id)) and job_id not in self._causes:
            on_timeout = partial(self.stop_job, worker, job_id, "timeout")
            self._set_timer(job_id, job.spec.timeout or 0, on_timeout)

    def limit_lingering(self, worker: Worker, outcome: Outcome) -> None:
        """Drain `worker` if the background work of a failed job outlasts `LINGER_TIMEOUT`."""
        if outcome.exit_reason is not ExitReason.RETURNED and outcome.id not in self._timers:
            self._schedule_drain(worker, outcome.id, LINGER_TIMEOUT)

    def finish_attempts(self, ended: Iterable[EndedAttempt]) -> None:
        """Cancel the timers of `ended`, and set the failure of each that a stop interrupted."""
        if not self._timers and not self._causes:
            return
        for job, outcome in ended:
            if timer := self._timers.pop(job.id, None):
                timer.cancel()
            cause = self._causes.pop(job.id, None)
            if cause and outcome.exit_reason is ExitReason.INTERRUPTED:
                self._set_failure(job, outcome, cause)

    def clamp_timeout(self, timeout: float) -> float:
        """Cap `timeout` at a third of the rest of `--time-limit`, leaving time for later steps."""
        return max(0, min(timeout, (self._exit_deadline - time.monotonic()) / 3))

    def _schedule_drain(self, worker: Worker, job_id: int, delay: float) -> None:
        if self._can_kill_workers:
            self._set_timer(job_id, delay, partial(drain_worker, worker, job_id))

    def _set_timer(self, job_id: int, delay: float, callback: Callable[[], None]) -> None:
        if previous := self._timers.get(job_id):
            previous.cancel()
        self._timers[job_id] = asyncio.get_running_loop().call_later(delay, callback)

    def _set_failure(self, job: StoredJob, outcome: Outcome, cause: StopCause) -> None:
        if cause == "timeout":
            runnable = self._registry.runnables[job.spec.partition.runnable_key]
            convert_to_timeout(job, outcome, runnable)
        else:
            traceback = outcome.failure.traceback if outcome.failure else ""
            outcome.failure = Failure("WorkerLost", "Its supervisor stopped it", traceback)
