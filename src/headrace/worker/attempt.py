"""Runs one attempt of a job inside its middleware, and converts the result to an `Outcome`."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TYPE_CHECKING, Any

from headrace.domain.errors import InvalidState, InvalidValue, Throttled
from headrace.domain.events import EventType, NewEvent
from headrace.domain.failure import Failure
from headrace.domain.records import ExitReason, Outcome, StoredJob
from headrace.domain.units import format_duration, parse_duration
from headrace.domain.validation import suggest_name
from headrace.logs import enable_logger
from headrace.streams.writer import EventWriter
from headrace.tasks.current_job import JobContext, job_context
from headrace.tasks.events import encode_event, encode_progress
from headrace.tasks.permits import QuotaWait
from headrace.tasks.registry import Runnable

if TYPE_CHECKING:
    import asyncio

log = logging.getLogger("headrace")

_interrupt_lock = threading.Lock()

type MiddlewareStack = Sequence[Callable[[JobContext], AbstractContextManager[object]]]


class Stopped(BaseException):
    """Raised in a `def` job on a timeout, a cancellation or a shutdown."""


class Attempt(JobContext):
    __slots__ = (
        "asyncio_task",
        "attempt_offset",
        "claimed_at",
        "cpu_seconds",
        "interruptible",
        "runnable",
        "slot_index",
        "started_at",
        "thread_futures",
        "thread_id",
        "timed_out",
    )

    claimed_at: float  # By the database's clock. It names the attempt's spend log.
    started_at: float  # By the monotonic clock.
    cpu_seconds: float  # Accumulated by an `async def` job.
    attempt_offset: int  # Attempts before the last manual retry. They add no backoff.
    interruptible: bool  # Whether `Stopped` may be raised now.
    thread_futures: set[Future[Any]]  # Unfinished calls in any `ThreadPoolExecutor`.
    runnable: Runnable
    thread_id: int  # Of a `def` job.
    slot_index: int  # In the shared worker state.
    # Of an `async def` job. It is None once the job has ended, to break their reference cycle.
    asyncio_task: asyncio.Task[None] | None
    timed_out: bool  # Set only when `cancelled` is.

    def run_sync(self, runnable: Runnable, args: str, middleware: MiddlewareStack) -> Outcome:
        self.runnable, token = runnable, job_context.set(self)
        try:
            try:
                self.thread_id = threading.get_ident()
                self.interruptible = True
                if self.cancelled:
                    raise Stopped
                if middleware:
                    with self._enter_middleware(middleware):
                        result = None  # In case the middleware swallows an exception.
                        result = runnable.execute_job(self, args)
                else:
                    result = runnable.execute_job(self, args)
            finally:
                self.interruptible = False
                if self.cancelled:
                    with _interrupt_lock:  # `Stopped` must not arrive after this block.
                        _set_async_exception(self.thread_id, None)
        except BaseException as error:
            outcome = self._build_error_outcome(runnable, error)
        else:
            outcome = Outcome(
                self.job_id, ExitReason.RETURNED, result or self.partial_result or "null"
            )
        job_context.reset(token)
        if self.has_events:
            self._get_event_writer().flush_events().result()
        return outcome

    def interrupt_thread(self) -> None:
        """Raise `Stopped` in a cancelled `def` job when its thread next executes Python code."""
        with _interrupt_lock:
            if self.interruptible:
                self.interruptible = False
                _set_async_exception(self.thread_id, Stopped)

    def cancel_task(self) -> None:
        """Cancel an `async def` job. Call it on the loop, where its first step has ended."""
        if self.asyncio_task:
            self.asyncio_task.cancel()

    async def run_async(
        self, runnable: Runnable, args: str, middleware: MiddlewareStack
    ) -> Outcome:
        self.runnable = runnable
        job_context.set(self)
        try:
            if middleware:
                with self._enter_middleware(middleware):
                    result = None
                    result = await runnable.execute_job(self, args)
            else:
                result = await runnable.execute_job(self, args)
        except BaseException as error:
            return self._build_error_outcome(runnable, error)
        finally:
            if self.has_events:
                await self._await_stored_events()
        return Outcome(self.job_id, ExitReason.RETURNED, result or self.partial_result or "null")

    def publish_event(self, value: object) -> None:
        self._add_event("data", encode_event(value))

    def set_progress(self, done: int, total: int) -> None:
        self._add_event("progress", encode_progress(done, total))

    def _add_event(self, event_type: EventType, value: str) -> None:
        if self.spec.partition.kind != "job":
            raise InvalidState(
                "Only a task's job has an event stream. In a workflow body, use wf.publish_event."
            )
        stream_id = self.run_job_id if self.run_job_id and self.step else self.job_id
        self.has_events = True
        self._get_event_writer().add_event(
            NewEvent(stream_id, self.job_id, self.attempt, event_type, value)
        )

    def _get_event_writer(self) -> EventWriter:
        return self.runnable.registry.get_client().get_singleton(EventWriter)

    async def _await_stored_events(self) -> None:
        """The job's code has ended, so a cancellation now must not lose its outcome."""
        import asyncio

        stored = self._get_event_writer().flush_events()
        while not stored.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wrap_future(stored)

    def _enter_middleware(self, middleware: MiddlewareStack) -> ExitStack:
        with ExitStack() as stack:
            for wrap_attempt in middleware:
                stack.enter_context(wrap_attempt(self))
            return stack.pop_all()

    def _build_error_outcome(self, runnable: Runnable, error: BaseException) -> Outcome:
        if isinstance(error, Throttled):
            try:
                return self._build_throttled_outcome(error)
            except InvalidValue as validation_error:
                error = validation_error
        failure = Failure.from_exception(error)
        if self.cancelled:
            return Outcome(
                self.job_id, ExitReason.INTERRUPTED, self.partial_result, failure=failure
            )
        enable_logger()  # The job may have configured logging.
        is_refusal = failure.budget or failure.quota  # An expected outcome, not a defect.
        details = failure if is_refusal else failure.traceback.rstrip() or failure
        log.warning(
            'Job %s of "%s" raised on attempt %s:\n%s',
            *(self.id, self.task, self.attempt, details),
            extra={"event": "job.raised"},
        )
        delay = runnable.get_retry_delay(error, self.attempt - self.attempt_offset)
        return Outcome(
            self.job_id, ExitReason.RAISED, self.partial_result, failure=failure, retry_after=delay
        )

    def _build_throttled_outcome(self, throttled: Throttled) -> Outcome:
        groups = self.groups
        # A run's step groups stand for its tenant, not for the provider that throttled the job.
        own_groups = [group for group in groups if group not in self.spec.partition.step_groups]
        group = throttled.group or next(iter(own_groups), None)
        if isinstance(throttled, QuotaWait):
            group = None
        groups += tuple(self.permits.groups) if self.permits else ()
        if group is not None and group not in groups:
            raise InvalidValue(
                f"Throttled names the group {group!r}, which this job is not in."
                + suggest_name(group, groups)
            )
        delay = parse_duration(throttled.retry_after, "The retry_after of Throttled")
        reason = f"Throttled for {format_duration(delay)}"
        if group is not None:
            reason += f' in the group "{group}"'
        if cause := throttled.__cause__ or throttled.__context__:
            reason += f", after {Failure.from_exception(cause)}"
        return Outcome(
            self.job_id,
            ExitReason.THROTTLED,
            self.partial_result,
            failure=Failure("Throttled", reason),
            retry_after=delay,
            group=group,
        )


def _set_async_exception(thread_id: int, error_type: type[BaseException] | None) -> None:
    """Schedule `error_type` in a thread, or with None clear one that has not been raised yet."""
    import ctypes

    error = error_type and ctypes.py_object(error_type)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), error)


def convert_to_timeout(job: StoredJob, outcome: Outcome, runnable: Runnable) -> None:
    """Rewrite the `outcome` of an attempt interrupted by its timeout as a TimeoutError."""
    traceback = outcome.failure.traceback if outcome.failure else ""
    message = f"The attempt passed its timeout of {format_duration(job.spec.timeout or 0)}."
    extra = {"event": "job.timed_out", "job_id": str(job.id), "task": job.spec.partition.task}
    log.warning('Job %s of "%s": %s', job.id, job.spec.partition.task, message, extra=extra)
    outcome.exit_reason, outcome.failure = (
        ExitReason.RAISED,
        Failure("TimeoutError", message, traceback),
    )
    outcome.retry_after = runnable.get_retry_delay(None, job.attempts + 1 - job.attempt_offset)
