"""The statements on partitions and their queued jobs."""

from collections.abc import Callable, Iterable, Sequence
from typing import Final

import msgspec

from headrace.database.transaction import Transaction
from headrace.domain.records import Partition
from headrace.engine.cache.row_cache import RowCache
from headrace.engine.cache.transaction import get_cache
from headrace.engine.repositories.wait_lists import decode_wait_list_key, encode_wait_list_key
from headrace.policy.admission.wait_lists import (
    TEMPORARY_REASONS,
    Candidate,
    HeadJob,
    WaitList,
    WaitListKey,
)
from headrace.serialization.rows import decode_partition

_COLUMNS: Final = "id, rank, virtual_time, min_job_id, wait_list, runnable, body"
_INSERT_PARTITIONS: Final = f"""
INSERT INTO headrace_partitions ({_COLUMNS})
SELECT * FROM bulk(:r, id int, rank int, virtual_time int, min_job_id int, wait_list text,
    runnable text, body text)
WHERE true ON CONFLICT (id) DO UPDATE SET min_job_id = excluded.min_job_id"""
ADD_PARTITIONS: Final = (
    f"{_INSERT_PARTITIONS} WHERE excluded.min_job_id < headrace_partitions.min_job_id"
)
UPSERT_PARTITIONS: Final = (
    f"{_INSERT_PARTITIONS}, virtual_time = excluded.virtual_time, wait_list = excluded.wait_list"
)
SELECT_FIRST_PARTITIONS: Final = (
    f"SELECT {_COLUMNS} FROM headrace_partitions ORDER BY id LIMIT :count"
)
# SQLite has no LATERAL join, so these two aggregate each input row's page into JSON.
SELECT_PARTITION_PAGES: Final = """
SELECT (SELECT string_agg('[' || rank || ',' || virtual_time || ',' || id || ',' || min_job_id ||
    ',' || body
                          || ']', ',')
        FROM (SELECT l.rank, l.virtual_time, l.id, l.min_job_id, l.body FROM headrace_partitions l
              WHERE l.wait_list = r.wait_list
              AND (l.rank, l.virtual_time, l.id) > (r.rank, r.virtual_time, r.id)
              ORDER BY l.rank, l.virtual_time, l.id LIMIT :count) page)
FROM bulk(:r, wait_list text, rank int, virtual_time int, id int)
"""
SELECT_HEAD_JOBS: Final = """
SELECT (SELECT string_agg(id || ',' || size || ',' || cost, '],[')
        FROM (SELECT j.id, j.size, j.cost FROM headrace_ready j
              WHERE j.partition_id = r.partition_id AND j.id >= r.min_job_id ORDER BY j.id
              LIMIT :count) heads)
FROM bulk(:r, partition_id int, min_job_id int)
"""
SELECT_PARTITIONS: Final = """
SELECT l.id, l.rank, l.virtual_time, l.min_job_id, l.wait_list, l.runnable, l.body
FROM bulk(:r, id int) CROSS JOIN headrace_partitions l WHERE l.id = r.id
"""
UPDATE_PARTITIONS: Final = """
UPDATE headrace_partitions
SET wait_list = r.wait_list, virtual_time = r.virtual_time, min_job_id = r.min_job_id
FROM bulk(:r, id int, wait_list text, virtual_time int, min_job_id int)
WHERE headrace_partitions.id = r.id
"""
DELETE_PARTITIONS: Final = (
    "DELETE FROM headrace_partitions WHERE id IN (SELECT id FROM bulk(:r, id int))"
)
DEQUEUE_JOBS: Final = """
DELETE FROM headrace_ready
WHERE (partition_id, id) IN (SELECT partition_id, id FROM bulk(:r, partition_id int, id int))
"""
SELECT_BLOCKING_LIMITS: Final = """
SELECT l.name, l.reason FROM bulk(:r, reason text) CROSS JOIN headrace_wait_lists l
WHERE l.reason = r.reason AND l.queue IN (SELECT name FROM bulk(:queues, name text))
  AND (SELECT 1 FROM headrace_partitions n WHERE n.wait_list = l.list_key
       AND n.runnable IN (SELECT name FROM bulk(:tasks, name text))
       AND (SELECT min(j.id) FROM headrace_ready j WHERE j.partition_id = n.id
            AND j.id >= n.min_job_id) > 0
       LIMIT 1) = 1
"""

# The rank (the negated priority), virtual time, id, `min_job_id` and definition of a partition.
type PartitionRow = tuple[int, int, int, int, Partition]
type PageCursor = tuple[str, int, int, int]  # A wait list key, and a rank, virtual time and id.

_decode_page: Final = msgspec.json.Decoder(list[PartitionRow]).decode
_decode_head_jobs: Final = msgspec.json.Decoder(list[HeadJob]).decode


