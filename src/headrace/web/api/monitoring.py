"""Overview, demand and usage endpoints."""

from headrace import App, Demand, Overview, TaskHistory, Usage
from headrace.app.records import Point, UsageDimension
from headrace.web.api.common import PageSize, Since, parse_since
from headrace.web.endpoint import Endpoints

endpoints = Endpoints()


@endpoints.get("/api/overview")
def get_overview(app: App) -> Overview:
    """Show the queues, the busy limits, what work waits for, and the supervisors."""
    return app.overview()


@endpoints.get("/api/demand")
def get_demand(app: App, queue: tuple[str, ...] = ()) -> Demand:
    """Count the running work, plus what the limits would admit now.

    Scale machines by `demand`: a backlog that a limit holds back adds nothing to it.
    """
    return app.demand(queue)


@endpoints.get("/api/usage")
def get_usage(
    app: App,
    by: UsageDimension = "task",
    since: Since | None = None,
    until: Since | None = None,
    group: str | None = None,
    limit: PageSize = 100,
    offset: int = 0,
    sort: str = "invocations",
    search: str = "",
) -> dict[str, Usage]:
    """Add up what each task, queue or group has used, the highest `sort` first.

    `group` selects the jobs of one group, or of a pattern such as `tenant:*`. `sort` is a
    field, or a meter as in `cost.cents`. `search` keeps the names that contain it.
    """
    start, end = since and parse_since(since), until and parse_since(until)
    return app.usage(
        by, start, until=end, group=group, limit=limit, offset=offset, sort=sort, search=search
    )


@endpoints.get("/api/usage/series")
def get_usage_series(
    app: App,
    since: Since = "1h",
    step: str = "1m",
    queue: str | None = None,
    task: str | None = None,
    group: str | None = None,
) -> list[Point]:
    """Show usage over time, oldest first."""
    return app.usage_series(parse_since(since), step, queue=queue, task=task, group=group)


@endpoints.get("/api/tasks")
def get_task_history(app: App) -> list[TaskHistory]:
    """Show the time and memory that each task's recent jobs needed."""
    return app.task_history()
