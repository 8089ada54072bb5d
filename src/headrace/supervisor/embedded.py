"""Runs a supervisor, and its jobs, inside a script or a server."""

import asyncio
import logging
import signal
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from headrace.logs import enable_logger
from headrace.supervisor.loop import Supervisor
from headrace.tasks.app_core import AppCore
from headrace.worker.environment import discard_output_after_hangup, enable_line_buffering

log = logging.getLogger("headrace")


def run_supervisor(app: AppCore, flags: Mapping[str, Any]) -> None:
    """Block until shutdown. An unhandled SIGTERM or SIGHUP is raised again after it."""
    received_signals: list[int] = []

    async def supervise_jobs() -> None:
        supervisor = Supervisor.create_in_process(app, flags)

        def handle_signal(signal_number: int) -> None:
            received_signals.append(signal_number)
            discard_output_after_hangup()
            supervisor.shut_down()

        is_main_thread = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGTERM, signal.SIGHUP):
            if is_main_thread and signal.getsignal(number) is signal.SIG_DFL:
                asyncio.get_running_loop().add_signal_handler(number, handle_signal, number)
        await supervisor.run()

    enable_logger()
    enable_line_buffering()
    asyncio.run(supervise_jobs())
    if received_signals:
        signal.signal(received_signals[0], signal.SIG_DFL)
        signal.raise_signal(received_signals[0])


@asynccontextmanager
async def run_in_background(app: AppCore, flags: Mapping[str, Any]) -> AsyncIterator[None]:
    enable_logger()
    supervisor = Supervisor.create_in_process(app, flags)
    task = asyncio.create_task(supervisor.run())
    joined = asyncio.create_task(supervisor.ready.wait())
    try:
        await asyncio.wait([task, joined], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
        task.add_done_callback(_log_failure)
        yield
    finally:
        joined.cancel()
        supervisor.shut_down()
        await task


def _log_failure(task: asyncio.Task[None]) -> None:
    """Log at once: the context manager raises only on exit, which may be days later."""
    if not task.cancelled() and (error := task.exception()):
        log.error("The worker has stopped.", exc_info=error, extra={"event": "worker.failed"})
