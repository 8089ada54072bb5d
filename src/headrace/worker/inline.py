"""Runs one job on the calling thread, as the sandbox does."""

import asyncio
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

from headrace.domain.records import ExitReason, Meters, Outcome, StoredJob
from headrace.policy.limits.reported import CapacityReport
from headrace.tasks.capacity_reports import parse_report
from headrace.tasks.current_job import JobContext
from headrace.tasks.permits import PermitChannel
from headrace.tasks.registry import Registry
from headrace.worker.attempt import Attempt, convert_to_timeout
from headrace.worker.interrupts import STOP_SIGNAL, handle_stop_signal
from headrace.worker.threads import install_thread_tracking


class InlineAttempt:
    """`record_charges` takes the attempt's charges so far, and returns whether it must stop."""

    def __init__(
        self,
        registry: Registry,
        job: StoredJob,
        on_outcome: Callable[[Outcome], None],
        record_charges: Callable[[Meters], bool],
        on_capacity_report: Callable[[CapacityReport], None],
        permit_channel: PermitChannel,
    ) -> None:
        install_thread_tracking()
        self._job, self._on_outcome, self._record_charges = job, on_outcome, record_charges
        # A `def` job only sees `cancelled`: in a worker it would get to return before the signal.
        self._cancel_task: Callable[[], object] = lambda: None
        self._has_ended = False
        self._runnable = registry.runnables[job.spec.partition.runnable_key]
        self._run_arguments = (self._runnable, job.args, registry.get_middleware(job.spec))
        self._attempt = Attempt(
            job.id, job.spec, job.attempts + 1, job.run_id, job.step, self._handle_spend
        )
        self._attempt.attempt_offset = job.attempt_offset
        self._attempt.permit_channel = permit_channel
        self._attempt.chosen_groups = job.chosen_groups
        self._attempt.on_capacity_report = lambda *arguments: on_capacity_report(
            parse_report(registry, *arguments)
        )

    def run_job(self) -> Awaitable[None] | None:
        """Run a `def` job, or return an awaitable that the caller must run in a separate task."""
        if self._runnable.is_async:
            return self._run_async()
        with _install_stop_handler() as interrupt, self._enforce_timeout(interrupt):
            outcome = copy_context().run(self._attempt.run_sync, *self._run_arguments)
        self._report_outcome(outcome)
        return None

    async def _run_async(self) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        self._cancel_task = lambda: loop.call_soon_threadsafe(task.cancel)
        with self._enforce_timeout(self._cancel_task):
            outcome = await self._attempt.run_async(*self._run_arguments)
        self._report_outcome(outcome)

    def _handle_spend(self, job: JobContext, acked_ids: list[int]) -> None:
        is_stoppable = job.spec.partition.budgeted and not job.cancelled and not self._has_ended
        if is_stoppable and self._record_charges(job.charged or {}):
            self._attempt.timed_out, job.cancelled = False, True
            self._cancel_task()

    @contextmanager
    def _enforce_timeout(self, interrupt: Callable[[], object]) -> Iterator[None]:
        def handle_timeout() -> None:
            # Timeouts are off under a debugger, where a breakpoint would trigger them.
            if sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID) is None:
                self._attempt.timed_out = self._attempt.cancelled = True
                interrupt()

        if self._job.spec.timeout is None:
            yield
            return
        timer = threading.Timer(self._job.spec.timeout, handle_timeout)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _report_outcome(self, outcome: Outcome) -> None:
        if self._attempt.permits:
            self._attempt.permits.close()
        outcome.charged, self._has_ended = self._attempt.charged, True
        if outcome.exit_reason is ExitReason.INTERRUPTED and self._attempt.timed_out:
            convert_to_timeout(self._job, outcome, self._runnable)
        self._on_outcome(outcome)


@contextmanager
def _install_stop_handler() -> Iterator[Callable[[], None]]:
    """Yield a function that interrupts the job. Off the main thread it must poll `cancelled`."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    thread, previous = threading.get_ident(), signal.signal(STOP_SIGNAL, handle_stop_signal)
    try:
        yield lambda: signal.pthread_kill(thread, STOP_SIGNAL)
    finally:
        signal.signal(STOP_SIGNAL, previous)
