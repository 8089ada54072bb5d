"""The thread on which a worker runs workflow bodies, and the watchdog that detects stalls.

Bodies stay off the worker's event loop, so that a blocking body delays nothing else. It keeps its
thread, a new thread takes over the queue, and its run fails after `stall_timeout`.
"""

import ctypes
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from headrace.domain.failure import MAX_TRACEBACK_LENGTH, Failure
from headrace.domain.units import format_duration
from headrace.workflows.execution.errors import BrokenBody

_TICK_SECONDS = 0.1
_IDLE_SECONDS = 5.0


class BodyBlocked(BrokenBody):
    """The body exceeded its `stall_timeout` without making a `wf` call."""


class WorkItem:
    """A `function` to call on the body thread. If it stalls, the result is `on_stall(failure)`.

    `on_end` receives the result, or the exception that `function` raised, on an arbitrary thread.
    """

    def __init__(
        self,
        function: Callable[[WorkItem], str],
        stall_timeout: float,
        on_stall: Callable[[Failure], str],
        on_end: Callable[[str | BaseException], None],
    ) -> None:
        self.function, self.stall_timeout = function, stall_timeout
        self.on_stall, self.on_end = on_stall, on_end
        # Set while user code runs. A new maximum means that the body has made progress.
        self.get_progress: Callable[[], int] | None = None
        self.max_progress = -1
        self.stalled_ticks = 0


class BodyThread:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[WorkItem] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._active_thread: threading.Thread | None = None
        self._running_items: dict[threading.Thread, WorkItem] = {}
        self._has_watchdog = False

    def submit_item(self, item: WorkItem) -> None:
        with self._lock:
            self._queue.put(item)
            if self._active_thread is None:
                self._start_thread()
            if not self._has_watchdog:
                self._has_watchdog = True
                threading.Thread(
                    target=self._run_watchdog, name="headrace-watch", daemon=True
                ).start()

    def _start_thread(self) -> None:
        self._active_thread = threading.Thread(
            target=self._serve_queue, name="headrace-bodies", daemon=True
        )
        self._active_thread.start()

    def _serve_queue(self) -> None:
        thread = threading.current_thread()
        # The watchdog raises this asynchronously, possibly after the body has returned.
        with suppress(BodyBlocked):
            while self._active_thread is thread:
                try:
                    item = self._queue.get(timeout=_IDLE_SECONDS)
                except queue.Empty:
                    with self._lock:
                        if self._queue.empty():
                            self._active_thread = None
                else:
                    self._run_item(thread, item)

    def _run_item(self, thread: threading.Thread, item: WorkItem) -> None:
        """Run `item` and report its result, unless the watchdog has reported a stall."""
        with self._lock:
            self._running_items[thread] = item
        result: str | BaseException
        try:
            result = item.function(item)
        except BaseException as error:
            result = error
        with self._lock:
            timed_out = self._running_items.pop(thread, None) is None
        if not timed_out:
            item.on_end(result)

    def _run_watchdog(self) -> None:
        # Count ticks instead of elapsed time, so that suspending the process fails no run.
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if self._active_thread is None and not self._running_items:
                    self._has_watchdog = False
                    return
                for thread, item in list(self._running_items.items()):
                    self._check_progress(thread, item)

    def _check_progress(self, thread: threading.Thread, item: WorkItem) -> None:
        """Replace `thread` if `item` made no progress in this tick. Interrupt it on timeout."""
        get_progress = item.get_progress
        if get_progress is None:
            item.stalled_ticks = 0
        elif (progress := get_progress()) > item.max_progress:
            item.stalled_ticks, item.max_progress = 0, progress
        else:
            item.stalled_ticks += 1
        if item.stalled_ticks and thread is self._active_thread:
            self._start_thread()
        if item.stalled_ticks * _TICK_SECONDS < item.stall_timeout:
            return
        assert thread.ident is not None
        stack = traceback.format_stack(sys._current_frames()[thread.ident])
        message = (
            f"The body ran for {format_duration(item.stall_timeout)} without awaiting a `wf` call, "
            "so it blocks or spins. Move slow work into a step, and wait with wf.sleep."
        )
        del self._running_items[thread]
        failure = Failure(BodyBlocked.__name__, message, "".join(stack)[-MAX_TRACEBACK_LENGTH:])
        item.on_end(item.on_stall(failure))
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident), ctypes.py_object(BodyBlocked)
        )
