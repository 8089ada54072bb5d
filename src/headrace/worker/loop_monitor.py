"""Detects an `async def` job that blocks its worker's event loop."""

import asyncio
import logging
import math
import time
from typing import Final

from headrace.tasks.current_job import job_context
from headrace.worker.reporter import Reporter

log = logging.getLogger("headrace")

LOOP_BLOCKED_TIMEOUT: Final = 1.0


class LoopMonitor:
    def __init__(self, loop: asyncio.AbstractEventLoop, reporter: Reporter) -> None:
        self._loop, self._reporter = loop, reporter
        self._pinged_at: float | None = None  # None unless a ping is unacknowledged.

    def check_loop(self, has_jobs: bool) -> None:
        """Ping the loop if it `has_jobs`. Report it as blocked after `LOOP_BLOCKED_TIMEOUT`.

        Call it periodically from another thread.
        """
        now, pinged_at = time.monotonic(), self._pinged_at
        if pinged_at is None:
            if has_jobs:
                self._pinged_at = now
                self._loop.call_soon_threadsafe(self._acknowledge_ping)
        elif now - pinged_at > LOOP_BLOCKED_TIMEOUT:
            self._pinged_at = math.inf  # So that one block is reported once.
            self._report_state(is_blocked=True)
            self._log_blocking_job()

    def _acknowledge_ping(self) -> None:
        self._pinged_at = None
        if self._reporter.is_loop_blocked:
            self._report_state(is_blocked=False)

    def _report_state(self, is_blocked: bool) -> None:
        self._reporter.is_loop_blocked = is_blocked
        self._reporter.send_report(force=True)

    def _log_blocking_job(self) -> None:
        task = asyncio.current_task(self._loop)
        if job := task and task.get_context().get(job_context):
            log.warning(
                'Job %s of "%s" blocks the event loop, which holds up every other `async def` '
                "job in its worker. Make it a `def`, or use asyncio.to_thread.",
                *(job.id, job.task),
                extra={"event": "worker.blocked"},
            )
