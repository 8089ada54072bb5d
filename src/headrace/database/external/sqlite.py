"""An external transaction on SQLite."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Final

from headrace.database import migrations
from headrace.database.external.drivers import Driver
from headrace.database.external.errors import build_mismatch_error
from headrace.database.pool import ConnectionPool
from headrace.database.sqlite.connection import SQLiteConnection
from headrace.database.sqlite.database import SQLite
from headrace.database.sqlite.dialect import bind_params
from headrace.database.sqlite.lock_directory import read_id_floor
from headrace.database.transaction import DeferredAllocation, Rows, Transaction

# It changes nothing, but waits for the write lock and makes `sqlite3` begin its transaction.
ACQUIRE_WRITE_LOCK: Final = "UPDATE headrace_ids SET last = last WHERE 0"


class ExternalSQLiteTransaction(SQLiteConnection):
    """Reuses the statements of `SQLiteConnection`, but never begins or ends the transaction."""

    database: SQLite

    def __init__(self, pool: ConnectionPool, driver: Driver[Rows]) -> None:
        assert isinstance(pool.database, SQLite)
        self.database = pool.database
        self._pool, self._driver = pool, driver

    def run_operation[T](self, operation: Callable[[Transaction], T], writes: bool) -> T:
        path = self._driver.execute("PRAGMA database_list", ())[0][2]
        if (path and os.path.realpath(path)) != self.database.path:
            raise build_mismatch_error(self.database, path or "in memory")
        try:
            if writes:  # First, because a reader cannot wait for the write lock.
                self.execute(ACQUIRE_WRITE_LOCK)
        except Exception:
            if self.has_table("headrace_ids"):
                raise
        # The caller may hold the write lock already, so a pooled connection could not migrate.
        if self._pool.needs_migration(self):
            with self._use_savepoint():
                migrations.migrate(self)
            return self.run_operation(operation, writes)
        if not writes:
            return operation(self)
        with self._use_savepoint():
            self.execute(ACQUIRE_WRITE_LOCK)  # Again, because autocommit releases the first.
            self._check_version()
            result = operation(self)
        # The caller's commit has no hook. A supervisor that is notified now waits for the write
        # lock, so it proceeds right after the commit.
        self.database.lock_directory.write_notifications()
        return result

    @contextmanager
    def _use_savepoint(self) -> Iterator[None]:
        """An error does not abort a SQLite transaction, and the caller may still commit it."""
        self.execute("SAVEPOINT headrace")
        try:
            yield
        except BaseException:
            with suppress(Exception):  # Some errors do roll back the whole transaction.
                self.execute("ROLLBACK TO headrace")
                self.execute("RELEASE headrace")
            raise
        self.execute("RELEASE headrace")

    @cached_property
    def now(self) -> float:
        return self.database.clock()

    def _execute_sql(self, sql: str, params: dict[str, object]) -> Rows:
        return self._driver.execute(*bind_params(sql, params))

    def allocate_ids(self, count: int) -> list[int]:
        if not self.database.path:  # An in-memory database has no lock directory.
            return self._allocate_ids_above(0, count)
        directory = self.database.lock_directory
        with open(directory.open_write_lock(), "rb") as file:
            ids = self._allocate_ids_above(read_id_floor(file.fileno()), count)
        if ids:
            directory.store_id_floor(ids[-1])
        return ids

    def allocate_deferred_id(self) -> DeferredAllocation:
        """Use `allocate_ids`, because the caller may roll back the job's row."""
        return Transaction.allocate_deferred_id(self)

    def notify_supervisors(self, sender: str = "") -> None:
        pass  # `run_operation` notifies after every write.
