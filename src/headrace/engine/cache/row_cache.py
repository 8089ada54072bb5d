"""A write-back cache of one table's rows, by key."""

import time
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, Final

from headrace.database.transaction import Rows
from headrace.engine.cache.base import TableCache

MAX_SMALL_TABLE_ROWS: Final = 16  # A table of at most this many rows is read whole.
MAX_CACHED_ROWS: Final = 4_096
MAX_CACHED_BYTES: Final = 4 << 20
SIZE_CHECK_INTERVAL: Final = 1.0  # Seconds until a table that was not small is tried again.

type CachedRow = tuple[Any, ...]

_UNKNOWN: Final[CachedRow] = ()


class RowCache(TableCache):
    """A subclass describes its table in the class attributes.

    A row starts with its key: one value, or a tuple of `key_length` values. Its last column is the
    text by which its size is estimated.
    """

    key_length = 1
    select_sql: str  # Takes the keys in `:r`.
    select_first_sql: str  # Returns any `:count` rows. Only for a table that producers never write.
    write_sql: str  # Takes the rows in `:r`.
    delete_sql: str  # Takes the keys in `:r`.
    caches_absence = True  # False if producers insert rows without the admission lock.

    def __init__(self) -> None:
        super().__init__()
        self._get_key = itemgetter(*range(self.key_length))
        self._check_size_at = 0.0

    def clear(self) -> None:
        super().clear()
        self.rows: dict[Any, CachedRow] = {}
        self.is_complete = False  # Whether `rows` is the whole table.
        self._absent_keys: set[Any] = set()
        self._stored_rows: dict[Any, CachedRow | None] = {}  # Before the buffered writes.
        self._byte_count = 0

    def prefetch_table(self) -> bool:
        """Submit a read of the whole table if it may be small, and return whether one was sent."""
        if self.is_complete or time.monotonic() < self._check_size_at:
            return False
        fetch = self.direct.submit_query(self.select_first_sql, count=MAX_SMALL_TABLE_ROWS + 1)

        def receive_table() -> None:
            self._add_rows(rows := fetch())
            self.is_complete = len(rows) <= MAX_SMALL_TABLE_ROWS
            if not self.is_complete:
                self._check_size_at = time.monotonic() + SIZE_CHECK_INTERVAL

        self.receivers.append(receive_table)
        return True

    def prefetch_rows(self, keys: Iterable[Any]) -> None:
        """Submit a read of those of `keys` that are not cached."""
        if self.is_complete or not (missing := set(keys).difference(self.rows, self._absent_keys)):
            return
        key_rows = list(missing) if self.key_length > 1 else [(key,) for key in missing]
        fetch = self.direct.submit_query(self.select_sql, r=key_rows)

        def receive_rows() -> None:
            self._add_rows(fetch())
            if self.caches_absence:
                self._absent_keys |= missing.difference(self.rows)

        self.receivers.append(receive_rows)

    def load_rows(self, keys: Iterable[Any]) -> list[CachedRow]:
        """Return the rows that exist for `keys`."""
        self.prefetch_rows(keys := list(keys))
        self.receive_rows()
        return [row for key in keys if (row := self.rows.get(key))]

    def _add_rows(self, rows: Rows) -> None:
        for row in rows:
            if (key := self._get_key(row)) not in self._stored_rows:
                self.rows[key] = row
                self._byte_count += len(row[-1])

    def put_row(self, row: CachedRow) -> None:
        self._record_change(key := self._get_key(row))
        self.rows[key] = row
        self._absent_keys.discard(key)
        self._byte_count += len(row[-1])

    def delete_row(self, key: object) -> None:
        self._record_change(key)
        self.rows.pop(key, None)
        self._absent_keys.add(key)

    def _record_change(self, key: object) -> None:
        if key not in self._stored_rows:
            is_known = self.is_complete or key in self._absent_keys
            self._stored_rows[key] = self.rows.get(key, None if is_known else _UNKNOWN)

    def flush_writes(self) -> None:
        """Write the net change: nothing for a row that was inserted and then deleted."""
        if not self._stored_rows:
            return
        written, deleted = [], []
        for key, stored in self._stored_rows.items():
            if (row := self.rows.get(key)) != stored:
                if row:
                    written.append(row)
                else:
                    deleted.append(key if self.key_length > 1 else (key,))
        self._stored_rows = {}
        if written:
            self.direct.execute(self.write_sql, r=written)
        if deleted:
            self.direct.execute(self.delete_sql, r=deleted)

    def end_transaction(self) -> None:
        # A complete table is scanned for each lookup that is not by key, so it must stay small.
        self.is_complete &= len(self.rows) <= 4 * MAX_SMALL_TABLE_ROWS
        row_count = len(self.rows) + len(self._absent_keys)
        if row_count > MAX_CACHED_ROWS or self._byte_count > MAX_CACHED_BYTES:
            self.clear()
