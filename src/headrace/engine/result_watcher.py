"""Polling for job results, with one query for all waiters."""

import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Final

from headrace.database.client import Client
from headrace.database.request_queue import RequestQueue
from headrace.domain.errors import DatabaseUnavailable
from headrace.engine.repositories import jobs

MIN_POLL_INTERVAL: Final = 0.001
MAX_POLL_INTERVAL: Final = 0.1
MIN_INTERVAL_PER_WAITER: Final = 2e-5  # The query's cost grows with the number of waiters.

type Waiter = tuple[int, Future[jobs.JobResult]]


class ResultWatcher:
    """Polls for all awaited jobs at once, and backs off while none finishes. Thread-safe."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._queue = RequestQueue(self._poll_until_resolved)
        self._throttle_lock = threading.Lock()
        self._throttled_until = 0.0

    def watch_job(self, job_id: int) -> Future[jobs.JobResult]:
        """Return a future of the job's result. Cancel the future to stop polling for it."""
        future = Future[jobs.JobResult]()
        self._queue.put_request((job_id, future))
        return future

    def try_acquire_throttle(self, interval: float) -> bool:
        """Return True to one caller in each `interval` seconds, to rate-limit diagnostics."""
        with self._throttle_lock:
            if is_due := (now := time.monotonic()) >= self._throttled_until:
                self._throttled_until = now + interval
            return is_due

    def _poll_until_resolved(self, waiters: list[Waiter]) -> None:
        interval = MIN_POLL_INTERVAL
        while waiters := [waiter for waiter in waiters if not waiter[1].done()]:
            if self._poll_results(waiters):
                interval /= 2
            interval = max(interval, MIN_POLL_INTERVAL, len(waiters) * MIN_INTERVAL_PER_WAITER)
            new_waiters = self._queue.take_requests(interval)
            waiters += new_waiters
            interval = MIN_POLL_INTERVAL if new_waiters else min(interval * 1.3, MAX_POLL_INTERVAL)

    def _poll_results(self, waiters: list[Waiter]) -> bool:
        """Resolve the futures of finished jobs, and return whether there were any."""
        results: dict[int, jobs.JobResult] | Exception
        try:
            results = self.client.run_read(jobs.load_results, {job_id for job_id, _ in waiters})
        except DatabaseUnavailable:
            return False
        except Exception as error:
            results = error
        for job_id, future in waiters:
            with suppress(InvalidStateError):  # The caller has just cancelled it.
                if isinstance(results, Exception):
                    future.set_exception(results)
                elif job_id in results:
                    future.set_result(results[job_id])
        return bool(results)
