"""The statements that bring waiting jobs up to date with their tasks' declarations."""

from collections.abc import Iterable, Sequence
from typing import Final

from headrace.database.transaction import Transaction
from headrace.domain.records import Partition, StoredJob
from headrace.engine.repositories.chunked_args import expand_chunked_args
from headrace.engine.repositories.limits import decode_record
from headrace.engine.repositories.sql_fragments import (
    ALL_ENQUEUE_LOG_ROWS,
    JOB_ARGS,
    JOB_ARGS_SIZE,
    JOB_COLUMNS,
)
from headrace.engine.repositories.wait_lists import decode_wait_list_key
from headrace.policy.admission.wait_lists import WaitListKey
from headrace.serialization.rows import decode_jobs, decode_partition, to_json

SCAN_BATCH_SIZE: Final = 2_000

INSERT_NAMES: Final = """
INSERT INTO headrace_declared_names SELECT name FROM bulk(:r, name text) WHERE true
ON CONFLICT DO NOTHING
"""
SCAN_PARTITIONS: Final = f"""
SELECT id, min_job_id, wait_list, body FROM headrace_partitions
WHERE id > :after ORDER BY id LIMIT {SCAN_BATCH_SIZE}
"""
SAMPLE_PARTITIONS: Final = f"""
SELECT body FROM (SELECT body FROM headrace_partitions ORDER BY id LIMIT {SCAN_BATCH_SIZE}) queued
UNION SELECT body FROM (SELECT body FROM {ALL_ENQUEUE_LOG_ROWS} LIMIT {SCAN_BATCH_SIZE}) logged
"""
SELECT_JOBS: Final = f"""
SELECT j.id, j.spec, {JOB_ARGS}, {JOB_COLUMNS} FROM bulk(:r, id int) CROSS JOIN headrace_jobs j
WHERE j.id = r.id AND j.state = 0
"""
SCAN_JOB_SIZES: Final = f"""
SELECT id, CASE WHEN state = 0 THEN {JOB_ARGS_SIZE} END FROM headrace_jobs j
WHERE id > :after ORDER BY id LIMIT {SCAN_BATCH_SIZE}
"""
SCAN_CONFIGURED_LIMITS: Final = f"""
SELECT name, body FROM headrace_limits
WHERE name > :after AND configured IS NOT NULL ORDER BY name LIMIT {SCAN_BATCH_SIZE}
"""
UPDATE_LIMIT_COLUMNS: Final = """
UPDATE headrace_jobs SET queue = r.queue, group_names = r.names
FROM bulk(:r, id int, queue text, names text) WHERE headrace_jobs.id = r.id
"""


def add_declared_names(tx: Transaction, names: Iterable[str]) -> None:
    tx.execute(INSERT_NAMES, r=[(name,) for name in names])


def load_declared_names(tx: Transaction) -> set[str]:
    """Return every limit key and declaration digest that a supervisor has ever registered."""
    return {name for (name,) in tx.fetch_rows("SELECT name FROM headrace_declared_names")}


def scan_partitions(
    tx: Transaction, after_id: int
) -> list[tuple[int, int, WaitListKey, Partition]]:
    """Return the next (id, `min_job_id`, wait list key, partition), in id order."""
    return [
        (partition_id, min_job_id, decode_wait_list_key(key), decode_partition(body))
        for partition_id, min_job_id, key, body in tx.fetch_rows(SCAN_PARTITIONS, after=after_id)
    ]


def sample_partitions(tx: Transaction) -> list[Partition]:
    """Return a bounded sample of the partitions that have had a waiting job recently."""
    return [decode_partition(body) for (body,) in tx.fetch_rows(SAMPLE_PARTITIONS)]


def load_jobs(tx: Transaction, ids: Iterable[int]) -> list[StoredJob]:
    """Return the unfinished jobs among `ids`, with their `args`."""
    rows = tx.fetch_rows(SELECT_JOBS, r=[(job_id,) for job_id in ids])
    return decode_jobs(expand_chunked_args(tx, rows))


def scan_job_sizes(tx: Transaction, after_id: int) -> list[tuple[int, int | None]]:
    """Return the next job ids, each with the size of its arguments, or None if it has finished."""
    return [(job_id, size) for job_id, size in tx.fetch_rows(SCAN_JOB_SIZES, after=after_id)]


def scan_plans(tx: Transaction, after_key: str) -> list[tuple[str, str]]:
    """Return the next keys of limits that an operator has changed, each with its plan or ""."""
    rows = tx.fetch_rows(SCAN_CONFIGURED_LIMITS, after=after_key)
    return [(key, decode_record(body).plan) for key, body in rows]


def save_limit_columns(tx: Transaction, jobs: Sequence[StoredJob]) -> None:
    """Store the columns by which `jobs` are filtered."""
    if jobs:
        rows = [(j.id, j.spec.partition.queue, to_json(j.spec.partition.groups)) for j in jobs]
        tx.execute(UPDATE_LIMIT_COLUMNS, r=rows)
