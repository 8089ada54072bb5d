"""When a blocked wait list is planned again although its limit has released nothing."""

from typing import Final

from headrace.policy.limits.adaptive import AdaptiveCap
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.state import Block

# Seconds. A reservation can become obsolete with no release to signal it, as when its job is
# cancelled, so a list that is blocked although its cap has spare capacity is polled.
RECHECK_INTERVAL: Final = 0.5


def compute_recheck_time(block: Block, now: float) -> float | None:
    """Return when to load the blocked list again, or `None` to wait for a release."""
    controller = block.limit.record.controller
    if controller and isinstance(block.cap, AdaptiveCap) and not block.reserved:
        return controller.get_ramp_time(now)
    cap = block.cap
    has_spare = cap and block.reason in ("rate", "full") and block.used < cap.capacity
    # A tenant's limit is polled only for a reservation, since tenants can be very many.
    if has_spare and (block.reserved or not block.limit.matches_pattern):
        return min(block.until or now + RECHECK_INTERVAL, now + RECHECK_INTERVAL)
    if isinstance(cap, QuotaCap):  # The period may end before the running jobs do.
        return cap.get_spend(block.limit, now).ends_at
    if block.cap and block.reserved:  # It may be backfilled as soon as its own cost fits.
        return block.cap.get_fit_time(block.limit, block.required, now)
    return block.until
