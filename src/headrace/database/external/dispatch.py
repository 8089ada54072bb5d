"""Runs an operation in the transaction on a caller's connection.

The operation is never retried and the driver's errors are not converted, because only the caller
can repeat the transaction.
"""

from collections.abc import Callable

from headrace.database.external.drivers import (
    Driver,
    create_async_driver,
    create_driver,
    detect_library,
)
from headrace.database.external.errors import build_mismatch_error
from headrace.database.external.postgres import ExternalPostgresTransaction
from headrace.database.external.sqlite import ExternalSQLiteTransaction
from headrace.database.pool import ConnectionPool
from headrace.database.transaction import Rows, Transaction


def run_external[T](
    pool: ConnectionPool,
    connection: object,
    operation: Callable[[Transaction], T],
    writes: bool = True,
) -> T:
    return _run_with_driver(pool, create_driver(connection), operation, writes)


async def arun_external[T](
    pool: ConnectionPool, connection: object, operation: Callable[[Transaction], T]
) -> T:
    library_name = detect_library(connection)
    if library_name == "Django":
        from asgiref.sync import sync_to_async

        return await sync_to_async(run_external)(pool, connection, operation)
    if not library_name.startswith("async"):
        return run_external(pool, connection, operation)  # It may be bound to this thread.
    from headrace.database.external.async_bridge import run_with_blocking_calls

    vendor, async_execute, *options = await create_async_driver(connection)
    return await run_with_blocking_calls(
        async_execute,
        lambda execute: _run_with_driver(pool, Driver(vendor, execute, *options), operation, True),
    )


def _run_with_driver[T](
    pool: ConnectionPool, driver: Driver[Rows], operation: Callable[[Transaction], T], writes: bool
) -> T:
    if not pool.database.name.startswith(f"{driver.vendor}:"):
        raise build_mismatch_error(pool.database, f"of the kind {driver.vendor}")
    if driver.vendor == "sqlite":
        return ExternalSQLiteTransaction(pool, driver).run_operation(operation, writes)
    return ExternalPostgresTransaction(pool, driver).run_operation(operation, writes)
