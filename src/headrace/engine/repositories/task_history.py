"""The time and memory that each task's recent jobs used, shared between supervisors."""

from collections.abc import Mapping, Sequence
from typing import Final

import msgspec

from headrace.database.transaction import Rows, Transaction
from headrace.policy.resources.history import History
from headrace.serialization.rows import to_json

SELECT_CHANGED: Final = """
SELECT h.runnable, h.body FROM bulk(:r, runnable text, since float)
CROSS JOIN headrace_task_history h
WHERE h.runnable = r.runnable AND h.changed_at >= r.since
"""
UPSERT: Final = """
INSERT INTO headrace_task_history SELECT * FROM bulk(:r, runnable text, at float, body text)
WHERE true
ON CONFLICT (runnable) DO UPDATE SET changed_at = excluded.changed_at, body = excluded.body
"""


def load_all_histories(tx: Transaction) -> dict[str, History]:
    return _decode_histories(
        tx.fetch_rows("SELECT runnable, body FROM headrace_task_history ORDER BY runnable")
    )


def _decode_histories(rows: Rows) -> dict[str, History]:
    return {key: msgspec.json.decode(body, type=History) for key, body in rows}


def sync_histories(
    tx: Transaction, samples: Mapping[str, History], runnables: Sequence[str], since: float = 0
) -> dict[str, History]:
    """Append `samples`, and return the histories of `runnables` changed at or after `since`.

    To append, the caller must hold the admission lock, or concurrent updates would be lost.
    """
    since_by_key = dict.fromkeys(runnables, since) | dict.fromkeys(samples, 0)
    histories = _decode_histories(tx.fetch_rows(SELECT_CHANGED, r=list(since_by_key.items())))
    histories |= {
        key: histories.get(key, History()).append_samples(sample) for key, sample in samples.items()
    }
    if samples:
        tx.execute(UPSERT, r=[(key, tx.now, to_json(histories[key])) for key in samples])
    return histories