class PartitionCache(RowCache):
    """Pages are selected from it, and changes buffered in it, only while it is complete."""

    tables = frozenset({"headrace_partitions"})
    select_sql, select_first_sql = SELECT_PARTITIONS, SELECT_FIRST_PARTITIONS
    write_sql, delete_sql = UPSERT_PARTITIONS, DELETE_PARTITIONS

    def get_min_job_ids(self) -> dict[int, int]:
        return {partition_id: row[3] for partition_id, row in self.rows.items()}

    def select_page(self, cursor: PageCursor, page_size: int) -> list[PartitionRow]:
        rows = sorted(
            [
                (rank, time, partition_id, min_job_id, body)
                for partition_id, rank, time, min_job_id, key, _, body in self.rows.values()
                if key == cursor[0] and (rank, time, partition_id) > cursor[1:]
            ]
        )
        return [(*row[:4], decode_partition(row[4])) for row in rows[:page_size]]


def add_partitions(
    tx: Transaction, entries: Iterable[tuple[int, int, int, int, WaitListKey, str]]
) -> None:
    """Insert each (id, priority, virtual time, `min_job_id`, ready list key, JSON).

    For a partition that exists, only lower its `min_job_id`.
    """
    rows = [
        (partition_id, -priority, time, min_job_id, encode_wait_list_key(key), key.reason, body)
        for partition_id, priority, time, min_job_id, key, body in entries
    ]
    if (cache := get_cache(tx, PartitionCache)).is_complete:
        for row in rows:
            stored = cache.rows.get(row[0], row)
            cache.put_row((*stored[:3], min(stored[3], row[3]), *stored[4:]))
    elif rows:
        tx.execute(ADD_PARTITIONS, r=rows)


def load_partitions(
    tx: Transaction, ids: Iterable[int]
) -> list[tuple[int, Partition, int, int, WaitListKey]]:
    """Return (id, partition, `min_job_id`, virtual time, wait list key) for those that exist."""
    rows = get_cache(tx, PartitionCache).load_rows(ids)
    return [
        (partition_id, decode_partition(body), min_job_id, virtual_time, decode_wait_list_key(key))
        for partition_id, _, virtual_time, min_job_id, key, _, body in rows
    ]


def update_partitions(tx: Transaction, candidates: Iterable[Candidate]) -> None:
    rows = [
        (c.id, encode_wait_list_key(c.wait_list_key), c.virtual_time, c.min_job_id)
        for c in candidates
    ]
    if (cache := get_cache(tx, PartitionCache)).is_complete:
        for partition_id, key, virtual_time, min_job_id in rows:
            _, rank, _, _, _, runnable, body = cache.rows[partition_id]
            cache.put_row((partition_id, rank, virtual_time, min_job_id, key, runnable, body))
    elif rows:
        tx.execute(UPDATE_PARTITIONS, r=rows)


def delete_partitions(tx: Transaction, ids: Sequence[int]) -> None:
    cache = get_cache(tx, PartitionCache)
    for partition_id in ids:
        cache.delete_row(partition_id)


def load_pages(
    tx: Transaction, wait_lists: Sequence[WaitList], page_size: int
) -> list[list[PartitionRow]]:
    """Return, for each wait list, up to `page_size` partitions after its `last_loaded`."""
    cursors = [
        (encode_wait_list_key(wait_list.key), -last.partition.priority, last.virtual_time, last.id)
        if (last := wait_list.last_loaded)
        else (encode_wait_list_key(wait_list.key), -1000, 0, 0)  # Before every valid rank.
        for wait_list in wait_lists
    ]
    if (cache := get_cache(tx, PartitionCache)).is_complete:
        return [cache.select_page(cursor, page_size) for cursor in cursors]
    pages = tx.fetch_rows(SELECT_PARTITION_PAGES, r=cursors, count=page_size)
    return [sorted(_decode_page(f"[{text}]")) if text else [] for (text,) in pages]


def query_head_jobs(
    tx: Transaction, candidates: Sequence[Candidate], max_count: int
) -> Callable[[], None]:
    """Submit a query for the next jobs of `candidates`, whose `head_jobs` must be empty.

    The returned function waits for the rows, and sets `head_jobs` and `has_more`.
    """
    fetch = tx.submit_query(
        SELECT_HEAD_JOBS, r=[(c.id, c.min_job_id) for c in candidates], count=max_count
    )

    def receive_heads() -> None:
        for candidate, (text,) in zip(candidates, fetch(), strict=True):
            if text:
                candidate.head_jobs.extend(_decode_head_jobs(f"[[{text}]]"))
            candidate.has_more = len(candidate.head_jobs) == max_count

    return receive_heads


def dequeue_jobs(tx: Transaction, keys: Sequence[tuple[int, int]]) -> None:
    """Remove each (partition id, job id) from the queued jobs."""
    tx.execute(DEQUEUE_JOBS, r=keys)


def list_temporary_blocks(
    tx: Transaction, queues: Iterable[str], runnable_keys: Iterable[str]
) -> list[tuple[str, str]]:
    """Return each limit key that blocks such a job for one of `TEMPORARY_REASONS`, with that."""
    return tx.fetch_rows(
        SELECT_BLOCKING_LIMITS,
        r=[(reason,) for reason in TEMPORARY_REASONS],
        queues=[(queue,) for queue in queues],
        tasks=[(key,) for key in runnable_keys],
    )
