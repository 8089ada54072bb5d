"""Measure Headrace beside its peers, and compare the figures with the project's targets.

A target whose baseline did not run is reported as not measured. The exit status is 1 if a workload
failed to run. A missed target is not an error.
"""

import importlib.metadata
import json
import math
import os
import platform
import sqlite3
import tempfile
import textwrap
import time
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import click
import msgspec
import psutil

from bench import ROOT, formatting, harness, runner
from bench.areas import AREAS
from bench.model import Report, Workload
from bench.servers import Servers
from support.programs import MissingProgram, find_program

GRAPHILE_MANIFEST = ROOT / "bench/systems/graphile/node_modules/graphile-worker/package.json"


@click.command(help=__doc__)
@click.option(
    "--only",
    multiple=True,
    metavar="PATTERN",
    help="Run the workloads whose name starts like this: drain, or 'drain/*/sqlite'. Repeatable.",
)
@click.option(
    "--scale",
    default=1.0,
    type=click.FloatRange(0, 2, min_open=True),
    help="Multiply the sizes. The targets are meant for 1.",
)
@click.option(
    "--json",
    "destination",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write every figure, with CPU times, to this file after each workload.",
)
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="AzureLLMInferenceTrace_conv.csv. Without it, providers/token-bucket measures nothing.",
)
@click.option("--wide", is_flag=True, help="Add the matrix of features at two sizes.")
@click.option("--rounds", type=click.IntRange(1), help="Take the median of this many rounds.")
@click.option("--timeout", default=180.0, show_default=True, help="Seconds allowed for a round.")
@click.option("--list", "only_list", is_flag=True, help="Name the workloads and exit.")
def main(
    only: tuple[str, ...],
    scale: float,
    destination: Path | None,
    trace: str | None,
    wide: bool,
    rounds: int | None,
    timeout: float,
    only_list: bool,
) -> None:
    if trace:
        os.environ["BENCH_TRACE"] = trace
    report = Report(_describe_environment(), scale, 0, {}, {}, {}, [])
    selected = _select_workloads(
        only or tuple(name for name in AREAS if wide or name != "wide"), report
    )
    if only_list:
        click.echo("\n".join(selected))
        return
    areas = dict.fromkeys(name.partition("/")[0] for name in selected)
    targets = [
        target
        for area in areas
        for target in runner.import_area(area).TARGETS
        if target.figure[0] in selected
    ]
    start = time.monotonic()
    with Servers() as servers:
        for name, workload in selected.items():
            started_at = time.monotonic()
            try:
                for _ in range(rounds or workload.rounds):
                    with servers.open_environment(
                        workload.database, workload.shared_database
                    ) as environment:
                        figures = runner.run_round(
                            name, environment, scale, timeout * workload.timeout_factor
                        )
                    report.rounds.setdefault(name, []).append(figures)
                report.results[name] = runner.compute_medians(report.rounds[name])
                summary_text = formatting.format_figures(report.results[name])
            except Exception as error:
                report.failures[name] = str(error)
                summary_text = f"FAILED\n{error}"
            click.echo(f"{name} ({math.ceil(time.monotonic() - started_at)} s)")
            click.echo(textwrap.indent(summary_text, "    "))
            report.seconds = time.monotonic() - start
            report.target_results = [target.evaluate_results(report.results) for target in targets]
            if destination:
                destination.write_bytes(msgspec.json.format(msgspec.json.encode(report), indent=1))
    click.echo(f"\n{formatting.format_summary(report)}")
    raise SystemExit(1 if report.failures else 0)


def _select_workloads(patterns: tuple[str, ...], report: Report) -> dict[str, Workload]:
    workloads: dict[str, Workload] = {}
    for area in AREAS:
        if any(fnmatch(area, pattern.partition("/")[0] + "*") for pattern in patterns):
            try:
                workloads |= runner.list_workloads(area)
            except Exception as error:
                report.failures[area] = repr(error)
                click.echo(f"{area} FAILED to load: {error!r}")
    matches = {p: [name for name in workloads if fnmatch(name, f"{p}*")] for p in patterns}
    for pattern, names in matches.items():
        if not names and not report.failures:
            raise click.UsageError(f'No workload matches "{pattern}". --list names them.')
    return {
        name: workload
        for name, workload in workloads.items()
        if any(name in m for m in matches.values())
    }


def _describe_environment() -> dict[str, str]:
    memory = psutil.virtual_memory().total / 2**30
    setup = {
        "Machine": f"{os.process_cpu_count()} {platform.machine()} cores, {memory:.0f} GiB, "
        f"{platform.system()}",
        "Disk": f"{_measure_fsync_microseconds():.0f} µs to write and sync 4 KiB",
        "Python": platform.python_version(),
        "SQLite": sqlite3.sqlite_version,
    }
    # What is missing fails the workloads that need it, and only those.
    for name, server in (("PostgreSQL", "postgres"), ("Redis", "redis-server")):
        with suppress(MissingProgram):
            setup[name] = (
                harness.run_command(find_program(server), "--version").split()[2].removeprefix("v=")
            )
    with suppress(OSError):
        setup["graphile-worker"] = json.loads(GRAPHILE_MANIFEST.read_text())["version"]
    for package in ("pgqueuer", "huey", "DBOS", "Dramatiq", "Celery"):
        with suppress(importlib.metadata.PackageNotFoundError):
            setup[package] = importlib.metadata.version(package)
    return setup


def _measure_fsync_microseconds() -> float:
    with tempfile.TemporaryFile() as file:

        def sync() -> None:
            os.pwrite(file.fileno(), bytes(4096), 0)
            os.fsync(file.fileno())

        return 1000 * harness.measure_median_ms(sync, times=50)


if __name__ == "__main__":
    main()
