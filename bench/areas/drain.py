"""Drain a backlog of no-op jobs."""

from functools import partial
from typing import Any

from bench import harness, systems
from bench.model import (
    DATABASE_NAMES,
    OUR_DATABASES,
    REDIS_SERVERS,
    Database,
    Figure,
    Figures,
    Target,
    Workload,
)
from bench.processes import start_processes
from bench.systems import graphile, headrace
from headrace import Task

JOBS = 200_000


def measure_headrace(task: Task[[int], Any]) -> Figures:
    return headrace.measure_drain(harness.scale_size(JOBS), task)


def measure_peer(name: str, size: int) -> Figures:
    system = systems.load_system(name)
    jobs = harness.allocate_numbers(harness.scale_size(size))
    system.fill_queue(jobs)
    with start_processes(*system.build_worker_commands("drain")) as pool:
        return harness.measure_drain(pool, jobs, system.is_drained)


def measure_graphile() -> Figures:
    return graphile.measure_drain(harness.scale_size(JOBS))


def get_drain_figure(database: Database, kind: str = "async") -> Figure:
    """The plain drain, which other areas measure themselves against."""
    return f"drain/headrace-{kind}/{database}", "jobs/s"


def create_memory_target(workload: str) -> Target:
    return Target(f"Supervisor memory in {workload}", (workload, "main process MB"), "at most", 100)


WORKLOADS = [
    *(
        Workload(f"headrace-{kind}", database, partial(measure_headrace, task), rounds=rounds)
        for database in OUR_DATABASES
        for kind, task, rounds in (("async", headrace.noop, 3), ("def", headrace.noop_def, 3))
    ),
    Workload("pgqueuer", "postgres", partial(measure_peer, "pgqueuer", JOBS), rounds=3),
    Workload("graphile", "postgres", measure_graphile, rounds=3),
    # The slower peers get a few seconds' worth of jobs, to keep the run short.
    Workload("huey", "sqlite", partial(measure_peer, "huey", 30_000)),
    *(
        Workload(name, server, partial(measure_peer, name, size))
        for server in REDIS_SERVERS
        for name, size in (("dramatiq", 15_000), ("celery", 5_000))
    ),
]

_PEERS: list[tuple[Database, str, str, float]] = [
    ("postgres", "pgqueuer", "pgqueuer/postgres", 2),
    ("postgres", "graphile-worker", "graphile/postgres", 1.5),
    ("postgres", "Dramatiq", "dramatiq/redis", 5),
    ("postgres", "Celery", "celery/redis", 20),
    ("sqlite", "huey", "huey/sqlite", 8),
]

TARGETS = [
    *(
        Target(
            f"Drain of {kind} jobs on {DATABASE_NAMES[database]}, against {peer}",
            get_drain_figure(database, kind),
            "at least",
            factor,
            baselines=((f"drain/{workload}", "jobs/s"),),
        )
        for database, peer, workload, factor in _PEERS
        for kind in ("async", "def")
    ),
    *(
        create_memory_target(get_drain_figure(database, kind)[0])
        for database in OUR_DATABASES
        for kind in ("async", "def")
    ),
]
