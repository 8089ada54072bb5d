"""The permits that hold or wait for a limit, for reports and for deadlock detection."""

from collections.abc import Iterator

from headrace.domain.limit_key import make_group_key
from headrace.engine.repositories.supervisors import SupervisorRegistry, load_holders
from headrace.policy.limits.permits import Permit, PermitAccount


def iter_accounts(supervisors: SupervisorRegistry) -> Iterator[PermitAccount]:
    owners = [supervisor for supervisor in supervisors.records.values() if supervisor.has_permits]
    load_holders(supervisors.tx, owners)
    for owner in owners:
        yield from owner.permit_accounts.values()


def list_granted(supervisors: SupervisorRegistry, key: str) -> list[tuple[PermitAccount, Permit]]:
    """Return the granted permits that name the group `key`."""
    if not any(key in totals.usage for totals in supervisors.list_permit_totals()):
        return []
    return [
        (account, permit)
        for account in iter_accounts(supervisors)
        for permit in account.granted
        if any(make_group_key(group) == key for group in permit.groups)
    ]


def list_blocked(supervisors: SupervisorRegistry, key: str) -> list[tuple[PermitAccount, Permit]]:
    """Return the waiting permits that the limit `key` blocks."""
    if not any(key in totals.blocked_keys for totals in supervisors.list_permit_totals()):
        return []
    return [
        (account, permit)
        for account in iter_accounts(supervisors)
        for permit in account.waiting
        if key in permit.blocked_keys
    ]
