"""The overview, the workers and usage."""

from typing import Literal

from msgspec.structs import replace

from headrace import App, NotFound
from headrace.app.records import PoolStatus, UsageDimension
from headrace.web import charts
from headrace.web.endpoint import Endpoints
from headrace.web.filters import list_meters
from headrace.web.render import PAGE_SIZE, View

endpoints = Endpoints()


@endpoints.get("/")
def show_overview(app: App, since: charts.Period = "15m") -> View:
    overview = app.overview()
    job_charts = charts.build_job_charts(app, since, overview.queues)
    shares = None
    if overview.bottleneck and overview.bottleneck.limit:
        try:
            shares = app.shares(overview.bottleneck.limit)
        except NotFound:  # The limit is undeclared, and its last job has just been removed.
            overview = replace(overview, bottleneck=None)
    return View(
        "overview.html",
        overview=overview,
        charts=job_charts,
        since=since,
        bottleneck_shares=shares,
    )


@endpoints.get("/workers")
def show_workers(app: App) -> View:
    pools = [
        (supervisor, PoolStatus.from_details(supervisor.details))
        for supervisor in app.overview().supervisors
    ]
    return View("workers.html", pools=pools, history=app.task_history())


@endpoints.get("/usage")
def show_usage(
    app: App,
    by: UsageDimension = "task",
    since: Literal["1h", "24h", "7d", "30d", "all"] = "24h",
    sort: str = "invocations",
    search: str = "",
    offset: int = 0,
) -> View:
    start, search = None if since == "all" else since, search.strip()
    totals = app.usage(by, start, limit=PAGE_SIZE + 1, offset=offset, sort=sort, search=search)
    # The totals by queue have the meters that no row of this page has.
    meters = list_meters([*totals.values(), *app.usage("queue", start).values()])
    query = {"by": by, "since": since, "sort": sort, "search": search, "offset": offset}
    return View("usage.html", usage=totals, meters=meters, **query)
