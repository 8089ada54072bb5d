"""The system overview, demand, and usage reports."""

from collections.abc import Callable, Coroutine, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Final, overload

from headrace.database.transaction import Transaction
from headrace.domain.errors import InvalidValue
from headrace.domain.units import Duration, format_duration, parse_duration, to_timestamp
from headrace.domain.validation import (
    format_value,
    parse_search_text,
    validate_integer,
    validate_name,
)
from headrace.tasks.app_core import AppCore, make_async
from headrace.usage.records import (
    COST_PREFIX,
    SORT_FIELDS,
    USAGE_DIMENSIONS,
    Point,
    Usage,
    UsageDimension,
)

if TYPE_CHECKING:
    from headrace.monitoring.demand import Demand
    from headrace.monitoring.overview import Overview
    from headrace.policy.resources.history import TaskHistory

MAX_POINTS: Final = 10_000

type Time = datetime | Duration  # A duration means that long ago.


class Monitoring(AppCore):
    def overview(self) -> Overview:
        """Return the queues, the busy limits, the wait reasons and the supervisors."""
        from headrace.monitoring.overview import build_overview

        return self.client.run_read(build_overview, self.registry.get_local_manifest())

    def demand(self, queue: str | Iterable[str] | None = None) -> Demand:
        """Count the running jobs plus those that the limits would admit now, for autoscaling."""
        from headrace.monitoring.demand import compute_demand

        names = queue if isinstance(queue, Iterable) and not isinstance(queue, str) else [queue]
        queues = {validate_name(name, "The name of a queue") for name in names if name is not None}
        return self.client.run_read(compute_demand, queues, self.registry.get_local_manifest())

    @overload
    def usage(
        self,
        by: UsageDimension = "task",
        since: Time | None = None,
        *,
        until: Time | None = None,
        group: str | None = None,
        limit: int | None = None,
        offset: int = 0,
        sort: str = "invocations",
        search: str = "",
    ) -> dict[str, Usage]: ...

    @overload
    def usage(
        self,
        by: tuple[UsageDimension, ...],
        since: Time | None = None,
        *,
        until: Time | None = None,
        group: str | None = None,
        limit: int | None = None,
        offset: int = 0,
        sort: str = "invocations",
        search: str = "",
    ) -> dict[tuple[str, ...], Usage]: ...

    def usage(
        self,
        by: UsageDimension | tuple[UsageDimension, ...] = "task",
        since: Time | None = None,
        *,
        until: Time | None = None,
        group: str | None = None,
        limit: int | None = None,
        offset: int = 0,
        sort: str = "invocations",
        search: str = "",
    ) -> dict[Any, Usage]:
        """Return totals by task, queue or group, the highest `sort` first. Pruning keeps them.

        With a tuple as `by`, the keys are tuples. `group` is a name or a pattern. An attempt counts
        if it ended from `since` and before `until`. `sort` is a field, or a meter as in
        "cost.cents". `search` keeps the keys that contain it, ignoring case.
        """
        from headrace.usage.reports import END_OF_TIME, Selection, load_totals

        is_tuple = isinstance(by, tuple | list)
        dimensions = _parse_dimensions(by if is_tuple else (by,))
        pattern = "" if group is None else validate_name(group, "The group")
        max_count = None if limit is None else validate_integer(limit, "The limit", 1)
        selection = Selection(
            max_count,
            validate_integer(offset, "The offset"),
            _validate_sort(sort),
            parse_search_text(search),
        )

        def read_totals(tx: Transaction) -> dict[tuple[str, ...], Usage]:
            start = _parse_time(tx, since)
            end = END_OF_TIME if until is None else _parse_time(tx, until, "until")
            if until is not None and end < start:
                raise InvalidValue(f"until is before since, by {format_duration(start - end)}.")
            return load_totals(tx, dimensions, (start, end), pattern, selection)

        totals = self.client.run_read(read_totals)
        return totals if is_tuple else {name: total for (name,), total in totals.items()}

    def usage_series(
        self,
        since: datetime | Duration = "1h",
        step: Duration = "1m",
        *,
        queue: str | None = None,
        task: str | None = None,
        group: str | None = None,
    ) -> list[Point]:
        """Return usage over time, oldest first with no gaps. The last step is in progress."""
        from headrace.usage.reports import load_series

        if (step_seconds := parse_duration(step, "The step")) < 1 or step_seconds % 1:
            raise InvalidValue(f"step must be a whole number of seconds, not {format_value(step)}.")
        for parameter, name in {"queue": queue, "task": task, "group": group}.items():
            if name is not None:
                validate_name(name, f"The {parameter}")
        series_key = ("group" if group else "task", queue or "", group or task or "", task or "")

        def read_series(tx: Transaction) -> list[Point]:
            start = _parse_time(tx, since)
            if (count := (tx.now - start) / step_seconds) > MAX_POINTS:
                raise InvalidValue(
                    f"since={since!r} with step={step!r} produces {count:,.0f} points; "
                    f"the maximum is {MAX_POINTS:,}. Increase step."
                )
            return load_series(tx, start, int(step_seconds), series_key)

        return self.client.run_read(read_series)

    def task_history(self) -> list[TaskHistory]:
        """Return the time and memory of each task's recent jobs, which admission uses."""
        from headrace.engine.repositories import task_history
        from headrace.policy.resources.history import TaskHistory, estimate_high

        histories = self.client.run_read(task_history.load_all_histories)
        return [
            TaskHistory(
                name,
                len(history.wall),
                history.high_duration,
                estimate_high(history.cpu),
                history.high_peak,
            )
            for key, history in histories.items()
            for kind, _, name in [key.partition(":")]
            if kind != "run"
        ]

    aoverview = make_async(overview)
    ademand = make_async(demand)
    atask_history = make_async(task_history)
    ausage: Callable[..., Coroutine[Any, Any, dict[Any, Usage]]] = make_async(usage)
    ausage_series = make_async(usage_series)


def _parse_dimensions(names: Iterable[Any]) -> list[UsageDimension]:
    dimensions = list(names)
    for name in dimensions or [()]:
        if name not in USAGE_DIMENSIONS:
            raise InvalidValue(f'by must be "task", "queue" or "group", not {format_value(name)}.')
        if dimensions.count(name) > 1:
            raise InvalidValue(f'by has "{name}" twice.')
    return dimensions


def _validate_sort(sort: str) -> str:
    if validate_name(sort, "The sort key") in SORT_FIELDS or sort.startswith(COST_PREFIX):
        return sort
    raise InvalidValue(
        f'sort must be {", ".join(SORT_FIELDS)}, or a meter as in "cost.cents", '
        f"not {format_value(sort)}."
    )


def _parse_time(tx: Transaction, time: Time | None, label: str = "since") -> float:
    if time is None:
        return 0
    if isinstance(time, datetime):
        return max(0, to_timestamp(time, label))
    return max(0, tx.now - parse_duration(time, label))
