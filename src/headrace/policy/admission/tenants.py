"""Which of a partition's groups is its tenant."""

from collections.abc import Sequence

from headrace.domain.limit_key import make_group_key
from headrace.domain.records import Partition
from headrace.policy.limits.state import Limit


def resolve_tenant(partition: Partition, limits: Sequence[Limit]) -> tuple[str, int, list[Limit]]:
    """Return the tenant's name, its weight, and the `limits` that other tenants may share.

    The tenant is the first of `step_groups` that matches a pattern, or else the first group that
    has `tenant=True`, or else the first that matches a pattern. With none, it is the set of all the
    groups. It is resolved at admission, so it follows overrides and deploys. A member of an `AnyOf`
    is never the tenant.
    """
    if not partition.groups:
        return "", 1, list(limits)
    by_key = {limit.key: limit for limit in limits}
    members = [
        by_key.pop(key)
        for entry in partition.alternatives
        for key in map(make_group_key, entry)
        if key in by_key
    ]
    ordered = [by_key[key] for key in partition.limit_keys if key in by_key]
    indexes = [index for index, limit in enumerate(ordered) if limit.attributes.tenant] or [
        index for index, limit in enumerate(ordered) if limit.matches_pattern
    ]
    if partition.step_groups:
        patterns = {limit.key: i for i, limit in enumerate(ordered) if limit.matches_pattern}
        step_keys = map(make_group_key, partition.step_groups)
        indexes = [patterns[key] for key in step_keys if key in patterns] or indexes
    if not indexes:
        weight = max([limit.attributes.weight for limit in ordered])
        return "\n".join(sorted(partition.groups)), weight, members + ordered
    tenant = ordered[index := indexes[0]]
    # A pattern group after the tenant, such as a conversation, is taken to be a part of it.
    shared = ordered[:index] + [lim for lim in ordered[index + 1 :] if not lim.matches_pattern]
    return tenant.key, tenant.attributes.weight, members + shared
