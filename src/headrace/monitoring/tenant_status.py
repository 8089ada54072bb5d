"""One tenant: its limit, plans and credit, its share against its weight, and what it waits for."""

from typing import Final

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.limit_key import LimitKey, make_group_key, split_limit_key
from headrace.domain.records import JOBS, Meters, add_meters
from headrace.engine.limit_operations import require_known_limit
from headrace.engine.repositories.group_search import list_group_partitions
from headrace.engine.repositories.partitions import load_partitions
from headrace.monitoring.backlog import (
    MAX_PARTITIONS,
    MAX_TOTAL_COUNT,
    Backlog,
    JobGroup,
    make_candidate,
    make_group,
)
from headrace.monitoring.limit_status import LimitStatus, describe_limit
from headrace.monitoring.waits import Wait, list_job_waits
from headrace.policy.limits.manifest import AppManifest, match_patterns
from headrace.serialization.rows import compute_partition_id
from headrace.usage.records import Usage
from headrace.usage.reports import END_OF_TIME, Selection, clamp_start_time, load_totals

SHARE_WINDOW: Final = 15 * 60  # Seconds.
MAX_PEERS: Final = 1_000
MAX_USAGE_ROWS: Final = 20_000  # With more, the window is shortened.


class FairShare(Struct, frozen=True, kw_only=True):
    """A tenant's part of what the tenants that ran in the last `window` seconds used."""

    window: int
    weight: int
    tenants: int  # Those that are compared, with this one.
    more: bool  # Whether only the most invoked tenants are compared.
    expected: float  # Its weight over the sum of theirs, from 0 to 1.
    actual: dict[str, float]  # By meter, with invocations as "jobs".


class TenantStatus(Struct, frozen=True, kw_only=True):
    limit: LimitStatus
    plans: list[str]  # Those that the code defines.
    credit: Meters  # Unspent, including that of meters which have no quota now.
    share: FairShare | None  # None for a group that has no pattern and is not `tenant=True`.
    waits: list[Wait]  # The largest first.


def get_tenant_status(
    tx: Transaction, key: LimitKey, local_manifest: AppManifest | None
) -> TenantStatus:
    backlog = Backlog(tx, local_manifest)
    require_known_limit(backlog.limits, key, local_manifest)
    groups = _group_waiting_jobs(backlog, split_limit_key(key)[1])
    backlog.limits.load_records(key for group in groups for key in group.partition.limit_keys)
    return TenantStatus(
        limit=describe_limit(backlog, key),
        plans=sorted(backlog.limits.rules.plans),
        credit={meter: n for meter, n in backlog.limits.get_record(key).credit.items() if n},
        share=_compute_fair_share(backlog, key),
        waits=[wait for wait, _ in list_job_waits(backlog, groups)],
    )


def _group_waiting_jobs(backlog: Backlog, name: str) -> list[JobGroup]:
    """Group the waiting jobs of the group `name`, whichever limit blocks them."""
    found = list_group_partitions(backlog.tx, name, MAX_PARTITIONS)
    candidates = {
        id: make_candidate(id, partition)
        for partition in found
        for id in [compute_partition_id(partition)]
    }
    for id, partition, min_job_id, _, wait_list in load_partitions(backlog.tx, list(candidates)):
        candidates[id] = make_candidate(id, partition, min_job_id, wait_list)
    counts = backlog.count_by_partition(backlog.load_heads([*candidates.values()]), MAX_TOTAL_COUNT)
    is_truncated = len(found) >= MAX_PARTITIONS
    groups = [
        make_group(candidate, count._replace(truncated=count.truncated or is_truncated))
        for candidate, count in counts.items()
    ]
    delayed = backlog.group_delayed_jobs(due=True) + backlog.group_delayed_jobs(due=False)
    return groups + [group for group in delayed if name in group.partition.groups]


def _compute_fair_share(backlog: Backlog, key: LimitKey) -> FairShare | None:
    """Compare `key` with the groups of its pattern, or else with those that set `tenant=True`."""
    tx, limits, name = backlog.tx, backlog.limits, split_limit_key(key)[1]
    patterns = match_patterns(key, limits.rules.patterns)[:1]
    if not patterns and not limits[key].attributes.tenant:
        return None
    since = clamp_start_time(tx, tx.now - SHARE_WINDOW, MAX_USAGE_ROWS)
    window = (since, END_OF_TIME)
    prefix = split_limit_key(patterns[0])[1].partition("*")[0] if patterns else ""
    totals = load_totals(tx, ["group"], window, "", Selection(MAX_PEERS, search=prefix))
    more = len(totals) == MAX_PEERS
    if (name,) not in totals:
        own = load_totals(tx, ["group"], window, name, Selection()) if more else {}
        totals[name,] = own.get((name,), Usage())
    usages = {make_group_key(group): usage for (group,), usage in totals.items()}
    limits.load_records(usages)
    peers = {
        peer: usage.cost | {JOBS: usage.invocations}
        for peer, usage in usages.items()
        if (match_patterns(peer, patterns) if patterns else limits[peer].attributes.tenant)
    }
    sums: Meters = {}
    for meters in peers.values():
        add_meters(sums, meters)
    weight = limits[key].attributes.weight
    return FairShare(
        window=round(tx.now - since),
        weight=weight,
        tenants=len(peers),
        more=more,
        expected=weight / sum(limits[peer].attributes.weight for peer in peers),
        actual={m: peers[key].get(m, 0) / total for m, total in sorted(sums.items()) if total},
    )
