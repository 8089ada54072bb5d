"""A SQLite connection."""

import fcntl
import os
import re
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Final

from headrace.database.migrations import SELECT_VERSION, reject_newer_version
from headrace.database.sqlite.dialect import SELECT_LAST_ID, UPDATE_LAST_ID, bind_params
from headrace.database.sqlite.errors import convert_error, is_busy
from headrace.database.sqlite.lock_directory import LockDirectory, read_id_floor
from headrace.database.transaction import (
    Connection,
    Database,
    DeferredAllocation,
    Rows,
    TransactionMode,
)

APPLY_SETTINGS: Final = """
PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY;
PRAGMA cache_size = -8000; PRAGMA journal_size_limit = 67108864;
"""


class SQLiteConnection(Connection):
    def __init__(
        self,
        database: Database,
        directory: LockDirectory,
        clock: Callable[[], float],
        timeout: float,
    ) -> None:
        self.database = database
        self._directory = directory
        self._clock = clock
        self._timeout = timeout
        self._now = 0.0
        self._notification_sender: str | None = None
        with ExitStack() as resources:
            # SQLite before 3.51.3 can corrupt its WAL when one connection checkpoints while
            # another writes. Headrace does both only under this lock, so any version is safe.
            self._write_lock = directory.open_write_lock()
            resources.callback(os.close, self._write_lock)
            self._try_write_lock = partial(
                fcntl.flock, self._write_lock, fcntl.LOCK_EX | fcntl.LOCK_NB
            )
            try:
                self._raw = sqlite3.connect(
                    directory.database_path,
                    timeout=timeout,
                    autocommit=True,
                    check_same_thread=False,
                    cached_statements=512,
                )
                resources.callback(self._raw.close)
                self._cursor = self._raw.cursor()
                # A change of journal mode ignores the busy timeout.
                self._retry_while_busy(
                    lambda: self._raw.execute("PRAGMA journal_mode = WAL").fetchall()
                )
                self._raw.executescript(APPLY_SETTINGS)
            except sqlite3.Error as error:
                raise convert_error(error, directory.database_path) from error
            self._resources = resources.pop_all()

    def _retry_while_busy(self, action: Callable[[], object]) -> None:
        deadline, delay = time.monotonic() + self._timeout, 0.0001
        while True:
            try:
                action()
            except (BlockingIOError, sqlite3.OperationalError) as error:
                if not is_busy(error) or time.monotonic() > deadline:
                    raise convert_error(error, self._directory.database_path) from error
                time.sleep(delay)
                delay = min(delay * 1.1, 0.005)
            else:
                return

    @property
    def now(self) -> float:
        return self._now

    def begin(self, mode: TransactionMode) -> None:
        self._notification_sender = None
        if mode == "read":
            self._execute_sql("BEGIN", {})
        else:
            self._retry_while_busy(self._try_write_lock)
            self._execute_sql("BEGIN IMMEDIATE", {})
            if mode != "migration":
                self._check_version()
        self._now = self._clock()

    def _check_version(self) -> None:
        reject_newer_version(self.database, self._execute_sql(SELECT_VERSION, {})[0][0])

    def _execute_sql(self, sql: str, params: dict[str, object]) -> Rows:
        try:
            return self._cursor.execute(*bind_params(sql, params)).fetchall()
        except sqlite3.Error as error:
            raise convert_error(error, self._directory.database_path) from error

    def submit_query(self, sql: str, /, **params: object) -> Callable[[], Rows]:
        rows = self._execute_sql(sql, params)
        return lambda: rows

    def execute_inserts(self, statements: tuple[str, ...], params: dict[str, object]) -> None:
        for sql in statements:
            self._execute_sql(sql, params)

    def allocate_ids(self, count: int) -> list[int]:
        return self._allocate_ids_above(read_id_floor(self._write_lock), count)

    def _allocate_ids_above(self, floor: int, count: int) -> list[int]:
        first_id = self._find_next_id(floor)
        self._execute_sql(UPDATE_LAST_ID, {"last_id": first_id + count - 1})
        return list(range(first_id, first_id + count))

    def allocate_deferred_id(self) -> DeferredAllocation:
        """The job's row records that the id is used, so the commit need not write the counter."""
        job_id = self._find_next_id(read_id_floor(self._write_lock))
        return job_id, self._now, lambda: job_id

    def _find_next_id(self, floor: int) -> int:
        last_id: int = self._execute_sql(SELECT_LAST_ID, {})[0][0]
        return max(last_id, floor) + 1

    def notify_supervisors(self, sender: str = "") -> None:
        self._notification_sender = sender

    def commit(self) -> None:
        self._execute_sql("COMMIT", {})
        fcntl.flock(self._write_lock, fcntl.LOCK_UN)
        if self._notification_sender is not None:
            self._directory.write_notifications(self._notification_sender)

    def rollback(self) -> None:
        try:
            if self._raw.in_transaction:
                self.execute("ROLLBACK")
        finally:
            fcntl.flock(self._write_lock, fcntl.LOCK_UN)

    def close(self) -> None:
        self._resources.close()

    def has_table(self, name: str) -> bool:
        return bool(self.fetch_rows("SELECT 1 FROM sqlite_schema WHERE name = :name", name=name))

    def execute_ddl(self, ddl: str) -> None:
        if ddl == "CREATE SEQUENCE headrace_ids":
            self.execute("CREATE TABLE headrace_ids (last integer NOT NULL)")
            self.execute("INSERT INTO headrace_ids VALUES (0)")
        else:
            # Only a primary key of type `integer` is an alias of the rowid.
            self.execute(re.sub(r"WITH \([^)]*\)", "", ddl).replace("bigint", "integer"))
