"""DBOS on PostgreSQL or SQLite. A job is a queued workflow with no step."""

import sqlite3
import sys
import threading
from collections.abc import Iterable
from contextlib import closing
from functools import cache

from dbos import DBOS, DBOSClient

from bench import harness, job_log
from bench.systems import HOLD_SECONDS, LIMIT, Purpose

ON_SQLITE = harness.get_database_url().startswith("sqlite")

step = DBOS.step(name="step")(job_log.record_start)


@DBOS.workflow(name="noop")
def noop(number: int) -> None:
    job_log.record_start(number)


@DBOS.workflow(name="limited")
async def limited(number: int) -> None:
    await job_log.record_sleep(number, HOLD_SECONDS)


@DBOS.workflow(name="chain")
def chain(first: int, steps: int) -> None:
    for number in range(first, first + steps):
        step(number)


@DBOS.workflow(name="write_stream")
def write_stream(value: object, count: int) -> None:
    for _ in range(count):
        DBOS.write_stream("tokens", value)


def measure_stream_writes(value: object, count: int) -> float:
    """Return the writes per second of one workflow in this process."""
    install_schema()
    launch_executor("writer")
    seconds = harness.time_call(lambda: write_stream(value, count))
    DBOS.destroy()
    return count / seconds


def launch_executor(executor: str, queue: str = "") -> None:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": harness.get_database_url(),
            "application_version": "1",
            "executor_id": executor,
            "log_level": "ERROR",
        }
    )
    DBOS.listen_queues([queue] if queue else [])
    DBOS.launch()


@cache
def get_client() -> DBOSClient:
    return DBOSClient(system_database_url=harness.get_database_url(), application_name="bench")


def install_schema() -> None:
    if ON_SQLITE:
        with closing(
            sqlite3.connect(harness.get_database_url().removeprefix("sqlite:///"))
        ) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    launch_executor("producer")
    DBOS.register_queue("free", worker_concurrency=100, polling_interval_sec=0.1)
    DBOS.register_queue("limited", global_concurrency=LIMIT, polling_interval_sec=0.005)
    DBOS.destroy()
    count_waiting()


def enqueue_each(jobs: Iterable[int]) -> None:
    for number in jobs:
        get_client().enqueue({"queue_name": "free", "workflow_name": "noop"}, number)


fill_queue = enqueue_each


def fill_limited(jobs: range) -> None:
    for number in jobs:
        get_client().enqueue({"queue_name": "limited", "workflow_name": "limited"}, number)


def count_waiting() -> int:
    return len(get_client().list_workflows(status="ENQUEUED", load_input=False))


def build_worker_commands(purpose: Purpose) -> list[list[str]]:
    queue = "limited" if purpose == "limit" else "free"
    return [[*harness.PYTHON, __name__, executor, queue] for executor in ("first", "second")]


def prepare_chains(steps: range, steps_per_run: int) -> list[list[str]]:
    """Prepare workflows of `steps_per_run` steps, and return the commands that run them."""
    if ON_SQLITE:
        # There it is fastest with one process that calls its workflows directly, with no queue.
        return [
            [
                *harness.PYTHON,
                __name__,
                "first",
                "",
                *map(str, (steps.start, steps.stop, steps_per_run)),
            ]
        ]
    for first in steps[::steps_per_run]:
        get_client().enqueue({"queue_name": "free", "workflow_name": "chain"}, first, steps_per_run)
    return build_worker_commands("drain")


def is_drained() -> bool:
    return not get_client().list_workflows(status=["ENQUEUED", "PENDING", "ERROR"], limit=1)


if __name__ == "__main__":
    executor, queue, *direct = sys.argv[1:]
    launch_executor(executor, queue)
    if direct:
        start, stop, steps_per_run = map(int, direct)
        for first in range(start, stop, steps_per_run):
            chain(first, steps_per_run)
    threading.Event().wait()
