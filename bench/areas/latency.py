"""From enqueue to start on an idle pool, and how long the package and the command take to load."""

import statistics
import sys
from functools import partial

from bench import harness, job_log, systems
from bench.model import (
    DATABASE_NAMES,
    LATENCY_DATABASES,
    OUR_DATABASES,
    Database,
    Figures,
    Target,
    Workload,
)
from bench.processes import start_processes
from bench.systems import headrace


def measure_start_latency(name: str) -> Figures:
    system = systems.load_system(name)
    with start_processes(*system.build_worker_commands("latency")) as pool:
        system.enqueue_each(warm_up := harness.allocate_numbers(10))
        pool.wait_until(lambda: job_log.have_all_started(warm_up))
        harness.wait_until_idle(pool)
        return harness.measure_latency(
            pool, system.enqueue_each, harness.scale_size(200, minimum=20)
        )


def measure_import_ms(package: str) -> float:
    code = f"from time import perf_counter as t; at = t(); import {package}; print(t() - at)"
    return 1000 * statistics.median(
        float(harness.run_command(sys.executable, "-c", code)) for _ in range(7)
    )


def measure_imports() -> Figures:
    return {
        f"import {package} ms": measure_import_ms(package) for package in ("headrace", "pgqueuer")
    }


def measure_status_command() -> Figures:
    headrace.fill_queue(harness.allocate_numbers(137))
    harness.assert_equal(
        "status shows the jobs", "137" in harness.run_command(*harness.HEADRACE, "status"), True
    )
    return {
        "headrace status ms": harness.measure_median_ms(
            lambda: harness.run_command(*harness.HEADRACE, "status")
        ),
        "import asyncio ms": harness.measure_median_ms(
            lambda: harness.run_command(sys.executable, "-c", "import asyncio")
        ),
    }


_PEERS: dict[Database, tuple[str, float]] = {
    "postgres": ("pgqueuer", 1),
    "postgres-1ms": ("pgqueuer", 1),
    "sqlite": ("huey", 0.5),
}

WORKLOADS = [
    *(
        Workload("start-headrace", db, partial(measure_start_latency, "headrace"))
        for db in LATENCY_DATABASES
    ),
    *(
        Workload(f"start-{name}", db, partial(measure_start_latency, name))
        for db, (name, _) in _PEERS.items()
    ),
    Workload("import", "sqlite", measure_imports),
    *(Workload("status", db, measure_status_command) for db in OUR_DATABASES),
]

TARGETS = [
    *(
        Target(
            f"Enqueue to start on {DATABASE_NAMES[db]}, {percentile}, against {name}",
            (f"latency/start-headrace/{db}", f"{percentile} ms"),
            "at most",
            factor,
            baselines=((f"latency/start-{name}/{db}", f"{percentile} ms"),),
        )
        for db, (name, factor) in _PEERS.items()
        for percentile in ("p50", "p99")
    ),
    Target(
        "Time to import, against pgqueuer",
        ("latency/import/sqlite", "import headrace ms"),
        "at most",
        1 / 3,
        baselines=(("latency/import/sqlite", "import pgqueuer ms"),),
    ),
    *(
        Target(
            f"`headrace status` on {DATABASE_NAMES[db]}, against Python importing asyncio",
            (f"latency/status/{db}", "headrace status ms"),
            "at most",
            4,
            baselines=((f"latency/status/{db}", "import asyncio ms"),),
        )
        for db in OUR_DATABASES
    ),
]
