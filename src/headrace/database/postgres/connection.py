"""A PostgreSQL connection. It uses libpq's pipeline mode, so that statements share round trips."""

import math
import re
import select
import time
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from typing import Final

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.types.numeric import IntLoader

from headrace.database import migrations
from headrace.database.migrations import reject_newer_version
from headrace.database.postgres.commit_tokens import (
    INSERT_TOKEN,
    INSERT_TOKEN_WITH_ID,
    USE_LOGIN_ROLE,
    CommitToken,
    CommitTokenIssuer,
    resolve_token,
)
from headrace.database.postgres.dialect import (
    NOTIFY,
    NOTIFY_RECIPIENTS,
    NOTIFY_WITH_ID,
    bind_params,
    combine_inserts,
    quote_identifier,
)
from headrace.database.postgres.statements import (
    ACQUIRE_ADMISSION_LOCK,
    ALLOCATE_IDS,
    APPLY_SETTINGS,
    CURRENT_ID,
    CURRENT_TIME,
    LOCK_IDLE_TIMEOUT,
    SELECT_HEADER,
    SELECT_SESSION,
    TERMINATE_IDLE_LOCK_HOLDER,
    TRY_EXCLUSIVE_LOCK,
    TRY_SHARED_LOCK,
)
from headrace.database.postgres.url import PostgresUrl
from headrace.database.transaction import (
    STALE_CACHE_MESSAGE,
    CommitInDoubt,
    Connection,
    Database,
    DeferredAllocation,
    Rows,
    SqlExpression,
    StaleCache,
    TransactionMode,
)
from headrace.domain.errors import DatabaseError, DatabaseUnavailable

# Lost connections, rollbacks, lack of resources, shutdowns, timeouts, and a read-only server.
TRANSIENT_SQLSTATES: Final = ("08", "40", "53", "57", "58", "55P03", "25006", "25P03", "25P04")

# A check opens a connection. Earlier ones would slow a busy server, and so prolong every wait.
FIRST_LOCK_CHECK_DELAY: Final = LOCK_IDLE_TIMEOUT + 0.25
LOCK_CHECK_INTERVAL: Final = 1.5

type ResultSlot = list[pq.abc.PGresult]  # Empty until the statement's result has been read.


class NotifyThrottle:
    """Skips notifications in a burst, since NOTIFY serializes commits.

    Supervisors poll again soon after a plain notification, so those that follow it may be skipped.
    They need not poll after the announcement of a job, so it never causes a skip.
    """

    INTERVAL: Final = 0.003

    def __init__(self) -> None:
        self.notified_at = self.requested_at = 0.0

    def allow_announcement(self) -> bool:
        """Return whether no other notification was requested in the last `INTERVAL` seconds."""
        previous, self.requested_at = self.requested_at, time.monotonic()
        return self.requested_at - previous > self.INTERVAL

    def allow_notification(self, is_forced: bool = False) -> bool:
        now = self.requested_at = time.monotonic()
        if is_allowed := is_forced or now - self.notified_at > self.INTERVAL:
            self.notified_at = now
        return is_allowed


