"""`headrace demo`."""

import math
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from headrace.cli.demo import tasks, view
from headrace.cli.demo.extras import Extras
from headrace.cli.demo.processes import run_command
from headrace.cli.demo.provider import ProviderStats, run_provider
from headrace.cli.demo.traffic import Traffic
from headrace.cli.formatting.terminal import open_live_display, print_json, print_renderables
from headrace.cli.options import DURATION, json_option

DEFAULT_SECONDS = 15
TICK_SECONDS = 0.2
WORK_ARGUMENTS = ("work", "demo_tasks:app", "--workers=3", "--threads=12", "--grace=2s")


@click.command()
@click.option("--duration", type=DURATION, help="Default: 15s, or with --serve until Ctrl-C.")
@click.option("--no-limits", is_flag=True, help="Declare no limits, to see the 429s.")
@click.option("--serve", is_flag=True, help="Run the dashboard too. It needs headrace[web].")
@click.option("--port", type=click.IntRange(0, 65535), default=8470, help="Default: 8470.")
@json_option
def demo(duration: float | None, no_limits: bool, serve: bool, port: int, as_json: bool) -> None:
    """Watch three tenants share a rate-limited provider.

    Real workers call a local stand-in for an LLM provider, which answers 429 past its limits. It
    ends with what the provider itself counted, and leaves no file behind.
    """
    if duration is None:
        duration = math.inf if serve else DEFAULT_SECONDS
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    stats = _run_demo(duration, not no_limits, port if serve else None, quiet=as_json)
    if as_json:
        print_json(stats)
    else:
        print_renderables(*view.render_report(stats))


def _run_demo(
    duration: float, declare_limits: bool, port: int | None, quiet: bool
) -> ProviderStats:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="headrace-demo-")))
        provider = stack.enter_context(run_provider())
        url = f"sqlite:///{directory / 'demo.db'}"
        app, complete = tasks.create_app(url, provider.port, declare_limits)
        stack.callback(app.close)
        (directory / "demo_tasks.py").write_text(
            f"from {tasks.__name__} import create_app\n"
            f"from {Extras.__module__} import Extras\n"
            f"app, complete = create_app({url!a}, {provider.port}, {declare_limits})\n"
            + "Extras(app, complete)\n"
            * (port is not None)
        )
        traffic = Traffic(complete)
        extras = None if port is None else Extras(app, complete)
        traffic.refill_backlogs(provider.get_stats())
        click.echo(f"{view.INTRODUCTION}\n", err=quiet)
        if port is not None:
            server = stack.enter_context(
                run_command(directory, "serve", f"--url={url}", f"--port={port}")
            )
            click.echo(f"{server.wait_for_line('Dashboard')}\n", err=quiet)
        workers = stack.enter_context(run_command(directory, *WORK_ARGUMENTS))
        draw = None if quiet else stack.enter_context(open_live_display(transient=True))
        with suppress(KeyboardInterrupt):
            while (stats := provider.get_stats()).seconds < duration:
                workers.check_alive()
                traffic.refill_backlogs(stats)
                if extras:
                    extras.generate_traffic()
                if draw:
                    draw(*view.render_progress(app, stats))
                time.sleep(min(TICK_SECONDS, max(duration - provider.get_elapsed_seconds(), 0)))
        return provider.get_stats()
