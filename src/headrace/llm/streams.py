"""Response bodies that read a stream's usage as the caller consumes it."""

from collections.abc import AsyncIterator, Iterator

import httpx2

from headrace.llm.call import ModelCall


class _MeteredBody:
    def __init__(self, response: httpx2.Response, call: ModelCall) -> None:
        self._response, self._call = response, call

    def _process_chunk(self, chunk: bytes | None) -> Iterator[bytes]:
        """Yield what the caller may see. `chunk` is `None` at the end of the body."""
        reader = self._call.reader
        if chunk and (events := reader.read_chunk(chunk)):
            yield events
        if chunk is None or reader.has_ended:
            self._call.finish_response()
            yield reader.flush_events()


class MeteredStream(_MeteredBody, httpx2.SyncByteStream):
    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._response.iter_bytes():
                yield from self._process_chunk(chunk)
            yield from self._process_chunk(None)
        finally:
            self.close()

    def close(self) -> None:
        self._call.release_permit()
        self._response.close()


class AsyncMeteredStream(_MeteredBody, httpx2.AsyncByteStream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._response.aiter_bytes():
                for events in self._process_chunk(chunk):
                    yield events
            for events in self._process_chunk(None):
                yield events
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self._call.release_permit()
        await self._response.aclose()
