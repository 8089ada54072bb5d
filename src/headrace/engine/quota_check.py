"""Refuses, at enqueue, a job that admission would only fail because its quota is spent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from headrace.database.transaction import Transaction
from headrace.domain.errors import QuotaExceeded
from headrace.domain.limit_key import make_group_key
from headrace.domain.records import NewJob
from headrace.engine.producer_limits import ManifestGetter, open_limits
from headrace.engine.repositories import unique_keys
from headrace.policy.limits.quota import select_quotas
from headrace.policy.limits.quota_scopes import select_scoped_keys

if TYPE_CHECKING:
    from headrace.engine.repositories.limits import LimitRepository
    from headrace.policy.limits.state import Limit


def find_quota_errors(
    tx: Transaction,
    requests: Sequence[Sequence[NewJob]],
    scopes: tuple[str, ...],
    get_manifest: ManifestGetter,
) -> dict[int, QuotaExceeded]:
    """Return, by index in `requests`, the error for the first job that its quota refuses.

    `scopes` are the limits that may have a quota.
    """
    partitions = {job.spec.partition for jobs in requests for job in jobs}
    scoped_keys = {
        partition: keys
        for partition in partitions
        if partition.obeys_quotas and (keys := select_scoped_keys(partition.limit_keys, scopes))
    }
    if not scoped_keys:
        return {}
    limits = open_limits(tx, get_manifest)
    limits.load_records(key for keys in scoped_keys.values() for key in keys)
    errors = {}
    for index, jobs in enumerate(requests):
        for job in jobs:
            error = _check_job(limits, job, scoped_keys.get(job.spec.partition, ()))
            # A duplicate adds no job, but a replacement would discard a call that can still run.
            if error and (job.replacement or not unique_keys.find_key_holder(tx, job)):
                errors[index] = error
                break
    return errors


def _check_job(limits: LimitRepository, job: NewJob, keys: Sequence[str]) -> QuotaExceeded | None:
    """Check the limits `keys` of `job`. An `AnyOf` refuses it only if every member does."""
    now = limits.supervisors.tx.now
    errors = {key: error for key in keys if (error := _check_limit(limits[key], job, now))}
    if not errors:
        return None
    partition = job.spec.partition
    exhausted = [
        member
        for members in partition.alternatives
        if all(make_group_key(name) in errors for name in members)
        for member in members
    ]
    required_keys = partition.resolve_alternatives(exhausted).limit_keys
    return next((errors[key] for key in required_keys if key in errors), None)


def _check_limit(limit: Limit, job: NewJob, now: float) -> QuotaExceeded | None:
    due_at = now + job.delay if job.delay else job.run_at or now
    for cap in select_quotas(limit.caps) if limit.attributes.on_quota_exceeded == "fail" else ():
        required = cap.get_required(job.spec.cost)
        if cap.get_unspent(limit, now) < required and due_at < cap.get_spend(limit, now).ends_at:
            return cap.build_error(limit.key, limit, required, now)
    return None
