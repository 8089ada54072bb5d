"""Chooses a member of each `AnyOf` of a partition: the first that has capacity."""

from collections.abc import Collection, Sequence
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.domain.limit_key import make_group_key
from headrace.domain.records import Meters, Partition
from headrace.policy.admission.ordering import check_turn
from headrace.policy.limits.holds import SINGLE_SLOT, build_borrower_view
from headrace.policy.limits.state import Block, Limit, check_awaited_quota, check_limits

# With every member blocked, the job waits for the one of lowest rank. Then come "too big" and
# last a refusal, so a job is set aside or failed only if no member can ever admit it.
BLOCK_RANKS: Final = {
    "rate": 0,
    "full": 1,
    "throttled": 2,
    "quota": 3,
    "paused": 4,
    "undeclared": 5,
}


class Selection(Struct, gc=False):
    """The limits under which a job would start now, and the result of checking them."""

    partition: Partition  # With only the chosen members, and no `alternatives`.
    limits: list[Limit]
    allowed: int | Block
    # If `allowed` is the block of a member: the block of each member of that `AnyOf`, in order.
    member_blocks: Sequence[Block] = ()


def select_limits(
    partition: Partition,
    limits: list[Limit],
    partition_id: int,
    cost: Meters,
    count: int,
    now: float,
    outranked_ids: Collection[int] = (),
) -> Selection:
    """Resolve the `alternatives` of `partition`, and apply `check_limits` to the result.

    `limits` must include every member.
    """
    if not partition.hold_ids:
        return _select_members(partition, limits, partition_id, cost, count, now, outranked_ids)
    views = [build_borrower_view(limit, partition.hold_ids, cost) for limit in limits]
    selection = _select_members(partition, views, partition_id, cost, count, now, outranked_ids)
    by_key = {limit.key: limit for limit in limits}

    def convert_block(block: Block) -> Block:
        reason = "lent" if block.cap is SINGLE_SLOT else block.reason
        return replace(block, reason=reason, limit=by_key[block.limit.key])

    selection.limits = [by_key[view.key] for view in selection.limits]
    selection.member_blocks = [*map(convert_block, selection.member_blocks)]
    if isinstance(selection.allowed, Block):
        selection.allowed = convert_block(selection.allowed)
    return selection


def _select_members(
    partition: Partition,
    limits: list[Limit],
    partition_id: int,
    cost: Meters,
    count: int,
    now: float,
    outranked_ids: Collection[int],
) -> Selection:
    if partition.groups and (block := check_turn(partition, limits)):
        return Selection(partition, limits, block)
    if (quota := partition.awaited_quota) and (block := check_awaited_quota(limits, *quota, now)):
        return Selection(partition, limits, block)
    request = (
        partition_id,
        partition.priority,
        cost,
        count,
        now,
        outranked_ids,
        partition.obeys_quotas,
    )
    if not partition.alternatives:
        return Selection(partition, limits, check_limits(limits, *request))
    by_key = {limit.key: limit for limit in limits}
    chosen: list[str] = []
    blocks_by_key: dict[str, list[Block]] = {}
    for members in partition.alternatives:
        if any(member in chosen for member in members):
            continue
        blocks = []
        for member in members:
            result = check_limits([by_key[make_group_key(member)]], *request)
            if not isinstance(result, Block):
                break
            blocks.append(result)
        else:
            awaited = min(blocks, key=lambda block: _rank_block(block, partition_id))
            member, blocks_by_key[awaited.limit.key] = members[blocks.index(awaited)], blocks
        chosen.append(member)
    resolved = partition.resolve_alternatives(chosen)
    keys = resolved.limit_keys
    selected = [limit for limit in limits if limit.key in keys]
    allowed = check_limits(selected, *request)
    member_blocks = blocks_by_key.get(allowed.limit.key, ()) if isinstance(allowed, Block) else ()
    return Selection(resolved, selected, allowed, member_blocks)


def _rank_block(block: Block, partition_id: int) -> tuple[bool, bool, int, float]:
    """Prefer a member that the partition has reserved, since changing it would restart the wait."""
    is_reserved = block.reason in ("rate", "full") and any(
        reservation.partition_id == partition_id for reservation in block.limit.record.reservations
    )
    rank = BLOCK_RANKS.get(block.reason, len(BLOCK_RANKS))
    return block.is_refusal, not is_reserved, rank, block.until or float("inf")
