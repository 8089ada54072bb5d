"""Checks a permit against its limits, by showing `check_limits` each limit as the permit sees it.

- Of a limit that only its job has, it sees the quotas and cost rates.
- What it can draw from its job or from an enclosing permit, a slot included, appears unused.
- It sees no job's capacity reservation, since that job may be waiting for its own job to end.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from headrace.domain.limit_key import LimitKey, make_group_key
from headrace.domain.permits import PermitRequest
from headrace.domain.records import JOBS, Meters, Partition
from headrace.policy.admission.alternatives import Selection, select_limits
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.holds import exclude_unlent
from headrace.policy.limits.permits import Permit, PermitAccount, PermitUsage
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.state import Block, CapacityReservation, Limit, check_limits

type LimitLookup = Callable[[str], Limit]


def build_partition(account: PermitAccount, request: PermitRequest) -> Partition:
    """Return a partition of the groups that `request` names, in its job's queue."""
    job = account.partition
    return Partition("", job.queue, job.priority, ignores_quotas=job.ignores_quotas).replace_groups(
        request.groups
    )


def list_limit_keys(account: PermitAccount, request: PermitRequest) -> list[LimitKey]:
    named_keys = [make_group_key(group) for entry in request.groups for group in entry]
    return [*dict.fromkeys(account.partition.limit_keys + named_keys)]


def is_inherited(cap: Cap) -> bool:
    """Whether `cap`, of one of a job's own limits, applies to all of the job's permits."""
    return isinstance(cap, QuotaCap) or (bool(cap.period) and cap.meter != JOBS)


def check_permit(
    account: PermitAccount, request: PermitRequest, get_limit: LimitLookup, now: float
) -> Selection:
    """Choose the groups of `request`, and check it. The result's limits are copies."""
    partition, cost = build_partition(account, request), request.group_cost
    limits = [get_limit(key) for key in list_limit_keys(account, request)]
    # A meter that the request omits needs 1 of a rate or quota, which its job may provide.
    omitted = {cap.meter: 1 for limit in limits for cap in limit.caps if is_inherited(cap)}
    probe = Permit(0, replace(request, cost=omitted | request.cost), now, groups=partition.groups)
    before = account.compute_usage(account.granted)
    after = account.compute_usage([*account.granted, probe])
    required = omitted | cost | {JOBS: 1}

    def build_view(limit: Limit, is_named: bool) -> Limit:
        added = PermitUsage()
        added.add_usage(after.get(limit.key) or PermitUsage())
        added.add_usage(before.get(limit.key) or PermitUsage(), -1)
        is_held = limit.key in before or limit.key in account.partition.limit_keys
        if hold_ids := account.partition.hold_ids:
            limit, is_held = exclude_unlent(limit, hold_ids), True
        return _build_view(limit, is_named, is_held, added, required)

    def build_views(named_groups: Sequence[str]) -> list[Limit]:
        named_keys, own_keys = [*map(make_group_key, named_groups)], account.partition.limit_keys
        return [
            build_view(limit, limit.key in named_keys)
            for limit in limits
            if limit.key in named_keys or (limit.key in own_keys and limit.caps)
        ]

    member_blocks: Sequence[Block] = ()
    if partition.alternatives:
        # A permit has no position in an ordered group. It waits only for the group's slot.
        partition = replace(partition, turn_keys=tuple([limit.key for limit in limits]))
        choice = select_limits(partition, build_views(partition.groups), 0, cost, 1, now)
        partition, member_blocks = choice.partition, choice.member_blocks
    views = build_views(partition.groups)
    allowed = check_limits(views, 0, partition.priority, cost, 1, now, (), partition.obeys_quotas)
    if not any(
        isinstance(allowed, Block) and b.limit.key == allowed.limit.key for b in member_blocks
    ):
        member_blocks = ()
    return Selection(partition, views, allowed, member_blocks)


def _build_view(
    limit: Limit, is_named: bool, is_held: bool, added: PermitUsage, required: Meters
) -> Limit:
    """Return a copy of `limit` in which a job that needs `required` fits if `added` does."""
    running, pending = dict(limit.running), dict(limit.pending)
    quota_offset = dict(limit.quota_offset)
    for meter, amount in required.items():
        used, increase = running.get(meter, 0), added.running.get(meter, 0)
        # A slot that is already held stays usable even if the limit has since been lowered.
        running[meter] = used + increase - amount if increase else 0
        pending[meter] = pending.get(meter, 0) + added.pending.get(meter, 0) - amount
        reserved = used + increase + quota_offset.get(meter, 0) + added.quota_offset.get(meter, 0)
        quota_offset[meter] = reserved - amount - running[meter]
    record = replace(limit.record, reservations=[])
    view = replace(limit, record=record, running=running, pending=pending)
    view.quota_offset = quota_offset
    if is_held and limit.permit_reservation:  # That permit may be waiting for this one's job.
        view.permit_reservation = replace(limit.permit_reservation, rates_only=True)
    if not is_named:
        view.caps = tuple(filter(is_inherited, limit.caps))
        view.declared, view.paused, record.throttled_until = True, False, 0.0
    return view


def reserve_capacity(limit: Limit, partition: Partition, cost: Meters, block: Block) -> None:
    """Withhold `cost` in the blocking `limit` from whatever this plan visits later."""
    is_scarce = block.reason in ("rate", "full") and not isinstance(block.cap, QuotaCap)
    if is_scarce and limit.permit_reservation is None:
        limit.permit_reservation = CapacityReservation(
            0, partition.queue, partition.priority, cost, block.reason == "rate", block.until or 0.0
        )
