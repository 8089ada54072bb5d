"""The app's middleware, worker hooks and in-process workers."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from inspect import isasyncgenfunction, isgeneratorfunction, signature
from typing import Any

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value
from headrace.tasks.app_core import AppCore
from headrace.tasks.current_job import CurrentJob


class Workers(AppCore):
    def middleware[F: Callable[[CurrentJob], Iterator[object]]](self, fn: F, /) -> F:
        """Wrap each attempt in a generator function of the job, as `contextmanager` would.

        The first one declared is outermost.
        """
        if not bool(isgeneratorfunction(fn)):
            raise InvalidValue(
                "A middleware must be a plain `def` that yields once, even for `async def` jobs. "
                f"{format_value(getattr(fn, '__name__', fn))} is not."
            )
        self.registry.user_middleware.append(contextmanager(fn))
        return fn

    def on_worker_start[F: Callable[[], object]](self, hook: F, /) -> F:
        """Run this `def` or `async def` in each worker, before its first job."""
        self.registry.start_hooks.append(_validate_hook(hook))
        return hook

    def on_worker_stop[F: Callable[[], object]](self, hook: F, /) -> F:
        """Run this in each worker that exits gracefully. The last one declared runs first."""
        self.registry.stop_hooks.append(_validate_hook(hook))
        return hook

    def work(self, **flags: Any) -> None:
        """Run jobs here until interrupted, or with `once=True` until nothing is left.

        It takes the flags of `headrace work` as keywords. Nothing is killed in this process: a
        job keeps its limits until it returns.
        """
        from headrace.supervisor.embedded import run_supervisor

        run_supervisor(self, flags)

    @asynccontextmanager
    async def worker(self, **flags: Any) -> AsyncIterator[None]:
        """Run jobs on this event loop for the length of the block, then stop gracefully."""
        from headrace.supervisor.embedded import run_in_background

        async with run_in_background(self, flags):
            yield


def _validate_hook(hook: Callable[[], object]) -> Callable[[], object]:
    try:
        signature(hook).bind()
        is_valid = not isgeneratorfunction(hook) and not isasyncgenfunction(hook)
    except TypeError:
        is_valid = False
    except ValueError:  # A built-in with no signature.
        is_valid = True
    if not is_valid:
        name = getattr(hook, "__name__", hook)
        raise InvalidValue(
            f"The hook {format_value(name)} must be a function with no arguments or `yield`."
        )
    return hook
