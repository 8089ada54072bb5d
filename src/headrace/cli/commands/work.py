"""`headrace work`."""

import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

import click

from headrace.app.administration import import_app
from headrace.cli.options import convert_usage_errors
from headrace.cli.reload import run_with_reload
from headrace.domain.units import format_size

if TYPE_CHECKING:
    from headrace.supervisor.loop import Supervisor

log = logging.getLogger("headrace")

# Allocations between collections. The default would rescan a cycle's objects while it runs.
GC_THRESHOLD: Final = 30_000


def _make_option[F: Callable[..., Any]](name: str, metavar: str, help: str) -> Callable[[F], F]:
    return click.option(name, metavar=metavar, type=int if metavar == "N" else str, help=help)


@click.command(context_settings={"auto_envvar_prefix": "HEADRACE"})
@click.argument("target", metavar="MODULE:APP")
@click.option("--url", help="The database, in place of the app's own.", allow_from_autoenv=False)
@click.option("--queue", multiple=True, help="Repeated or comma-separated. Default: all.")
@_make_option("--min-workers", "N", "The minimum number of worker processes. Default: 1.")
@_make_option("--max-workers", "N", "The maximum. Default: the usable cores, at least 4.")
@_make_option("--workers", "N", "Sets --min-workers and --max-workers.")
@_make_option("--idle-grace", "DURATION", "Stop a worker that is idle this long. Default: 30s.")
@_make_option("--concurrency", "N", "`async def` jobs at once in a worker. Default: 100.")
@_make_option("--threads", "N", "`def` jobs at once in a worker. Default: 1.")
@_make_option("--max-memory", "SIZE", "Memory for the supervisor and all its workers.")
@click.option(
    "--no-system-memory", is_flag=True, help="Ignore the memory of the container and the host."
)
@_make_option(
    "--max-worker-memory", "SIZE", "A worker takes no job that would exceed it, and is replaced."
)
@_make_option("--max-jobs", "N", "A worker is replaced after this many jobs.")
@click.option("--once", is_flag=True, help="Exit when nothing is running and nothing due is left.")
@_make_option("--time-limit", "DURATION", "Start only what can finish in time, and exit by then.")
@_make_option("--grace", "DURATION", "How long jobs get after SIGTERM, or `none`. Default: 25s.")
@_make_option(
    "--lease", "DURATION", "The longest that a lost supervisor keeps its jobs. Default: 30s."
)
@click.option("--log-format", type=click.Choice(["text", "json"]), help="Default: text.")
@click.option(
    "--reload",
    is_flag=True,
    help="For development: restart when a Python file under this directory changes.",
    allow_from_autoenv=False,
)
def work(target: str, url: str | None, reload: bool, **options: Any) -> None:
    """Run a supervisor and its workers. Each flag also reads HEADRACE_<FLAG>."""
    started_at = time.monotonic() - time.process_time()  # Include the time spent importing.

    import uvloop

    from headrace import logs
    from headrace.policy.resources.pool_size import get_default_max_workers
    from headrace.supervisor.cgroup import Cgroups
    from headrace.supervisor.loop import Supervisor
    from headrace.supervisor.memory_readings import count_usable_cores
    from headrace.worker.flags import Flags

    options = _resolve_options(options)
    with convert_usage_errors():
        flags = Flags.parse_options(options, get_default_max_workers(count_usable_cores(Cgroups())))
    if reload:
        if flags.once or flags.time_limit is not None:
            raise click.UsageError("--reload never exits, so remove --once and --time-limit.")
        logs.configure_logging(flags.log_format)
        run_with_reload(target, options | {"url": url}, flags.grace)
        return
    if flags.time_limit is not None:
        _schedule_forced_exit(started_at + flags.time_limit)
    app = import_app(target, url)
    logs.configure_logging(flags.log_format)
    supervisor = Supervisor(app, flags, target, started_at)
    _log_configuration(supervisor)
    gc.freeze()  # So that collections do not traverse the modules again and again.
    gc.set_threshold(GC_THRESHOLD)
    with convert_usage_errors():  # Only a running worker can show that a memory cap is too low.
        uvloop.run(_run_supervisor(supervisor))


def _resolve_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that are set. A command-line pool size overrides the environment."""
    source = click.get_current_context().get_parameter_source
    explicit = {name for name in options if source(name) is click.core.ParameterSource.COMMANDLINE}
    bounds = {"min_workers", "max_workers"}
    overridden = (
        bounds if "workers" in explicit else {"workers"} if explicit & bounds else set()
    ) - explicit
    return {
        key: value for key, value in options.items() if value is not None and key not in overridden
    }


def _schedule_forced_exit(deadline: float) -> None:
    """Exit at `deadline` even if a query or an import hangs. The watchdog kills the workers."""

    def force_exit() -> None:
        log.error("The time limit expired before a clean shutdown.", extra={"event": "time.over"})
        os._exit(1)

    timer = threading.Timer(deadline - time.monotonic() - 0.05, force_exit)
    timer.daemon = True
    timer.start()
    click.get_current_context().call_on_close(timer.cancel)


def _log_configuration(supervisor: Supervisor) -> None:
    from headrace.policy.limits.settings import format_settings
    from headrace.supervisor.cgroup import Cgroups
    from headrace.supervisor.memory_readings import read_system_memory

    flags, manifest = supervisor.flags, supervisor.database_client.manifest
    log.info("Database: %s", supervisor.database_client.client.database.name)
    log.info("Queues: %s", ", ".join(manifest.queues))
    for name, settings in manifest.limits.items():
        if settings:
            description = ", ".join(
                f"{key}={value}" for key, value in format_settings(settings).items()
            )
            log.info("Limit %s: %s", name, description)
    log.info("Workers: %s", " to ".join(map(str, sorted({flags.min_workers, flags.max_workers}))))
    readings = [] if flags.no_system_memory else read_system_memory(Cgroups())
    bounds = [f"{format_size(max(0, reading.free))} free of {reading}" for reading in readings]
    if flags.max_memory is not None:
        bounds.insert(0, f"{format_size(flags.max_memory)} (--max-memory)")
    log.info("Memory: %s", "; ".join(bounds) or "no bound on the pool")


async def _run_supervisor(supervisor: Supervisor) -> None:
    import asyncio

    from headrace.supervisor.orphans import reap_orphans_periodically
    from headrace.worker.environment import discard_output_after_hangup

    def handle_hangup() -> None:
        discard_output_after_hangup()
        supervisor.shut_down()

    loop = asyncio.get_running_loop()
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # `nohup` ignores it.
        loop.add_signal_handler(signal.SIGHUP, handle_hangup)
    loop.add_signal_handler(signal.SIGTERM, supervisor.shut_down)
    # A second Ctrl-C ends the grace period.
    loop.add_signal_handler(
        signal.SIGINT, lambda: supervisor.shut_down(supervisor.grace_deadline is not None)
    )
    reaper = asyncio.create_task(reap_orphans_periodically(supervisor.get_child_pids))
    try:
        await supervisor.run()
    finally:
        reaper.cancel()
