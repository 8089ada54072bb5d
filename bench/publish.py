"""Write a report's figures into the performance page, and draw its chart beside it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
import msgspec

from bench import ROOT, chart, formatting
from bench.comparisons import Comparison, build_comparisons
from bench.model import DATABASE_NAMES, Report

FIGURES = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- /figures -->)", re.DOTALL)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("source", type=FILE)
@click.option("--page", type=FILE, default=ROOT / "docs/explanation/performance.md")
def main(source: Path, page: Path) -> None:
    try:
        report = msgspec.json.decode(source.read_bytes(), type=Report)
    except msgspec.DecodeError as error:
        raise click.ClickException(f"{source} is not from `bench --json`: {error}") from None
    shared, chart_path = build_comparisons(report), page.with_suffix(".svg")
    sections = [
        f"## Beside the peers\n\n![Headrace beside its peers]({chart_path.name})",
        _format_comparisons(shared),
        "## Where a peer wins",
        _format_losses(shared),
        *_format_fleet(report),
        "## Hardware and versions",
        _format_table(["", ""], report.setup.items()),
    ]
    if report.failures:
        click.echo(f"These workloads failed, and have no figures: {', '.join(report.failures)}")
    if report.scale != 1:
        sections.insert(0, f"**The sizes in this run were scaled by {report.scale:g}.**")
    text, match_count = FIGURES.subn(
        lambda _: "\n" + "\n\n".join(sections) + "\n\n", page.read_text()
    )
    if not match_count:
        raise click.ClickException(f"{page} has no <!-- figures --> and <!-- /figures --> lines.")
    page.write_text(text)
    chart_path.write_text(chart.draw_chart(shared))


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _format_comparisons(shared: list[Comparison]) -> str:
    return _format_table(
        ["Workload", *DATABASE_NAMES.values()],
        [
            [
                f"{item.title} ({item.label})",
                *(_format_cell(item, db) for db in DATABASE_NAMES.values()),
            ]
            for item in shared
        ],
    )


def _format_cell(comparison: Comparison, database: str) -> str:
    return "<br>".join(
        f"{entry.system}: {formatting.format_number(entry.value)}"
        for entry in comparison.entries
        if entry.database == database
    )


def _format_losses(shared: list[Comparison]) -> str:
    rows = [
        [
            f"{item.title} ({item.label})",
            *(f"{e}: {formatting.format_number(e.value)}" for e in pair),
        ]
        for item in shared
        if (pair := item.find_largest_loss())
    ]
    return (
        _format_table(["Workload", "Peer with the largest lead", "Headrace"], rows)
        if rows
        else "In none of the above."
    )


def _format_fleet(report: Report) -> list[str]:
    rows = [
        [
            *name.split("/")[1].rsplit("-", 1),
            *(formatting.format_number(figures[label]) for label in ("limit used %", "idle CPU %")),
        ]
        for name, figures in report.results.items()
        if name.startswith("fleet/")
    ]
    header = ["Work", "Supervisors", "Limit used, %", "Idle CPU, %"]
    return ["## A fleet on one PostgreSQL", _format_table(header, rows)] if rows else []


if __name__ == "__main__":
    main()
