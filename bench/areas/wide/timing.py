"""What a case declares, and the timers and inputs that the cases share."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import psutil

from bench import harness, job_log, worker_registry
from bench.model import Figures
from bench.processes import Processes, list_process_tree, read_cpu_seconds, start_processes
from bench.systems import headrace
from headrace import App, Task

INTERFACES = ("sync", "async", "command", "HTTP")
WARM_UP_SIZE = 8
COMMAND_SAMPLES = 3  # Each starts an interpreter.


class Cost(NamedTuple):
    """Microseconds for each item. `cpu` includes child processes and the database server."""

    wall: float
    cpu: float | None = None


class Case(NamedTuple):
    measure: Callable[[int], Iterable[Cost]]  # Takes a size, and returns a cost for each label.
    size: int  # The larger of the two.
    labels: Sequence[str]


def list_labels(*operations: str, interfaces: Sequence[str] = INTERFACES) -> list[str]:
    return [f"{operation} ({interface})" for operation in operations for interface in interfaces]


def draw_skewed(count: int, bound: int) -> list[int]:
    """Return `count` numbers below `bound` with about Zipf's distribution."""
    rng = random.Random(count)
    return [int((bound + 1) ** rng.random()) - 1 for _ in range(count)]


def run_headrace(arguments: str) -> str:
    return harness.run_command(*harness.HEADRACE, *arguments.split())


def time_per_item(item_count: int, action: Callable[[], object]) -> Cost:
    before = _read_total_cpu_seconds()
    seconds = harness.time_call(action)
    cpu_seconds = _read_total_cpu_seconds() - before
    return Cost(1e6 * seconds / item_count, 1e6 * cpu_seconds / item_count)


def time_after_warm_up(size: int, action: Callable[[int], object]) -> Cost:
    action(WARM_UP_SIZE)
    return time_per_item(size, partial(action, size))


def time_calls[T](call: Callable[[T], object], arguments: Iterable[T], item_count: int = 1) -> Cost:
    """Return the median over `arguments`, for a call that handles `item_count` items."""
    seconds = [harness.time_call(partial(call, argument)) for argument in arguments]
    return Cost(1e6 * statistics.median(seconds) / item_count)


def time_async_calls[T](
    call: Callable[[T], Awaitable[object]], arguments: Iterable[T], item_count: int = 1
) -> Cost:
    async def time_call(argument: T) -> float:
        started_at = time.monotonic()
        await call(argument)
        return time.monotonic() - started_at

    async def time_all() -> list[float]:
        return [await time_call(argument) for argument in arguments]

    return Cost(1e6 * statistics.median(asyncio.run(time_all())) / item_count)


def convert_drain(figures: Figures) -> Cost:
    cpu = sum(value for label, value in figures.items() if label.endswith("CPU µs/job"))
    return Cost(1e6 / figures["jobs/s"], cpu)


def create_app() -> App:
    """Return an app for `start_supervisor`."""
    app = App()
    app.on_worker_start(worker_registry.register_worker)
    return app


@contextmanager
def start_supervisor(module: str, worker_count: int = 2) -> Iterator[Processes]:
    """Start a supervisor of `module`'s app, and wait for its workers.

    The pool has a fixed size, because only the larger size of a case would pay for its growth.
    """
    with start_processes(
        headrace.build_supervisor_command(module, f"--workers={worker_count}")
    ) as pool:
        pool.wait_until(
            lambda: len(worker_registry.list_workers(pool)) == worker_count, interval=0.05
        )
        pool.wait_until(lambda: headrace.app.overview().supervisors, interval=0.05)
        yield pool


def wait_for_jobs(pool: Processes, jobs: range) -> None:
    pool.wait_until(lambda: job_log.have_all_started(jobs))
    pool.wait_until(headrace.is_drained)
    harness.assert_equal("jobs that ran once", job_log.count_single_executions(jobs), len(jobs))


def run_jobs(pool: Processes, task: Task[..., Any], *columns: Sequence[object]) -> None:
    """Run a job for each row of `columns`. Its first argument is its number."""
    jobs = harness.allocate_numbers(len(columns[0]))
    headrace.enqueue_all(task, zip(jobs, *columns, strict=True))
    wait_for_jobs(pool, jobs)


def _read_total_cpu_seconds() -> float:
    return read_cpu_seconds(list_process_tree(psutil.Process()) + harness.list_server_processes())
