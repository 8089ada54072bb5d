"""The rows of small waiting jobs that this supervisor has added or read, for their next claim."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final

from headrace.database.bulk_insert import Row, Table, insert_rows
from headrace.database.transaction import Rows
from headrace.engine.cache.base import TableCache
from headrace.engine.repositories.chunked_args import expand_chunked_args
from headrace.engine.repositories.job_tables import JOBS_TABLE
from headrace.engine.repositories.sql_fragments import (
    CHUNKED_ARGS_MARKER,
    JOB_ARGS,
    JOB_COLUMNS,
    SHARED_ARGS_MARKER,
)

MAX_CACHED_JOBS: Final = 1_024  # Between transactions.
MAX_BATCH_JOBS: Final = 256  # A larger read repays its round trip, so it is not cached.
MAX_NEW_JOBS: Final = 1_000  # Of one insert, for its transaction to claim them from memory.
MAX_ARGS_SIZE: Final = 8_192
_REFERENCE_MARKERS: Final = (SHARED_ARGS_MARKER, CHUNKED_ARGS_MARKER)

SELECT_JOBS_IN_RANGES: Final = f"""
SELECT j.id, j.spec, {JOB_ARGS}, {JOB_COLUMNS}
FROM bulk(:r, low int, high int) CROSS JOIN headrace_jobs j WHERE j.id BETWEEN r.low AND r.high
"""


class JobCache(TableCache):
    """A row has the fields of `StoredJob`. Writes are not buffered."""

    tables = frozenset({"headrace_jobs"})

    def clear(self) -> None:
        super().clear()
        self.rows: dict[int, tuple[Any, ...]] = {}
        self._fetch_rows: Callable[[], Rows] = list  # Those of the placeholders.

    def add_rows(self, rows: Rows, max_count: int = MAX_BATCH_JOBS) -> None:
        if len(rows) <= max_count:
            self.rows |= {row[0]: row for row in rows if row[3] <= MAX_ARGS_SIZE}

    def evict_rows(self, ids: Iterable[int]) -> None:
        for job_id in ids if self.rows else ():
            self.rows.pop(job_id, None)

    def prefetch_rows(self, ids: Iterable[int]) -> None:
        missing = set(ids).difference(self.rows)
        if 0 < len(missing) <= MAX_BATCH_JOBS:
            fetch = self.direct.submit_query(SELECT_JOBS_IN_RANGES, r=[(id, id) for id in missing])
            self.receivers.append(lambda: self.add_rows(fetch()))

    def add_placeholder(self, job_id: int, spec: str) -> None:
        """Cache a new job with empty `args`. Its row replaces that after the commit."""
        self.rows[job_id] = (job_id, spec, "", 0, 0, 0, 0, None, None, None, self.tx.now, None)
        self._fetch_rows = self.direct.submit_query(SELECT_JOBS_IN_RANGES, r=[(job_id, job_id)])

    def load_ranges(self, id_ranges: Sequence[tuple[int, int]]) -> Rows:
        """Return the rows of the inclusive `id_ranges`, in their order."""
        rows = []
        for low, high in id_ranges:
            for job_id in range(low, high + 1):
                if (row := self.rows.get(job_id)) is None:
                    self.add_rows(rows := self.tx.fetch_rows(SELECT_JOBS_IN_RANGES, r=id_ranges))
                    return expand_chunked_args(self.tx, rows)
                rows.append(row)
        return rows

    def buffer_inserts(
        self, rows_by_table: Mapping[Table, Sequence[Row]]
    ) -> Mapping[Table, Sequence[Row]]:
        """Insert and cache new jobs, unless one has a timer and so changes a watch."""
        rows: Sequence[tuple[Any, ...]] = rows_by_table.get(JOBS_TABLE, ())
        if not 0 < len(rows) <= MAX_NEW_JOBS or any(row[2] or row[3] for row in rows):
            return rows_by_table
        insert_rows(self.direct, {JOBS_TABLE: rows})
        self.add_rows(
            [
                (id, spec, args, len(args.encode()), 0, 0, 0, run_id, step, None, enqueued_at, None)
                for id, enqueued_at, _, _, run_id, step, args, _, _, _, _, spec in rows
                if len(args) <= MAX_ARGS_SIZE and not args.startswith(_REFERENCE_MARKERS)
            ],
            MAX_NEW_JOBS,
        )
        return {**rows_by_table, JOBS_TABLE: ()}

    def end_transaction(self) -> None:
        self.rows |= {row[0]: row for row in self._fetch_rows() if row[0] in self.rows}
        self._fetch_rows = list
        if len(self.rows) > MAX_CACHED_JOBS:
            self.clear()
