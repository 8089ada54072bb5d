"""pgqueuer on asyncpg and uvloop, with its durable tables."""

import asyncio
import sys
from collections.abc import Iterable

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from bench import harness, job_log
from bench.systems import BULK, HOLD_SECONDS, LIMIT, Purpose

run = asyncio.Runner(loop_factory=uvloop.new_event_loop).run
connection = run(asyncpg.connect(harness.get_database_url()))
queries = Queries(AsyncpgDriver(connection))


def install_schema() -> None:
    run(queries.install())


def enqueue_each(jobs: Iterable[int]) -> None:
    async def enqueue() -> None:
        for number in jobs:
            await queries.enqueue("noop", b"%d" % number)

    run(enqueue())


def fill_queue(jobs: range, entrypoint: str = "noop") -> None:
    for start in range(0, len(jobs), BULK):
        payloads: list[bytes | None] = [b"%d" % number for number in jobs[start : start + BULK]]
        run(queries.enqueue([entrypoint] * len(payloads), payloads, [0] * len(payloads)))


def fill_limited(jobs: range) -> None:
    fill_queue(jobs, "limited")


def count_waiting() -> int:
    return int(run(connection.fetchval("SELECT count(*) FROM pgqueuer")))


def build_worker_commands(purpose: Purpose) -> list[list[str]]:
    run(connection.execute("ANALYZE"))
    command = [*harness.PYTHON, __name__, purpose]
    return [command] * (1 if purpose == "latency" else 2)


def is_drained() -> bool:
    return bool(run(connection.fetchval("SELECT NOT EXISTS (SELECT FROM pgqueuer)")))


async def noop(job: Job) -> None:
    job_log.record_start(int(job.payload or b""))


async def limited(job: Job) -> None:
    await job_log.record_sleep(int(job.payload or b""), HOLD_SECONDS)


async def work(purpose: str) -> None:
    manager = QueueManager(queries)
    if purpose == "limit":
        manager.entrypoint("limited", concurrency_limit=LIMIT)(limited)
    else:
        manager.entrypoint("noop")(noop)
    await manager.run(batch_size=1 if purpose == "limit" else 1000)


if __name__ == "__main__":
    run(work(sys.argv[1]))
