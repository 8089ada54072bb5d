"""A transaction under the admission lock that reads from memory, and validates what it read.

Every such transaction that changes something stores a new random *state version*. A supervisor's
caches are valid while the stored version is the one that its last cycle left. Producers write
without the lock, so what they can change is read through *watches*: queries for a single value.

A cycle validates in one of two ways. Normally it reads the version and the watches first. If recent
cycles found them unchanged, it *speculates*: it plans at once, and sends the lock, an assertion of
those values, its writes and COMMIT in one round trip. A failed assertion aborts the transaction,
which then runs again without the caches. Both ways produce the same plan.
"""

import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, Final

from headrace.database.bulk_insert import Row, Table
from headrace.database.transaction import (
    STALE_CACHE_MESSAGE,
    Connection,
    Rows,
    Transaction,
    is_announcement,
)
from headrace.engine.cache.base import TableAccess, TableCache, analyze_statement
from headrace.engine.cache.clock import ClockEstimator
from headrace.engine.cache.id_block import IdBlock

SELECT_STATE_VERSION: Final = "SELECT version FROM headrace_state WHERE id = 1"
# Consecutive cycles that found nothing changed, after which the next one speculates. The threshold
# doubles with each abort, and falls by 1 with each success.
MIN_UNCHANGED_CYCLES: Final = 2
MAX_UNCHANGED_CYCLES: Final = 1_024
MAX_PLAN_AGE: Final = 0.25  # Seconds from a speculative plan's time to its validation.

_UNKNOWN: Final = object()


def create_state_version() -> int:
    """A counter could repeat after a failover to a replica that lacks the last commits."""
    return secrets.randbits(63)


class AdmissionCache:
    """What one supervisor keeps between its cycles. Use it in one transaction at a time."""

    def __init__(
        self, apply_notification: Callable[[CachingTransaction, str], bool] = lambda *_: False
    ) -> None:
        """`apply_notification` updates the caches from a payload, and returns whether it could."""
        self.apply_notification = apply_notification
        self.notifications = deque[bytes](maxlen=2)  # Unhandled payloads. Another thread appends.
        self.caches: dict[type[TableCache], Any] = {}
        self.version: int | None = None  # None from the start of a cycle until it has committed.
        self.watches: dict[str, Any] = {}  # The expected value, by query.
        self.clock = ClockEstimator()
        self.is_contended = False  # Whether the last cycle found another transaction's version.
        self.is_speculating = False
        self.unchanged_cycles = 0
        self.required_unchanged_cycles = MIN_UNCHANGED_CYCLES

    def clear_rows(self) -> None:
        for cache in self.caches.values():
            cache.clear()


class ForwardingTransaction(Transaction):
    """Passes statements to `connection`, and records whether any has changed a row."""

    def __init__(self, connection: Transaction) -> None:
        self.database, self.connection = connection.database, connection
        self.write_count = 0

    @property
    def now(self) -> float:
        return self.connection.now

    def submit_query(self, sql: str, /, **params: object) -> Callable[[], Rows]:
        fetch = self.connection.submit_query(sql, **params)
        if not (access := analyze_statement(sql)).written:
            return fetch
        self.write_count += 1
        if not access.returns_changes:
            return fetch
        is_counted = True

        def fetch_changed_rows() -> Rows:
            nonlocal is_counted
            if not (rows := fetch()) and is_counted:
                self.write_count, is_counted = self.write_count - 1, False
            return rows

        return fetch_changed_rows

    def execute_inserts(self, statements: tuple[str, ...], params: dict[str, object]) -> None:
        self.write_count += 1
        self.connection.execute_inserts(statements, params)

    def allocate_ids(self, count: int) -> list[int]:
        return self.connection.allocate_ids(count)

    def submit_id_allocation(self, count: int) -> Callable[[], list[int]]:
        return self.connection.submit_id_allocation(count)

    def notify_supervisors(self, sender: str = "") -> None:
        self.connection.notify_supervisors(sender)


