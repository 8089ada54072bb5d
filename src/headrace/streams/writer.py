"""Group commit of the events that a worker's jobs publish."""

import logging
import threading
import time
from concurrent.futures import Future
from typing import Final

from headrace.database.client import Client
from headrace.database.request_queue import RequestQueue
from headrace.database.transaction import CommitInDoubt, Rows, Transaction
from headrace.domain.errors import DatabaseUnavailable
from headrace.domain.events import NewEvent
from headrace.streams import repository

log = logging.getLogger("headrace")

MAX_BUFFERED_BYTES: Final = 256 << 20
MAX_COMMIT_BYTES: Final = 8 << 20
# The pause after a commit is this many times its duration, which bounds the writer's share of a
# core and of the database, however many events there are.
PAUSE_FACTOR: Final = 4
MAX_PAUSE: Final = 0.02
RETRY_INTERVAL: Final = 0.2

# A future is resolved once every earlier event is stored.
type Request = NewEvent | Future[None]


class EventWriter:
    """Stores events on a thread of its own, in the order in which they were added."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._queue = RequestQueue(self._store_requests)
        self._size_lock = threading.Lock()
        self._buffered_bytes = 0
        self._flush_requested = threading.Event()

    def add_event(self, event: NewEvent) -> None:
        with self._size_lock:
            if self._buffered_bytes > MAX_BUFFERED_BYTES:
                raise DatabaseUnavailable(
                    f"{self._buffered_bytes:,} bytes of events are waiting to be stored, so this "
                    "one was refused. The database is unavailable, or slower than the publishers."
                )
            self._buffered_bytes += len(event.value)
        self._queue.put_request(event)

    def flush_events(self) -> Future[None]:
        """Return a future that is done when the events added so far are stored."""
        future = Future[None]()
        future.set_running_or_notify_cancel()  # So that a waiter's cancellation cannot cancel it.
        self._queue.put_request(future)
        self._flush_requested.set()
        return future

    def _store_requests(self, requests: list[Request]) -> None:
        self._flush_requested.clear()
        started_at = time.monotonic()
        batch: list[NewEvent] = []
        batch_bytes = 0
        for request in requests:
            if isinstance(request, NewEvent):
                batch.append(request)
                batch_bytes += len(request.value)
                if batch_bytes > MAX_COMMIT_BYTES:
                    self._commit_events(batch, batch_bytes)
                    batch, batch_bytes = [], 0
        if batch:
            self._commit_events(batch, batch_bytes)
        for request in requests:
            if isinstance(request, Future):
                request.set_result(None)
        self._flush_requested.wait(min(PAUSE_FACTOR * (time.monotonic() - started_at), MAX_PAUSE))

    def _commit_events(self, events: list[NewEvent], byte_count: int) -> None:
        """Retry through an outage. Any other error loses `events`, and must not stop the jobs."""
        try:
            sizes = self._append_with_retry(events)
            if any(size > repository.MAX_STREAM_BYTES for _, size in sizes):
                self._client.run_write(repository.trim_streams, sizes)
        except Exception:
            log.exception("Storing %s events failed.", len(events), extra={"event": "events.lost"})
        with self._size_lock:
            self._buffered_bytes -= byte_count

    def _append_with_retry(self, events: list[NewEvent]) -> Rows:
        commit: CommitInDoubt | None = None
        while True:
            try:
                if commit is None:
                    return self._client.run_write(_append_and_fetch_sizes, events)
                self._client.resolve_commit(commit)
                return []  # The next append trims the stream.
            except DatabaseUnavailable as error:
                # Appending again before that commit is resolved could repeat its events.
                commit = error.__cause__ if isinstance(error.__cause__, CommitInDoubt) else None
                time.sleep(RETRY_INTERVAL)


def _append_and_fetch_sizes(tx: Transaction, events: list[NewEvent]) -> Rows:
    # Fetched before the commit, whose reply may be lost.
    return repository.append_events(tx, events)()
