"""A supervisor's database access, which retries through outages."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

from headrace.database.client import Client
from headrace.database.group_commit import GroupCommitter
from headrace.database.transaction import (
    DIRECT_PAYLOAD,
    Connection,
    TransactionMode,
    is_announcement,
)
from headrace.domain.errors import DatabaseError, DatabaseUnavailable
from headrace.engine import announcements
from headrace.engine.cycle import (
    CycleAlreadyCommitted,
    CycleReply,
    CycleRequest,
    run_admission_cycle,
)
from headrace.engine.repositories.global_state import query_global_state
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.resources.worker_allocation import WorkerAllocator

log = logging.getLogger("headrace")

DATABASE_TIMEOUT: Final = 8.0
RECONNECT_INTERVAL: Final = 60.0  # A listening connection can fail silently.
MAX_MAINTENANCE_AGE: Final = 3.0  # Seconds. A peer group that has had none for longer is stalled.
VACUUM_CHECK_INTERVAL: Final = 2.0
VACUUM_THRESHOLD: Final = 20_000  # Dead rows.


class RedundantCycle(Exception):
    """An equivalent supervisor is already claiming, and will wake this one if jobs remain."""

    def __init__(self, stopping_ids: list[int]) -> None:
        self.stopping_ids = stopping_ids  # As in `CycleReply`.


def _check_redundancy(tx: Connection, supervisor_id: str, equivalence_key: str) -> None:
    """Raise `RedundantCycle` if an equivalent cycle is in progress, and can be relied on."""
    fetch_state = query_global_state(tx)
    if tx.try_exclusive_lock(equivalence_key):
        return
    state = fetch_state()
    maintained_at = max([second for second, _ in state.maintenance_owners.values()], default=0)
    # Only a waiter for the admission lock terminates a holder that is frozen.
    is_stalled = tx.now - maintained_at > MAX_MAINTENANCE_AGE
    if not is_stalled and supervisor_id not in state.recruit_ids:
        raise RedundantCycle(list(state.stopping))


class DatabaseClient:
    def __init__(self, client: Client, manifest: AppManifest) -> None:
        self.client = Client(client.database, client.auto_migrate, DATABASE_TIMEOUT)
        self.manifest = manifest
        self._failed_at = float("-inf")
        self.retry_deadline = float("inf")
        self.listening = False
        self._thread = GroupCommitter[Callable[[], Any], Any](
            lambda calls: [calls[0]()], max_batch_requests=1
        )
        self._reconnect_listener = asyncio.Event()
        self._dead_row_count = 0
        # It can outlive a supervisor id, since registering changes the state version.
        self._cache = announcements.create_admission_cache()

    async def submit_call[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the client's thread, after those submitted before it."""
        results: list[T] = await self._thread.submit_items([function])
        return results[0]

    async def call_with_retry[T](self, function: Callable[[], T]) -> T:
        """Retry `function` with backoff during an outage, until `retry_deadline`."""
        delay = 0.0
        while True:
            try:
                result = await self.submit_call(function)
            except DatabaseUnavailable as error:
                if not delay:
                    log.warning("%s Trying again.", error, extra={"event": "database.lost"})
                self._failed_at = time.monotonic()
                if self._failed_at > self.retry_deadline:
                    raise
                await asyncio.sleep(delay := min(delay * 2 + 0.02, 0.5))
                continue
            if delay:
                log.info("The database answers again.", extra={"event": "database.back"})
                self._reconnect_listener.set()
            return result

    async def run_admission_cycle(
        self,
        supervisor_id: str,
        request: CycleRequest,
        create_allocator: Callable[[], WorkerAllocator],
        equivalence_key: str = "",
        is_optional: bool = False,
    ) -> tuple[CycleReply, WorkerAllocator]:
        """Apply `request` exactly once, even if the replies to commits are lost.

        If `is_optional`, raise `RedundantCycle` instead of waiting for the admission lock behind
        a supervisor that is claiming jobs with the same `equivalence_key`.
        """
        last_result: list[tuple[CycleReply, WorkerAllocator]] = []

        def run_cycle(tx: Connection) -> None:
            nonlocal is_optional
            if equivalence_key:
                if is_optional:
                    _check_redundancy(tx, supervisor_id, equivalence_key)
                    # A retry must run: this try may commit, or move late reports into `request`.
                    is_optional = False
                elif request.expected_claim_count:
                    tx.request_shared_lock(equivalence_key)
                tx.acquire_admission_lock()
            allocator = create_allocator()
            # An outage expires every lease. Give other supervisors time to store their outcomes.
            request.may_reap &= time.monotonic() - self._failed_at > 3
            transaction = AdmissionTransaction(tx, supervisor_id, self._cache)
            reply = transaction.run_operation(
                run_admission_cycle, self.manifest, request, allocator
            )
            last_result[:] = [(reply, allocator)]

        mode: TransactionMode = "write" if equivalence_key else "admission"
        with suppress(CycleAlreadyCommitted):
            await self.call_with_retry(lambda: self.client.run_transaction(mode, run_cycle))
        if lost_jobs := announcements.fill_placeholders(last_result[0][0].jobs, self._cache):
            await self.call_with_retry(
                lambda: self.client.run_read(announcements.load_placeholders, lost_jobs)
            )
        self._dead_row_count += last_result[0][0].dead_rows
        return last_result[0]

    async def listen_for_wakeups(
        self, supervisor_id: str, on_wakeup: Callable[[bool, bool], None]
    ) -> None:
        """Call `on_wakeup` on each notification, and on reconnecting, in case one was lost.

        Its arguments are whether the notification was addressed to this supervisor, and whether
        to poll again soon.
        """
        loop = asyncio.get_running_loop()

        def read_notifications() -> None:
            try:
                if listener and (payloads := listener.consume_notifications()):
                    self._cache.notifications.extend(payloads)
                    # A producer may skip the notifications that follow a plain one.
                    needs_polls = not all(map(is_announcement, payloads))
                    on_wakeup(DIRECT_PAYLOAD.encode() in payloads, needs_polls)
            except DatabaseError:
                self._reconnect_listener.set()

        while True:
            self._reconnect_listener.clear()
            try:
                listener = await asyncio.to_thread(
                    self.client.database.open_listener, supervisor_id
                )
            except DatabaseError:
                await asyncio.sleep(0.5)
                continue
            if listener is None:
                return
            self.listening = True
            loop.add_reader(listener.fileno(), read_notifications)
            on_wakeup(True, True)
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._reconnect_listener.wait(), RECONNECT_INTERVAL)
            finally:
                self.listening = False
                loop.remove_reader(listener.fileno())
                listener.close()

    async def vacuum_periodically(self) -> None:
        while self.client.database.uses_leases:
            await asyncio.sleep(VACUUM_CHECK_INTERVAL)
            if self._dead_row_count > VACUUM_THRESHOLD:
                self._dead_row_count = 0
                with suppress(DatabaseError):
                    await asyncio.to_thread(self.client.vacuum_tables)

    def close(self) -> None:
        self.client.close()
