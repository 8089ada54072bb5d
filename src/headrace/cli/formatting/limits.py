"""Formats limits as tables."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from headrace import LimitStatus
from headrace.app.records import CapStatus
from headrace.cli.formatting.terminal import format_bounded_count, make_bar, make_cell, make_table
from headrace.domain.records import JOBS, UNITS
from headrace.domain.units import format_rate

if TYPE_CHECKING:
    from rich.table import Table


def make_limits_table(limits: Iterable[LimitStatus]) -> Table:
    """Build a table with one row for each cap."""
    headers = ["limit", "setting", "use", "", ">running", ">waiting", ""]
    return make_table(headers, (row for limit in limits for row in _iter_limit_rows(limit)))


def format_suspension(limit: LimitStatus) -> str | None:
    """Describe a pause or throttle of `limit`, if it has one."""
    if limit.throttled_until and not limit.paused:
        return f"throttled until {limit.throttled_until.astimezone():%H:%M:%S}"
    return "paused" if limit.paused else None


def format_cap_usage(cap: CapStatus) -> str:
    meter = "" if cap.meter in (JOBS, UNITS) else f" {cap.meter}"
    if quota := cap.quota:
        credit = f", {quota.credit} in credit" if quota.credit else ""
        reset = f"resets {quota.resets_at.astimezone():%Y-%m-%d %H:%M}"
        return f"{cap.used} of {quota.limit}/{quota.period}{meter}{credit}, {reset}"
    allowed = format_rate(cap.refill or cap.allowed, cap.period) if cap.period else cap.allowed
    if cap.refill:
        allowed = f"{allowed} burst {cap.allowed}"
    return f"{cap.used} of {allowed}{meter}"


def _iter_limit_rows(limit: LimitStatus) -> Iterator[list[object]]:
    caps = [[cap.setting, make_bar(cap.share), format_cap_usage(cap)] for cap in limit.caps]
    first, *rest = caps or [["unlimited", "", ""]]
    waiting = make_cell(
        format_bounded_count(limit.waiting, limit.more_waiting), "yellow" if limit.waiting else ""
    )
    note = ", ".join(
        filter(None, [format_suspension(limit), "overridden" if limit.override else None])
    )
    yield [limit.name, *first, limit.in_use[JOBS], waiting, make_cell(note, "magenta")]
    yield from (["", *cap] for cap in rest)
