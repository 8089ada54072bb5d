"""The limit list and the limit page."""

from contextlib import suppress
from typing import Final, Literal
from uuid import uuid4

from headrace import App, RunStatus
from headrace.app.limits import MAX_SEARCH_RESULTS
from headrace.app.operator_text import format_overridden, format_paused, format_resumed
from headrace.domain.errors import InvalidValue, NotFound
from headrace.domain.limit_key import format_limit_key, make_group_key, split_limit_key
from headrace.domain.records import JobStatus
from headrace.web import charts
from headrace.web.api.common import PageSize
from headrace.web.endpoint import Endpoints
from headrace.web.filters import format_cost, parse_setting_field
from headrace.web.render import PAGE_SIZE, View, make_toast

type Setting = Literal["concurrency_limit", "cost_budget", "rate", "cost_rate", "quota"]

SETTINGS: Final = {
    "concurrency_limit": ("Jobs running at once", "8"),
    "cost_budget": ("Their costs, added up", "30"),
    "rate": ("Starts in any window", "500/min"),
    "cost_rate": ("Cost started in any window", "90000/min"),
    "quota": ("Cost in a calendar period", "5000/month"),
}

MAX_LISTED_JOBS: Final = 10

endpoints = Endpoints()


@endpoints.get("/limits")
def list_limits(app: App, search: str = "", count: PageSize = PAGE_SIZE) -> View:
    """Show the `count` busiest. A row would move between pages as the load changes."""
    search = search.strip()
    limits = app.search_limits(search, min(count + 1, MAX_SEARCH_RESULTS))
    unused = None
    if search and not limits:
        with suppress(InvalidValue, NotFound):
            unused = app.limits(make_group_key(search.removeprefix("group:")))
    return View("limits.html", limits=limits, search=search, count=count, unused=unused)


@endpoints.get("/limit")
def show_limit(
    app: App, name: str, since: charts.SpendPeriod = "24h", task: str | None = None
) -> View:
    shares = app.shares(name)
    status = shares.limit
    view = View(
        "limit.html",
        limit=status,
        shares=shares,
        holders=_load_statuses(app, status.holders),
        waiters=_load_statuses(app, status.waiters),
        adaptive_chart=charts.build_adaptive_chart(status),
        tenant=None,
        SETTINGS=SETTINGS,
    )
    kind, group = split_limit_key(name)
    if kind == "group" and not status.is_pattern:
        # The group is in the key because a literal `*` in its name would match others too.
        totals = app.usage(("group", "task"), since, group=group)
        view.values |= {
            "tenant": app.get_tenant(name),
            "spend": {key[1]: usage for key, usage in totals.items() if key[0] == group},
            "charts": charts.build_spend_charts(app, group, task, since),
            "since": since,
            "task": task,
            "idempotency_key": uuid4().hex,
            "SPEND_PERIODS": list(charts.SPEND_STEP_SECONDS),
        }
    return view


@endpoints.post("/limit/plan")
def change_plan(app: App, name: str, plan: str | None = None) -> View:
    app.set_plan(name, plan)
    current = app.limits(name).plan  # Without its own, it has that of its pattern.
    outcome = f'is on the plan "{current}"' if current else "has no plan"
    return make_toast(f"The {format_limit_key(name)} {outcome}.")


@endpoints.post("/limit/credit")
def add_credit(app: App, name: str, meter: str, amount: int, idempotency_key: str) -> View:
    credit = f"{format_cost({meter: amount})} of credit to the {format_limit_key(name)}"
    # The form keeps its key until it sees a success, and the operator may edit it meanwhile.
    key = f"{idempotency_key}:{amount}:{meter}"
    if app.add_credit(name, {meter: amount}, idempotency_key=key):
        return make_toast(f"Added {credit}.")
    return make_toast(f"This form had already added {credit}. Nothing more was added.", "warn")


@endpoints.post("/limit/set")
def override_limit(app: App, name: str, setting: Setting, value: str | None = None) -> View:
    app.set_limit(name, **{setting: value and parse_setting_field(value)})
    return make_toast(format_overridden(name, setting, value and value.strip()))


@endpoints.post("/limit/pause")
def pause_limit(app: App, name: str) -> View:
    app.pause(name)
    return make_toast(f"{format_paused(name)} Running jobs continue.")


@endpoints.post("/limit/resume")
def resume_limit(app: App, name: str) -> View:
    app.resume(name)
    paused = app.limits(name).paused
    return make_toast(format_resumed(name, paused), "warn" if paused else "good")


def _load_statuses(app: App, ids: list[str]) -> list[JobStatus | RunStatus]:
    """Return the first jobs and runs of `ids`. Skip batches, and what was just deleted."""
    statuses: list[JobStatus | RunStatus] = []
    for id in ids[:MAX_LISTED_JOBS]:
        try:
            statuses.append(app.job(id).status())
        except NotFound:
            with suppress(NotFound):
                statuses.append(app.run(id).status())
    return statuses
