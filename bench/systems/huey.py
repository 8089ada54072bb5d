"""huey on SQLite with fsync. It deletes a job on taking it, and stores no result here."""

from collections.abc import Iterable

from huey import SqliteHuey

from bench import harness, job_log
from bench.systems import Purpose

huey = SqliteHuey(
    filename=harness.get_database_url().removeprefix("sqlite:///"), fsync=True, results=False
)
noop = huey.task()(job_log.record_start)


def install_schema() -> None:
    count_waiting()


def enqueue_each(jobs: Iterable[int]) -> None:
    for number in jobs:
        noop(number)


fill_queue = enqueue_each


def count_waiting() -> int:
    return int(huey.pending_count())


def build_worker_commands(purpose: Purpose) -> list[list[str]]:
    flags = ["--workers=1", "--delay=0.01", "--max-delay=0.01", "--no-periodic", "--quiet"]
    return [[*harness.PYTHON, "huey.bin.huey_consumer", f"{__name__}.huey", *flags]]


def is_drained() -> bool:
    return not count_waiting()
