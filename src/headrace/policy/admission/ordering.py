"""Ordered groups admit only the job that has their turn.

That job has a partition of its own, whose `turn_keys` name the groups. `engine/ordering.py` passes
the turn on. The other jobs wait in a blocked list, where they cost a plan nothing.
"""

from collections.abc import Iterable

from headrace.domain.limit_key import make_group_key
from headrace.domain.records import Partition
from headrace.policy.limits.state import Block, Limit


def select_ordered_limits(partition: Partition, limits: Iterable[Limit]) -> list[Limit]:
    """Return the ordered groups among `limits`. A member of an `AnyOf` gives a job no position."""
    return [
        limit
        for limit in limits
        if limit.attributes.ordered
        and not any(limit.key in map(make_group_key, entry) for entry in partition.alternatives)
    ]


def check_turn(partition: Partition, limits: Iterable[Limit]) -> Block | None:
    """Return a block if the jobs of `partition` lack the turn of one of its ordered groups."""
    for limit in limits:
        if (
            limit.attributes.ordered
            and (limit.key not in partition.turn_keys or limit.record.holds)
            and select_ordered_limits(partition, [limit])
        ):
            return Block("ordered", limit)
    return None
