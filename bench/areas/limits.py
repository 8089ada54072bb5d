"""How much of a limit is left idle, and what limits on every job cost."""

from functools import partial
from typing import cast

from bench import harness, job_log, systems
from bench.areas.drain import JOBS, create_memory_target
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import start_processes
from bench.systems import LIMIT, LimitingSystem, headrace
from bench.systems.headrace import app

TENANTS = 1000

app.group("provider", cost_budget=500)


@app.task(concurrency_group=["tenant:{tenant}", "provider"])
async def tenant_job(number: int, tenant: int) -> int:
    job_log.record_start(number)
    return number


def measure_idle_share(name: str, size: int) -> Figures:
    system = cast(LimitingSystem, systems.load_system(name))
    jobs = harness.allocate_numbers(harness.scale_size(size, minimum=50))
    system.fill_limited(jobs)
    with start_processes(*system.build_worker_commands("limit")) as pool:
        pool.wait_until(lambda: job_log.have_all_started(jobs), interval=0.1)
        pool.wait_until(system.is_drained)
    spans = job_log.get_spans(jobs)
    harness.assert_equal(
        "jobs that ran exactly once, to their end",
        job_log.count_single_executions(jobs),
        len(spans),
    )
    harness.assert_equal(
        "jobs past the limit", max(0, job_log.compute_peak_concurrency(spans) - LIMIT), 0
    )
    return {
        "idle %": 100 * (1 - job_log.compute_mean_concurrency(spans) / LIMIT),
        "main process MB": pool.leader_peak_mb,
    }


def measure_tenants() -> Figures:
    jobs = harness.allocate_numbers(harness.scale_size(JOBS))
    headrace.enqueue_all(tenant_job, ((number, number % TENANTS) for number in jobs))
    return headrace.measure_enqueued_drain(jobs, headrace.build_supervisor_command(__name__))


WORKLOADS = [
    *(
        Workload("idle-headrace", db, partial(measure_idle_share, "headrace", 1600))
        for db in OUR_DATABASES
    ),
    Workload("idle-pgqueuer", "postgres", partial(measure_idle_share, "pgqueuer", 1600)),
    Workload("idle-dbos", "sqlite", partial(measure_idle_share, "dbos", 600)),
    *(Workload("tenants", db, measure_tenants) for db in OUR_DATABASES),
]

TARGETS = [
    target
    for db in OUR_DATABASES
    for target in (
        Target(
            f"Idle share of a limit of {LIMIT} on {DATABASE_NAMES[db]}, against pgqueuer",
            (f"limits/idle-headrace/{db}", "idle %"),
            "at most",
            0.25,
            baselines=(("limits/idle-pgqueuer/postgres", "idle %"),),
        ),
        Target(
            f"{TENANTS:,} tenants, two limits, on {DATABASE_NAMES[db]}, against graphile-worker",
            (f"limits/tenants/{db}", "jobs/s"),
            "at least",
            0.4,
            baselines=(("drain/graphile/postgres", "jobs/s"),),
        ),
        create_memory_target(f"limits/idle-headrace/{db}"),
        create_memory_target(f"limits/tenants/{db}"),
    )
]
