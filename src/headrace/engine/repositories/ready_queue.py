"""The enqueue log and the first queued jobs of each partition, as admission reads and changes them.

A job that is added and claimed in one transaction gets neither a ready row nor a log entry.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, Final, NamedTuple

import msgspec

from headrace.database.bulk_insert import Row, Table, insert_rows
from headrace.database.transaction import Rows
from headrace.domain.records import Meters, StoredJob
from headrace.engine.cache.base import TableCache
from headrace.engine.cache.row_cache import MAX_SMALL_TABLE_ROWS
from headrace.engine.cache.transaction import CachingTransaction
from headrace.engine.repositories import partitions
from headrace.engine.repositories.job_cache import MAX_ARGS_SIZE, MAX_NEW_JOBS, JobCache
from headrace.engine.repositories.job_tables import ENQUEUE_LOG_TABLE, READY_TABLE
from headrace.engine.repositories.partitions import PartitionCache
from headrace.engine.repositories.sql_fragments import JOB_ARGS, JOB_ARGS_SIZE, JOB_COLUMNS
from headrace.policy.admission.wait_lists import Candidate, HeadJob
from headrace.serialization.rows import decode_jobs

MAX_LOG_ENTRIES: Final = 2_000  # Consumed in one cycle.
MIN_RANGE_LENGTH: Final = 24  # From this many consecutive ids, a range scan beats index lookups.
PREFETCHED_HEAD_COUNT: Final = 4  # For each partition, in a cycle that has none cached.
READ_AHEAD_HEAD_COUNT: Final = 32  # Shared by the partitions, for the following cycles.
MAX_PARTITION_BODIES: Final = 1_024
MAX_CACHED_PARTITIONS: Final = 4 * MAX_SMALL_TABLE_ROWS

WATCH_ENQUEUE_LOG: Final = "SELECT min(id) FROM headrace_enqueue_log"
# Reads what is visible now. A watermark would skip a lower id that commits later.
SELECT_LOG_ENTRIES: Final = f"""
SELECT id, partition_id, ready, added, body FROM headrace_enqueue_log
ORDER BY id LIMIT {MAX_LOG_ENTRIES}
"""
DELETE_LOG_ENTRIES: Final = """
DELETE FROM headrace_enqueue_log
WHERE (id, partition_id) IN (SELECT id, partition_id FROM bulk(:r, id int, partition_id int))
"""
# The first `:skip` + 1 jobs of the first `:count` partitions, and of the first log entries' ones.
SELECT_FIRST_JOBS: Final = f"""
SELECT p.partition_id, p.min_job_id, q.size, q.cost,
       j.id, j.spec, CASE WHEN {JOB_ARGS_SIZE} <= {MAX_ARGS_SIZE} THEN {JOB_ARGS} END, {JOB_COLUMNS}
FROM (SELECT partition_id, min(id) AS min_job_id FROM (
          SELECT * FROM (SELECT id AS partition_id, min_job_id AS id FROM headrace_partitions
                         ORDER BY headrace_partitions.id LIMIT :count) stored
          UNION ALL
          SELECT * FROM (SELECT partition_id, id FROM headrace_enqueue_log
                         ORDER BY id LIMIT {MAX_SMALL_TABLE_ROWS}) logged
      ) known GROUP BY partition_id) p
CROSS JOIN headrace_ready q CROSS JOIN headrace_jobs j
WHERE q.partition_id = p.partition_id AND j.id = q.id AND q.id BETWEEN p.min_job_id AND coalesce((
    SELECT n.id FROM headrace_ready n WHERE n.partition_id = p.partition_id AND n.id >= p.min_job_id
    ORDER BY n.id LIMIT 1 OFFSET :skip), {(1 << 63) - 1})
