"""Observation of whether the current work in a caller's transaction commits or rolls back."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, Final, NamedTuple

from headrace.database.external.drivers import (
    create_async_driver,
    create_driver,
    detect_library,
)
from headrace.database.transaction import Rows
from headrace.domain.errors import InvalidValue

SQLALCHEMY_EVENTS: Final = (
    "commit",
    "commit_twophase",
    "rollback",
    "rollback_twophase",
    "savepoint",
    "release_savepoint",
    "rollback_savepoint",
)
CREATE_SQLITE_MARKERS: Final = "CREATE TABLE IF NOT EXISTS headrace_sandbox (id text PRIMARY KEY)"
CREATE_POSTGRES_MARKERS: Final = "CREATE TEMP TABLE IF NOT EXISTS headrace_sandbox ()"
# A row's `xmin` is the id of the innermost savepoint, without the epoch.
INSERT_POSTGRES_MARKER: Final = """
INSERT INTO headrace_sandbox DEFAULT VALUES RETURNING CAST(
    (CAST(CAST(pg_current_xact_id() AS text) AS bigint) >> 32 << 32)
    + CAST(CAST(xmin AS text) AS bigint) AS text)
"""


class Observation(NamedTuple):
    connection: object  # The library's own connection, without any proxy or session.
    is_committed: Callable[[], bool | None]  # None while the transaction is open.


class TransactionObserver:
    """Its methods return None where there is no transaction that could roll back."""

    def __init__(self) -> None:
        self._postgres_connections: dict[str, Any] = {}

    def observe_transaction(self, connection: Any) -> Observation | None:
        match _get_library(connection):
            case "sqlite3":
                return _observe_sqlite3(connection)
            case "Django":
                return _observe_django(connection)
            case "SQLAlchemy":
                is_bound = hasattr(connection, "dialect")
                return _observe_sqlalchemy(connection if is_bound else connection.connection())
            case "psycopg" if not (driver := create_driver(connection)).autocommit:
                driver.execute(CREATE_POSTGRES_MARKERS, ())
                return self._observe_psycopg(connection, driver.execute(INSERT_POSTGRES_MARKER, ()))
        return None

    async def aobserve_transaction(self, connection: Any) -> Observation | None:
        match _get_library(connection):
            case "Django":
                from asgiref.sync import sync_to_async

                return await sync_to_async(_observe_django)(connection)
            case "async SQLAlchemy":
                is_bound = hasattr(connection, "dialect")
                bound = connection if is_bound else await connection.connection()
                return await bound.run_sync(_observe_sqlalchemy)  # type: ignore[no-any-return]
            case "async psycopg" if not (
                driver := await create_async_driver(connection)
            ).autocommit:
                await driver.execute(CREATE_POSTGRES_MARKERS, ())
                rows = await driver.execute(INSERT_POSTGRES_MARKER, ())
                return self._observe_psycopg(connection, rows)
        return self.observe_transaction(connection)

    def _observe_psycopg(self, connection: Any, marker_rows: Rows) -> Observation:
        """Use a second connection, because the caller's may be closed or asynchronous."""
        import psycopg

        dsn, password = connection.info.dsn, connection.info.password

        def is_committed() -> bool | None:
            if dsn not in self._postgres_connections:
                other = psycopg.connect(
                    dsn, password=password, autocommit=True, prepare_threshold=None
                )
                self._postgres_connections[dsn] = other
            sql = "SELECT pg_xact_status(CAST(%s AS xid8))"
            [(status,)] = self._postgres_connections[dsn].execute(sql, marker_rows[0])
            if status == "in progress" and not connection.closed:
                return None
            return bool(status == "committed")

        return Observation(connection, is_committed)

    def close(self) -> None:
        while self._postgres_connections:
            self._postgres_connections.popitem()[1].close()


def _get_library(connection: object) -> str | None:
    try:
        return detect_library(connection)
    except InvalidValue:  # None, or a test's mock.
        return None


def _observe_sqlite3(connection: sqlite3.Connection) -> Observation:
    """`sqlite3` has no commit hook, so insert a marker row that shares the outcome."""
    execute, marker = create_driver(connection).execute, os.urandom(8).hex()
    path = execute("PRAGMA database_list", ())[0][2]
    execute(CREATE_SQLITE_MARKERS, ())
    execute("INSERT INTO headrace_sandbox VALUES (?)", (marker,))

    def has_marker(reader: sqlite3.Connection) -> bool:
        execute = create_driver(reader).execute
        return bool(
            execute("SELECT 1 FROM sqlite_schema WHERE name = 'headrace_sandbox'", ())
            and execute("SELECT 1 FROM headrace_sandbox WHERE id = ?", (marker,))
        )

    def is_committed() -> bool | None:
        is_open = False
        try:
            is_open = connection.in_transaction
            return has_marker(connection) and (None if is_open else True)
        except sqlite3.ProgrammingError:  # It is closed, or belongs to another thread.
            if is_open or not os.path.exists(path):
                return None
        with closing(sqlite3.connect(path)) as reader:
            return has_marker(reader)

    return Observation(connection, is_committed)


def _observe_django(connection: Any) -> Observation | None:
    """Django discards a commit callback when its transaction or savepoint rolls back."""
    if not connection.in_atomic_block:
        return None
    wrapper, has_committed = connection.on_commit.__self__, False

    def record_commit() -> None:
        nonlocal has_committed
        has_committed = True

    def is_committed() -> bool | None:
        is_pending = any(entry[1] is record_commit for entry in reversed(wrapper.run_on_commit))
        return has_committed or (None if is_pending else False)

    wrapper.on_commit(record_commit)
    return Observation(wrapper, is_committed)


def _observe_sqlalchemy(connection: Any) -> Observation | None:
    from sqlalchemy import event

    if connection.dialect.detect_autocommit_setting(connection.connection.dbapi_connection):
        return None
    if not connection.in_transaction():
        connection.begin()
    outcome: bool | None = None
    savepoint_depth = 0  # Counts only the savepoints that begin after this call.

    def record_event(name: str, *_: object) -> None:
        nonlocal outcome, savepoint_depth
        if outcome is not None:
            return
        if name == "savepoint":
            savepoint_depth += 1
        elif name.endswith("_savepoint") and savepoint_depth:
            savepoint_depth -= 1
        elif name != "release_savepoint":
            outcome = name.startswith("commit")

    for name in SQLALCHEMY_EVENTS:
        event.listen(connection, name, partial(record_event, name))
    return Observation(connection, lambda: outcome)
