"""Adapters that reduce each supported library's connection to an `execute` function.

A library is imported only after the caller has passed one of its objects.
"""

import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing, nullcontext
from typing import Any, Final, NamedTuple

from headrace.database.transaction import Rows
from headrace.domain.errors import InvalidValue

type Params = dict[str, Any] | tuple[Any, ...]

LIBRARIES: Final = {
    ("sqlite3", "Connection"): "sqlite3",
    ("psycopg", "Connection"): "psycopg",
    ("psycopg", "AsyncConnection"): "async psycopg",
    ("django", "BaseDatabaseWrapper"): "Django",
    ("django", "ConnectionProxy"): "Django",
    ("sqlalchemy", "Connection"): "SQLAlchemy",
    ("sqlalchemy", "Session"): "SQLAlchemy",
    ("sqlalchemy", "scoped_session"): "SQLAlchemy",
    ("sqlalchemy", "AsyncConnection"): "async SQLAlchemy",
    ("sqlalchemy", "AsyncSession"): "async SQLAlchemy",
    ("sqlalchemy", "async_scoped_session"): "async SQLAlchemy",
}


class Driver[R](NamedTuple):
    vendor: str  # "sqlite" or "postgresql", as Django and SQLAlchemy both spell them.
    execute: Callable[[str, Params], R]
    autocommit: bool = False  # Whether PostgreSQL would commit each statement by itself.
    uses_dollar_params: bool = False  # Whether PostgreSQL placeholders are `$1`, rather than `%s`.


def detect_library(connection: object) -> str:
    """Return the name of the library that a connection or session belongs to."""
    connection_type = type(connection)
    for base in connection_type.__mro__:
        if name := LIBRARIES.get((base.__module__.partition(".")[0], base.__name__)):
            return name
    raise InvalidValue(
        "`connection` must be a connection of sqlite3, psycopg or Django, or a session or "
        f"connection of SQLAlchemy, not {connection_type.__module__}.{connection_type.__name__}."
    )


def create_driver(connection: Any) -> Driver[Rows]:
    match detect_library(connection):
        case "sqlite3":
            return _adapt_sqlite3(connection)
        case "psycopg":
            return _adapt_psycopg(connection)
        case "Django":
            return _adapt_django(connection)
        case "SQLAlchemy":
            bound = connection if hasattr(connection, "dialect") else connection.connection()
            return _adapt_sqlalchemy(
                bound, lambda sql, params: _fetch_all(bound.exec_driver_sql(sql, params))
            )
        case name:
            raise InvalidValue(
                f"`connection` is from {name}, so await the async method, such as aenqueue."
            )


async def create_async_driver(connection: Any) -> Driver[Awaitable[Rows]]:
    if detect_library(connection) == "async psycopg":
        return _adapt_async_psycopg(connection)
    bound = connection if hasattr(connection, "dialect") else await connection.connection()

    async def execute(sql: str, params: Params) -> Rows:
        return _fetch_all(await bound.exec_driver_sql(sql, params))

    return _adapt_sqlalchemy(bound.sync_connection, execute)


def _adapt_sqlite3(connection: sqlite3.Connection) -> Driver[Rows]:
    cursor = connection.cursor()
    cursor.row_factory = None
    return Driver("sqlite", lambda sql, params: cursor.execute(sql, params).fetchall())


def _adapt_psycopg(connection: Any) -> Driver[Rows]:
    from psycopg import RawCursor
    from psycopg.rows import tuple_row

    def execute(sql: str, params: Params) -> Rows:
        with RawCursor(connection, row_factory=tuple_row) as cursor:
            with _sync_pipeline(connection):
                cursor.execute(sql, params)
            return cursor.fetchall() if cursor.description else []

    return Driver(
        "postgresql", execute, _is_outside_transaction(connection), uses_dollar_params=True
    )


def _adapt_async_psycopg(connection: Any) -> Driver[Awaitable[Rows]]:
    from psycopg import AsyncRawCursor
    from psycopg.rows import tuple_row

    async def execute(sql: str, params: Params) -> Rows:
        async with AsyncRawCursor(connection, row_factory=tuple_row) as cursor:
            async with _sync_pipeline(connection):
                await cursor.execute(sql, params)
            return await cursor.fetchall() if cursor.description else []

    return Driver(
        "postgresql", execute, _is_outside_transaction(connection), uses_dollar_params=True
    )


def _sync_pipeline(connection: Any) -> Any:
    """In psycopg's pipeline mode, results arrive only at the end of a pipeline block."""
    return connection.pipeline() if connection.pgconn.pipeline_status else nullcontext()


def _is_outside_transaction(connection: Any) -> bool:
    return bool(connection.autocommit and connection.info.transaction_status.name == "IDLE")


def _adapt_django(connection: Any) -> Driver[Rows]:
    connection.validate_no_broken_transaction()
    connection.ensure_connection()

    def execute(sql: str, params: Params) -> Rows:
        # Bypass Django's cursor, which rewrites placeholders and counts in `assertNumQueries`.
        with connection.wrap_database_errors, closing(connection.connection.cursor()) as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall() if cursor.description else []

    return Driver(connection.vendor, execute, connection.get_autocommit())


def _adapt_sqlalchemy[R](bound: Any, execute: Callable[[str, Params], R]) -> Driver[R]:
    dialect = bound.dialect
    autocommit = dialect.name == "postgresql" and bound.connection.dbapi_connection.autocommit
    return Driver(dialect.name, execute, autocommit, dialect.paramstyle == "numeric_dollar")


def _fetch_all(result: Any) -> Rows:
    return [tuple(row) for row in result] if result.returns_rows else []
