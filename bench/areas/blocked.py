"""Drain free jobs from a queue that also holds a million blocked ones."""

import time

from bench import harness
from bench.areas.drain import JOBS, create_memory_target, get_drain_figure
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import start_processes
from bench.systems import headrace
from bench.systems.headrace import app

BLOCKED = 1_000_000
TENANTS = 100_000

app.group("quota", rate="1/day")


@app.task(concurrency_group=["tenant:{tenant}", "quota"])
async def blocked_job(tenant: int) -> None:
    pass


def fill_blocked_backlog() -> Figures:
    """Fill the database with blocked jobs, unless another workload has.

    A supervisor then assigns them to wait lists, as it would have while a real backlog grew.
    """
    if headrace.count_waiting():
        return {}
    size, tenants = harness.scale_size(BLOCKED), harness.scale_size(TENANTS)
    # One more than the size, since the day's one start is granted.
    headrace.enqueue_all(blocked_job, ((number % tenants,) for number in range(size + 1)))
    start = time.monotonic()
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        pool.wait_until(lambda: app.jobs(state="succeeded", limit=1), interval=0.2)
        harness.wait_until_idle(pool)
        return {"first scan s": time.monotonic() - start, "main process MB": pool.leader_peak_mb}


def measure_drain_beside_blocked() -> Figures:
    first = fill_blocked_backlog()
    figures = headrace.measure_drain(
        harness.scale_size(JOBS), command=headrace.build_supervisor_command(__name__)
    )
    harness.assert_equal(
        "jobs still blocked", headrace.count_waiting(), harness.scale_size(BLOCKED)
    )
    peak = max(figures["main process MB"], first.get("main process MB", 0))
    return first | figures | {"main process MB": peak}


def measure_idle_beside_blocked() -> Figures:
    fill_blocked_backlog()
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        headrace.noop.enqueue(0).result()
        harness.wait_until_idle(pool)
        return harness.measure_idle_cpu(pool) | {"main process MB": pool.leader_peak_mb}


WORKLOADS = [
    Workload(name, db, measure, shared_database="blocked")
    for db in OUR_DATABASES
    for name, measure in (
        ("free-jobs", measure_drain_beside_blocked),
        ("idle", measure_idle_beside_blocked),
    )
]

TARGETS = [
    target
    for db in OUR_DATABASES
    for target in (
        Target(
            f"Free jobs beside {BLOCKED:,} blocked ones on {DATABASE_NAMES[db]}, against none",
            (f"blocked/free-jobs/{db}", "jobs/s"),
            "at least",
            0.9,
            baselines=(get_drain_figure(db),),
        ),
        create_memory_target(f"blocked/free-jobs/{db}"),
        Target(
            f"An idle pool beside {TENANTS:,} blocked tenants on {DATABASE_NAMES[db]}",
            (f"blocked/idle/{db}", "% of a core"),
            "at most",
            1,
        ),
        create_memory_target(f"blocked/idle/{db}"),
    )
]
