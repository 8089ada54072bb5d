"""A queue whose consumer thread exists only while there are requests."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Final

IDLE_TIMEOUT: Final = 2.0


class RequestQueue[R]:
    """Calls `consume` on one daemon thread with the requests that have accumulated."""

    def __init__(self, consume: Callable[[list[R]], None]) -> None:
        self._consume = consume
        self._requests = SimpleQueue[R]()
        self._thread_lock = threading.Lock()  # Held for the lifetime of the consumer thread.

    def put_request(self, request: R) -> None:
        self._requests.put(request)
        self._start_thread()

    def take_requests(self, timeout: float) -> list[R]:
        """Wait up to `timeout` seconds for a request, and return all. For the consumer only."""
        with suppress(Empty):
            first = self._requests.get(timeout=timeout)
            return [first, *[self._requests.get() for _ in range(self._requests.qsize())]]
        return []

    def _start_thread(self) -> None:
        if self._thread_lock.acquire(blocking=False):
            try:
                threading.Thread(target=self._run_thread, name="headrace", daemon=True).start()
            except BaseException:
                self._thread_lock.release()
                raise

    def _run_thread(self) -> None:
        try:
            while requests := self.take_requests(IDLE_TIMEOUT):
                self._consume(requests)
        finally:
            self._thread_lock.release()
        if not self._requests.empty():  # A request arrived between the timeout and the release.
            self._start_thread()
