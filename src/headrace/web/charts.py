"""Builds the dashboard charts from time series."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import Final, Literal

import msgspec

from headrace import App, LimitStatus, QueueStatus
from headrace.app.records import QueueOverview
from headrace.domain.permits import MICRODOLLARS
from headrace.domain.records import State
from headrace.domain.units import format_duration
from headrace.web.filters import format_amount, format_meter, format_number, list_meters

type Period = Literal["15m", "1h", "6h", "24h"]
type SpendPeriod = Literal["1h", "24h", "7d", "30d"]

STEP_SECONDS: Final[dict[Period, int]] = {"15m": 10, "1h": 60, "6h": 300, "24h": 1200}
SPEND_STEP_SECONDS: Final[dict[SpendPeriod, int]] = {
    "1h": 60,
    "24h": 3600,
    "7d": 6 * 3600,
    "30d": 86400,
}
MIN_POINTS: Final = 13


class Chart(msgspec.Struct):
    title: str
    tone: str
    summary: str  # The headline value, which is also the text alternative for screen readers.
    note: str
    times: Sequence[datetime]
    values: Sequence[float | None]
    unit: str = ""  # "s" or "microdollars", which the script formats.

    @property
    def points(self) -> str:
        return msgspec.json.encode(
            [[time.timestamp() for time in self.times], self.values]
        ).decode()


def build_job_charts(
    app: App, since: Period, queues: Sequence[QueueOverview], queue: str | None = None
) -> list[Chart]:
    """Chart the period `since` for one `queue` or for all. `queues` gives the current backlog."""
    step = STEP_SECONDS[since]
    series = app.usage_series(since, step, queue=queue)
    points = _trim_idle_prefix(series, lambda point: point.invocations or point.backlog)
    times, steps_per_minute = [point.at for point in points], 60 / step
    last_minute = app.usage("queue", "1m")
    rate = sum(usage.invocations for name, usage in last_minute.items() if queue in (None, name))
    attempt_count = sum(point.invocations for point in series)
    mean_wait = sum(point.wait_seconds for point in series) / max(attempt_count, 1)
    backlog = sum(entry.counts[State.WAITING] + entry.counts[State.RUNNING] for entry in queues)
    failures = sum(point.failures for point in series)
    # The last step is in progress, and its own totals would look like a sudden drop.
    rates = [*[point.invocations * steps_per_minute for point in points[:-1]], rate]
    backlogs = [*[point.backlog for point in points[:-1]], backlog]
    waits = [
        point.wait_seconds / point.invocations if point.invocations else None for point in points
    ]
    failure_counts = [point.failures for point in points]
    return [
        Chart("Throughput", "accent", format_number(rate), "attempts a minute", times, rates),
        Chart("Backlog", "", format_number(backlog), "unfinished jobs", times, backlogs),
        Chart("Waiting time", "warn", format_duration(mean_wait), "on average", times, waits, "s"),
        Chart(
            "Failures",
            "bad",
            format_number(failures),
            f"in the last {since}",
            times,
            failure_counts,
        ),
    ]


def build_consumer_charts(app: App, status: QueueStatus, since: Period) -> list[Chart]:
    series = app.messages(status.name).series(since)
    samples = _trim_idle_prefix(series, lambda sample: sample.backlog or sample.concurrency)
    steps = [
        list(step)
        for _, step in groupby(samples, lambda sample: sample.at.timestamp() // STEP_SECONDS[since])
    ]
    times = [step[0].at for step in steps]
    backlogs = [max(sample.backlog for sample in step) for step in steps]
    running = [max(sample.concurrency for sample in step) for step in steps]
    errors = [sum(sample.errors for sample in step) for step in steps]
    backlog_note = (
        f"messages, the oldest {format_duration(status.oldest_age)}" if status.backlog else ""
    )
    concurrency_note = (
        f"of at most {status.max_concurrency}" if status.max_concurrency else "automatic"
    )
    return [
        Chart("Backlog", "", format_number(status.backlog), backlog_note, times, backlogs),
        Chart(
            "Concurrency",
            "accent",
            format_number(status.concurrency),
            concurrency_note,
            times,
            running,
        ),
        Chart(
            "Errors", "bad", format_number(sum(errors)), f"failed batches in {since}", times, errors
        ),
    ]


def build_spend_charts(app: App, group: str, task: str | None, since: SpendPeriod) -> list[Chart]:
    """Chart the invocations and each meter of `group`, for one `task` or for all."""
    step = SPEND_STEP_SECONDS[since]
    series = app.usage_series(since, step, group=group, task=task)
    times, note = [point.at for point in series], f"in {since}, charted by {format_duration(step)}"
    invocations = [point.invocations for point in series]
    charts = [
        Chart("Invocations", "accent", format_number(sum(invocations)), note, times, invocations)
    ]
    for meter in list_meters(series):
        amounts = [point.cost.get(meter, 0) for point in series]
        total = format_amount(sum(amounts), meter)
        unit = meter if meter == MICRODOLLARS else ""
        charts.append(Chart(format_meter(meter), "", total, note, times, amounts, unit))
    return charts


def build_adaptive_chart(limit: LimitStatus) -> Chart | None:
    """Chart the concurrency limit that an adaptive group has learned, as steps up to now."""
    if not (history := limit.adaptive_history):
        return None
    ends = [*[at for at, _ in history[1:]], max(datetime.now(UTC), history[-1][0])]
    times = [time for (start, _), end in zip(history, ends, strict=True) for time in (start, end)]
    # The controller probes above `concurrency_limit`, which still applies.
    maximums = [cap.allowed for cap in limit.caps if cap.setting == "concurrency_limit"]
    values = [min([value, *maximums]) for _, value in history for _ in range(2)]
    summary = format_number(values[-1])
    return Chart("Learned concurrency limit", "accent", summary, "jobs at once", times, values)


def _trim_idle_prefix[T](series: list[T], is_active: Callable[[T], object]) -> list[T]:
    """Drop the leading idle points, so that a new system's data fills the chart's width."""
    first_active_index = next((index for index, point in enumerate(series) if is_active(point)), 0)
    return series[max(0, min(first_active_index - 1, len(series) - MIN_POINTS)) :]
