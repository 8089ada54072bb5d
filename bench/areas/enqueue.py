"""Enqueue in bulk, one at a time, from concurrent callers, and with unique keys."""

import asyncio
from collections.abc import Callable
from functools import partial

from bench import harness, systems
from bench.model import DATABASE_NAMES, OUR_DATABASES, Database, Figures, Target, Workload
from bench.systems import System, headrace

CALLERS = 100
SINGLES = 5000


def measure_rate(system: System, enqueue: Callable[[range], object], size: int) -> Figures:
    enqueue(warm_up := harness.allocate_numbers(CALLERS))
    jobs = harness.allocate_numbers(harness.scale_size(size))
    seconds = harness.time_call(lambda: enqueue(jobs))
    harness.assert_equal("jobs in the queue", system.count_waiting(), len(warm_up) + len(jobs))
    return {"jobs/s": len(jobs) / seconds}


def measure_bulk(name: str) -> Figures:
    system = systems.load_system(name)
    return measure_rate(system, system.fill_queue, 100_000)


def measure_single(name: str, size: int = SINGLES) -> Figures:
    system = systems.load_system(name)
    return measure_rate(system, system.enqueue_each, size)


def enqueue_concurrently(jobs: range) -> None:
    async def caller(numbers: range) -> None:
        for number in numbers:
            await headrace.noop.aenqueue(number)

    async def callers() -> None:
        await asyncio.gather(*(caller(jobs[first::CALLERS]) for first in range(CALLERS)))

    asyncio.run(callers())


def enqueue_unique(jobs: range) -> None:
    for number in jobs:
        headrace.noop.using(unique_key=f"key-{number}").enqueue(number)


def measure_unique() -> Figures:
    figures = measure_rate(headrace, enqueue_unique, SINGLES)
    repeated = headrace.noop.using(unique_key="key-0").enqueue(0)
    harness.assert_equal("a repeated key made a job", repeated.created, False)
    return figures


_PEERS: dict[Database, dict[str, int]] = {
    "postgres": {"pgqueuer": SINGLES, "dbos": 1000},
    "sqlite": {"huey": SINGLES, "dbos": 1000},
    "redis": {"dramatiq": SINGLES, "celery": 2000},
    "redis-volatile": {"dramatiq": SINGLES, "celery": 2000},
}

WORKLOADS = [
    *(Workload("bulk-headrace", db, partial(measure_bulk, "headrace")) for db in OUR_DATABASES),
    Workload("bulk-pgqueuer", "postgres", partial(measure_bulk, "pgqueuer")),
    *(
        Workload("single-headrace", db, partial(measure_single, "headrace"), rounds=3)
        for db in OUR_DATABASES
    ),
    *(
        Workload(f"single-{name}", db, partial(measure_single, name, size), rounds=3)
        for db, peers in _PEERS.items()
        for name, size in peers.items()
    ),
    *(
        Workload(
            "concurrent-headrace", db, partial(measure_rate, headrace, enqueue_concurrently, 30_000)
        )
        for db in OUR_DATABASES
    ),
    *(Workload("unique-headrace", db, measure_unique) for db in OUR_DATABASES),
]


def _create_targets(db: Database) -> list[Target]:
    peers = [f"single-{name}/{db}" for name in _PEERS[db]]
    return [
        Target(
            f"{description} on {DATABASE_NAMES[db]}, against {baseline_name}",
            (f"enqueue/{name}-headrace/{db}", "jobs/s"),
            "at least",
            factor,
            baselines=tuple((f"enqueue/{other}", "jobs/s") for other in others),
        )
        for name, description, factor, baseline_name, others in (
            ("bulk", "Bulk enqueue", 2, "pgqueuer", ["bulk-pgqueuer/postgres"]),
            ("single", "One enqueue at a time", 1, "the fastest peer", peers),
            ("concurrent", f"{CALLERS} async callers", 3, "that peer, one at a time", peers),
            ("unique", "Unique enqueue", 0.5, "a plain one", [f"single-headrace/{db}"]),
        )
    ]


TARGETS = [target for db in OUR_DATABASES for target in _create_targets(db)]
