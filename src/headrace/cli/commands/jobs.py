"""`headrace jobs`, `show` and `why`."""

from typing import Any

import click
from msgspec.structs import asdict

from headrace import App, Job, State
from headrace.app.administration import get_job_or_run
from headrace.app.operator_text import format_setting_values
from headrace.cli.formatting.terminal import (
    format_json,
    format_json_preview,
    make_cell,
    make_field_table,
    make_state_cell,
    print_json,
    print_line,
    print_page,
    print_renderables,
    truncate_text,
)
from headrace.cli.options import (
    SINCE,
    combine_options,
    convert_usage_errors,
    json_option,
    page_options,
    pass_app,
    state_option,
)

filter_options = combine_options(
    state_option,
    click.option("--queue", metavar="NAME", help="Filter by queue."),
    click.option("--task", metavar="NAME", help="Filter by task."),
    click.option("--group", metavar="NAME", help="Filter by group, such as tenant:acme."),
    click.option("--run-id", metavar="ID", help="Filter by the run that created the job."),
    click.option("--error", metavar="TEXT", help="Search the last error, ignoring case."),
    click.option("--since", type=SINCE, help="Enqueued since then: 2h, or 2026-03-01T09:00Z."),
)


@click.command()
@filter_options
@page_options
@click.option("--oldest-first", is_flag=True, help="Start from the oldest, not the newest.")
@json_option
@pass_app()
def jobs(app: App, limit: int, oldest_first: bool, as_json: bool, **filters: Any) -> None:
    """List jobs, the newest first.

    \b
      headrace jobs --state failed --since 2h
      headrace jobs --group tenant:acme --json
    """
    with convert_usage_errors():
        page = app.jobs(limit=limit, newest_first=not oldest_first, **filters)
    headers = [">id", "state", "task", "queue", ">attempts", "enqueued", "error"]
    rows = (
        [
            job.id,
            make_state_cell(job.state),
            job.task,
            job.queue,
            f"{job.attempts}/{job.max_attempts}",
            job.enqueued_at,
            truncate_text(job.error or "", 60),
        ]
        for job in page
    )
    print_page("job", page, limit, as_json, headers, rows)


@click.command()
@click.argument("id")
@json_option
@pass_app()
def why(app: App, id: str, as_json: bool) -> None:
    """Say what a job or run waits for, with the numbers and the holders."""
    handle = get_job_or_run(app, id)
    if as_json:
        print_json({"id": handle.id, "state": handle.status().state, "why": handle.why()})
    else:
        print_line(handle.why())


@click.command()
@click.argument("id")
@click.option("--follow", is_flag=True, help="Print its events instead, until it ends.")
@json_option
@pass_app()
def show(app: App, id: str, follow: bool, as_json: bool) -> None:
    """Show a job or run, with its result, its errors or why it waits.

    For a run it also draws its budgets, and the tree of its steps and children.
    """
    handle = get_job_or_run(app, id)
    if follow:
        for event in handle.read_events():
            summary = f"{event.id} {event.type} job={event.job_id} {format_json(event.value, 0)}"
            click.echo((format_json(event) if as_json else summary).encode())
    elif isinstance(handle, Job):
        _print_job(handle, as_json)
    else:
        from headrace.cli.formatting.runs import print_run

        print_run(handle, as_json)


def _print_job(job: Job[Any], as_json: bool) -> None:
    status = job.status()
    why = job.why() if status.state in (State.WAITING, State.RUNNING) else None
    succeeded = status.state is State.SUCCEEDED
    result = job.result() if succeeded else None
    if as_json:
        print_json(asdict(status) | {"why": why, "result": result})
        return
    summary = {
        "job": status.id,
        "task": status.task,
        "state": make_state_cell(status.state),
        "why": why,
        "progress": status.progress and "{:,} of {:,}".format(*status.progress),
        "queue": status.queue,
        "groups": ", ".join(status.groups) or None,
        "cost": ", ".join(format_setting_values(status.cost)),
        "priority": status.priority or None,
        "run": status.run_id,
        "attempts": f"{status.attempts} of {status.max_attempts}",
        "interruptions": status.interruptions or None,
        "throttles": status.throttles or None,
        "last throttle": status.throttle_reason,
        "enqueued": status.enqueued_at,
        "due": status.due_at,
        "started": status.started_at,
        "finished": status.finished_at,
        "arguments": format_json_preview(status.args),
        "result": format_json_preview(result) if succeeded else None,
    }
    errors = [
        make_cell(f"Error {number}\n", "bold red", keep="\n")
        + make_cell(failure.traceback.rstrip() or str(failure), keep="\n")
        for number, failure in enumerate(status.errors, 1)
    ]
    print_renderables(make_field_table(summary), *errors)
