"""Headrace on its defaults, through its public interface. Areas add their tasks to this app."""

from collections.abc import Iterable
from itertools import batched
from typing import Any

from bench import harness, job_log
from bench.model import Figures
from bench.processes import start_processes
from bench.systems import BULK, HOLD_SECONDS, LIMIT, Purpose
from headrace import App, Task

app = App()
app.group("tenant:*", cost_budget=6)


@app.task
async def noop(number: int) -> int:
    job_log.record_start(number)
    return number


@app.task
def noop_def(number: int) -> int:
    job_log.record_start(number)
    return number


@app.task(concurrency_limit=LIMIT)
async def limited(number: int) -> None:
    await job_log.record_sleep(number, HOLD_SECONDS)


def install_schema() -> None:
    count_waiting()


def enqueue_each(jobs: Iterable[int]) -> None:
    for number in jobs:
        noop.enqueue(number)


def enqueue_all(task: Task[..., Any], calls: Iterable[tuple[Any, ...]]) -> None:
    for bulk in batched(calls, BULK, strict=False):
        task.enqueue_many(bulk)


def fill_queue(jobs: range) -> None:
    enqueue_all(noop, zip(jobs))


def fill_limited(jobs: range) -> None:
    enqueue_all(limited, zip(jobs))


def count_waiting() -> int:
    return count_jobs("waiting")


def count_jobs(state: str) -> int:
    return next(number for job_state, number in app.counts().items() if job_state == state)


def build_supervisor_command(module: str = __name__, *flags: str) -> list[str]:
    return [*harness.HEADRACE, "work", f"{module}:app", *flags]


def build_worker_commands(purpose: Purpose) -> list[list[str]]:
    return [build_supervisor_command()] * (2 if purpose == "limit" else 1)


def is_drained() -> bool:
    return not app.jobs(state="running", limit=1)


def measure_drain(
    size: int, task: Task[[int], Any] = noop, command: list[str] | None = None
) -> Figures:
    jobs = harness.allocate_numbers(size)
    enqueue_all(task, zip(jobs[:-1]))
    last = task.enqueue(jobs[-1])
    figures = measure_enqueued_drain(jobs, command or build_supervisor_command())
    harness.assert_equal("the result that was kept", last.result(timeout=0), jobs[-1])
    return figures


def measure_enqueued_drain(jobs: range, command: list[str]) -> Figures:
    before = count_jobs("succeeded")
    with start_processes(command) as pool:
        figures = harness.measure_drain(pool, jobs, is_drained)
    harness.assert_equal("jobs that succeeded", count_jobs("succeeded") - before, len(jobs))
    return figures
