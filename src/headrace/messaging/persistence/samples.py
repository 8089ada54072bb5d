"""The recent history of each queue, for charts."""

from datetime import datetime
from typing import Final

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.units import to_datetime
from headrace.messaging.persistence.queues import QueueRepository

INTERVAL_SECONDS: Final = 10
PRUNE_INTERVAL_SECONDS: Final = 600
RETENTION_SECONDS: Final = 24 * 3600

INSERT_SAMPLES: Final = """
INSERT INTO headrace_queue_samples
SELECT * FROM bulk(:r, queue text, at int, backlog int, concurrency int, errors int)
"""
DELETE_OLD_SAMPLES: Final = (
    "DELETE FROM headrace_queue_samples WHERE queue = :queue AND at < :before"
)
SELECT_SAMPLES: Final = """
SELECT at, backlog, concurrency, errors FROM headrace_queue_samples
WHERE queue = :queue AND at >= :since ORDER BY at
"""
SELECT_PREVIOUS_BACKLOG: Final = """
SELECT backlog FROM headrace_queue_samples WHERE queue = :queue AND at < :since
ORDER BY at DESC LIMIT 1
"""


class Sample(Struct, frozen=True):
    at: datetime
    backlog: int
    concurrency: int  # The maximum since the previous sample.
    errors: int  # Failed invocations since the previous sample.


def record_samples(queues: QueueRepository) -> None:
    """Write a sample for each loaded queue, at most once per interval. Skip idle queues."""
    timestamp, rows = _round_to_interval(queues.tx.now), []
    for name, record in queues.records.items():
        last_at, _, sampled_errors = record.sampled
        if timestamp <= last_at or not record.needs_maintenance:
            continue
        errors = record.errors - sampled_errors
        rows.append((name, timestamp, max(record.backlog, 0), record.peak_concurrency, errors))
        record.sampled = (timestamp, record.backlog, record.errors)
        record.peak_concurrency = len(record.running)
        if timestamp // PRUNE_INTERVAL_SECONDS != last_at // PRUNE_INTERVAL_SECONDS:
            queues.tx.execute(DELETE_OLD_SAMPLES, queue=name, before=timestamp - RETENTION_SECONDS)
    if rows:
        queues.tx.execute(INSERT_SAMPLES, r=rows)


def load_samples(tx: Transaction, name: str, seconds: float) -> list[Sample]:
    """Return one sample per interval. A missing one is idle, with the previous backlog."""
    since = _round_to_interval(tx.now - min(seconds, RETENTION_SECONDS))
    stored = {
        timestamp: values
        for timestamp, *values in tx.fetch_rows(SELECT_SAMPLES, queue=name, since=since)
    }
    [(backlog,)] = tx.fetch_rows(SELECT_PREVIOUS_BACKLOG, queue=name, since=since) or [(0,)]
    last_at = _round_to_interval(tx.now)
    samples = []
    for timestamp in range(since, last_at + (last_at in stored), INTERVAL_SECONDS):
        backlog, concurrency, errors = stored.get(timestamp, (backlog, 0, 0))
        samples.append(Sample(to_datetime(timestamp), backlog, concurrency, errors))
    return samples


def _round_to_interval(timestamp: float) -> int:
    return int(timestamp) // INTERVAL_SECONDS * INTERVAL_SECONDS
