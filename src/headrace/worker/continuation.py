"""Runs a job's continuation in the job's slot, so that one report has the outcomes of both."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

from headrace.domain.records import ExitReason, Outcome
from headrace.tasks.registry import Registry
from headrace.worker.protocol import JobLingering

TIMEOUT: Final = 0.25  # Seconds for which a continuation delays its job's outcome at most.


class _Batch:
    """Continuations that start together. `on_end` is called, on any thread, after the last."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        # By job id, until `close_call`: its outcome, and the continuation's runnable key and args.
        self._calls: dict[int, tuple[Outcome, str, str]] = {}
        self._results: dict[int, str] = {}
        self._size, self._on_end = 0, on_end

    def add_call(self, outcome: Outcome, runnable_key: str, args: str) -> None:
        self._calls[outcome.id] = (outcome, runnable_key, args)

    def start_calls(self, registry: Registry, send: Callable[[JobLingering], None]) -> None:
        calls = list(self._calls.values())
        # So that the jobs' results survive a continuation that ends the process.
        send(JobLingering([outcome for outcome, _, _ in calls]))
        self._size = len(calls)
        now = time.monotonic()
        for outcome, runnable_key, args in calls:
            on_result = partial(self._set_result, outcome.id)
            if registry.runnables[runnable_key].start_continuation(args, outcome, on_result):
                outcome.continuation = Outcome(outcome.id, ExitReason.INTERRUPTED, None, now)
            else:
                on_result("")

    def _set_result(self, job_id: int, result: str) -> None:
        self._results[job_id] = result
        if len(self._results) == self._size:
            self._on_end()

    def close_call(self, outcome: Outcome) -> None:
        """Complete `outcome.continuation`, which stays interrupted if it has no result yet."""
        del self._calls[outcome.id]
        if continuation := outcome.continuation:
            continuation.wall_seconds = time.monotonic() - continuation.started_monotonic
            if result := self._results.get(outcome.id):
                continuation.exit_reason, continuation.result = ExitReason.RETURNED, result


class ContinuationRunner:
    def __init__(self, registry: Registry, send: Callable[[JobLingering], None]) -> None:
        self._registry, self._send = registry, send
        self._next_batch: tuple[_Batch, asyncio.Event] | None = None

    def run_sync(self, outcome: Outcome, runnable_key: str, args: str) -> None:
        has_ended = threading.Event()
        batch = _Batch(has_ended.set)
        batch.add_call(outcome, runnable_key, args)
        batch.start_calls(self._registry, self._send)
        has_ended.wait(TIMEOUT)
        batch.close_call(outcome)

    async def run_async(self, outcome: Outcome, runnable_key: str, args: str) -> None:
        """The jobs that return in one iteration of the event loop share a message and a wake-up.

        A request to stop the job only ends the wait, since the job's code has returned.
        """
        batch, has_ended = self._next_batch or self._schedule_batch()
        batch.add_call(outcome, runnable_key, args)
        try:  # noqa: SIM105 (`suppress` is too slow for every step)
            await has_ended.wait()
        except asyncio.CancelledError:
            pass
        batch.close_call(outcome)

    def _schedule_batch(self) -> tuple[_Batch, asyncio.Event]:
        loop, has_ended = asyncio.get_running_loop(), asyncio.Event()
        timer = loop.call_later(TIMEOUT, has_ended.set)

        def end_batch() -> None:
            timer.cancel()
            has_ended.set()

        def notify_loop() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(end_batch)

        def start_batch() -> None:
            self._next_batch = None
            batch.start_calls(self._registry, self._send)

        batch = _Batch(notify_loop)
        loop.call_soon(start_batch)
        self._next_batch = (batch, has_ended)
        return self._next_batch