"""
DEQUEUE_RANGE: Final = (
    "DELETE FROM headrace_ready WHERE partition_id = :partition_id AND id BETWEEN :low AND :high"
)

# The lowest job id, the partition id, whether a job is ready, the new job count, partition JSON.
type LogEntry = tuple[int, int, int, int, str]

_decode_cost: Final = msgspec.json.Decoder(Meters).decode
_get_id: Final = attrgetter("id")


class Heads(NamedTuple):
    jobs: list[HeadJob]  # In id order.
    has_more: bool


class ReadyQueue(TableCache):
    tables = frozenset({"headrace_ready", "headrace_enqueue_log"})
    tx: CachingTransaction

    def __init__(self) -> None:
        super().__init__()
        # False once this transaction has stored ready rows, which buffered ones would hide.
        self._is_buffering = True
        self.partition_bodies: dict[int, str] = {}  # Of recent log entries. They never change.
        self.max_logged_id = 0  # Of those entries.

    def clear(self) -> None:
        super().clear()
        self._heads: dict[int, Heads] = {}  # By partition id. It ignores unconsumed log entries.
        self._stored_entries: Rows | None = None  # The log, if this transaction has read it.
        self._new_entries: list[tuple[Any, ...]] = []  # Rows of ENQUEUE_LOG_TABLE.
        self._new_rows: dict[tuple[int, int], tuple[Any, ...]] = {}  # By (partition id, job id).

    def prefetch_rows(self) -> None:
        """Submit reads of the log, and of the partitions and their first jobs if they are few."""
        partition_cache = self.tx.get_cache(PartitionCache)
        reads_partitions = partition_cache.prefetch_table()
        fetch_log = None
        if self._stored_entries is None and not self.tx.is_watch_null(WATCH_ENQUEUE_LOG):
            fetch_log = self.direct.submit_query(SELECT_LOG_ENTRIES)
            self.receivers.append(lambda: self._receive_log(fetch_log()))
        # After the log, so that the jobs of every entry that was read are visible.
        if reads_partitions or (fetch_log and partition_cache.is_complete):
            count = MAX_SMALL_TABLE_ROWS if reads_partitions else 0
            self._prefetch_first_jobs(count, PREFETCHED_HEAD_COUNT)

    def _prefetch_first_jobs(self, partition_count: int, head_count: int) -> None:
        fetch_jobs = cache(
            self.tx.submit_query(SELECT_FIRST_JOBS, count=partition_count, skip=head_count - 1)
        )
        self.receivers.append(lambda: self._receive_first_jobs(fetch_jobs, head_count))
        job_cache = self.tx.get_cache(JobCache)
        job_cache.receivers.append(lambda: job_cache.add_rows([row[4:] for row in fetch_jobs()]))

    def read_ahead(self, served: Collection[Candidate]) -> None:
        """Read the next jobs with the commit, if a plan has nearly used up those of `served`."""
        partition_cache = self.tx.get_cache(PartitionCache)
        if (
            self.tx.is_likely_reused
            and partition_cache.is_complete
            and any(c.has_more and len(c.head_jobs) < PREFETCHED_HEAD_COUNT for c in served)
        ):
            head_count = READ_AHEAD_HEAD_COUNT // len(partition_cache.rows) + PREFETCHED_HEAD_COUNT
            self._prefetch_first_jobs(MAX_SMALL_TABLE_ROWS, head_count)

    def add_announced_job(self, partition_id: int, job: HeadJob) -> None:
        """Assume that `job` is the only one in the log, and in its partition."""
        self._stored_entries = [(job.id, partition_id, 1, 1, self.partition_bodies[partition_id])]
        self._heads[partition_id] = Heads([job], has_more=False)
        self.tx.set_watch(WATCH_ENQUEUE_LOG, job.id)

    def _receive_log(self, entries: Rows) -> None:
        self._stored_entries = entries
        for entry in entries if self._heads else ():
            self._heads.pop(entry[1], None)

    def _receive_first_jobs(self, fetch_jobs: Callable[[], Rows], head_count: int) -> None:
        partition_cache = self.tx.get_cache(PartitionCache)
        partition_cache.receive_rows()
        if not partition_cache.is_complete or not (rows := fetch_jobs()):
            return
        min_ids = partition_cache.get_min_job_ids()
        for job_id, partition_id, *_ in self._stored_entries or ():
            min_ids[partition_id] = min(min_ids.setdefault(partition_id, job_id), job_id)
        heads = defaultdict(list)
        for partition_id, min_job_id, size, cost, job_id, *_ in rows:
            if min_job_id <= min_ids.get(partition_id, 0):  # Otherwise older jobs may precede it.
                heads[partition_id].append(HeadJob(job_id, size, _decode_cost(cost)))
        for partition_id, jobs in heads.items():
            jobs.sort(key=_get_id)
            self._heads[partition_id] = Heads(jobs, len(jobs) == head_count)

    def buffer_inserts(
        self, rows_by_table: Mapping[Table, Sequence[Row]]
    ) -> Mapping[Table, Sequence[Row]]:
        """Buffer the ready rows that come with their log entries."""
        rows: Sequence[Any] | None = rows_by_table.get(READY_TABLE)
        entries = rows_by_table.get(ENQUEUE_LOG_TABLE)
        if rows is None:
            return rows_by_table
        self._is_buffering &= len(rows) + len(self._new_rows) <= MAX_NEW_JOBS
        if not entries or not self._is_buffering:
            return rows_by_table
        self._new_rows |= {row[:2]: row for row in rows}
        self._new_entries += entries
        return {**rows_by_table, READY_TABLE: (), ENQUEUE_LOG_TABLE: ()}

    def consume_log(self) -> list[LogEntry]:
        """Remove and return the oldest entries. Add their partitions before any job is read."""
        if self._stored_entries is None and not self.tx.is_watch_null(WATCH_ENQUEUE_LOG):
            self._receive_log(self.direct.fetch_rows(SELECT_LOG_ENTRIES))
        stored, self._stored_entries = self._stored_entries or [], None
        if stored:
            self.direct.execute(DELETE_LOG_ENTRIES, r=[entry[:2] for entry in stored])
            if len(self.partition_bodies) > MAX_PARTITION_BODIES:
                self.partition_bodies.clear()
            self.max_logged_id, partition_id, _, _, body = stored[-1]
            self.partition_bodies[partition_id] = body
        if len(stored) < MAX_LOG_ENTRIES:
            self.tx.set_watch(WATCH_ENQUEUE_LOG, None)
            self._merge_new_rows({entry[1] for entry in stored})
        else:
            self._heads.clear()
        new_entries, self._new_entries = self._new_entries, []
        return [*stored, *[(e[0], e[3], e[1], e[2], e[7]) for e in new_entries]]

    def _merge_new_rows(self, logged_partition_ids: Collection[int]) -> None:
        partition_cache = self.tx.get_cache(PartitionCache)
        new_jobs = defaultdict(list)
        for partition_id, job_id, size, cost in self._new_rows.values():
            new_jobs[partition_id].append(HeadJob(job_id, size, _decode_cost(cost)))
        for partition_id, jobs in new_jobs.items():
            heads = self._heads.get(partition_id)
            # Every stored ready row has a partition or a log entry.
            if heads is None and partition_id not in logged_partition_ids:
                is_empty = partition_cache.is_complete and partition_id not in partition_cache.rows
                heads = Heads([], has_more=False) if is_empty else None
            if heads is not None:
                known = [job for job in jobs if not heads.has_more or job.id < heads.jobs[-1].id]
                self._heads[partition_id] = Heads(
                    sorted(heads.jobs + known, key=_get_id), heads.has_more
                )

    def query_head_jobs(self, candidates: Sequence[Candidate], count: int) -> Callable[[], None]:
        """`partitions.query_head_jobs`, for the candidates with too few cached jobs."""
        missing = []
        for candidate in candidates:
            heads = self._heads.pop(candidate.id, None)
            # `count` is a generous estimate, and the planner asks again if it needs more.
            if heads and (not heads.has_more or len(heads.jobs) >= count // 4):
                candidate.head_jobs.extend(heads.jobs)
                candidate.has_more = heads.has_more
            else:
                missing.append(candidate)
        if not missing:
            return lambda: None
        missing_ids = {candidate.id for candidate in missing}
        if keys := [key for key in self._new_rows if key[0] in missing_ids]:
            insert_rows(self.direct, {READY_TABLE: [self._new_rows.pop(key) for key in keys]})
        return partitions.query_head_jobs(self.direct, missing, count)

    def save_head_jobs(self, candidates: Collection[Candidate]) -> None:
        """Cache the jobs that a finished plan has left in its `candidates`."""
        for candidate in candidates if len(candidates) <= MAX_CACHED_PARTITIONS else ():
            if candidate.head_jobs:
                self._heads[candidate.id] = Heads(list(candidate.head_jobs), candidate.has_more)

    def claim_jobs(self, batches: Iterable[tuple[int, list[int]]]) -> list[StoredJob]:
        """Dequeue each (partition id, ascending job ids), and return the jobs in that order."""
        id_ranges, stored_keys, new_rows = [], [], self._new_rows
        for partition_id, ids in batches:
            # Only a range with no gap, since a job that commits late could have an id in the gap.
            if len(ids) >= MIN_RANGE_LENGTH and ids[-1] - ids[0] == len(ids) - 1 and not new_rows:
                id_ranges.append((ids[0], ids[-1]))
                self.direct.execute(
                    DEQUEUE_RANGE, partition_id=partition_id, low=ids[0], high=ids[-1]
                )
            else:
                id_ranges += [(job_id, job_id) for job_id in ids]
                stored_keys += [(partition_id, job_id) for job_id in ids]
        if new_rows:
            stored_keys = [key for key in stored_keys if not new_rows.pop(key, None)]
        if stored_keys:
            partitions.dequeue_jobs(self.direct, stored_keys)
        return decode_jobs(self.tx.get_cache(JobCache).load_ranges(id_ranges))

    def flush_writes(self) -> None:
        rows, entries = list(self._new_rows.values()), self._new_entries
        self._new_rows, self._new_entries = {}, []
        if entries:
            self._is_buffering = False
            insert_rows(self.tx, {READY_TABLE: rows, ENQUEUE_LOG_TABLE: _merge_entries(entries)})
        elif rows:
            insert_rows(self.direct, {READY_TABLE: rows})

    def end_transaction(self) -> None:
        self._stored_entries, self._is_buffering = None, True
        if len(self._heads) > MAX_CACHED_PARTITIONS:
            self._heads.clear()


def _merge_entries(entries: Sequence[tuple[Any, ...]]) -> list[Row]:
    """Merge the `entries` that share a primary key, which one statement cannot insert twice."""
    merged: dict[tuple[int, int], tuple[Any, ...]] = {}
    for entry in entries:
        first = merged.setdefault(key := (entry[0], entry[3]), entry)
        if first is not entry:
            merged[key] = (first[0], 1, *first[2:])
    return list(merged.values())
