"""Deletes succeeded and cancelled jobs once their app's `keep_finished` has passed."""

from functools import cache
from typing import Final

from headrace.domain.records import State
from headrace.engine.repositories import job_state
from headrace.engine.transaction import AdmissionTransaction
from headrace.serialization.rows import decode_spec

MAX_SCAN_INTERVAL: Final = 60.0  # Seconds from the end of one scan to the start of the next.


def prune_jobs(transaction: AdmissionTransaction) -> bool:
    """Scan the next batch of jobs in id order, and return whether the scan should continue."""
    now, supervisors = transaction.now, transaction.supervisors
    retention = min(manifest.keep_finished for manifest in supervisors.get_manifests())
    cursors = transaction.supervisors.global_state.cursors
    last_id, completed_at = cursors.get("jobs", (0, 0))
    # `abs`, so that a clock that was set back does not suspend pruning.
    if not last_id and abs(now - completed_at) < min(retention / 4, MAX_SCAN_INTERVAL):
        return False
    cutoff = now - min([retention, *supervisors.global_state.app_retentions.values()])
    get_retention = cache(supervisors.get_retention)
    rows = job_state.scan_jobs(transaction.tx, last_id)
    expired = [
        row
        for row, _, finished_at, spec in rows
        if row.state in (State.SUCCEEDED, State.CANCELLED)
        and finished_at <= cutoff
        and finished_at <= now - get_retention(decode_spec(spec).partition)
    ]
    if expired:
        transaction.jobs.delete(expired, pruning=True)
    if len(rows) == job_state.SCAN_BATCH_SIZE:
        last_row, enqueued_at, _, _ = rows[-1]
        # Ids increase with time, so no job after one enqueued since `cutoff` can have expired.
        if enqueued_at <= cutoff:
            cursors["jobs"] = (last_row.id, 0)
            return True
    cursors["jobs"] = (0, now)
    return False
