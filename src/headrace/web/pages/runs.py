"""The list of runs, and one run with its timeline and budgets."""

from collections.abc import Iterator
from datetime import UTC, datetime
from hashlib import sha256
from typing import Annotated, Any, Final, NamedTuple, TypedDict, Unpack

from msgspec import Meta

from headrace import App, Call, RunStatus, RunTree
from headrace.app import run_operations
from headrace.app.operator_text import iter_budget_rows, parse_json, parse_tags
from headrace.app.records import Glance
from headrace.domain.errors import InvalidValue
from headrace.domain.records import State
from headrace.web.api import runs as api
from headrace.web.endpoint import Endpoints
from headrace.web.filters import parse_setting_field
from headrace.web.pages.lists import build_list_view
from headrace.web.pages.run_events import build_event_blocks
from headrace.web.render import PAGE_SIZE, View, make_toast

type Wait = Annotated[str, Meta(pattern="^[0-9]{1,18}:")]  # A call number and a signal name.

MAX_LISTED_FAILURES: Final = 10

endpoints = Endpoints()


class Budgets(TypedDict, total=False):
    max_transitions: str | None
    max_for_each_items: str | None
    max_state_bytes: str | None
    max_cost_units: str | None
    max_started_workflows: str | None


class TimelineRow(NamedTuple):
    """A run, or one of its calls if `call` is set."""

    depth: int
    node: RunTree
    call: Call | None
    start: datetime
    end: datetime


@endpoints.get("/runs")
def list_runs(
    app: App,
    workflow: str | None = None,
    state: State | None = None,
    tag: str | None = None,
    parent_id: str | None = None,
    after: str | None = None,
    thorough: bool = False,
) -> View:
    def load_page(filters: dict[str, Any]) -> Glance[RunStatus]:
        return app.glance_runs(
            workflow=filters["workflow"],
            state=state,
            tags=parse_tags([filters["tag"]] if filters["tag"] else []),
            parent_id=filters["parent_id"],
            limit=PAGE_SIZE + 1,
            after=after,
            thorough=thorough,
        )

    filters = {"workflow": workflow, "state": state, "tag": tag, "parent_id": parent_id}
    return build_list_view("runs.html", load_page, filters, after=after, thorough=thorough)


@endpoints.get("/runs/{id}")
def show_run(app: App, id: str, after: int | None = None) -> View:
    """Show the latest calls of a run, or those after the call number `after`."""
    detail = api.get_run(app, id)
    tree = detail.tree
    if after is not None:
        tree.calls, tree.omitted = api.get_history(app, id, PAGE_SIZE, after), after
    rows = list(_iter_timeline_rows(tree, 0, datetime.now(UTC)))
    budgets = list(iter_budget_rows(tree.status.budget))
    details = run_operations.get_run_details(app, id)
    events = run_operations.list_latest_events(app, id)
    return View(
        "run.html",
        can_retry=tree.status.state in (State.FAILED, State.CANCELLED) or bool(details.refusals),
        details=details,
        failed_jobs=app.glance(run_id=id, state=State.FAILED, limit=MAX_LISTED_FAILURES).found,
        failed_runs=app.runs(parent_id=id, state=State.FAILED, limit=MAX_LISTED_FAILURES),
        event_blocks=build_event_blocks(events),
        has_earlier_events=bool(events) and events[0].id > 1,
        tree=tree,
        why=detail.why,
        rows=rows,
        budgets=budgets,
        after=after,
    )


@endpoints.post("/runs/{id}/signal")
def signal_run(
    app: App,
    id: str,
    name: str,
    last_call: int,
    value: str | None = None,
    unread_count: int = 0,
    waits: tuple[Wait, ...] = (),
) -> View:
    """Send `value` to the run as the page showed it, which the other parameters describe."""
    status = app.run(id).status()
    is_machine, event_id = status.current is not None, None
    if name not in status.signals:
        name = name.strip()
    if value is None and not is_machine:
        raise InvalidValue('Type the value as JSON, such as true, false or "text".')
    numbers = {label: int(number) for number, label in (wait.split(":", 1) for wait in waits)}
    if (call := last_call if is_machine else numbers.get(name)) is None:
        # No wait identifies an early signal, so a repeat from the same page is a duplicate.
        digest = sha256(f"{name}:{value}".encode()).hexdigest()[:32]
        event_id = f"dashboard:{last_call}:{unread_count}:{digest}"
    warning = run_operations.send_signal(app, id, name, parse_json(value or "{}"), event_id, call)
    return _make_outcome_toast(f'Sent "{name}" to run {id}.', warning)


@endpoints.post("/runs/{id}/retry")
def retry_run(app: App, id: str, **budgets: Unpack[Budgets]) -> View:
    overrides: dict[str, Any] = {
        name: text and parse_setting_field(str(text)) for name, text in budgets.items()
    }
    warning = api.retry_run(app, id, **overrides).warning
    return _make_outcome_toast(f"Run {id} resumes from where it stopped.", warning)


@endpoints.post("/runs/{id}/cancel")
def cancel_run(app: App, id: str) -> View:
    if app.run(id).cancel():
        return make_toast(f"Cancelled run {id}.")
    return make_toast(f"Run {id} had already finished.", "warn")


def _make_outcome_toast(message: str, warning: str | None) -> View:
    return make_toast(f"{message} {warning}", "warn") if warning else make_toast(message)


def _iter_timeline_rows(node: RunTree, depth: int, now: datetime) -> Iterator[TimelineRow]:
    """Yield rows depth first. A child run follows the first call that refers to it."""
    yield TimelineRow(depth, node, None, node.status.created_at, node.status.finished_at or now)
    remaining_children = dict(node.children)
    for call in node.calls:
        yield TimelineRow(depth + 1, node, call, call.started_at, call.finished_at or now)
        for id in call.job_ids:
            if child := remaining_children.pop(id, None):
                yield from _iter_timeline_rows(child, depth + 2, now)
    for child in remaining_children.values():
        yield from _iter_timeline_rows(child, depth + 1, now)
