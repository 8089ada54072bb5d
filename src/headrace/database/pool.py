"""Transactions for callers in any thread or process: pooling, migration and safe retries."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any, Concatenate, Final

from headrace.database import migrations
from headrace.database.transaction import (
    CommitInDoubt,
    Connection,
    Database,
    StaleCache,
    Transaction,
    TransactionMode,
)
from headrace.domain.errors import DatabaseError, DatabaseUnavailable

DEFAULT_TIMEOUT: Final = 30.0
MAX_CONNECTIONS: Final = 8
COMMIT_RESOLUTION_TIMEOUT: Final = 10.0

_pools: Final = weakref.WeakSet["ConnectionPool"]()
_fork_lock: Final = threading.Lock()
_permits_held_for_fork: Final[list[SimpleQueue[None]]] = []  # The semaphore of each permit.


class ConnectionPool:
    """Runs operations, which are functions of a transaction and must be safe to run again."""

    def __init__(
        self, database: Database, migrate: bool = True, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        self.database = database
        self.auto_migrate = migrate
        self.timeout = timeout
        self.server_identity: list[object] = []  # To compare with an external connection's.
        self._is_schema_current = False
        self._idle: list[Connection] = []
        self._reset_process_state()
        _pools.add(self)
        weakref.finalize(self, _close_connections, self._idle)

    def _reset_process_state(self) -> None:
        """Discard what a forked child cannot use: connections, permits and threads."""
        self._idle.clear()
        self._singletons: dict[object, Any] = {}
        self._permits = SimpleQueue[None]()  # A tenth of the cost of `threading.Semaphore`.
        for _ in range(MAX_CONNECTIONS):
            self._permits.put(None)

    def run_read[**P, T](
        self,
        operation: Callable[Concatenate[Transaction, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        return self.run_transaction("read", lambda tx: operation(tx, *args, **kwargs))

    def run_write[**P, T](
        self,
        operation: Callable[Concatenate[Transaction, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        return self.run_transaction("write", lambda tx: operation(tx, *args, **kwargs))

    def run_transaction[T](self, mode: TransactionMode, operation: Callable[[Connection], T]) -> T:
        self.ensure_schema()
        try:
            return self._run_pooled(mode, operation)
        except StaleCache:  # `operation` has dropped its cache, so this cannot happen again.
            return self._run_pooled(mode, operation)

    def migrate(self) -> int:
        """Migrate to the current format version, and return the previous one."""
        return self._run_pooled("migration", migrations.migrate)

    def ensure_schema(self) -> None:
        """Create or migrate the tables if necessary. Only the first call reads the database."""
        if self._is_schema_current:
            return
        if self._run_pooled("read", self.needs_migration):
            self.migrate()
        self._is_schema_current = True

    def needs_migration(self, connection: Connection) -> bool:
        """Return whether to migrate. Raise if that is necessary and the app has disabled it."""
        if self._is_schema_current or migrations.read_version(connection) == migrations.VERSION:
            return False
        if not self.auto_migrate:
            raise DatabaseError(
                f"{self.database.name} lacks the current tables. Run `headrace migrate`."
            )
        return True

    def _run_pooled[T](self, mode: TransactionMode, operation: Callable[[Connection], T]) -> T:
        permits = self._permits
        permits.get()
        try:
            try:
                connection = self._idle.pop()
            except IndexError:
                pass
            else:
                # An idle connection may have been dropped long ago, so retry on a new one.
                try:
                    return self._run_on_connection(connection, mode, operation)
                except DatabaseUnavailable as error:
                    if connection.is_usable or isinstance(error.__cause__, CommitInDoubt):
                        raise
                    self.close()
            return self._run_on_connection(self.database.connect(self.timeout), mode, operation)
        finally:
            permits.put(None)

    def _run_on_connection[T](
        self, connection: Connection, mode: TransactionMode, operation: Callable[[Connection], T]
    ) -> T:
        try:
            connection.begin(mode)
            result = operation(connection)
            connection.commit()
            if connection.on_commit:
                connection.on_commit()
        except CommitInDoubt as commit:
            self.resolve_commit(commit)
        except BaseException:
            with suppress(DatabaseError):
                connection.rollback()
            raise
        finally:
            connection.on_commit = None
            if connection.is_usable:
                self._idle.append(connection)
            else:
                connection.close()
        return result

    def resolve_commit(self, commit: CommitInDoubt) -> None:
        """Raise unless the transaction committed. A blind retry could apply it twice."""
        deadline = time.monotonic() + min(COMMIT_RESOLUTION_TIMEOUT, self.timeout)
        while time.monotonic() < deadline:
            committed = None
            with suppress(DatabaseError), closing(self.database.connect(self.timeout)) as other:
                committed = commit.check_committed(other)
            if committed:
                return
            if committed is False:
                raise DatabaseUnavailable(f"{commit.__cause__} Nothing was written.")
            time.sleep(0.1)
        raise DatabaseUnavailable(
            f"The connection to {self.database.name} was lost during COMMIT, "
            "and whether the transaction committed is unknown."
        ) from commit

    def vacuum_tables(self) -> None:
        with closing(self.database.connect(self.timeout)) as connection:
            self.database.vacuum_tables(connection)

    def close(self) -> None:
        """Close the idle connections. The next transaction opens a new one."""
        _close_connections(self._idle)


def _close_connections(connections: list[Connection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


def _prepare_fork() -> None:
    _fork_lock.acquire()
    for pool in list(_pools):
        # SQLite tracks its locks in process memory. A child that inherits another thread's
        # connection would wait for those locks forever, or write without holding them.
        with suppress(Empty):
            for _ in range(0 if pool.database.uses_leases else MAX_CONNECTIONS):
                pool._permits.get(timeout=2 * pool.timeout)
                _permits_held_for_fork.append(pool._permits)
        pool.close()


def _resume_after_fork() -> None:
    while _permits_held_for_fork:
        _permits_held_for_fork.pop().put(None)
    _fork_lock.release()


def _reset_child() -> None:
    _resume_after_fork()
    for pool in _pools:
        pool._reset_process_state()


# Neither database supports a connection that crosses a fork.
os.register_at_fork(
    before=_prepare_fork, after_in_parent=_resume_after_fork, after_in_child=_reset_child
)
