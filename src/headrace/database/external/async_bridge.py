"""Runs a synchronous operation against an async connection."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any


async def run_with_blocking_calls[T, R](
    async_function: Callable[..., Awaitable[R]], operation: Callable[[Callable[..., R]], T]
) -> T:
    """Run `operation(call)` in a thread, where `call(...)` makes this task await `async_function`.

    This task outlives the thread even if it is cancelled, so that nothing uses the caller's
    connection after the caller has seen the cancellation.
    """
    loop = asyncio.get_running_loop()
    requests = asyncio.Queue[tuple[tuple[Any, ...], Future[R]] | None]()
    result = Future[T]()

    def call_blocking(*args: object) -> R:
        response = Future[R]()
        loop.call_soon_threadsafe(requests.put_nowait, (args, response))
        return response.result()

    def run_operation() -> None:
        try:
            result.set_result(operation(call_blocking))
        except BaseException as error:
            result.set_exception(error)
        loop.call_soon_threadsafe(requests.put_nowait, None)

    # Not an executor: all of its threads could be waiting for a lock whose holder needs one too.
    threading.Thread(target=run_operation, context=contextvars.copy_context(), daemon=True).start()
    cancellation = None
    while True:
        try:
            request = await requests.get()
        except asyncio.CancelledError as error:
            cancellation = error
            continue
        if request is None:
            break
        args, response = request
        try:
            response.set_result(await async_function(*args))
        except (Exception, asyncio.CancelledError) as error:
            response.set_exception(error)
    if cancellation:
        raise cancellation
    return result.result()
