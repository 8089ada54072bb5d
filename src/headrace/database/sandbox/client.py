"""A client for a temporary database, which no connection of the caller's can write to."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial

from headrace.database.client import Client
from headrace.database.sandbox.insert_log import delete_inserts, record_inserts
from headrace.database.sandbox.outcomes import Observation, TransactionObserver
from headrace.database.transaction import Connection, Database, Rows, TransactionMode


class SandboxClient(Client):
    """Commits a write with `connection` at once, and undoes it if that connection rolls back."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._observer = TransactionObserver()
        self._pending_writes: dict[object, list[tuple[Observation, Rows]]] = {}  # By connection.
        self._pending_lock = threading.Lock()

    def run_transaction[T](self, mode: TransactionMode, operation: Callable[[Connection], T]) -> T:
        self._undo_rolled_back_writes()
        return super().run_transaction(mode, operation)

    def write_on_connection[T](
        self, connection: object, operation: Callable[..., T], /, *args: object
    ) -> T:
        observation = self._observer.observe_transaction(connection)
        return self._run_observed_write(observation, operation, *args)

    async def awrite_on_connection[T](
        self, connection: object, operation: Callable[..., T], /, *args: object
    ) -> T:
        observation = await self._observer.aobserve_transaction(connection)
        self._undo_rolled_back_writes()  # On this thread, to which a `sqlite3` connection is bound.
        return await asyncio.to_thread(self._run_observed_write, observation, operation, *args)

    def read_on_connection[T](
        self, connection: object, operation: Callable[..., T], /, *args: object
    ) -> T:
        return self.run_read(operation, *args)

    def close(self) -> None:
        super().close()
        self._observer.close()

    def _run_observed_write[T](
        self, observation: Observation | None, operation: Callable[..., T], *args: object
    ) -> T:
        if observation is None:
            return self.run_write(operation, *args)
        result, inserts = self.run_write(record_inserts, lambda tx: operation(tx, *args))
        with self._pending_lock:
            writes = self._pending_writes.setdefault(observation.connection, [])
            writes.append((observation, inserts))
        return result

    def _undo_rolled_back_writes(self) -> None:
        with self._pending_lock:
            for connection, writes in list(self._pending_writes.items()):
                # While a connection's last write is undecided, so are its earlier ones.
                while writes and (is_committed := writes[-1][0].is_committed()) is not None:
                    _, inserts = writes.pop()
                    if not is_committed:
                        super().run_transaction("write", partial(delete_inserts, inserts=inserts))
                if not writes:
                    del self._pending_writes[connection]
