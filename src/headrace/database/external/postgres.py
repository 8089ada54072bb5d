"""An external transaction on PostgreSQL. It takes no admission lock and leaves no setting."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, Final

from headrace.database.external.drivers import Driver
from headrace.database.external.errors import build_mismatch_error
from headrace.database.migrations import SELECT_VERSION, reject_newer_version
from headrace.database.pool import ConnectionPool
from headrace.database.postgres import dialect
from headrace.database.transaction import Rows, Transaction

# An address is no identity, since a server has many. Nor are the contents, which a copy shares.
# The third column is the caller's search path, if that does not lead to the app's tables.
SELECT_SESSION: Final = """
SELECT date_part('epoch', clock_timestamp()), current_setting('max_prepared_transactions') <> '0',
       CASE WHEN to_regclass('headrace_jobs') IS DISTINCT FROM to_regclass(:jobs_table)
            THEN current_setting('search_path') END,
       date_part('epoch', pg_postmaster_start_time()), CAST(current_database() AS text),
       CAST(CAST(to_regclass(:jobs_table) AS oid) AS bigint)
"""
SET_SEARCH_PATH: Final = "SELECT set_config('search_path', :path, true)"
# Each statement costs a round trip here, and every write allocates ids. So this statement also
# reads the format version and queues the notification. That is never throttled, because the
# commit may come much later.
ALLOCATE_IDS: Final = f"""
SELECT nextval('headrace_ids'), ({SELECT_VERSION}),
       CAST(({dialect.NOTIFY} WHERE :notify = 1) AS text)
FROM generate_series(1, :count)
"""
CASTS: Final = {dialect.TYPE_OIDS[int]: "bigint", dialect.TYPE_OIDS[float]: "float8"}


class ExternalPostgresTransaction(Transaction):
    def __init__(self, pool: ConnectionPool, driver: Driver[Rows]) -> None:
        self.database = pool.database
        self._pool, self._driver = pool, driver
        self._now = 0.0
        self._needs_begin = self._has_begun = self._needs_notify = False

    def run_operation[T](self, operation: Callable[[Transaction], T], writes: bool) -> T:
        pool = self._pool
        pool.ensure_schema()
        schema = dialect.quote_identifier(self.database.schema)

        def fetch_session(tx: Transaction) -> tuple[Any, ...]:
            return tx.fetch_rows(SELECT_SESSION, jobs_table=f"{schema}.headrace_jobs")[0]

        self._now, allows_two_phase_commit, caller_path, *identity = fetch_session(self)
        if identity != pool.server_identity:  # The cached one is stale after a server restart.
            _, _, _, *pool.server_identity = pool.run_read(fetch_session)
            pool.close()  # A program that always passes its connection needs no idle one.
            if identity != pool.server_identity:
                raise build_mismatch_error(self.database, f'"{identity[1]}", or another server')
        # PREPARE TRANSACTION fails after a NOTIFY, and nothing announces it. Supervisors also poll.
        self._needs_notify = self._driver.autocommit or not allows_two_phase_commit
        self._needs_begin = self._driver.autocommit and (writes or caller_path is not None)
        try:
            with self._use_search_path(schema, caller_path):
                result = operation(self)
        except BaseException:
            if self._has_begun:
                with suppress(Exception):
                    self.execute("ROLLBACK")
            raise
        if self._has_begun:
            self.execute("COMMIT")
        return result

    @contextmanager
    def _use_search_path(self, path: str, caller_path: str | None) -> Iterator[None]:
        """Set `path` for the block, unless `caller_path` is None."""
        if caller_path is None:
            yield
            return
        try:
            self.execute(SET_SEARCH_PATH, path=path)
            yield
        except BaseException:
            with suppress(Exception):  # In an aborted transaction, the rollback restores it.
                self.execute(SET_SEARCH_PATH, path=caller_path)
            raise
        self.execute(SET_SEARCH_PATH, path=caller_path)

    @property
    def now(self) -> float:
        return self._now

    def submit_query(self, sql: str, /, **params: object) -> Callable[[], Rows]:
        if self._needs_begin and not self._has_begun:
            self._has_begun = True
            self.execute("BEGIN")
        template, values, types = dialect.bind_params(sql, params)
        casts = tuple(
            None if value is None else CASTS.get(oid, "text")
            for value, oid in zip(values, types, strict=True)
        )
        text, indexes = _render_placeholders(template, casts, self._driver.uses_dollar_params)
        arguments = tuple((values[index] or b"").decode() for index in indexes)
        rows = [
            tuple(int(value) if type(value) is Decimal else value for value in row)  # sum(bigint)
            for row in self._driver.execute(text, arguments)
        ]
        return lambda: rows

    def execute_inserts(self, statements: tuple[str, ...], params: dict[str, object]) -> None:
        self.execute(dialect.combine_inserts(statements), **params)

    def allocate_ids(self, count: int) -> list[int]:
        rows = self.fetch_rows(ALLOCATE_IDS, count=count, sender="", notify=int(self._needs_notify))
        if rows:
            reject_newer_version(self.database, rows[0][1])
            self._needs_notify = False
        return [row[0] for row in rows]

    def notify_supervisors(self, sender: str = "") -> None:
        if self._needs_notify:
            self.execute(dialect.NOTIFY, sender=sender)


@lru_cache(maxsize=256)
def _render_placeholders(
    template: bytes, casts: tuple[str | None, ...], uses_dollar_params: bool
) -> tuple[str, list[int]]:
    """Return the SQL for the caller's driver, and the parameter index of each placeholder.

    Values are sent as text, which no adapter of the caller's changes. A cast of None means NULL.
    """
    indexes: list[int] = []

    def render_placeholder(match: re.Match[str]) -> str:
        index = int(match[1]) - 1
        if casts[index] is None:
            return "NULL"
        indexes.append(index)
        placeholder = f"${len(indexes)}" if uses_dollar_params else "%s"
        return f"CAST(CAST({placeholder} AS text) AS {casts[index]})"

    text = template.decode() if uses_dollar_params else template.decode().replace("%", "%%")
    return re.sub(r"\$(\d+)", render_placeholder, text), indexes
