"""Dramatiq on Redis, storing no result."""

import os
from collections.abc import Iterable

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from bench import harness, job_log
from bench.systems import Purpose

broker = RedisBroker(url=harness.get_database_url())
dramatiq.set_broker(broker)
noop = dramatiq.actor(job_log.record_start)


def install_schema() -> None:
    count_waiting()


def enqueue_each(jobs: Iterable[int]) -> None:
    for number in jobs:
        noop.send(number)


fill_queue = enqueue_each


def count_waiting() -> int:
    return int(broker.client.hlen("dramatiq:default.msgs"))  # A message stays until its ack.


def build_worker_commands(purpose: Purpose) -> list[list[str]]:
    os.environ["dramatiq_queue_prefetch"] = "1000"  # noqa: SIM112
    return [[*harness.PYTHON, "dramatiq", __name__, "--processes=2", "--threads=1"]]


def is_drained() -> bool:
    return not count_waiting()
