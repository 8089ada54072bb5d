"""Formats runs with their budgets and call trees."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from headrace import Call, Run, RunFailed, RunStatus, RunTree, State
from headrace.app.operator_text import iter_budget_rows, pluralize
from headrace.cli.formatting.terminal import (
    format_json_preview,
    make_bar,
    make_cell,
    make_field_table,
    make_state_cell,
    print_json,
    print_renderables,
    truncate_text,
)
from headrace.domain.errors import HeadraceError
from headrace.domain.units import format_duration, format_size

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table
    from rich.text import Text
    from rich.tree import Tree


def format_run_cost(status: RunStatus) -> str:
    """Format as "36 of 40" or "1,200 of 5,000 tokens"."""
    costs = [row for row in iter_budget_rows(status.budget) if row[0] == "max_cost_units"]
    return ", ".join(_format_budget_usage(*row) for row in costs)


def print_run(run: Run[Any], as_json: bool) -> None:
    tree = run.tree()
    status = tree.status
    has_scopes = status.held_groups or status.pending_cleanups
    why = run.why() if status.finished_at is None or has_scopes else None
    if as_json:
        tree_fields = {name: value for name, value in asdict(tree).items() if name != "status"}
        print_json(asdict(status) | {"why": why} | tree_fields)
        return
    summary = {
        "run": status.id,
        "workflow": status.workflow,
        "state": make_state_cell(status.state),
        "current": status.current,
        "why": why,
        "parent": status.parent_id,
        "tags": ", ".join(f"{name}={value}" for name, value in status.tags.items()) or None,
        "generation": status.generation or None,
        "unread signals": status.unread_signals or None,
        "step groups": ", ".join(status.step_groups) or None,
        "holds": ", ".join(status.held_groups) or None,
        "cleanups": f"{status.pending_cleanups:,} pending" if status.pending_cleanups else None,
        "created": status.created_at,
        "timeout at": status.timeout_at,
        "finished": status.finished_at,
        "input": format_json_preview(tree.input),
        "data": None if status.data is None else format_json_preview(status.data),
        "metadata": format_json_preview(status.metadata) if status.metadata else None,
        "result": format_json_preview(tree.result) if status.state is State.SUCCEEDED else None,
    }
    parts: list[RenderableType] = [
        make_field_table(summary),
        _make_budget_table(status.budget),
        _make_tree(tree),
    ]
    if status.state is State.FAILED:
        parts.append(
            make_cell("Error\n", "bold red", keep="\n") + make_cell(_get_error_text(run), keep="\n")
        )
    print_renderables(*parts)


def _get_error_text(run: Run[Any]) -> str:
    try:
        run.result(timeout=0)
    except RunFailed as error:
        return error.traceback.rstrip() or str(error)
    except (HeadraceError, TimeoutError) as error:  # Such as a refusal, or a concurrent retry.
        return str(error)
    return ""


def _format_budget_usage(name: str, meter: str, used: int, limit: int | None) -> str:
    format_amount = format_size if name == "max_state_bytes" else "{:,}".format
    limit_text = "" if limit is None else f" of {format_amount(limit)}"
    return f"{format_amount(used)}{limit_text} {meter}".rstrip()


def _make_budget_table(budget: Mapping[str, Any]) -> Table:
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    for name, meter, used, limit in iter_budget_rows(budget):
        fraction = used / limit if limit else float(used > 0)
        fill = make_cell("no limit", "dim") if limit is None else make_bar(fraction, 20)
        grid.add_row(
            make_cell(name, "bold"), fill, make_cell(_format_budget_usage(name, meter, used, limit))
        )
    return grid


def _make_tree(tree: RunTree) -> Tree:
    from rich.tree import Tree

    status = tree.status
    label = make_cell(f"{status.workflow} ", "bold") + make_cell(f"(run {status.id}) ")
    root = Tree(
        label + make_state_cell(status.state) + make_cell(f", cost {format_run_cost(status)}"),
        guide_style="dim",
    )
    children = dict(tree.children)
    if tree.omitted:
        root.add(make_cell(pluralize(tree.omitted, "earlier call"), "dim"))
    for call in tree.calls:
        branch = root.add(_format_call(call, status.state in ("failed", "cancelled")))
        branch.children += [_make_tree(children.pop(id)) for id in call.job_ids if id in children]
    # The remaining children were dispatched by a step, or started by an omitted call.
    root.children += map(_make_tree, children.values())
    return root


def _format_call(call: Call, is_retryable: bool) -> Text:
    """If the run `is_retryable`, show the number that `--from-call` takes."""
    ids, targets_runs = call.job_ids, call.kind in ("call", "start", "start_workflows", "join")
    noun = "run" if targets_runs else "job"
    targets = f"{noun} {ids[0]}" if len(ids) == 1 else f"{len(ids):,} {noun}s"
    text = make_cell(
        " ".join(filter(None, [call.kind, call.name, f"({targets})" if ids else ""])) + " "
    )
    if call.kind == "transition":
        return text + make_cell(f"from {call.value['source']} to {call.value['target']}")
    if call.kind in ("event", "deferred", "rejected", "retry"):
        return text + make_cell(call.error or "", "red")
    if is_retryable or call.kind in ("cleanup", "compensation") or call.state == "forgotten":
        text += make_cell(f"(call {call.number}) ", "dim")
    text += make_state_cell(call.state)
    if call.finished_at and call.finished_at > call.started_at:
        text += make_cell(
            f" in {format_duration((call.finished_at - call.started_at).total_seconds())}"
        )
    if call.item_counts and call.item_counts.keys() != {"succeeded"}:
        counts = ", ".join(f"{count:,} {state}" for state, count in call.item_counts.items())
        text += make_cell(f" ({counts})")
    detail = truncate_text(call.error or "", 70)
    if not detail and call.value is not None and not targets_runs:
        detail = format_json_preview(call.value, 50)
    return text + make_cell(f"  {detail}", "dim")
