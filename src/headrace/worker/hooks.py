"""Runs a worker's start and stop hooks: a `def` on this thread, an `async def` on the loop."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from inspect import isawaitable

from headrace.tasks.registry import Registry

log = logging.getLogger("headrace")


def run_start_hooks(registry: Registry, loop: asyncio.AbstractEventLoop) -> str | None:
    """Return the traceback of the first hook that raises, or None."""
    try:
        for hook in registry.start_hooks:
            _call_hook(hook, loop)
    except BaseException:
        return traceback.format_exc()
    return None


def run_stop_hooks(registry: Registry, loop: asyncio.AbstractEventLoop) -> None:
    for hook in reversed(registry.stop_hooks):
        try:
            _call_hook(hook, loop)
        except BaseException:
            log.exception("A stop hook raised.", extra={"event": "worker.hook_raised"})


def _call_hook(hook: Callable[[], object], loop: asyncio.AbstractEventLoop) -> None:
    if isawaitable(result := hook()):
        asyncio.run_coroutine_threadsafe(_await_result(result), loop).result()


async def _await_result(result: Awaitable[object]) -> None:
    await result
