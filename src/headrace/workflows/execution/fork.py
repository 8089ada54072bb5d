"""`wf.gather`. Recorded runs depend on the order in which it resumes and cancels its branches."""

import asyncio
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any, Final

from headrace.workflows.execution.event_loop import BodyLoop
from headrace.workflows.execution.futures import Body, BodyTask

_SIBLING_FAILED: Final = "Another branch of wf.gather failed."


class _Fork(asyncio.Future[None]):
    """Runs each call as a task, and is done when all have ended, even if it is cancelled."""

    def __init__(self, loop: BodyLoop, calls: Sequence[Awaitable[Any]]) -> None:
        super().__init__(loop=loop)
        self.values: list[Any] = [None] * len(calls)
        self.error: BaseException | None = None
        owner = asyncio.current_task()
        context = owner and owner.get_context()  # Branches share their context variables.
        self._indexes = {
            loop.start_task(_to_coroutine(call), self._finish_branch, context=context): index
            for index, call in enumerate(calls)
        }
        for task in self._indexes:
            task.is_branch = True

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        # An enclosing fork does not interrupt the cleanup after a failure, but a timeout does.
        if self.error is None or msg is not _SIBLING_FAILED:
            self._cancel_branches(asyncio.CancelledError(*([] if msg is None else [msg])), msg)
        return True

    def _finish_branch(self, task: BodyTask, value: Any, error: BaseException | None) -> None:
        self.values[self._indexes.pop(task)] = value
        if error is not None and self.error is None:
            self._cancel_branches(error, _SIBLING_FAILED)
        if not self._indexes:
            self.set_result(None)

    def _cancel_branches(self, error: BaseException, message: Any) -> None:
        self.error = error
        for task in self._indexes:
            asyncio.Task.cancel(task, message)  # Depth first, where `BodyTask.cancel` goes by age.


async def gather_branches(loop: BodyLoop, calls: Sequence[Awaitable[Any]]) -> list[Any]:
    """Return the values of `calls`. The first error cancels the rest, and is raised after them."""
    fork = _Fork(loop, calls)
    await fork
    if fork.error is not None:
        raise fork.error
    return fork.values


def _to_coroutine(call: Awaitable[Any]) -> Body:
    async def await_call() -> Any:
        return await call

    return call if isinstance(call, Coroutine) else await_call()
