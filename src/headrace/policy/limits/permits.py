"""The permits of one running job, and the usage that is derived from them.

In a group that is not its job's, a permit counts as a job does. In its job's own limits the job
already counts for the greater of its declared cost and its charges, which include its permits'.
There, permits add only what their open reservations could still charge beyond that.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Final

from msgspec import Struct

from headrace.domain.limit_key import LimitKey, make_group_key
from headrace.domain.permits import PermitDecision, PermitRequest
from headrace.domain.records import JOBS, Meters, Partition, add_meters, compute_excess
from headrace.policy.limits.usage import Borrower

BUDGETS_KEY: Final = "budgets"  # In `Permit.blocked_keys`: any run's budget.


class Permit(Struct, array_like=True, omit_defaults=True, gc=False):
    """Stored by position."""

    id: int
    request: PermitRequest
    requested_at: float
    blocked_keys: tuple[str, ...] = ()  # While it waits: the limits whose release may admit it.
    groups: tuple[str, ...] = ()  # Once granted: those of `request`, with each `AnyOf` resolved.
    granted_at: float = 0.0
    is_sent: bool = False  # Whether a cycle of its own supervisor has returned the grant.
    has_rate: bool = False
    recorded_at: float | None = None  # When its start was recorded in the rates.
    charged: Meters = {}
    throttle: tuple[str, float] | None = None  # See `PermitReport`.


class PermitUsage(Struct, array_like=True, gc=False):
    """What permits add to the attributes of these names of one `Limit`. Stored by position."""

    running: Meters = {}
    pending: Meters = {}
    excess: Meters = {}
    quota_offset: Meters = {}

    def add_usage(self, other: PermitUsage, count: int = 1) -> None:
        add_meters(self.running, other.running, count)
        add_meters(self.pending, other.pending, count)
        add_meters(self.excess, other.excess, count)
        add_meters(self.quota_offset, other.quota_offset, count)


class PermitAccount(Struct, array_like=True, omit_defaults=True):
    """A running job that has permits. Stored by position, and deleted with the job's claim."""

    job_id: int
    run_id: int | None
    partition: Partition  # That of its claim.
    declared: Meters
    charged: Meters = {}
    granted: list[Permit] = []
    waiting: list[Permit] = []  # Oldest first.
    refused: list[PermitDecision] = []  # Kept until the job has released them.
    prepaid: Meters = {}  # The part of its run's spending that is `compute_reservation`.
    awaited_quota: tuple[str, str, int] | None = None  # For its `Partition`, if it goes back.

    def compute_exposure(self, permits: Iterable[Permit]) -> Meters:
        """Return what the job will have charged if each of `permits` costs its reservation."""
        exposure = dict(self.charged)
        for permit in permits:
            add_meters(exposure, compute_excess(permit.request.cost, permit.charged))
        return exposure

    def compute_lost_cost(self) -> Meters:
        """Return the most that the job can have spent, if its worker reports nothing more."""
        return self.compute_exposure([permit for permit in self.granted if permit.is_sent])

    def compute_reservation(self, permits: Iterable[Permit]) -> Meters:
        """Return what `permits` could add to the greater of the declared cost and the charges."""
        return {
            meter: amount
            for meter, total in self.compute_exposure(permits).items()
            if (amount := total - max(self.declared.get(meter, 0), self.charged.get(meter, 0))) > 0
        }

    def list_blocked_permits(self, enclosing_ids: Collection[int] = ()) -> list[Permit]:
        """Return the granted permits that enclose a waiting one, or are in `enclosing_ids`."""
        ids = {id for permit in self.waiting for id in permit.request.enclosing_ids}
        return [permit for permit in self.granted if permit.id in ids or permit.id in enclosing_ids]

    def compute_usage(self, permits: Sequence[Permit]) -> dict[LimitKey, PermitUsage]:
        """Return the usage by limit, if `permits` were those granted."""
        by_key: dict[LimitKey, list[Permit]] = {}
        for permit in permits:
            for group in permit.groups:
                by_key.setdefault(make_group_key(group), []).append(permit)
        own_keys = self.partition.limit_keys
        usage = {key: _sum_permits(holders, key in own_keys) for key, holders in by_key.items()}
        reservation = self.compute_reservation(permits)
        for key in own_keys:
            if own := usage.get(key):
                own.running = compute_excess(own.running, self.declared | {JOBS: 1})
            elif reservation:
                own = usage[key] = PermitUsage()
            else:
                continue
            add_meters(own.pending, reservation)
            add_meters(own.quota_offset, reservation)
            add_meters(own.quota_offset, own.running, -1)
        return usage


def get_start_usage(permit: Permit, is_own_limit: bool) -> Meters:
    """Return what the start of `permit` counts in the rates of a group that it names."""
    return {JOBS: 1} if is_own_limit else permit.request.group_cost | {JOBS: 1}


def _sum_permits(permits: Sequence[Permit], is_own_limit: bool) -> PermitUsage:
    """A permit lends its slot to those that it encloses, so only the innermost ones count."""
    lender_ids = {id for permit in permits for id in permit.request.enclosing_ids}
    usage = PermitUsage({JOBS: sum([permit.id not in lender_ids for permit in permits])})
    for permit in permits:
        cost = permit.request.group_cost
        add_meters(usage.running, cost)
        if permit.recorded_at is None:
            add_meters(usage.pending, get_start_usage(permit, is_own_limit))
        if permit.charged and not is_own_limit:
            add_meters(usage.excess, compute_excess(permit.charged, cost))
    return usage


class PermitTotals(Struct, array_like=True):
    """The sums over one supervisor's permits, which every cycle reads. Stored by position."""

    usage: dict[str, PermitUsage] = {}  # By limit key.
    blocked_keys: list[str] = []  # The union of `Permit.blocked_keys`.
    borrowers: dict[str, list[Borrower]] = {}  # By limit key.


def sum_accounts(accounts: Collection[PermitAccount]) -> PermitTotals | None:
    if not accounts:
        return None
    totals, blocked_keys = PermitTotals(), set[str]()
    for account in accounts:
        for key, usage in account.compute_usage(account.granted).items() if account.granted else ():
            if hold_ids := account.partition.hold_ids:
                totals.borrowers.setdefault(key, []).append((hold_ids, dict(usage.running)))
            if (total := totals.usage.setdefault(key, usage)) is not usage:
                total.add_usage(usage)
        for permit in account.waiting:
            blocked_keys.update(permit.blocked_keys)
    totals.blocked_keys = sorted(blocked_keys)
    return totals
