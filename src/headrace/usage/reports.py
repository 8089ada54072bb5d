"""Reads the usage time series, and adds what its inbox still holds."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Final, NamedTuple

from headrace.database.text_search import build_substring_filter
from headrace.database.transaction import Rows, Transaction
from headrace.domain.limit_key import is_pattern, make_limit_key, split_limit_key
from headrace.domain.records import JOBS
from headrace.domain.units import to_datetime
from headrace.engine.hooks import PastUsage
from headrace.policy.limits.manifest import match_patterns
from headrace.usage.records import COST_PREFIX, Point, Usage, UsageDimension
from headrace.usage.series import RETENTION_BY_SPAN, Increment, read_inbox

END_OF_TIME: Final = 2**40

_COLUMNS: Final = {"task": "task", "queue": "queue", "group": "name"}  # Also those of `Increment`.
_SUMS: Final = """
sum(invocations), sum(failures), sum(wall), sum(cpu), sum(wait), sum(amount), sum(estimated)
"""

SELECT_NTH_NEWEST: Final = """
SELECT latest FROM headrace_usage WHERE span = :span AND kind = 'group' AND at >= :since
ORDER BY at DESC LIMIT 1 OFFSET :row_count
"""

type UsageKey = tuple[str, ...]  # A value for each dimension.


class Selection(NamedTuple):
    """A page of the totals whose key contains `search`, in descending order of `sort`."""

    max_count: int | None = None
    offset: int = 0
    sort: str = "invocations"
    search: str = ""


class RowFilter:
    """Selects the rows of one `kind` whose last attempt ended from `since` and before `until`.

    So adjacent ranges share no row and omit none. `equals` gives values of columns, or "" for any.
    """

    def __init__(self, kind: str, since: float, until: float = END_OF_TIME, **equals: str) -> None:
        self._range = (kind, since, until)
        self._equals = {column: value for column, value in equals.items() if value}
        equal_sql = "".join(f" AND u.{column} = :{column}" for column in self._equals)
        # These omit `span`, so with a name they use its index, whatever the planner estimates.
        self.conditions = f"u.kind = :kind AND u.latest >= :since AND u.latest < :until {equal_sql}"
        hint = "INDEXED BY headrace_usage_by_name" if "name" in self._equals else ""
        self.sql = f"""
        FROM bulk(:r, span int, at int) CROSS JOIN headrace_usage u {hint}
        WHERE u.span = r.span AND u.at > r.at AND u.at <= :last_second AND {self.conditions}
        """
        self.params: dict[str, object] = {
            # A row that starts before `since` may end after it.
            "r": [(span, int(since) - span) for span in RETENTION_BY_SPAN],
            "kind": kind,
            "since": float(since),
            "until": float(until),
            "last_second": int(until),
            **self._equals,
        }

    def read_inbox(self, tx: Transaction) -> list[Increment]:
        return [
            increment
            for increment in read_inbox(tx, *self._range)
            if all(getattr(increment, column) == value for column, value in self._equals.items())
        ]


def load_totals(
    tx: Transaction,
    by: Sequence[UsageDimension],
    time_range: tuple[float, float],
    group: str,
    selection: Selection,
) -> dict[UsageKey, Usage]:
    """Return the totals in `selection`. A job counts fully in each of its groups.

    `group` is a name or a pattern, or "" for all jobs.
    """
    pattern = group if "*" in group else ""
    kind = "group" if group or "group" in by else "task"
    row_filter = RowFilter(kind, *time_range, name="" if pattern else group)
    # The databases' LIKE differ on case, so `pattern` is matched here, against a leading column.
    columns = ["name"] * bool(pattern) + [_COLUMNS[dimension] for dimension in by]
    entries = [
        (tuple([getattr(increment, column) for column in columns]), increment.usage)
        for increment in row_filter.read_inbox(tx)
    ]
    selected, sql, params = ", ".join(columns), row_filter.sql, row_filter.params
    max_count, offset, sort, search = selection
    end = None if max_count is None else offset + max_count
    if end is not None and len(columns) == 1:
        # The inbox only adds, so no key outside these two sets can be among the first.
        top = _select_top_names(tx, row_filter, selected, selection._replace(max_count=end))
        params["names"] = list({*top, *[key for key, _ in entries]})
        if selected == "name":  # It has an index.
            sql = f"""
            FROM bulk(:names, name text) CROSS JOIN headrace_usage u
            WHERE u.name = names.name AND {row_filter.conditions}
            """
            selected = "u.name"
        else:
            # `IS TRUE` has PostgreSQL hash the names. As a join, it would read them for each row.
            sql += f" AND (u.{selected} IN (SELECT name FROM bulk(:names, name text))) IS TRUE"
    rows = tx.fetch_rows(
        f"SELECT {selected}, meter, {_SUMS} {sql} GROUP BY {selected}, meter", **params
    )
    entries += [(row[: len(columns)], _make_usage(*row[len(columns) :])) for row in rows]
    usages: dict[UsageKey, Usage] = defaultdict(Usage)
    for key, usage in entries:
        if not pattern or match_patterns(key[0], (pattern,)):
            usages[key[-len(by) :]].add(usage)
    found = [item for item in usages.items() if search.lower() in "\n".join(item[0]).lower()]
    found.sort(key=lambda item: (-item[1].get_value(sort), item[0]))
    return dict(found[offset:end])


def _select_top_names(
    tx: Transaction, row_filter: RowFilter, column: str, selection: Selection
) -> Rows:
    params = row_filter.params | {"max_count": selection.max_count}
    sql, value = row_filter.sql, selection.sort.removesuffix("_seconds")
    if selection.sort.startswith(COST_PREFIX):
        params["meter"] = selection.sort.removeprefix(COST_PREFIX)
        value = "CASE WHEN meter = :meter THEN amount ELSE 0 END"
    if selection.search:
        condition, search_params = build_substring_filter(f"u.{column}", selection.search)
        sql, params = f"{sql} AND {condition}", params | search_params
    # Ties are in code point order, as in Python, so that pages neither overlap nor skip a name.
    name = f'u.{column} COLLATE "C"'
    return tx.fetch_rows(
        f"SELECT {name} {sql} GROUP BY 1 ORDER BY sum({value}) DESC, 1 LIMIT :max_count", **params
    )


def clamp_start_time(tx: Transaction, since: float, row_count: int) -> float:
    """Return `since`, or a later time after which groups have about `row_count` rows per span."""
    queries = [
        tx.submit_query(SELECT_NTH_NEWEST, span=span, since=int(since), row_count=row_count)
        for span in RETENTION_BY_SPAN
    ]
    return max([since, *[latest for fetch in queries for (latest,) in fetch()]])


def load_series(
    tx: Transaction, since: float, step: int, series_key: tuple[str, str, str, str]
) -> list[Point]:
    """Return a point per `step` seconds up to now, for a (kind, queue, name, task) or ""."""
    kind, queue, name, task = series_key
    first = int(since) // step
    points = {n: Point(at=to_datetime(n * step)) for n in range(first, int(tx.now) // step + 1)}
    row_filter = RowFilter(kind, first * step, queue=queue, name=name, task=task)
    sql = f"SELECT u.at / :step, meter, {_SUMS} {row_filter.sql} GROUP BY 1, 2"
    for n, *sums in tx.fetch_rows(sql, step=step, **row_filter.params):
        if n in points:
            points[n].add(_make_usage(*sums))
    for increment in row_filter.read_inbox(tx):
        if (n := int(increment.latest) // step) in points:
            points[n].add(increment.usage)
    if kind == "task":
        samples = RowFilter("sample", first * step, queue=queue, name=name)
        mean_sql = "sum(amount) / sum(invocations)"
        sql = f"SELECT u.at / :step, {mean_sql} {samples.sql} GROUP BY 1, queue, name"
        for n, mean in tx.fetch_rows(sql, step=step, **samples.params):
            if n in points:
                points[n].backlog += round(mean)
    return list(points.values())


def load_limit_usage(tx: Transaction, key: str, since: float, step: float) -> list[PastUsage]:
    """Return the usage of a queue or group, or of every group if `key` is a pattern."""
    kind, name = split_limit_key(key)
    column = "queue" if kind == "queue" else "name"
    equals = {column: "" if is_pattern(key) else name}
    row_filter = RowFilter("task" if kind == "queue" else kind, since, END_OF_TIME, **equals)
    sql = f"""
    SELECT u.{column}, meter, min(latest), max(latest), sum(invocations), sum(amount)
    {row_filter.sql} GROUP BY 1, 2, u.at / :step
    """
    rows = tx.fetch_rows(sql, step=max(int(step), 1), **row_filter.params)
    return [
        PastUsage(make_limit_key(kind, name), first, last, {JOBS: int(count), meter: int(amount)})
        for name, meter, first, last, count, amount in rows
    ]


def _make_usage(meter: str, invocations: int, failures: int, *sums: float) -> Usage:
    wall, cpu, wait, amount, estimated = sums
    cost = {meter: int(amount)} if meter else {}
    estimated_cost = {meter: int(estimated)} if estimated else {}
    return Usage(int(invocations), int(failures), wall, cpu, cost, wait, estimated_cost)
