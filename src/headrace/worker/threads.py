"""Attributes threads and thread pool calls to the attempt that started them.

Python has no hook for either, so `install_thread_tracking` wraps two methods of the standard
library. Outside a job the wrappers only delegate.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, wraps
from typing import Any, Final
from weakref import WeakKeyDictionary

from headrace.tasks.current_job import JobContext, job_context
from headrace.worker.attempt import Attempt

OWN_THREAD_PREFIX: Final = "headrace"
# A thread whose innermost frame is in one of these modules is waiting for work.
_IDLE_MODULES: Final = {
    *("threading", "queue", "selectors"),
    *("concurrent.futures.thread", "multiprocessing.pool"),
}

_owner_by_thread = WeakKeyDictionary[threading.Thread, JobContext]()


@cache
def install_thread_tracking() -> None:
    """Run each `ThreadPoolExecutor` call as the job that submitted it, and record it there.

    No thread inherits the current job, even with `-X thread_inherit_context=1`, because it may
    go on to work for other jobs. A `context=` that is passed to `Thread` is left unchanged.
    """
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    @wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        if (job := job_context.get()) and not thread.name.startswith(OWN_THREAD_PREFIX):
            _owner_by_thread[thread] = job
        _call_as_job(None, start, thread)

    @wraps(submit)  # type: ignore[arg-type]
    def submit_call(
        executor: ThreadPoolExecutor, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Future[Any]:
        attempt = job_context.get()
        if not isinstance(attempt, Attempt):
            return submit(executor, fn, *args, **kwargs)
        call = (fn,) if _is_interpreter_pool(executor) else (_call_as_job, attempt, fn)
        future: Future[Any] = _call_as_job(None, submit, executor, *call, *args, **kwargs)
        attempt.thread_futures = getattr(attempt, "thread_futures", set())
        attempt.thread_futures.add(future)
        future.add_done_callback(attempt.thread_futures.discard)
        return future

    threading.Thread.start = start_thread  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_call  # type: ignore[method-assign, assignment]


def has_pending_calls(attempt: Attempt) -> bool:
    """Return whether a call that `attempt` submitted to a thread pool is queued or running."""
    return bool(getattr(attempt, "thread_futures", None))


def has_live_threads(attempt: Attempt) -> bool:
    """Return whether a thread that `attempt` started itself is alive."""
    return any(_owner_by_thread.get(thread) is attempt for thread in threading.enumerate())


def has_busy_threads() -> bool:
    """Return whether any thread of the app is working. A job may have sent it that work."""
    frames = sys._current_frames()
    return any(
        (frame := frames.get(thread.ident or 0))
        and frame.f_globals.get("__name__") not in _IDLE_MODULES
        for thread in threading.enumerate()
        if thread is not threading.main_thread() and not thread.name.startswith(OWN_THREAD_PREFIX)
    )


def _is_interpreter_pool(executor: ThreadPoolExecutor) -> bool:
    """Such a pool pickles each call, and an attempt cannot be pickled."""
    module = sys.modules.get("concurrent.futures.interpreter")
    return module is not None and isinstance(executor, module.InterpreterPoolExecutor)


def _call_as_job[T](
    job: JobContext | None, fn: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    token = job_context.set(job)
    try:
        return fn(*args, **kwargs)
    finally:
        job_context.reset(token)
