"""A supervisor's cache of task history, synchronized with other supervisors' in the database."""

import asyncio
import time
from contextlib import suppress
from typing import Final

from headrace.database.transaction import Transaction
from headrace.domain.errors import DatabaseError
from headrace.engine.repositories import task_history
from headrace.policy.resources.history import History
from headrace.supervisor.database_client import DatabaseClient

WRITE_INTERVAL: Final = 1.0
MAX_WRITE_RATE: Final = 8  # Per second, of all peers together. A write takes the admission lock.
READ_INTERVAL: Final = 5.0


class SharedHistory:
    def __init__(self, database: DatabaseClient) -> None:
        self.tasks: dict[str, History] = {}
        self.peer_count = 1
        self._database = database
        self._unsaved: dict[str, History] = {}
        self._read_at = 0.0  # By the database's clock.

    def add_sample(self, runnable_key: str, sample: History) -> None:
        for histories in (self.tasks, self._unsaved):
            histories[runnable_key] = (
                histories[runnable_key].append_samples(sample)
                if runnable_key in histories
                else sample
            )

    async def sync_periodically(self) -> None:
        read_at = time.monotonic()
        while True:
            await asyncio.sleep(max(WRITE_INTERVAL, self.peer_count / MAX_WRITE_RATE))
            if self._unsaved or time.monotonic() - read_at > READ_INTERVAL:
                await self.sync_history()
                read_at = time.monotonic()

    async def flush_samples(self) -> None:
        if self._unsaved:
            await self.sync_history()

    async def sync_history(self) -> None:
        """Store new samples and load others'. History is advisory, so a failed write is dropped."""
        samples, self._unsaved = self._unsaved, {}

        def merge_samples(tx: Transaction) -> tuple[float, dict[str, History]]:
            # The reads overlap, because a writer's timestamp precedes its commit.
            since = self._read_at - READ_INTERVAL
            changed = task_history.sync_histories(
                tx, samples, self._database.manifest.runnable_keys, since
            )
            return tx.now, changed

        with suppress(DatabaseError):
            self._read_at, changed = await self._database.submit_call(
                lambda: self._database.client.run_transaction(
                    "admission" if samples else "read", merge_samples
                )
            )
            for key, history in changed.items():
                self.tasks[key] = history.append_samples(self._unsaved.get(key, History()))
        now = time.time()
        self.tasks |= {key: history.expire_exclusions(now) for key, history in self.tasks.items()}
