"""Blocking database calls for async callers, with group commit."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import batched

from headrace.database.request_queue import RequestQueue

type Request[A, R] = tuple[Sequence[A], asyncio.Future[list[R]]]


class GroupCommitter[A, R]:
    """Passes the items submitted during one call of `process` to the next, on a single thread.

    `process` returns one result for each item, in order. Its exception fails every request in
    the batch. This has less latency than `run_in_executor`, which adds locks and a second future.
    """

    def __init__(
        self, process: Callable[[list[A]], list[R]], max_batch_requests: int | None = None
    ) -> None:
        self._process = process
        self._max_batch_requests = max_batch_requests
        self._queue = RequestQueue(self._consume_requests)

    def submit_items(self, items: Sequence[A]) -> asyncio.Future[list[R]]:
        future: asyncio.Future[list[R]] = asyncio.get_running_loop().create_future()
        self._queue.put_request((items, future))
        return future

    def _consume_requests(self, requests: list[Request[A, R]]) -> None:
        for batch in batched(requests, self._max_batch_requests or len(requests), strict=False):
            if active := [request for request in batch if not request[1].cancelled()]:
                self._process_batch(active)

    def _process_batch(self, requests: list[Request[A, R]]) -> None:
        results: list[R] | BaseException
        try:
            results = self._process([item for items, _ in requests for item in items])
        except BaseException as error:
            results = error
        slices_by_loop = defaultdict(list)
        end = 0
        for items, future in requests:
            start, end = end, end + len(items)
            slices_by_loop[future.get_loop()].append((future, start, end))
        # One callback for each event loop, because waking the loop is the dominant cost.
        for loop, slices in slices_by_loop.items():
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(_resolve_futures, slices, results)


def _resolve_futures[R](
    slices: list[tuple[asyncio.Future[list[R]], int, int]], results: list[R] | BaseException
) -> None:
    for future, start, end in slices:
        if future.cancelled():
            continue
        if isinstance(results, BaseException):
            future.set_exception(results)
        else:
            future.set_result(results[start:end])
