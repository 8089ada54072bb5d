"""The usage of holds: capacity that a run keeps in a group, and lends to the work inside the hold.

A hold counts as one running job of its cost. A *borrower*, such as a step, counts as usual, and the
hold counts for that much less meanwhile. So the two together use the greater of their costs.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from headrace.domain.records import JOBS, Meters, add_meters
from headrace.policy.limits.cap import ConcurrencyCap
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.state import Limit
from headrace.policy.limits.usage import Borrower

SINGLE_SLOT = ConcurrencyCap(JOBS, 0, 1)


def add_holds(limit: Limit, borrowers: Iterable[Borrower]) -> None:
    """Count the stored holds of `limit`, whose usage already includes `borrowers`."""
    holds = limit.record.holds
    for hold_id, hold in holds.items():
        limit.unlent[hold_id] = dict(hold.cost)
        _add_unlent_usage(limit, hold.cost, 1)
    for hold_ids, cost in [*borrowers, *[(hold.lender_ids, hold.cost) for hold in holds.values()]]:
        lend_capacity(limit, hold_ids, cost)


def find_unlent(limit: Limit, hold_ids: Sequence[int]) -> Meters | None:
    """Return what the innermost of `hold_ids` that holds `limit` can still lend, if any does."""
    return next((limit.unlent[id] for id in reversed(hold_ids) if id in limit.unlent), None)


def lend_capacity(limit: Limit, hold_ids: Sequence[int], cost: Meters) -> None:
    """Deduct from a hold the `cost` of a borrower that was added to the usage of `limit`."""
    if (unlent := find_unlent(limit, hold_ids)) is not None:
        lent = {meter: max(min(amount, cost.get(meter, 0)), 0) for meter, amount in unlent.items()}
        add_meters(unlent, lent, -1)
        _add_unlent_usage(limit, lent, -1)


def _add_unlent_usage(limit: Limit, cost: Meters, count: int) -> None:
    add_meters(limit.running, cost, count)
    add_meters(limit.quota_offset, cost, -count)  # Quotas counted a hold when it was acquired.


def exclude_unlent(limit: Limit, hold_ids: Sequence[int]) -> Limit:
    """Return a copy of `limit` in which what `hold_ids` can lend is unused."""
    view = replace(limit, running=dict(limit.running), quota_offset=dict(limit.quota_offset))
    _add_unlent_usage(view, find_unlent(limit, hold_ids) or {}, -1)
    return view


def build_borrower_view(limit: Limit, hold_ids: Sequence[int], cost: Meters) -> Limit:
    """Return a copy of `limit` as it applies to a job of `cost` inside `hold_ids`.

    No reservation withholds concurrency from it, since that waiter may be waiting for the hold.
    """
    view, unlent = exclude_unlent(limit, hold_ids), find_unlent(limit, hold_ids)
    if unlent is None:
        reservations = [replace(entry, rates_only=True) for entry in limit.record.reservations]
        view.record = replace(limit.record, reservations=reservations)
        if limit.permit_reservation:
            view.permit_reservation = replace(limit.permit_reservation, rates_only=True)
        return view
    view.record, view.permit_reservation = replace(limit.record, reservations=[]), None
    view.attributes = replace(limit.attributes, ordered=False)
    view.running[JOBS] = 1 - unlent[JOBS]
    # What the hold can lend stays usable even if the limit has since been lowered.
    view.caps = (
        SINGLE_SLOT,
        *[
            cap
            for cap in limit.caps
            if cap.period
            or isinstance(cap, QuotaCap)
            or (cap.meter != JOBS and cap.get_required(cost) > unlent.get(cap.meter, 0))
        ],
    )
    return view
