"""Which cap a partition's jobs compete for, so that tenants share the meter that is scarce.

A shared cap is *contended* from when it blocks a job, or is being consumed faster than it can
sustain, until one period after the last time that either happened. Slots and workers are the
default, so a `concurrency_limit` is never marked.
"""

from collections.abc import Iterable
from typing import Final

from headrace.domain.records import JOBS, UNITS, Meters
from headrace.policy.admission.wait_lists import MAX_STRIDE_UNITS, Candidate
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.state import Block, Contention, Limit

GRACE_SECONDS: Final = 5.0  # Added to a cap's period, which is 0 for a `cost_budget`.

type ContendedCap = tuple[Limit, Cap, Contention]


def get_resource_id(limit: Limit, cap: Cap) -> str:
    return f"{limit.key} {cap.key}"


def mark_blocking_cap(candidate: Candidate, block: Block, now: float) -> Contention | None:
    """Mark the cap of `block` as contended, if `candidate` shares it with other tenants."""
    for limit, cap in candidate.shared_caps:
        if limit is block.limit and cap is block.cap:
            return _mark_contended(limit, cap, now)
    return None


def find_contended_cap(candidate: Candidate, cost: Meters, now: float) -> ContendedCap | None:
    """Return the contended cap, if any, for a job of `candidate` with this `cost`.

    Of several, that is the most utilized rate: a budget delays a job, but a rate bounds the total.
    """
    contended = []
    for limit, cap in candidate.shared_caps:
        contention = limit.record.contention.get(_get_record_key(cap))
        if contention is None or contention.expires_at <= now:
            if not cap.is_depleting(limit, now):
                continue
            contention = _mark_contended(limit, cap, now)
        if (required := cap.get_required(cost)) <= cap.capacity:
            contention.max_cost = max(contention.max_cost, required)
            units = min(cost.get(UNITS, 1), MAX_STRIDE_UNITS)
            contention.max_units = max(contention.max_units, units)
        contended.append((limit, cap, contention))
    if len(contended) < 2:
        return contended[0] if contended else None

    def get_pressure(entry: ContendedCap) -> tuple[bool, float]:
        limit, cap, _ = entry
        return bool(cap.period), cap.get_usage(limit, now) / cap.capacity

    return max(contended, key=get_pressure)


def list_shared_caps(shared_limits: Iterable[Limit]) -> list[tuple[Limit, Cap]]:
    """Return the caps that can be marked as contended, each with its limit."""
    return [
        (limit, cap)
        for limit in shared_limits
        for cap in limit.caps
        if cap.period or cap.meter != JOBS
    ]


def _get_record_key(cap: Cap) -> str:
    return f"{cap.key}>{cap.amount}"  # A cap that was raised must be found contended again.


def _mark_contended(limit: Limit, cap: Cap, now: float) -> Contention:
    contention = limit.record.contention.setdefault(_get_record_key(cap), Contention(0))
    if contention.expires_at <= now:
        contention.max_cost = contention.max_units = 1
    contention.expires_at = now + cap.period + GRACE_SECONDS
    return contention
