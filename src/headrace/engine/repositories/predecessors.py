"""The jobs that must finish before the next job of a unique key, their successor, may start."""

from collections.abc import Iterable
from typing import Final

from headrace.database.transaction import Transaction

SELECT_BY_KEY: Final = """
SELECT job_id, successor_id FROM headrace_predecessors WHERE key_name = :name
"""
SELECT_BY_SUCCESSOR: Final = """
SELECT job_id FROM headrace_predecessors WHERE successor_id = :id ORDER BY job_id
"""
UPSERT_PREDECESSORS: Final = """
INSERT INTO headrace_predecessors (key_name, job_id, successor_id, due_at)
SELECT * FROM bulk(:r, key_name text, job_id int, successor_id int, due_at float) WHERE true
ON CONFLICT (key_name, job_id)
DO UPDATE SET successor_id = excluded.successor_id, due_at = excluded.due_at
"""
CLEAR_SUCCESSORS: Final = """
UPDATE headrace_predecessors SET successor_id = NULL
WHERE successor_id IN (SELECT id FROM bulk(:r, id int))
"""
DELETE_PREDECESSORS: Final = """
DELETE FROM headrace_predecessors WHERE job_id IN (SELECT id FROM bulk(:r, id int))
RETURNING key_name, successor_id, due_at
"""


def load_by_key(tx: Transaction, key_name: str) -> dict[int, int | None]:
    """Return the id of the waiting successor, if any, by the id of each predecessor."""
    return dict(tx.fetch_rows(SELECT_BY_KEY, name=key_name))


def list_ids(tx: Transaction, successor_id: int) -> list[int]:
    return [job_id for (job_id,) in tx.fetch_rows(SELECT_BY_SUCCESSOR, id=successor_id)]


def save_predecessors(
    tx: Transaction, key_name: str, ids: Iterable[int], successor_id: int, due_at: float
) -> None:
    tx.execute(UPSERT_PREDECESSORS, r=[(key_name, id, successor_id, due_at) for id in ids])


def clear_successors(tx: Transaction, finished_ids: Iterable[int]) -> None:
    tx.execute(CLEAR_SUCCESSORS, r=[(job_id,) for job_id in finished_ids])


def remove_jobs(tx: Transaction, ids: Iterable[int]) -> list[tuple[str, int | None, float]]:
    """Remove finished jobs. Return (key name, successor id, its due time) for each predecessor."""
    return tx.fetch_rows(DELETE_PREDECESSORS, r=[(job_id,) for job_id in ids])
