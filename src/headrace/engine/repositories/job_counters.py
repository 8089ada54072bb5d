"""The number of jobs in each state, by kind, queue and task, so that reports scan no jobs."""

from collections import defaultdict
from typing import Final

from headrace.database.transaction import Transaction
from headrace.domain.records import State
from headrace.engine.repositories.job_state import STATE_CODES

ADD_TO_COUNTERS: Final = """
INSERT INTO headrace_job_counters AS t
SELECT * FROM bulk(:r, kind text, queue text, task text,
                   unfinished int, succeeded int, failed int, cancelled int) WHERE true
ON CONFLICT (kind, queue, task) DO UPDATE
SET unfinished = t.unfinished + excluded.unfinished, succeeded = t.succeeded + excluded.succeeded,
    failed = t.failed + excluded.failed, cancelled = t.cancelled + excluded.cancelled
"""
DELETE_ZERO_COUNTERS: Final = """
DELETE FROM headrace_job_counters WHERE unfinished = 0 AND succeeded = 0 AND failed = 0
AND cancelled = 0
"""

type CounterKey = tuple[str, str, str]  # Kind, queue and task.


class JobCounters:
    """Buffers one transaction's changes. `State.WAITING` counts every unfinished job."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._deltas: dict[CounterKey, list[int]] = defaultdict(lambda: [0, 0, 0, 0])

    def add_jobs(self, key: CounterKey, state: State, count: int) -> None:
        self._deltas[key][STATE_CODES[state]] += count

    def move_jobs(self, key: CounterKey, source: State, target: State, count: int = 1) -> None:
        self.add_jobs(key, source, -count)
        self.add_jobs(key, target, count)

    def save_changes(self) -> None:
        if rows := [(*key, *deltas) for key, deltas in self._deltas.items() if any(deltas)]:
            self._tx.execute(ADD_TO_COUNTERS, r=rows)

    def delete_zero_counters(self) -> None:
        self._tx.execute(DELETE_ZERO_COUNTERS)
