"""The interfaces that each backend implements.

Statements are written once, in the SQL that both databases share, with `:name` parameters.
`bulk(:r, id int, name text, at float)` in a FROM clause is a table `r` of the tuples in parameter
`r`. Put it first and use CROSS JOIN, which fixes the join order on both databases. In the join
condition, name the joined table first: `j.id = r.id`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Final, Literal

# "admission" is a write that holds the admission lock. Both fail on a newer format version.
# "migration" holds the lock too, and does not read the version, whose table may not exist yet.
type TransactionMode = Literal["read", "write", "admission", "migration"]
type Rows = list[tuple[Any, ...]]
# A job id, and False if that job already held the unique key.
type EnqueueResult = tuple[int, bool]

BULK_PATTERN: Final = re.compile(r"bulk\(:(\w+),([^)]*)\)")
DIRECT_PAYLOAD: Final = "direct"  # Of a notification that is addressed to one supervisor.
STALE_CACHE_MESSAGE: Final = "harmless: Headrace is replanning, since its cached state was stale"


def parse_bulk_columns(match: re.Match[str]) -> list[list[str]]:
    """Return the name and type of each column in a match of `BULK_PATTERN`."""
    return [column.split() for column in match[2].split(",")]


def is_announcement(payload: bytes) -> bool:
    """Return whether the notification with this `payload` is from `announce_deferred_id`."""
    return b"," in payload


class SqlExpression:
    """A parameter of `execute_inserts` whose value only the server knows."""

    def __init__(self, sql: str) -> None:
        self.sql = sql


# A new id, the current time, and a function that returns the id, at no cost after the commit.
# The first two may be a `SqlExpression`, so only insert them.
type DeferredAllocation = tuple[Any, Any, Callable[[], int]]


class Transaction(ABC):
    """An open transaction."""

    database: Database

    @property
    @abstractmethod
    def now(self) -> float:
        """The database's Unix time after the transaction acquired its locks."""

    @abstractmethod
    def submit_query(self, sql: str, /, **params: object) -> Callable[[], Rows]:
        """Submit a statement, and return a function that waits for its rows.

        Statements that are submitted before the first wait share one round trip.
        """

    @abstractmethod
    def allocate_ids(self, count: int) -> list[int]:
        """Allocate `count` ascending ids, each greater than any that was allocated before."""

    def submit_id_allocation(self, count: int) -> Callable[[], list[int]]:
        """Submit `allocate_ids`, and return a function that waits for the ids."""
        ids = self.allocate_ids(count)
        return lambda: ids

    def allocate_deferred_id(self) -> DeferredAllocation:
        """Allocate a job's id without waiting for the database, at most once per transaction.

        Insert the job before allocating any other id.
        """
        [allocated_id] = self.allocate_ids(1)
        return allocated_id, self.now, lambda: allocated_id

    @abstractmethod
    def notify_supervisors(self, sender: str = "") -> None:
        """Notify every supervisor except `sender` when the transaction commits."""

    def notify_recipients(self, supervisor_ids: Collection[str], sender: str) -> None:
        """Send `DIRECT_PAYLOAD` to these supervisors, or else do as `notify_supervisors` does."""
        self.notify_supervisors(sender)

    def announce_deferred_id(self, suffix: str) -> None:
        """`notify_supervisors`, with the deferred id and `suffix` as the payload if it has one.

        `suffix` must start with a comma.
        """
        self.notify_supervisors()

    @abstractmethod
    def execute_inserts(self, statements: tuple[str, ...], params: dict[str, object]) -> None:
        """Execute INSERT statements that share `params` and do not read each other's rows."""

    def buffer_inserts(
        self, rows_by_table: Mapping[Any, Sequence[tuple[object, ...]]]
    ) -> Mapping[Any, Sequence[tuple[object, ...]]]:
        """Take over the rows that this transaction inserts itself, and return the others."""
        return rows_by_table

    def send_statements(self) -> None:  # noqa: B027
        """Let the database start on the submitted statements while the caller computes."""

    def execute(self, sql: str, /, **params: object) -> None:
        self.submit_query(sql, **params)

    def fetch_rows(self, sql: str, /, **params: object) -> Rows:
        return self.submit_query(sql, **params)()


class Connection(Transaction):
    """A connection that Headrace opened. It runs one transaction at a time."""

    is_usable: bool = True
    # Called once if this transaction's COMMIT gets its response, before the connection is reused.
    on_commit: Callable[[], None] | None = None

    @property
    def has_started(self) -> bool:
        """Whether the database has received any statement of this transaction."""
        return True

    @abstractmethod
    def begin(self, mode: TransactionMode) -> None: ...

    def acquire_admission_lock(self) -> None:
        """Acquire the admission lock in a write transaction. On SQLite it is the write lock."""

    def try_exclusive_lock(self, name: str) -> bool:
        """Lock `name` until the write transaction ends, and return False if another has it."""
        return True  # SQLite has one write transaction at a time.

    def request_shared_lock(self, name: str) -> None:
        """Lock `name` in shared mode, unless it is locked exclusively. This does not wait."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abstractmethod
    def execute_ddl(self, ddl: str) -> None:
        """Execute one DDL statement, without the table options of the other dialect."""


class StaleCache(Exception):
    """A statement failed with `STALE_CACHE_MESSAGE`. Nothing was written."""


class CommitInDoubt(Exception):
    """The connection was lost after COMMIT was sent.

    `check_committed` takes a new connection, and returns None while the outcome is unknown.
    """

    def __init__(self, check_committed: Callable[[Connection], bool | None]) -> None:
        self.check_committed = check_committed


class Listener(ABC):
    """Receives supervisor notifications. They can be lost, so supervisors also poll."""

    @abstractmethod
    def fileno(self) -> int: ...

    @abstractmethod
    def consume_notifications(self) -> set[bytes]:
        """Consume the pending notifications, and return the payloads from other senders."""

    @abstractmethod
    def close(self) -> None: ...


class Database(ABC):
    url: str
    name: str  # The URL without its password.
    schema = ""  # The PostgreSQL schema of the tables, which is known after the first connection.
    uses_leases: bool  # Whether a supervisor's liveness is a lease, rather than a file lock.
    is_remote = False  # Whether waiting for a statement costs a round trip.

    @abstractmethod
    def connect(self, timeout: float) -> Connection:
        """Open a connection that waits at most `timeout` seconds for a lock or a response."""

    @abstractmethod
    def open_listener(self, supervisor_id: str) -> Listener | None:
        """Subscribe to notifications. Return None if a pooler does not deliver them."""

    def acquire_liveness_lock(self, supervisor_id: str) -> int | None:
        """Return a file descriptor that marks the supervisor alive while any process holds it."""
        return None

    @abstractmethod
    def is_supervisor_dead(self, supervisor_id: str, lease_expired: bool) -> bool: ...

    def get_local_directory(self) -> str:
        """Return a directory for files that the supervisors on this host share."""
        import tempfile  # Deferred: a program that only enqueues does not need it.

        return tempfile.gettempdir()

    def remove_supervisor_files(self, supervisor_id: str) -> None:  # noqa: B027
        """Remove the supervisor's liveness lock and notification pipe."""

    def vacuum_tables(self, connection: Connection) -> None:  # noqa: B027
        """Vacuum the small, frequently updated tables. Call it outside a transaction."""
