"""Deletes expired rate windows and throttles, so that past tenants leave no rows."""

from typing import Final

from msgspec.structs import replace

from headrace.engine.repositories.limits import SCAN_BATCH_SIZE, scan_records
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.state import LimitRecord

SCAN_INTERVAL: Final = 60.0  # Seconds from the end of one scan to the start of the next.


def prune_limits(transaction: AdmissionTransaction) -> bool:
    """Scan the next batch of limits in key order, and return whether the next should follow soon.

    It should only if this one pruned something, so that live tenants cost one batch a second.
    The last batch of a scan also deletes unused manifests and job counters.
    """
    now, cursors = transaction.now, transaction.supervisors.global_state.cursors
    last_key, completed_at = cursors.get("limits", ("", 0))
    if not last_key and abs(now - completed_at) < SCAN_INTERVAL:
        return False
    records = scan_records(transaction.tx, last_key)
    expired_keys = [key for key, record in records if _has_expired_state(record, now)]
    transaction.limits.load_records(expired_keys)
    for key in expired_keys:
        record = transaction.limits.get_record(key)
        if any(rate.is_expired(now) for rate in record.reported_rates):
            transaction.wakeups.request_recheck([key])  # A job may have been too big for it.
        record.prune_expired(now)
    if len(records) == SCAN_BATCH_SIZE:
        cursors["limits"] = (records[-1][0], 0)
        return bool(expired_keys)
    cursors["limits"] = ("", now)
    transaction.supervisors.delete_unused_manifests()
    transaction.counters.delete_zero_counters()
    return False


def _has_expired_state(record: LimitRecord, now: float) -> bool:
    if not record.has_expiring_state:
        return False
    pruned = replace(record)
    pruned.prune_expired(now)
    return pruned != record
