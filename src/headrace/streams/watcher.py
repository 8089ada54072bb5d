"""Polling for new events, with one transaction for all the readers in a process."""

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Final, NamedTuple

from headrace.database.client import Client
from headrace.database.request_queue import RequestQueue
from headrace.database.transaction import Transaction
from headrace.domain.errors import DatabaseUnavailable, InvalidValue
from headrace.domain.events import Event
from headrace.engine.repositories.jobs import build_not_found_error
from headrace.streams import repository

MIN_POLL_INTERVAL: Final = 0.005
MAX_POLL_INTERVAL: Final = 0.1
POLL_BACKOFF: Final = 1.1


class PageRequest(NamedTuple):
    job_id: int
    stream_id: int
    after_id: int
    future: Future[list[Event]]


class StreamWatcher:
    """Thread-safe. It backs off while no stream has a new event."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._queue = RequestQueue(self._poll_until_resolved)

    def watch_stream(self, job_id: int, stream_id: int, after_id: int) -> Future[list[Event]]:
        """Return a future of the events after `after_id`: none if the job has finished."""
        request = PageRequest(job_id, stream_id, after_id, Future())
        self._queue.put_request(request)
        return request.future

    def _poll_until_resolved(self, requests: list[PageRequest]) -> None:
        interval = MIN_POLL_INTERVAL
        while requests := [request for request in requests if not request.future.done()]:
            self._poll_streams(requests)
            new_requests = self._queue.take_requests(interval)
            requests += new_requests
            interval = min(interval * POLL_BACKOFF, MAX_POLL_INTERVAL)
            if new_requests:
                interval = MIN_POLL_INTERVAL

    def _poll_streams(self, requests: list[PageRequest]) -> None:
        try:
            pages = self._client.run_read(_load_pages, requests)
        except DatabaseUnavailable:
            return
        except Exception as error:
            pages = [error] * len(requests)
        for request, page in zip(requests, pages, strict=True):
            with suppress(InvalidStateError):  # The reader has just cancelled it.
                if isinstance(page, Exception):
                    request.future.set_exception(page)
                elif page is not None:
                    request.future.set_result(page)


def _load_pages(
    tx: Transaction, requests: list[PageRequest]
) -> list[list[Event] | Exception | None]:
    """Return a page for each request, or None where it must wait. `tx` is one snapshot."""
    heads = repository.load_heads(tx, {(r.job_id, r.stream_id) for r in requests})
    fetchers = {
        key: repository.query_events(tx, *key)
        for key in {(r.stream_id, r.after_id) for r in requests if heads[r.job_id][0] > r.after_id}
    }
    pages: list[list[Event] | Exception | None] = []
    for job_id, stream_id, after_id, _ in requests:
        last_event_id, state_code = heads[job_id]
        if state_code is None:
            pages.append(build_not_found_error(job_id))
        elif after_id > last_event_id:
            message = (
                f"after={after_id} is not an event of this stream: its last is {last_event_id}."
            )
            pages.append(InvalidValue(message))
        elif after_id < last_event_id:
            pages.append(fetchers[stream_id, after_id]())
        else:
            pages.append([] if state_code else None)
    return pages
