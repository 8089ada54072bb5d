"""Tables and JSON for the terminal, with markup and control characters in user text escaped."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

import click
import msgspec

from headrace.domain.validation import escape_unprintable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

    from headrace import JobStatus, RunStatus

MAX_VALUE_LENGTH = 2_000  # Characters. `--json` does not truncate.

STATE_STYLES = {
    "waiting": "yellow",
    "running": "cyan",
    "succeeded": "green",
    "failed": "red",
    "refused": "red",
    "cancelled": "dim",
}

# JSON leaves these characters unescaped, and a terminal may interpret them.
_TERMINAL_CONTROLS = re.compile(r"[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def print_line(line: str) -> None:
    click.echo(escape_unprintable(line))


def print_warning(warning: str | None) -> None:
    if warning:
        click.echo(escape_unprintable(f"Warning: {warning}"), err=True)


def format_json(value: object, indent: int = -1) -> str:
    """Encode terminal-safe JSON. `indent` is -1 for compact, 0 for one line, or a width."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
    return _TERMINAL_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_json(value: object) -> None:
    """Print Structs, dataclasses, datetimes and plain data as JSON."""
    click.echo(format_json(value, indent=2).encode())


def format_bounded_count(count: int, is_lower_bound: bool) -> str:
    """Format as "10,000", or as "10,000+" if `is_lower_bound`."""
    return f"{count:,}{'+' * is_lower_bound}"


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def format_json_preview(value: object, max_length: int = MAX_VALUE_LENGTH) -> str:
    """Format `value` as one line of JSON, truncated to `max_length` characters."""
    return truncate_text(format_json(value, indent=0), max_length)


def make_bar(fraction: float, width: int = 12) -> Text:
    """Draw a utilization bar. Any `fraction` above 0 fills at least one character."""
    filled = min(max(round(fraction * width), fraction > 0), width)
    text = make_cell(
        "━" * filled, "red" if fraction >= 1 else "yellow" if fraction >= 0.8 else "green"
    )
    return text + make_cell("·" * (width - filled), "dim")


def make_cell(value: object, style: str = "", *, keep: str = "") -> Text:
    """Format `value` as literal text, escaping control characters other than those in `keep`."""
    from rich.text import Text

    match value:
        case Text():
            return value
        case None:
            text = ""
        case datetime():
            text = f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
        case int() if not isinstance(value, bool):
            text = f"{value:,}"
        case _:
            text = str(value)
    return Text(escape_unprintable(text, keep), style)


def make_state_cell(state: str) -> Text:
    return make_cell(state, STATE_STYLES.get(state, ""))


def make_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a table without its empty columns. A header that starts with ">" is right-aligned."""
    from rich.table import Table

    cells = [dict(enumerate(map(make_cell, row))) for row in rows]
    visible_columns = [
        index for index in range(len(headers)) if not cells or any(row.get(index) for row in cells)
    ]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index in visible_columns:
        table.add_column(
            make_cell(headers[index].removeprefix(">").upper()),
            justify="right" if headers[index].startswith(">") else "left",
            overflow="fold",
        )
    for row in cells:
        table.add_row(*map(row.get, visible_columns))
    return table


def make_field_table(values: Mapping[str, object]) -> Table:
    """Build a table of labels and values, omitting the values that are None."""
    from rich.table import Table

    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in values.items():
        if value is not None:
            table.add_row(make_cell(label, "bold"), make_cell(value))
    return table


def create_console() -> Console:
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 100_000  # In a pipe, a row stays on one line for `grep`.
    return console


def print_renderables(*parts: RenderableType) -> None:
    """Print tables and cells, with an empty line between them."""
    console = create_console()
    for index, part in enumerate(parts):
        with console.capture() as captured:
            console.print(part)
        lines = [line.rstrip() for line in captured.get().splitlines()]
        click.echo("\n".join(["", *lines] if index else lines), color=True)


def print_page(
    noun: str,
    page: Sequence[JobStatus | RunStatus],
    limit: int,
    as_json: bool,
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
) -> None:
    if as_json:
        print_json(page)
    elif not page:
        print_line(f"No {noun} matches.")
    else:
        print_renderables(make_table(headers, rows))
        if len(page) == limit:
            click.echo(f"For the next page, add --after {page[-1].id}", err=True)


@contextmanager
def open_live_display(*, transient: bool = False) -> Iterator[Callable[..., None]]:
    """Yield a function like `print_renderables` that overwrites its previous output.

    `transient` output is erased on exit, and is not written to a pipe.
    """
    from rich.console import Group
    from rich.live import Live

    console = create_console()
    if not console.is_terminal:
        yield (lambda *parts: None) if transient else (lambda *parts: print_renderables(*parts, ""))
        return
    with Live(console=console, auto_refresh=False, transient=transient) as view:
        yield lambda *parts: view.update(
            Group(*[item for part in parts for item in (part, "")]), refresh=True
        )
