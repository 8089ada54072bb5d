"""Celery on Redis, with its solo pool, storing no result."""

from collections.abc import Iterable

from celery import Celery
from redis import Redis

from bench import harness, job_log
from bench.systems import Purpose

app = Celery(broker=harness.get_database_url())
app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=128)
noop = app.task(name="noop")(job_log.record_start)
redis = Redis.from_url(harness.get_database_url())


def install_schema() -> None:
    count_waiting()


def enqueue_each(jobs: Iterable[int]) -> None:
    with app.producer_or_acquire() as producer:
        for number in jobs:
            noop.apply_async((number,), producer=producer)


fill_queue = enqueue_each


def count_waiting() -> int:
    return int(redis.llen("celery"))


def build_worker_commands(purpose: Purpose) -> list[list[str]]:
    command = [*harness.PYTHON, "celery", "--quiet", "--app", __name__, "worker", "--pool=solo"]
    command += ["--concurrency=1", "--without-gossip", "--without-mingle", "--without-heartbeat"]
    return [[*command, f"--hostname={name}@localhost"] for name in ("first", "second")]


def is_drained() -> bool:
    return not redis.exists("celery", "unacked")
