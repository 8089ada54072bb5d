"""The interface of a cache, and the analysis of statements that keeps caches coherent."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from headrace.database.bulk_insert import Row, Table
from headrace.database.transaction import Transaction

_TABLE_NAME: Final = re.compile(r"headrace_\w+")
_WRITTEN_TABLE: Final = re.compile(r"(?:INSERT\s+INTO|UPDATE|DELETE\s+FROM)\s+(headrace_\w+)")


class TableAccess(NamedTuple):
    named: frozenset[str]
    written: frozenset[str]
    returns_changes: bool  # Whether it is a write that changed nothing if it returns no row.


@lru_cache(maxsize=2048)
def analyze_statement(sql: str) -> TableAccess:
    written = frozenset(_WRITTEN_TABLE.findall(sql))
    returns_changes = "RETURNING" in sql and not sql.lstrip().startswith("WITH")
    return TableAccess(frozenset(_TABLE_NAME.findall(sql)), written, returns_changes)


class TableCache:
    """Rows of `tables` that change only under the admission lock. A miss is a query.

    A statement on `tx` that names one of `tables` first calls `flush_writes`, and if it writes that
    table, `clear`. A statement on `direct` does neither, so its caller must update the cache.
    """

    tables: frozenset[str] = frozenset()
    tx: Transaction
    direct: Transaction

    def __init__(self) -> None:
        self.receivers: list[Callable[[], None]] = []  # Each stores the rows of one prefetch.
        self.clear()

    def clear(self) -> None:
        """Forget every row, and every buffered write."""
        self.receivers.clear()

    def receive_rows(self) -> None:
        """Wait for the prefetches, and store their rows."""
        while self.receivers:
            self.receivers.pop(0)()

    def buffer_inserts(
        self, rows_by_table: Mapping[Table, Sequence[Row]]
    ) -> Mapping[Table, Sequence[Row]]:
        """Take over the rows that this cache inserts itself, and return the others."""
        return rows_by_table

    def flush_writes(self) -> None:
        """Send the buffered writes."""

    def end_transaction(self) -> None:
        """Called after the commit. Evict whatever exceeds the cache's bound."""
