"""Refuses new jobs or messages that would pass a `max_backlog`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from headrace.database.transaction import Transaction
from headrace.domain.errors import BacklogFull
from headrace.domain.limit_key import format_limit_key, split_limit_key
from headrace.domain.records import NewJob, State
from headrace.engine.producer_limits import ManifestGetter, open_limits
from headrace.engine.repositories import backlogs, job_state, jobs, unique_keys
from headrace.policy.limits.quota_scopes import select_scoped_keys
from headrace.policy.limits.settings import UNLIMITED_BACKLOG

if TYPE_CHECKING:
    from headrace.engine.repositories.limits import LimitRepository


def find_backlog_errors(
    tx: Transaction,
    requests: Sequence[Sequence[NewJob]],
    scopes: tuple[str, ...],
    get_manifest: ManifestGetter,
) -> dict[int, BacklogFull]:
    """Return, by index in `requests`, the error of each whose jobs do not all fit.

    `scopes` are the limits that may have a `max_backlog`.
    """
    scoped_keys = {
        partition: select_scoped_keys(partition.resolve_alternatives(()).limit_keys, scopes)
        for partition in {job.spec.partition for request in requests for job in request}
        if partition.kind == "job"
    }
    if not any(scoped_keys.values()):
        return {}
    limits = open_limits(tx, get_manifest)
    counts = [
        Counter(
            key
            # The jobs of one request have the same unique key, if any, and so add one job at most.
            for job in (request[:1] if request and request[0].unique_key else request)
            for key in _select_growing_keys(limits, job, scoped_keys.get(job.spec.partition, ()))
        )
        for request in requests
    ]
    return check_counts(limits, counts, count_waiting_jobs, "jobs")


def _select_growing_keys(
    limits: LimitRepository, job: NewJob, keys: Iterable[str]
) -> Iterable[str]:
    """Return those of the limits `keys` in which one more job waits once `job` is stored."""
    tx = limits.supervisors.tx
    if (holder_id := unique_keys.find_key_holder(tx, job)) is None:
        return keys
    if job.replacement is None:
        return ()
    if holder_id not in limits.supervisors.get_running_jobs():
        for holder in job_state.load_jobs(tx, [holder_id], State.WAITING, State.WAITING):
            if job.replacement.cancels or not holder.attempts:  # Then `job` takes its place.
                return [key for key in keys if key not in holder.spec.partition.limit_keys]
    return keys


def check_counts(
    limits: LimitRepository,
    requests: Sequence[Mapping[str, int]],
    count_waiting: Callable[[LimitRepository, str], int],
    noun: str,
) -> dict[int, BacklogFull]:
    """Accept `requests`, which count new items by limit key, in order. Return the refusals."""
    limits.load_records(key for counts in requests for key in counts)
    waiting = {
        key: count_waiting(limits, key)
        for key in {key for counts in requests for key in counts}
        if limits[key].attributes.max_backlog < UNLIMITED_BACKLOG
    }
    errors = {}
    for index, counts in enumerate(requests):
        totals = {key: waiting[key] + count for key, count in counts.items() if key in waiting}
        for key, total in totals.items():
            if total > (maximum := limits[key].attributes.max_backlog):
                errors[index] = BacklogFull(
                    key,
                    maximum,
                    f"The {format_limit_key(key)} has {waiting[key]:,} {noun} waiting, so "
                    f"{counts[key]:,} more would pass its max_backlog of {maximum:,}. Try again "
                    "later, or raise that limit.",
                )
                break
        else:
            waiting |= totals
    return errors


def count_waiting_jobs(limits: LimitRepository, key: str) -> int:
    """Count the jobs of the queue or group `key` that are ready, blocked or delayed."""
    supervisors, (kind, name) = limits.supervisors, split_limit_key(key)
    if kind == "queue":
        counts = jobs.count_jobs(supervisors.tx, "job", supervisors)
        return counts[name][State.WAITING] if name in counts else 0
    running_count = sum(
        len(claim.ids)
        for supervisor in supervisors.records.values()
        if key in supervisor.usage.running
        for claim in supervisor.claims
        if name in claim.partition.groups
    )
    return max(backlogs.count_unfinished_jobs(supervisors.tx, name) - running_count, 0)
