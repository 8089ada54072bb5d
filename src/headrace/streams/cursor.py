"""A reader's position in a stream, and the iterators that advance it."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future

from headrace.database.client import Client
from headrace.domain.errors import InvalidState
from headrace.domain.events import Event
from headrace.engine.repositories.jobs import build_not_found_error
from headrace.streams import repository
from headrace.streams.watcher import StreamWatcher


class EventCursor:
    """The events of one job or run after `after_id`, or with None from the oldest that is kept."""

    def __init__(self, client: Client, job_id: int, after_id: int | None) -> None:
        self._client, self._job_id, self._after_id = client, job_id, after_id
        self._stream_id = 0

    def __iter__(self) -> Iterator[Event]:
        self._find_stream()
        while True:
            future = self._request_page()
            try:
                page = future.result()
            finally:
                future.cancel()
            if not page:
                return
            yield from self._advance_position(page)

    async def __aiter__(self) -> AsyncIterator[Event]:
        await asyncio.to_thread(self._find_stream)
        while page := await asyncio.wrap_future(self._request_page()):
            for event in self._advance_position(page):
                yield event

    def _find_stream(self) -> None:
        if (stream_id := self._client.run_read(repository.find_stream_id, self._job_id)) is None:
            raise build_not_found_error(self._job_id)
        self._stream_id = stream_id

    def _request_page(self) -> Future[list[Event]]:
        watcher = self._client.get_singleton(StreamWatcher)
        return watcher.watch_stream(self._job_id, self._stream_id, self._after_id or 0)

    def _advance_position(self, page: list[Event]) -> list[Event]:
        """Move past `page`, and return its events: for a step, only the step's own."""
        if self._after_id is not None and page[0].id > self._after_id + 1:
            raise InvalidState(
                f"Events {self._after_id + 1} to {page[0].id - 1} were dropped, because a stream "
                f"keeps its last {repository.MAX_STREAM_BYTES:,} bytes. Read again without `after`."
            )
        self._after_id = page[-1].id
        if self._stream_id == self._job_id:
            return page
        return [event for event in page if event.job_id == str(self._job_id)]
