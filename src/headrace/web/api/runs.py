"""Runs of workflows, pipelines and state machines."""

from typing import Annotated, Any, Literal, TypedDict, Unpack

from msgspec import Meta, Struct
from msgspec.structs import asdict

from headrace import App, Call, RunStatus, RunTree
from headrace.app import run_operations
from headrace.app.operator_text import parse_tags
from headrace.domain.records import State
from headrace.web.api.common import Count, PageSize
from headrace.web.endpoint import LARGE_BODY_BYTES, Endpoints
from headrace.web.events import EventStream

type Tag = Annotated[str, Meta(examples=["tenant=acme"])]

endpoints = Endpoints()


class Budgets(TypedDict, total=False):
    max_transitions: int | None
    max_for_each_items: int | None
    max_state_bytes: int | str | None
    max_cost_units: int | dict[str, int] | Literal["none"] | None
    max_started_workflows: int | None


class RunOutcome(RunStatus, frozen=True, kw_only=True):
    warning: str | None  # Why the action may not have the expected effect.


class RunDetail(Struct):
    tree: RunTree
    why: str


@endpoints.get("/api/runs")
def list_runs(
    app: App,
    workflow: str | None = None,
    state: State | None = None,
    tag: tuple[Tag, ...] = (),
    parent_id: str | None = None,
    limit: PageSize = 100,
    after: str | None = None,
) -> list[RunStatus]:
    """List runs, newest first.

    For the next page, give the last id as `after`.
    """
    return app.runs(
        workflow=workflow,
        state=state,
        tags=parse_tags(tag),
        parent_id=parent_id,
        limit=limit,
        after=after,
    )


@endpoints.get("/api/run/{id}")
def get_run(app: App, id: str) -> RunDetail:
    """Show a run with its latest calls and its first descendants, and why it waits."""
    run = app.run(id)
    return RunDetail(run.tree(), run.why())


@endpoints.get("/api/run/{id}/events")
def stream_run_events(app: App, id: str) -> EventStream:
    """Stream a run's and its steps' events until it ends, after the one in `Last-Event-ID`."""
    return EventStream(app.run(id))


@endpoints.get("/api/run/{id}/history")
def get_history(app: App, id: str, limit: PageSize = 100, after: int = 0) -> list[Call]:
    """List a run's calls in order.

    For the next page, give the last `number` as `after`.
    """
    return app.run(id).history(limit=limit, after=after)


@endpoints.post("/api/run/{id}/signal", LARGE_BODY_BYTES)
def signal(
    app: App,
    id: str,
    name: str,
    value: Any = True,
    event_id: str | None = None,
    call: int | None = None,
) -> RunOutcome:
    """Send a signal to a workflow, or an event to a machine.

    A repeated `event_id` is ignored. With `call`, it answers only the wait with that number, or a
    machine whose latest call has that number. An event that the machine rejects is a 409.
    """
    warning = run_operations.send_signal(app, id, name, value, event_id, call)
    return RunOutcome(**asdict(app.run(id).status()), warning=warning)


@endpoints.post("/api/run/{id}/retry")
def retry_run(
    app: App, id: str, from_call: int | None = None, **budgets: Unpack[Budgets]
) -> RunOutcome:
    """Go on with a failed or cancelled run, under these budgets where any are given.

    The call with the number `from_call`, and all later ones, are made again.
    A `max_cost_units` of "none" removes that budget. A budget that is still too low is a 409.
    """
    run, overrides = app.run(id), run_operations.parse_budgets(budgets)
    warning = run_operations.check_retry_budgets(app, id, overrides)
    run.retry(from_call=from_call, **overrides)
    return RunOutcome(**asdict(run.status()), warning=warning)


@endpoints.post("/api/run/{id}/cancel")
def cancel_run(app: App, id: str) -> Count:
    """Cancel a run with its steps and descendants.

    The count is 0 if it had already finished.
    """
    return Count(int(app.run(id).cancel()))


@endpoints.post("/api/run/{id}/delete")
def delete_run(app: App, id: str) -> Count:
    """Cancel a run, and delete it with its jobs and descendants."""
    app.run(id).delete()
    return Count(1)
