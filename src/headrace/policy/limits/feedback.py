"""Applies what a provider said, by refusing a call or in its headers, to the group's `Limit`."""

from collections.abc import Sequence

from headrace.domain.limit_key import make_group_key
from headrace.domain.records import JOBS, ExitReason, Outcome
from headrace.policy.limits.adaptive import GroupController
from headrace.policy.limits.reported import CapacityReport, ReportedRate
from headrace.policy.limits.state import Limit


def record_demand(limit: Limit, now: float) -> None:
    """Tell the controller of the adaptive `limit` that a job is waiting to start in it."""
    _get_controller(limit).record_demand(limit.running.get(JOBS, 0), now)
    limit.update_learned_caps()


def record_outcomes(limit: Limit, attempts: Sequence[tuple[float, Outcome]], now: float) -> None:
    """Tell the controller of the adaptive `limit` how `attempts` ended.

    Each is (when it was claimed, its outcome), and is already excluded from `limit.running`.
    """
    controller, level = _get_controller(limit), limit.running.get(JOBS, 0) + len(attempts)
    for claimed_at, outcome in attempts:
        if outcome.exit_reason is ExitReason.RETURNED:
            controller.record_success(claimed_at, level, now)
        elif outcome.group is not None and make_group_key(outcome.group) == limit.key:
            controller.record_throttle(claimed_at, level, outcome.retry_after or 0, now)
    if controller.backoff_until > now:
        limit.record.throttled_until = max(limit.record.throttled_until, controller.backoff_until)
    limit.update_learned_caps()


def record_report(limit: Limit, report: CapacityReport, now: float) -> bool:
    """Make `limit` obey `report`, and return whether that changed one of its caps.

    `remaining` only ever lowers what is available, since it omits the jobs that started since.
    """
    if report.requires_adaptive and not limit.attributes.adaptive:
        return False
    rates = limit.record.reported_rates
    previous = next(
        (r for r in rates if (r.meter, r.period) == (report.meter, report.period)), None
    )
    if not (amount := report.limit or (previous and previous.limit)):
        return False
    rate = ReportedRate(report.meter, report.period, amount, now)
    rates[:] = (
        [rate if entry is previous else entry for entry in rates] if previous else [*rates, rate]
    )
    limit.update_learned_caps()
    if report.remaining is not None:
        cap = rate.build_cap()
        recorded = cap.get_usage(limit, now) - limit.pending.get(cap.meter, 0)
        if (unrecorded := amount - report.remaining - recorded) > 0:
            cap.record_usage(limit, unrecorded, now)
    return previous is None or previous.limit != amount


def _get_controller(limit: Limit) -> GroupController:
    if limit.record.controller is None:
        limit.record.controller = GroupController()
    return limit.record.controller
