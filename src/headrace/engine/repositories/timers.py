"""The statements on jobs' due times and deadlines."""

from collections.abc import Callable, Iterable
from typing import Final

from headrace.database.transaction import Transaction
from headrace.domain.records import StoredJob
from headrace.engine.cache.transaction import CachingTransaction
from headrace.engine.repositories.sql_fragments import JOB_COLUMNS
from headrace.serialization.rows import decode_jobs

BATCH_SIZE: Final = 2_000
SUSPENDED_DEADLINE: Final = 1e18  # Replaces a deadline that passed while its job was running.

WATCH_DUE_TIME: Final = "SELECT min(due_at) FROM headrace_jobs WHERE due_at IS NOT NULL"
WATCH_DEADLINE: Final = "SELECT min(deadline) FROM headrace_jobs WHERE deadline IS NOT NULL"
SELECT_DUE_JOBS: Final = f"""
SELECT j.id, j.spec, '', {JOB_COLUMNS} FROM headrace_jobs j
WHERE j.due_at <= :now ORDER BY j.due_at, j.id LIMIT {BATCH_SIZE}
"""
SELECT_OVERDUE_JOBS: Final = f"""
SELECT j.id, j.spec, '', {JOB_COLUMNS} FROM headrace_jobs j
WHERE j.deadline <= :now ORDER BY j.deadline LIMIT {BATCH_SIZE}
"""
SET_DEADLINES: Final = """
UPDATE headrace_jobs SET deadline = r.deadline
FROM bulk(:r, id int, deadline float) WHERE headrace_jobs.id = r.id
"""


def query_next_timers(tx: CachingTransaction) -> Callable[[], tuple[float | None, float | None]]:
    """Return a function that gives the earliest `due_at` and the earliest `deadline`."""
    get_due_time, get_deadline = tx.submit_watch(WATCH_DUE_TIME), tx.submit_watch(WATCH_DEADLINE)
    return lambda: (get_due_time(), get_deadline())


def load_due_jobs(tx: Transaction) -> list[StoredJob]:
    return decode_jobs(tx.fetch_rows(SELECT_DUE_JOBS, now=tx.now))


def load_overdue_jobs(tx: Transaction) -> list[StoredJob]:
    return decode_jobs(tx.fetch_rows(SELECT_OVERDUE_JOBS, now=tx.now))


def set_deadlines(tx: Transaction, deadlines: list[tuple[int, float]]) -> None:
    tx.execute(SET_DEADLINES, r=deadlines)


def suspend_deadlines(tx: Transaction, ids: Iterable[int]) -> None:
    set_deadlines(tx, [(job_id, SUSPENDED_DEADLINE) for job_id in ids])
