"""The callbacks that a `BodyLoop` is to run: a FIFO queue, with two exceptions for anyio.

anyio cancels a group's tasks in address order, so consecutive cancellations are sorted by task.
It also polls a cancelled scope until its tasks end, which may take a step, so polling is deferred.
"""

from asyncio import Handle
from collections import Counter, deque
from collections.abc import Callable
from operator import itemgetter
from types import MethodType
from typing import Final

_MAX_POLLS: Final = 100  # The times that a method may reschedule itself before it is deferred.
_POLL_INTERVAL: Final = 1_000  # The callbacks that run between two runs of a deferred one.


class ReadyQueue:
    def __init__(self) -> None:
        self.cancelled_task_number: int | None = None  # Set during a task's `cancel()`.
        self._handles: deque[Handle] = deque()
        self._cancellations: list[tuple[int, Handle]] = []  # With their tasks' numbers.
        self._running_callback: object = None
        self._poll_counts: Counter[object] | None = None
        self._deferred: list[Handle] = []
        self._count_since_poll = 0

    def add_handle(self, handle: Handle, callback: Callable[..., object]) -> None:
        if self.cancelled_task_number is not None:
            self._cancellations.append((self.cancelled_task_number, handle))
            return
        if self._cancellations:
            self._queue_cancellations()
        if type(callback) is MethodType and callback == self._running_callback:
            self._poll_counts = self._poll_counts or Counter()
            self._poll_counts[callback] += 1
            if self._poll_counts[callback] > _MAX_POLLS:
                self._deferred.append(handle)
                return
        self._handles.append(handle)

    def pop_handle(self) -> Handle | None:
        """Return the next handle to run, or `None` if the body must wait for a result."""
        if self._cancellations:
            self._queue_cancellations()
        if self._deferred:
            self._count_since_poll += 1
            if self._count_since_poll > _POLL_INTERVAL * len(self._deferred):
                self._queue_deferred()
        handle = self._handles.popleft() if self._handles else None
        self._running_callback = handle and handle._callback  # type: ignore[attr-defined]
        return handle

    def resume_polling(self) -> None:
        self._poll_counts = None
        if self._deferred:
            self._queue_deferred()

    def _queue_deferred(self) -> None:
        self._handles += self._deferred
        self._deferred, self._count_since_poll = [], 0

    def _queue_cancellations(self) -> None:
        self._cancellations.sort(key=itemgetter(0))
        self._handles += [handle for _, handle in self._cancellations]
        self._cancellations.clear()
