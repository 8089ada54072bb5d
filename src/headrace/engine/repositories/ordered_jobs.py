"""The positions of the unfinished jobs of ordered groups.

A job has the same `joined_at` in all its groups, so they share one order and cannot deadlock.
"""

from collections.abc import Collection, Iterable
from typing import Final

from headrace.database.transaction import Transaction
from headrace.engine.repositories.sql_fragments import ALL_ENQUEUE_LOG_ROWS

type Position = tuple[float, int]  # `joined_at`, and the job id.

_EXISTING_TIME: Final = "SELECT min(o.joined_at) FROM headrace_ordered_jobs o WHERE o.job_id ="
INSERT_JOBS: Final = f"""
INSERT INTO headrace_ordered_jobs (job_id, limit_key, joined_at)
SELECT r.id, r.limit_key, coalesce(({_EXISTING_TIME} r.id), r.joined_at)
FROM bulk(:r, id int, limit_key text, joined_at float) WHERE true
ON CONFLICT (job_id, limit_key) DO NOTHING
"""
INSERT_QUEUED_JOBS: Final = f"""
INSERT INTO headrace_ordered_jobs (job_id, limit_key, joined_at)
SELECT q.id, r.limit_key, coalesce(
    ({_EXISTING_TIME} q.id), (SELECT j.enqueued_at FROM headrace_jobs j WHERE j.id = q.id))
FROM bulk(:r, partition_id int, min_job_id int, limit_key text) CROSS JOIN headrace_ready q
WHERE q.partition_id = r.partition_id AND q.id >= r.min_job_id
ON CONFLICT (job_id, limit_key) DO NOTHING
"""
SELECT_FIRST_JOBS: Final = """
SELECT r.limit_key, o.joined_at, o.job_id
FROM bulk(:r, limit_key text) CROSS JOIN headrace_ordered_jobs o
WHERE o.limit_key = r.limit_key AND o.job_id = (
    SELECT f.job_id FROM headrace_ordered_jobs f WHERE f.limit_key = r.limit_key
    ORDER BY f.joined_at, f.job_id LIMIT 1)
"""
SELECT_FIRST_LOGGED_JOB: Final = f"""
SELECT enqueued_at, id FROM headrace_jobs
WHERE id = (SELECT min(id) FROM {ALL_ENQUEUE_LOG_ROWS} AND added > 0)
"""
_HAS_JOB_ID: Final = "job_id IN (SELECT id FROM bulk(:r, id int))"
MOVE_TO_FRONT: Final = f"UPDATE headrace_ordered_jobs SET joined_at = 0 WHERE {_HAS_JOB_ID}"
DELETE_JOBS: Final = f"DELETE FROM headrace_ordered_jobs WHERE {_HAS_JOB_ID}"
DELETE_ENTRIES: Final = """
DELETE FROM headrace_ordered_jobs
WHERE (job_id, limit_key) IN (SELECT id, limit_key FROM bulk(:r, id int, limit_key text))
"""


def add_jobs(tx: Transaction, rows: Collection[tuple[int, str, float]]) -> None:
    """Insert each (job id, limit key, `joined_at`). A job that has a position keeps it."""
    if rows:
        tx.execute(INSERT_JOBS, r=list(rows))


def add_queued_jobs(tx: Transaction, rows: Collection[tuple[int, int, str]]) -> None:
    """Add the queued jobs of each (partition id, lowest job id, limit key), by enqueue time."""
    if rows:
        tx.execute(INSERT_QUEUED_JOBS, r=list(rows))


def load_first_positions(tx: Transaction, limit_keys: Iterable[str]) -> dict[str, Position]:
    """Return the first position of each of `limit_keys` that has any."""
    rows = tx.fetch_rows(SELECT_FIRST_JOBS, r=[(key,) for key in limit_keys])
    return {key: (joined_at, job_id) for key, joined_at, job_id in rows}


def load_first_logged_position(tx: Transaction) -> Position | None:
    """Return the position that the oldest new job in the enqueue log would get."""
    return next(iter(tx.fetch_rows(SELECT_FIRST_LOGGED_JOB)), None)


def move_to_front(tx: Transaction, job_ids: Iterable[int]) -> None:
    tx.execute(MOVE_TO_FRONT, r=[(job_id,) for job_id in job_ids])


def delete_jobs(tx: Transaction, job_ids: Iterable[int]) -> None:
    tx.execute(DELETE_JOBS, r=[(job_id,) for job_id in job_ids])


def delete_entries(tx: Transaction, entries: Collection[tuple[int, str]]) -> None:
    if entries:
        tx.execute(DELETE_ENTRIES, r=list(entries))
