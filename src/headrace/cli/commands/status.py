"""`headrace status`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict

from headrace import App, DatabaseUnavailable, Overview, State
from headrace.app.records import PoolStatus, QueueOverview, SupervisorStatus, Wait
from headrace.cli.formatting.limits import make_limits_table
from headrace.cli.formatting.terminal import (
    STATE_STYLES,
    format_bounded_count,
    format_json,
    make_cell,
    make_table,
    open_live_display,
    print_json,
    print_renderables,
    truncate_text,
)
from headrace.cli.options import DURATION, json_option, pass_app
from headrace.domain.limit_key import format_limit_key
from headrace.domain.units import format_duration, format_size
from headrace.domain.validation import escape_unprintable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table


@click.command()
@click.option("--watch", "-w", is_flag=True, help="Keep it live until Ctrl-C.")
@click.option("--every", type=DURATION, default="1s", help="The refresh interval. Default: 1s.")
@json_option
@pass_app()
def status(app: App, watch: bool, every: float, as_json: bool) -> None:
    """Show each limit's use, what jobs wait for, and the supervisors.

    With --watch and --json, it prints a line of JSON for each refresh.
    """
    if watch:
        with suppress(KeyboardInterrupt):
            _print_updates(_poll_overview(app, max(every, 0.1)), as_json)
    elif as_json:
        print_json(app.overview())
    else:
        print_renderables(*_render_overview(app.overview()))


def _poll_overview(app: App, interval: float) -> Iterator[Overview | DatabaseUnavailable]:
    """Yield an overview every `interval` seconds, or the error during an outage.

    A failure of the first query is raised, because the URL may be wrong.
    """
    yield app.overview()
    while True:
        time.sleep(interval)
        try:
            yield app.overview()
        except DatabaseUnavailable as error:
            yield error


def _print_updates(results: Iterator[Overview | DatabaseUnavailable], as_json: bool) -> None:
    if as_json:
        for result in results:
            succeeded = isinstance(result, Overview)
            click.echo(
                format_json(result) if succeeded else escape_unprintable(str(result)),
                err=not succeeded,
            )
        return
    with open_live_display() as draw:
        for result in results:
            draw(
                *_render_overview(result)
                if isinstance(result, Overview)
                else [make_cell(result, "red")]
            )


def _render_overview(overview: Overview) -> Iterator[RenderableType]:
    yield make_cell(overview.database, "bold") + make_cell("  ") + make_cell(overview.at, "dim")
    queues = [queue for queue in overview.queues if queue.paused or any(queue.counts.values())]
    yield _make_queues_table(queues) if queues else make_cell("There are no jobs.")
    if wait := overview.bottleneck:
        cause = f"the {format_limit_key(wait.limit)}" if wait.limit else "a lack of workers"
        yield make_cell(f"The bottleneck is {cause}.", "yellow")
    if overview.limits:
        yield make_limits_table(overview.limits)
    if overview.unlisted:
        yield make_cell(
            "Other limits hold work back too. Find them with `headrace limit --search`."
        )
    if overview.waits:
        yield _make_waits_table(overview.waits)
    for name, rows in overview.sections.items():
        if rows:
            yield _make_section_table(name, rows)
    if overview.supervisors:
        yield _make_supervisors_table(overview.supervisors)
    else:
        yield make_cell(
            "No supervisor is running. Start one with `headrace work MODULE:APP`.", "yellow"
        )


def _make_queues_table(queues: Sequence[QueueOverview]) -> Table:
    rows = [
        [
            queue.name,
            *[
                make_cell(count, STATE_STYLES[state] if count else "dim")
                for state, count in queue.counts.items()
            ],
            _format_field("oldest_age", queue.oldest_age),
            make_cell("paused" * queue.paused, "magenta"),
        ]
        for queue in queues
    ]
    return make_table(["queue", *[f">{state}" for state in State], ">oldest", ""], rows)


def _make_waits_table(waits: Sequence[Wait]) -> Table:
    rows = [
        [format_bounded_count(wait.jobs, wait.more), wait.queue, wait.task, wait.why]
        for wait in waits
    ]
    return make_table([">waiting", "queue", "task", "why"], rows)


def _make_supervisors_table(supervisors: Sequence[SupervisorStatus]) -> Table:
    rows = []
    for supervisor in supervisors:
        pool = PoolStatus.from_details(supervisor.details)
        memory = pool.memory
        rows.append(
            [
                f"{supervisor.host}:{supervisor.pid}",
                make_cell(
                    supervisor.state,
                    {"live": "green", "lost": "red"}.get(supervisor.state, "yellow"),
                ),
                truncate_text(", ".join(supervisor.queues), 60),
                supervisor.running,
                f"{len(pool.workers)} of {pool.max_workers}",
                memory
                and f"{format_size(memory.used)} of {format_size(memory.limit)} ({memory.source})",
                pool.reason,
            ]
        )
    return make_table(
        ["supervisor", "state", "queues", ">running", ">workers", "memory", "pool"], rows
    )


def _make_section_table(name: str, structs: Sequence[Any]) -> Table:
    """Tabulate a feature's records, with `name` as the header of the first column."""
    rows = [asdict(struct) for struct in structs]
    first, *keys = rows[0]
    headers = [">" * (type(rows[0][key]) in (int, float)) + key.replace("_", " ") for key in keys]
    return make_table(
        [name, *headers],
        ([_format_field(key, row[key]) for key in (first, *keys)] for row in rows),
    )


def _format_field(key: str, value: object) -> object:
    """Format `value` by its type and by the unit suffix of `key`."""
    if isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, int | float) and key.endswith(("_age", "_seconds")):
        return format_duration(value)
    return format_size(value) if isinstance(value, int) and key.endswith("_bytes") else value
