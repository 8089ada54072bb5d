"""The futures and tasks of a `BodyLoop`. They hash by creation order, so sets of them replay."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any

from headrace.domain.validation import format_value
from headrace.workflows.execution.errors import ForeignAwait
from headrace.workflows.execution.ready_queue import ReadyQueue

type Body = Coroutine[Any, Any, Any]
type OutcomeHandler = Callable[[BodyTask, Any, BaseException | None], None]


class TaskLoop(asyncio.AbstractEventLoop):
    """What a `BodyTask` needs from its event loop."""

    tasks: dict[BodyTask, None]
    ready: ReadyQueue

    @abstractmethod
    def abort(self, error: BaseException) -> None: ...

    @abstractmethod
    def finish_task(self, task: BodyTask, value: Any, error: BaseException | None) -> None: ...


class BodyFuture(asyncio.Future[Any]):
    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        return self.number


class BodyTask(asyncio.Task[Any]):
    """If `on_outcome` is set, it receives the value or error in the step that ends the task."""

    is_branch = False  # A branch of `wf.gather` is cancelled only through its owner.

    def __init__(
        self,
        loop: TaskLoop,
        coroutine: Body,
        number: int,
        on_outcome: OutcomeHandler | None = None,
        **options: Any,
    ) -> None:
        self.loop, self.coroutine = loop, coroutine
        self.number, self.on_outcome = number, on_outcome
        loop.tasks[self] = None
        # The default name counts all of the process's tasks.
        options["name"] = options.get("name") or f"Task-{number}"
        self._driver = _Driver(self)
        super().__init__(self._driver, loop=loop, **options)

    def __hash__(self) -> int:
        return self.number

    def get_coro(self) -> Body:
        return self.coroutine

    def cancel(self, msg: Any = None) -> bool:
        ready = self.loop.ready
        outer_number, ready.cancelled_task_number = ready.cancelled_task_number, self.number
        try:
            return super().cancel(msg)
        finally:
            ready.cancelled_task_number = outer_number

    def close_coroutine(self) -> None:
        """Run the `finally` blocks as the current task. Their errors cannot affect the run."""
        asyncio._enter_task(self.loop, self)
        with suppress(BaseException):
            self.get_context().run(self.coroutine.close)
        asyncio._leave_task(self.loop, self)
        del self._driver.task


class _Driver(Coroutine[Any, Any, Any]):
    """Stands between a task and its coroutine, to check what that awaits and see how it ends."""

    __slots__ = ("task",)

    def __init__(self, task: BodyTask) -> None:
        self.task = task

    def send(self, value: Any, /) -> Any:
        return self._resume_coroutine(self.task.coroutine.send, value)

    def throw(self, error: Any, *_: Any) -> Any:
        return self._resume_coroutine(self.task.coroutine.throw, error)

    def close(self) -> None:
        self.task.coroutine.close()

    def __await__(self) -> Generator[Any]:
        return self.task.coroutine.__await__()

    def _resume_coroutine(self, resume: Callable[[Any], Any], argument: Any) -> Any:
        task = self.task
        try:
            awaited = resume(argument)
            if awaited is not None and getattr(awaited, "_loop", None) is not task.loop:
                foreign = ForeignAwait(format_value(awaited))
                task.loop.abort(foreign)
                task.coroutine.throw(foreign)  # So that its traceback points at the await.
                raise foreign
        except BaseException as raised:
            del self.task, argument  # Break the reference cycles.
            if isinstance(raised, StopIteration):
                task.loop.finish_task(task, raised.value, None)
                raise
            task.loop.finish_task(task, None, raised)
            if task.on_outcome:
                raise StopIteration from None
            raise
        return awaited
