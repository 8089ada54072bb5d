"""A limit's running and blocked jobs, by task and tenant."""

from typing import Final

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.limit_key import LimitKey, make_group_key
from headrace.domain.records import JOBS, JobKind, Meters, Partition, add_meters
from headrace.engine.limit_operations import require_known_limit
from headrace.engine.permit_status import list_blocked, list_granted
from headrace.engine.repositories.partitions import load_partitions
from headrace.monitoring.backlog import Backlog, make_candidate
from headrace.monitoring.backlog_sizes import MAX_COUNT
from headrace.monitoring.limit_status import LimitStatus, describe_limit
from headrace.policy.limits.manifest import AppManifest

MAX_PARTITIONS: Final = 100


class Share(Struct, kw_only=True):
    """One task's use of a limit, for one set of other groups, such as a tenant."""

    task: str
    kind: JobKind
    groups: tuple[str, ...]
    running: int = 0
    cost: Meters = {}  # The total cost of the running jobs.
    waiting: int = 0  # The number of jobs that this limit blocks.
    more_waiting: bool = False  # Whether `waiting` was truncated.


class Shares(Struct, frozen=True):
    limit: LimitStatus  # From the same snapshot, so that `shares` sum to its usage.
    shares: list[Share]  # The largest first.
    more: bool  # Whether the wait lists may hold partitions beyond the sample.


def compute_shares(tx: Transaction, key: LimitKey, local_manifest: AppManifest | None) -> Shares:
    backlog = Backlog(tx, local_manifest)
    require_known_limit(backlog.limits, key, local_manifest)
    shares: dict[object, Share] = {}

    def get_share(partition: Partition) -> Share:
        groups = tuple(group for group in partition.groups if make_group_key(group) != key)
        empty = Share(task=partition.task, kind=partition.kind, groups=groups)
        return shares.setdefault((partition.runnable_key, groups), empty)

    for supervisor in backlog.supervisors.records.values():
        for claim in supervisor.claims:
            if key in claim.partition.limit_keys and not claim.is_successor:
                share = get_share(claim.partition)
                share.running += len(claim.ids)
                add_meters(share.cost, claim.cost, len(claim.ids))
    for account in {a.job_id: a for a, _ in list_granted(backlog.supervisors, key)}.values():
        share, usage = get_share(account.partition), account.compute_usage(account.granted)[key]
        share.running += usage.running.pop(JOBS, 0)
        add_meters(share.cost, usage.running)
    for account, _ in list_blocked(backlog.supervisors, key):
        get_share(account.partition).waiting += 1
    wait_lists = backlog.list_wait_lists([key])
    sample = backlog.sample_wait_lists(wait_lists, MAX_PARTITIONS)
    candidates = {candidate.id: candidate for candidate in sample.candidates}
    if sample.truncated:
        ids = backlog.sizes.list_largest_partitions(wait_lists, MAX_PARTITIONS)
        for id, partition, min_job_id, *_ in load_partitions(tx, ids):
            candidates[id] = make_candidate(id, partition, min_job_id)
    counts = backlog.count_by_partition(candidates.values(), MAX_COUNT)
    for candidate, count in counts.items():
        if count.jobs:
            share = get_share(candidate.partition)
            share.waiting += count.jobs
            share.more_waiting |= count.truncated
    ordered = sorted(shares.values(), key=lambda s: (-s.running - s.waiting, s.groups, s.task))
    return Shares(describe_limit(backlog, key), ordered, sample.truncated)
