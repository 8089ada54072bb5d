"""A deterministic asyncio event loop for one body. It reads no clock and does no I/O.

Callbacks run in FIFO order, and only a journaled result starts them. Timers are journaled calls.
"""

import asyncio
import logging
import sys
import traceback
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from contextvars import Context
from typing import Any, Final, NoReturn

from headrace.workflows.execution.errors import BrokenBody, ForeignAwait
from headrace.workflows.execution.futures import (
    Body,
    BodyFuture,
    BodyTask,
    OutcomeHandler,
    TaskLoop,
)
from headrace.workflows.execution.ready_queue import ReadyQueue

log: Final = logging.getLogger("headrace")

# A closed body that catches everything in a loop is left suspended after these.
_MAX_CALLS_AFTER_CLOSE: Final = 100  # For each task.
_MAX_CANCELS_AFTER_CLOSE: Final = 10


class Timer(asyncio.TimerHandle):
    __slots__ = ("call", "is_sleep")
    call: asyncio.Future[Any] | None  # Set once it is journaled.
    is_sleep: bool

    def cancel(self) -> None:
        super().cancel()
        if self.call:
            self.call.cancel()

    def fire(self) -> None:
        if not self.cancelled():
            self._run()


class _LoopWithoutIO(TaskLoop):
    """A loop whose methods all raise `ForeignAwait`, unless a subclass overrides them."""

    fatal_error: BaseException | None = None

    def abort(self, error: BaseException) -> None:
        """Run no more callbacks, and fail the run with `error` even if the body catches it."""
        if self.fatal_error is None:
            self.fatal_error = error


def _build_rejecting_method(name: str) -> Callable[..., NoReturn]:
    def reject_call(loop: _LoopWithoutIO, *args: Any, **kwargs: Any) -> NoReturn:
        loop.abort(error := ForeignAwait(f"the event loop's {name}()"))
        raise error

    return reject_call


for _name in vars(asyncio.AbstractEventLoop):
    if not _name.startswith("_"):
        setattr(_LoopWithoutIO, _name, _build_rejecting_method(_name))


