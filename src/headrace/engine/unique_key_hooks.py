"""Deletes unique keys with their jobs, and defers the pruning of a job until `unique_for` ends."""

from collections.abc import Sequence
from typing import Final

from headrace.engine.hooks import DeleteHook
from headrace.engine.repositories.job_state import JobRow
from headrace.engine.transaction import AdmissionTransaction

SELECT_UNEXPIRED_OWNERS: Final = """
SELECT k.job_id FROM bulk(:r, id int) CROSS JOIN headrace_unique_keys k
WHERE k.job_id = r.id AND k.until > :now
"""
# A locked key is being acquired by another job, possibly in a long external transaction.
DELETE_KEYS: Final = """
DELETE FROM headrace_unique_keys WHERE name IN (
    SELECT name FROM headrace_unique_keys WHERE job_id IN (SELECT id FROM bulk(:r, id int))
    FOR UPDATE SKIP LOCKED
)
"""


class UniqueKeyHooks(DeleteHook):
    def __init__(self, transaction: AdmissionTransaction) -> None:
        self.transaction = transaction

    def select_retained(self, rows: Sequence[JobRow], pruning: bool) -> set[int]:
        if not pruning:
            return set()
        tx, ids = self.transaction.tx, [(row.id,) for row in rows]
        return {job_id for (job_id,) in tx.fetch_rows(SELECT_UNEXPIRED_OWNERS, r=ids, now=tx.now)}

    def on_delete(self, rows: Sequence[JobRow]) -> None:
        self.transaction.tx.execute(DELETE_KEYS, r=[(row.id,) for row in rows])