class CachingTransaction(Transaction):
    """Keeps the caches coherent with every statement that is not their own."""

    def __init__(self, connection: Transaction, store: AdmissionCache | None = None) -> None:
        """Without `store`, the caches last for this transaction and need no validation."""
        self.database, self._connection = connection.database, connection
        self.direct = ForwardingTransaction(connection)
        self._store = store or AdmissionCache()
        self._is_persistent = store is not None
        self._version: int | None = None
        self._estimated_now: float | None = None
        for cache in self._store.caches.values():
            cache.tx, cache.direct = self, self.direct

    @property
    def now(self) -> float:
        return self._estimated_now or self._connection.now

    @property
    def is_likely_reused(self) -> bool:
        """Whether rows that are read now would probably save a later cycle a round trip."""
        return self.database.is_remote and self._is_persistent and not self._store.is_contended

    def get_cache[C: TableCache](self, cache_class: type[C]) -> C:
        cache: C | None = self._store.caches.get(cache_class)
        if cache is None:
            cache = self._store.caches[cache_class] = cache_class()
            cache.tx, cache.direct = self, self.direct
        return cache

    def submit_query(self, sql: str, /, **params: object) -> Callable[[], Rows]:
        self._prepare_access(analyze_statement(sql))
        return self.direct.submit_query(sql, **params)

    def execute_inserts(self, statements: tuple[str, ...], params: dict[str, object]) -> None:
        for sql in statements:
            self._prepare_access(analyze_statement(sql))
        self.direct.execute_inserts(statements, params)

    def _prepare_access(self, access: TableAccess) -> None:
        for cache in list(self._store.caches.values()):
            if not cache.tables.isdisjoint(access.named):
                cache.flush_writes()
                if not cache.tables.isdisjoint(access.written):
                    cache.clear()
        for sql in self._store.watches if access.written else ():
            if not access.written.isdisjoint(analyze_statement(sql).named):
                self._store.watches[sql] = _UNKNOWN

    def buffer_inserts(
        self, rows_by_table: Mapping[Table, Sequence[Row]]
    ) -> Mapping[Table, Sequence[Row]]:
        for cache in list(self._store.caches.values()):
            rows_by_table = cache.buffer_inserts(rows_by_table)
        return rows_by_table

    def allocate_ids(self, count: int) -> list[int]:
        return self.get_cache(IdBlock).allocate_ids(count)

    def notify_supervisors(self, sender: str = "") -> None:
        self.direct.notify_supervisors(sender)

    def notify_recipients(self, supervisor_ids: Collection[str], sender: str) -> None:
        self._connection.notify_recipients(supervisor_ids, sender)

    def send_statements(self) -> None:
        self._connection.send_statements()

    def submit_watch(self, sql: str) -> Callable[[], Any]:
        """Return a function that gives the value of `sql`, a scalar query with no parameters."""
        if (value := self._store.watches.setdefault(sql, _UNKNOWN)) is not _UNKNOWN:
            return lambda: value
        fetch = self.submit_query(f"SELECT ({sql})")
        return lambda: fetch()[0][0]

    def is_watch_null(self, sql: str) -> bool:
        """Return whether `sql` is known, with no query, to give NULL."""
        return self._store.watches.setdefault(sql, _UNKNOWN) is None

    def set_watch(self, sql: str, value: object) -> None:
        """Record the `value` that `sql` gives after this transaction's writes on `direct`."""
        self._store.watches[sql] = value

    def begin_validation(
        self, prefetch: Callable[[], None], may_speculate: bool, must_reload: bool
    ) -> Callable[[], None]:
        """Submit the validation, and return a function to call before any cache is read.

        `prefetch` submits reads of what the cycle needs and the caches lack. It is called again if
        they turn out to be stale. With `must_reload`, no cached row is used.
        """
        store, connection = self._store, self._connection
        self._version, store.version = store.version, None
        if store.is_speculating:  # The last cycle was aborted.
            store.is_speculating, store.clock = False, ClockEstimator()
            store.required_unchanged_cycles = min(
                2 * store.required_unchanged_cycles, MAX_UNCHANGED_CYCLES
            )
        payloads = [store.notifications.popleft() for _ in range(len(store.notifications))]
        if is_empty := self._version is None or store.is_contended or must_reload:
            store.clear_rows()
        elif self._try_speculation(may_speculate, payloads):
            prefetch()
            return self._receive_rows
        expected, store.watches = store.watches, dict.fromkeys(store.watches, _UNKNOWN)
        fetch = connection.submit_query(_build_select(tuple(expected)))
        if is_prefetched := self.database.is_remote:
            prefetch()

        def finish_validation() -> None:
            sent_at = time.monotonic()
            [(version, *values)] = fetch()
            store.clock.add_sample(connection.now, sent_at)
            store.watches.update(zip(expected, values, strict=True))
            is_current = version == self._version
            store.is_contended = not is_current and self._version is not None
            store.unchanged_cycles += 1
            if not is_current or store.watches != expected:
                self.get_cache(IdBlock).discard_ids()
                # A speculative cycle would have expected an announced job.
                if not (is_current and len(payloads) == 1 and is_announcement(payloads[0])):
                    store.unchanged_cycles = 0
            self._version = version
            if is_stale := not is_current and not is_empty:
                store.clear_rows()
            if is_stale or not is_prefetched:
                prefetch()
            self._receive_rows()

        return finish_validation

    def _try_speculation(self, may_speculate: bool, payloads: list[bytes]) -> bool:
        """Submit the assertion and return true, if it is likely to hold."""
        store = self._store
        if (
            not self.database.is_remote
            or store.unchanged_cycles < store.required_unchanged_cycles
            or _UNKNOWN in store.watches.values()
            or len(payloads) > 1
        ):
            return False
        self._estimated_now = store.clock.estimate_time()
        if payloads:
            may_speculate = store.apply_notification(self, payloads[0].decode(errors="replace"))
        if not may_speculate:
            self._estimated_now = None
            return False
        store.is_speculating = True
        values = {f"value{index}": value for index, value in enumerate(store.watches.values())}
        self.submit_assertion(
            _build_condition(tuple(store.watches)),
            version=self._version,
            now=self._estimated_now,
            max_age=MAX_PLAN_AGE,
            **values,
        )
        return True

    def submit_assertion(self, condition: str, /, **params: object) -> None:
        """Abort with `StaleCache` unless `condition` holds. PostgreSQL fails the cast."""
        value = f"CASE WHEN {condition} THEN '0' ELSE '{STALE_CACHE_MESSAGE}' END"
        self._connection.execute(f"SELECT CAST({value} AS int)", **params)

    def _receive_rows(self) -> None:
        for cache in list(self._store.caches.values()):
            cache.receive_rows()

    def flush_caches(self) -> None:
        for cache in list(self._store.caches.values()):
            cache.flush_writes()

    def finish_writes(self, has_other_writes: bool) -> int | None:
        """Flush the caches. Return the new state version to store, or None if nothing changed."""
        self.flush_caches()
        new_version = None
        if has_other_writes or self.direct.write_count:
            new_version = self._version = create_state_version()
        if self._is_persistent:
            connection = self._connection
            assert isinstance(connection, Connection)
            sent_at = None if connection.has_started else time.monotonic()
            connection.on_commit = lambda: self._keep_caches(sent_at)
        else:
            self._store.caches.clear()  # They refer back to `self`.
        return new_version

    def _keep_caches(self, sent_at: float | None) -> None:
        store = self._store
        self._receive_rows()
        for cache in store.caches.values():
            cache.end_transaction()
        if sent_at is not None:
            store.clock.add_sample(self._connection.now, sent_at)
        if store.is_speculating:
            store.is_speculating = False
            store.required_unchanged_cycles = max(
                store.required_unchanged_cycles - 1, MIN_UNCHANGED_CYCLES
            )
        store.version = self._version


def get_cache[C: TableCache](tx: Transaction, cache_class: type[C]) -> C:
    """Return the cache of `tx`. Without the admission lock it is a new one, only for reading."""
    if isinstance(tx, CachingTransaction):
        return tx.get_cache(cache_class)
    cache = cache_class()
    cache.tx = cache.direct = tx
    return cache


@lru_cache(maxsize=64)
def _build_select(watches: tuple[str, ...]) -> str:
    return "SELECT " + ", ".join(f"({sql})" for sql in (SELECT_STATE_VERSION, *watches))


@lru_cache(maxsize=64)
def _build_condition(watches: tuple[str, ...]) -> str:
    conditions = [
        f"({SELECT_STATE_VERSION}) = :version",
        "date_part('epoch', clock_timestamp()) - :now BETWEEN 0 AND :max_age",
        *[f"({sql}) IS NOT DISTINCT FROM :value{index}" for index, sql in enumerate(watches)],
    ]
    return " AND ".join(conditions)
