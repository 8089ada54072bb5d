"""Charges CPU time to the attempt that used it, even when several share a worker."""

import asyncio
import resource
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from time import thread_time
from typing import Any, cast

from headrace.tasks.current_job import job_context
from headrace.worker.attempt import Attempt


class MeteredCoroutine[T](Coroutine[Any, Any, T]):
    """Adds the CPU time of each step of `coroutine` to `attempt`."""

    __slots__ = ("_attempt", "_coroutine")

    def __init__(self, coroutine: Coroutine[Any, Any, T], attempt: Attempt) -> None:
        self._coroutine, self._attempt = coroutine, attempt

    def send(self, value: Any = None, /) -> Any:
        return _call_metered(self._attempt, self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return _call_metered(self._attempt, self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __next__(self) -> Any:
        return self.send()

    def __await__(self) -> Generator[Any, Any, T]:
        return cast(Generator[Any, Any, T], self)

    def __getattr__(self, name: str) -> Any:
        # Debuggers and anyio inspect a task's coroutine.
        return getattr(self._coroutine, name)


class StartedCoroutine[T](MeteredCoroutine[T]):
    """Wraps a `coroutine` whose first step has already run and yielded `awaited`."""

    __slots__ = ("_awaited",)

    def __init__(self, coroutine: Coroutine[Any, Any, T], attempt: Attempt, awaited: Any) -> None:
        super().__init__(coroutine, attempt)
        self._awaited = [awaited]

    def __next__(self) -> Any:
        return self._awaited.pop() if self._awaited else self.send()


def create_metered_task[T](
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T], **options: Any
) -> asyncio.Task[T]:
    """A task factory that charges the CPU time of spawned tasks to the spawning attempt."""
    if isinstance(attempt := job_context.get(), Attempt) and asyncio.iscoroutine(coroutine):
        coroutine = MeteredCoroutine(coroutine, attempt)
    return asyncio.Task(coroutine, loop=loop, **options)


class MeteredThreadPool(ThreadPoolExecutor):
    """Meters each attempt's calls."""

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if not isinstance(attempt := job_context.get(), Attempt):
            return super().submit(fn, *args, **kwargs)
        return super().submit(_call_metered, attempt, fn, *args, **kwargs)


class SubprocessCpuMeter:
    """`getrusage` gives one total for all children, so the next job to end gets the increase."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._total_seconds = 0.0
        self.collect_seconds()

    def collect_seconds(self) -> float:
        with self._lock:
            usage = resource.getrusage(resource.RUSAGE_CHILDREN)
            previous, self._total_seconds = self._total_seconds, usage.ru_utime + usage.ru_stime
            return self._total_seconds - previous


def _call_metered[T](attempt: Attempt, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    previous = thread_time()
    try:
        return fn(*args, **kwargs)
    finally:
        # Read first: a thread switch inside `+=` would lose another thread's update.
        elapsed = thread_time() - previous
        attempt.cpu_seconds += elapsed