class BodyLoop(_LoopWithoutIO):
    def __init__(self, now: float, on_error: Callable[[BaseException], None]) -> None:
        """`on_error` receives each error that ends a task."""
        self.now = now
        self.tasks: dict[BodyTask, None] = {}  # The unfinished ones, oldest first.
        self.new_timers: list[Timer] = []  # Not yet journaled.
        self.ready = ReadyQueue()
        self.result: Any = None
        self._body_error: BaseException | None = None
        self._has_outcome = False
        self._on_error: Callable[[BaseException], None] | None = on_error
        self._stopping_tasks: set[BodyTask] = set()
        self._task_count = self._future_count = self._calls_after_close = 0
        self._is_closed = False

    # Called by the replay

    def start_body(self, body: Body) -> None:
        self.start_task(body, self._set_outcome)

    @property
    def has_ended(self) -> bool:
        return (self._has_outcome and not self.tasks) or self.fatal_error is not None

    @property
    def error(self) -> BaseException | None:
        return self._body_error if self.fatal_error is None else self.fatal_error

    def run_ready(self) -> None:
        """Run callbacks until none is ready. This must be the running loop."""
        self.ready.resume_polling()
        while self.fatal_error is None:
            if (handle := self.ready.pop_handle()) is None:
                if not self._has_outcome or self._stopping_tasks or not self.tasks:
                    return
                self._cancel_remaining_tasks()
            elif not handle.cancelled():
                try:  # noqa: SIM105 (`suppress` costs more than most callbacks)
                    handle._run()
                except SystemExit, KeyboardInterrupt:
                    pass  # The task that raised it has it as its exception.

    def __enter__(self) -> None:
        """Make this the running loop of the thread, which must have none."""
        asyncio._set_running_loop(self)
        sys.set_asyncgen_hooks(None, self._finalize_generator)

    def __exit__(self, *_: object) -> None:
        asyncio._set_running_loop(None)
        sys.set_asyncgen_hooks(None, None)

    def close(self) -> None:
        """Cancel each task, so that it unwinds as libraries expect. Its calls start nothing."""
        self._is_closed, self._on_error = True, None
        for _ in range(_MAX_CANCELS_AFTER_CLOSE):
            if self.tasks:
                self.fatal_error = None
                self._cancel_remaining_tasks()
                self.run_ready()
        while self.tasks:
            self.tasks.popitem()[0].close_coroutine()
        # Break the reference cycles, so that the memory is freed without the garbage collector.
        self.ready, self.new_timers, self._stopping_tasks = ReadyQueue(), [], set()
        self._body_error = self.fatal_error = None

    def check_open(self) -> bool:
        """Return whether the body may start a call. If not, first try to unwind the caller."""
        # The garbage collector may also close a body, on any thread, as when its process ends.
        is_running = asyncio._get_running_loop() is self
        if is_running and not self._is_closed:
            return True
        self._calls_after_close += 1
        if self._calls_after_close <= _MAX_CALLS_AFTER_CLOSE * self._task_count:
            raise asyncio.CancelledError if is_running else GeneratorExit
        return False

    # Tasks

    def start_task(self, body: Body, on_outcome: OutcomeHandler | None, **options: Any) -> BodyTask:
        if not asyncio.iscoroutine(body):
            raise TypeError(f"a coroutine was expected, got {body!r}")
        self._task_count += 1
        return BodyTask(self, body, self._task_count, on_outcome, **options)

    def finish_task(self, task: BodyTask, value: Any, error: BaseException | None) -> None:
        self.tasks.pop(task, None)
        self._stopping_tasks.discard(task)
        if isinstance(error, BrokenBody):
            self.abort(error)
        elif error is not None and self._on_error:
            self._on_error(error)
        elif error is not None:
            traceback.clear_frames(error.__traceback__)  # Frees a closed body's variables.
        if task.on_outcome:
            task.on_outcome(task, value, error)

    def _set_outcome(self, task: BodyTask, value: Any, error: BaseException | None) -> None:
        self._has_outcome, self.result, self._body_error = True, value, error

    def _cancel_remaining_tasks(self) -> None:
        """Cancel the tasks that outlive the body, as `asyncio.run` does."""
        self._stopping_tasks = set(self.tasks)
        for task in list(self.tasks):
            if not task.is_branch:
                task.cancel()

    def _finalize_generator(self, generator: AsyncGenerator[Any]) -> None:
        """Close an unreferenced `generator`. Its task is unnumbered: the collector may call."""
        closing = generator.aclose()
        if asyncio._get_running_loop() is self:
            BodyTask(self, closing, 0, lambda *_: None, eager_start=True)
        else:
            with suppress(BaseException):
                closing.send(None)

    # The `AbstractEventLoop` interface

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        handle = asyncio.Handle(callback, args, self, context)
        if asyncio._get_running_loop() is self:
            self.ready.add_handle(handle, callback)
        elif not self._is_closed:
            self.abort(ForeignAwait("a lock, queue or future that is shared outside of its run"))
        return handle

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        self.abort(ForeignAwait("a thread"))
        return asyncio.Handle(callback, args, self, context)

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> Timer:
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Any = None
    ) -> Timer:
        timer = Timer(when, callback, args, self, context)
        timer.call = None
        timer.is_sleep = callback is asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]
        self.new_timers.append(timer)
        return timer

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        """`Timer.cancel` does the work."""

    def time(self) -> float:
        return self.now

    def create_future(self) -> BodyFuture:
        future = BodyFuture(loop=self)
        future.number = self._future_count = self._future_count + 1
        return future

    def create_task(self, coro: Any, **options: Any) -> BodyTask:
        return self.start_task(coro, None, **options)

    def get_task_factory(self) -> None:
        return None

    def get_exception_handler(self) -> None:
        return None

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return not self._is_closed

    def is_closed(self) -> bool:
        return self._is_closed

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if isinstance(error, BrokenBody):
            self.abort(error)
        elif error is not None and not self._is_closed:
            log.error("In a workflow's body: %s", context["message"], exc_info=error)