class PostgresConnection(Connection):
    def __init__(
        self,
        database: Database,
        raw: psycopg.Connection,
        timeout: float,
        throttle: NotifyThrottle,
        url: PostgresUrl,
    ) -> None:
        self.database = database
        self._timeout = timeout
        self._throttle = throttle
        self._raw = raw
        raw.adapters.register_loader("numeric", IntLoader)  # The type of sum(bigint).
        self._loader = Transformer(raw)
        self.pgconn = raw.pgconn
        self.pgconn.enter_pipeline_mode()
        self._poll = select.poll()
        self._statement_names: dict[tuple[bytes, tuple[int, ...]], bytes] = {}
        self._pending: list[ResultSlot] = []
        self._prepare_slots: list[ResultSlot] = []  # Those of `_pending` that prepare a statement.
        self._header: ResultSlot = []
        self._last_statement_slot: ResultSlot = []  # Of the statement before COMMIT.
        self._is_aborted = False  # Whether the server reported an error before it reached COMMIT.
        self._mode: TransactionMode = "read"
        self._is_running_ddl = self._has_sent = False
        # A pooler reports a fictitious pid, and keeps no prepared statement, setting or LISTEN.
        self.is_behind_pooler = True
        self._role = url.settings.get("role")
        for name, value in url.settings.items():  # Local to this round trip.
            self.execute("SELECT set_config(:name, :value, true)", name=name, value=value)
        [(pid, server_time, default_path, default_schema)] = self.fetch_rows(SELECT_SESSION)
        self._token_issuer = CommitTokenIssuer(server_time)
        self._token: CommitToken | None = None
        self._recovered_ids: list[int] = []
        self.schema: str = url.schema or default_schema
        if not self.schema:
            self.close()
            raise DatabaseError(
                f"The search_path of {database.name} has no schema that exists and that this role "
                "may use. Create one, or name it with App(schema=…) or ?schema=."
            )
        # A named schema stands alone, so that no table resolves to another installation's.
        self._search_path = quote_identifier(self.schema)
        if not url.schema:
            self._search_path += f", {default_path}"
        if pid == self.pgconn.backend_pid and not url.is_behind_pooler:
            self._apply_settings(local=False)()
            self.is_behind_pooler = False

    def _apply_settings(self, local: bool) -> Callable[[], Rows]:
        timeout = f"{max(self._timeout, 1)}s"
        return self.submit_query(
            APPLY_SETTINGS, local=local, timeout=timeout, path=self._search_path, role=self._role
        )

    @property
    def now(self) -> float:
        return float(self._get_field(self._header, 0))

    @property
    def has_started(self) -> bool:
        return self._has_sent or bool(self._header)

    def _get_field(self, slot: ResultSlot, column: int = 0) -> bytes:
        """Wait for a one-row result, and return a column as text. It is cheaper than a loader."""
        if not slot:
            self._flush()
        return slot[0].get_value(0, column) or b""

    def begin(self, mode: TransactionMode) -> None:
        self._mode, self._is_running_ddl, self._token = mode, False, None
        self._has_sent = False
        if mode == "read":
            self._send("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", {})
        else:
            # With READ WRITE, a standby would return an error that does not mention read-only.
            self._send("BEGIN ISOLATION LEVEL READ COMMITTED", {})
        if self.is_behind_pooler:
            self._apply_settings(local=True)
        if mode in ("admission", "migration"):
            self.execute(ACQUIRE_ADMISSION_LOCK, schema=self.schema)
        self._send_header()

    def _send_header(self) -> None:
        params: dict[str, object] = {"connection_id": self._token_issuer.connection_id}
        self._header = self._send(SELECT_HEADER[self._mode], params)

    def acquire_admission_lock(self) -> None:
        self._mode = "admission"
        self.execute(ACQUIRE_ADMISSION_LOCK, schema=self.schema)
        self._send_header()

    def try_exclusive_lock(self, name: str) -> bool:
        return self.fetch_rows(TRY_EXCLUSIVE_LOCK, name=name) == [(True,)]

    def request_shared_lock(self, name: str) -> None:
        self.execute(TRY_SHARED_LOCK, name=name)

    def submit_query(self, sql: str, /, **params: object) -> Callable[[], Rows]:
        slot = self._send(sql, params)

        def fetch_rows() -> Rows:
            if not slot:
                self._flush()
            if not slot[0].ntuples:
                return []
            self._loader.set_pgresult(slot[0])
            return self._loader.load_rows(0, slot[0].ntuples, tuple)

        return fetch_rows

    def execute_inserts(self, statements: tuple[str, ...], params: dict[str, object]) -> None:
        expressions = [
            (name, value.sql) for name, value in params.items() if type(value) is SqlExpression
        ]
        self._send(combine_inserts(statements, tuple(expressions)), params)

    def _send(self, sql: str, params: dict[str, object]) -> ResultSlot:
        """Append a statement to the pipeline, preparing it at its first use."""
        text, values, types = bind_params(sql, params)
        try:
            if self.is_behind_pooler:
                self.pgconn.send_query_params(text, values, types)
            else:
                if (name := self._statement_names.get((text, types))) is None:
                    name = self._statement_names[text, types] = b"h%d" % len(self._statement_names)
                    self.pgconn.send_prepare(name, text, types)
                    self._prepare_slots.append([])
                    self._pending.append(self._prepare_slots[-1])
                self.pgconn.send_query_prepared(name, values)
        except psycopg.Error as error:
            raise self.mark_lost(error) from None
        slot: ResultSlot = []
        self._pending.append(slot)
        return slot

    def send_statements(self) -> None:
        if self._pending:
            self._has_sent = True
            try:
                self.pgconn.flush()
            except psycopg.Error as error:
                raise self.mark_lost(error) from None

    def _flush(self) -> None:
        """Make one round trip, which fills every pending slot. Close the connection on an error."""
        pgconn, pending, self._pending = self.pgconn, self._pending, []
        prepare_slots, self._prepare_slots, is_stale = self._prepare_slots, [], False
        self.is_usable = False  # Until every result has been read, in case of an interrupt.
        try:
            pgconn.pipeline_sync()
            while pgconn.flush():
                self._wait_for_socket(select.POLLIN | select.POLLOUT)
            for slot in [*pending, []]:  # The last result is that of the sync.
                while True:
                    while pgconn.is_busy():
                        self._wait_for_socket(select.POLLIN)
                    if (result := pgconn.get_result()) is not None:
                        break
                    if pgconn.status != pq.ConnStatus.OK:
                        raise self.mark_lost("the server closed it")
                if is_stale:  # The server skips the remaining statements.
                    continue
                if result.status == pq.ExecStatus.FATAL_ERROR:
                    if is_stale := _is_stale_cache_error(result):
                        continue
                    self._is_aborted = self._is_server_error_before_commit(result)
                    raise self._convert_error(result)
                # Checked here, because a newer format may also fail the next statement.
                if slot is self._header and self._mode in ("write", "admission"):
                    reject_newer_version(self.database, int(result.get_value(0, 1) or 0))
                slot.append(result)
        except BaseException as error:
            self.close()  # Immediately, so that the server releases the transaction's locks.
            if isinstance(error, psycopg.Error):
                raise self.mark_lost(error) from None
            raise
        self.is_usable = True
        if is_stale:
            for _ in range(prepare_slots.count([])):
                self._statement_names.popitem()
            raise StaleCache

    def _is_server_error_before_commit(self, result: pq.abc.PGresult) -> bool:
        """libpq's own errors have no SQLSTATE, and a pooler's are in class 08."""
        return not self._last_statement_slot and not _get_sqlstate(result).startswith("08")

    def _poll_socket(self, events: int, timeout: float) -> bool:
        self._poll.register(self.pgconn.socket, events)
        return bool(self._poll.poll(1000 * max(timeout, 0)))

    def _wait_for_socket(self, events: int) -> None:
        deadline = time.monotonic() + (math.inf if self._is_running_ddl else self._timeout + 1)
        delay = FIRST_LOCK_CHECK_DELAY
        while not self._poll_socket(events, min(deadline - time.monotonic(), delay)):
            delay = LOCK_CHECK_INTERVAL
            if time.monotonic() >= deadline:
                raise self.mark_lost(f"no response for {self._timeout:.0f} s")
            if self._mode in ("admission", "migration"):
                with suppress(DatabaseError), closing(self.database.connect(1)) as other:
                    other.execute(USE_LOGIN_ROLE)
                    other.fetch_rows(TERMINATE_IDLE_LOCK_HOLDER, schema=self.schema)
        self.pgconn.consume_input()

    def mark_lost(self, cause: object) -> DatabaseUnavailable:
        """Mark the connection unusable, and return the error to raise."""
        self.is_usable = False
        return DatabaseUnavailable(f"Lost the connection to {self.database.name}: {cause}".strip())

    def _convert_error(self, result: pq.abc.PGresult) -> DatabaseError:
        sqlstate = _get_sqlstate(result)
        is_transient = sqlstate.startswith(TRANSIENT_SQLSTATES)
        error_type = DatabaseUnavailable if is_transient else DatabaseError
        return error_type(f"{self.database.name} refused: {result.get_error_message()}")

    def allocate_ids(self, count: int) -> list[int]:
        return self.submit_id_allocation(count)()

    def submit_id_allocation(self, count: int) -> Callable[[], list[int]]:
        slot = self._send(ALLOCATE_IDS, {"count": count})
        return lambda: list(map(int, self._get_field(slot).split()))

    def allocate_deferred_id(self) -> DeferredAllocation:
        """The commit token stores the id, so that it survives the loss of the response."""
        assert self._token is None
        slot = self._insert_token(INSERT_TOKEN_WITH_ID)
        recovered_ids = self._recovered_ids = []

        def get_id() -> int:
            return recovered_ids[0] if recovered_ids else int(self._get_field(slot))

        return CURRENT_ID, CURRENT_TIME, get_id

    def _insert_token(self, sql: str) -> ResultSlot:
        self._token = token = self._token_issuer.issue_token(self)
        return self._send(sql, {"version": migrations.VERSION, **token._asdict()})

    def notify_supervisors(self, sender: str = "") -> None:
        if self._throttle.allow_notification(is_forced=bool(sender)):
            self.execute(NOTIFY, sender=sender)

    def notify_recipients(self, supervisor_ids: Collection[str], sender: str) -> None:
        self.execute(NOTIFY_RECIPIENTS, r=[(id,) for id in supervisor_ids])

    def announce_deferred_id(self, suffix: str) -> None:
        if self._throttle.allow_announcement():
            self.execute(NOTIFY_WITH_ID, suffix=suffix)
        else:
            self.notify_supervisors()

    def commit(self) -> None:
        if self._mode in ("read", "migration"):  # Both are safe to repeat, so they need no token.
            self.fetch_rows("COMMIT")
            return
        # Input before the first round trip may mean that the connection was closed while idle.
        # Finding that out before COMMIT is sent leaves no doubt.
        if not self.has_started and self._poll_socket(select.POLLIN, timeout=0):
            self._flush()
        if self._token is None:
            self._insert_token(INSERT_TOKEN)
        self._last_statement_slot = self._pending[-1] if self._pending else self._header
        self._send("COMMIT", {})
        try:
            self._flush()
        except DatabaseUnavailable as error:
            if self._is_aborted:
                raise
            raise CommitInDoubt(self._check_committed) from error

    def _check_committed(self, other: Connection) -> bool | None:
        assert self._token
        committed, allocated_id = resolve_token(other, self._token)
        if committed:
            self._recovered_ids.append(allocated_id)
        return committed

    def rollback(self) -> None:
        if self.is_usable:
            self.fetch_rows("ROLLBACK")

    def close(self) -> None:
        self._raw.close()

    def has_table(self, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = :schema AND tablename = :name"
        return bool(self.fetch_rows(sql, schema=self.schema, name=name))

    def execute_ddl(self, ddl: str) -> None:
        if not self._is_running_ddl:  # A migration's duration grows with the tables.
            self._is_running_ddl = True
            self.execute("SET LOCAL statement_timeout = 0")
            # IF NOT EXISTS would need the CREATE privilege on the database in either case.
            if self.fetch_rows("SELECT 1 WHERE current_schema() IS NULL"):
                self.execute(f"CREATE SCHEMA {quote_identifier(self.schema)}")
        self.execute(re.sub(r"\btext\b", 'text COLLATE "C"', ddl).replace("WITHOUT ROWID", ""))


def _is_stale_cache_error(result: pq.abc.PGresult) -> bool:
    return _get_sqlstate(result) == "22P02" and STALE_CACHE_MESSAGE in result.get_error_message()


def _get_sqlstate(result: pq.abc.PGresult) -> str:
    return (result.error_field(pq.DiagnosticField.SQLSTATE) or b"08").decode()
