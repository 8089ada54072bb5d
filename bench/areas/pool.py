"""Admission by memory, a pool that sizes itself, and what the measuring costs."""

import time

from bench import harness, job_log, worker_registry
from bench.areas.drain import JOBS, get_drain_figure
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import MB, Processes, start_processes, sum_readings
from bench.systems import headrace
from bench.systems.headrace import app

HEAVY_MB = 300
CAP_MB = 2**30 / MB
GRACE = 1

app.on_worker_start(worker_registry.register_worker)


@app.task
def allocate_memory(number: int) -> None:
    job_log.record_start(number)
    allocation = b"x" * (HEAVY_MB * MB)
    time.sleep(0.15)
    job_log.end_times[number] = time.monotonic()
    del allocation


@app.task
async def sleep_async(number: int) -> None:
    await job_log.record_sleep(number, 1.5)


@app.task
def sleep_blocking(number: int) -> None:
    job_log.record_start(number)
    time.sleep(0.25)
    job_log.end_times[number] = time.monotonic()


@app.task(concurrency_limit=1)
def sleep_serially(number: int) -> None:
    sleep_blocking(number)


def run_heavy(pool: Processes, size: int) -> tuple[float, range]:
    """The most memory that the pool held while it ran these jobs."""
    jobs = harness.allocate_numbers(size)
    handles = allocate_memory.enqueue_many(list(zip(jobs)))
    peak = 0.0
    while len(job_log.get_spans(jobs)) < size:
        # PSS, because RSS counts the pages that the processes share once for each of them.
        peak = max(
            peak,
            sum_readings(lambda process: process.memory_full_info().pss, pool.list_processes())
            / MB,
        )
        pool.wait_seconds(0.02)
    pool.wait_until(headrace.is_drained)
    statuses = [handle.status() for handle in handles]
    first_time = sum(status.state == "succeeded" and status.attempts == 1 for status in statuses)
    harness.assert_equal("jobs that succeeded on their first attempt", first_time, size)
    return peak, jobs


def measure_memory_cap() -> Figures:
    with start_processes(
        headrace.build_supervisor_command(__name__, "--workers=8", "--max-memory=1GiB")
    ) as pool:
        learning, _ = run_heavy(pool, harness.scale_size(40, minimum=4))
        knowing, jobs = run_heavy(pool, harness.scale_size(20, minimum=4))
    return {
        "peak MB while learning": learning,
        "peak MB with history": knowing,
        "jobs at once": job_log.compute_peak_concurrency(job_log.get_spans(jobs)),
    }


def measure_light_burst() -> Figures:
    jobs = harness.allocate_numbers(100)
    headrace.enqueue_all(sleep_async, zip(jobs))
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        pool.wait_until(lambda: job_log.have_all_started(jobs))
    return {
        "first to last start s": max(job_log.get_start_times(jobs))
        - min(job_log.get_start_times(jobs))
    }


def measure_pool_growth() -> Figures:
    flags = ["--min-workers=2", "--max-workers=6", f"--idle-grace={GRACE}s"]
    with start_processes(headrace.build_supervisor_command(__name__, *flags)) as pool:
        pool.wait_until(lambda: len(worker_registry.list_workers(pool)) == 2, interval=0.05)
        limited = harness.allocate_numbers(10)
        headrace.enqueue_all(sleep_serially, zip(limited))
        behind_limit = 0
        while not job_log.have_all_started(limited):
            behind_limit = max(behind_limit, len(worker_registry.list_workers(pool)))
            pool.wait_seconds(0.05)
        pool.wait_until(headrace.is_drained)

        jobs = harness.allocate_numbers(60)
        enqueued = time.monotonic()
        headrace.enqueue_all(sleep_blocking, zip(jobs))
        pool.wait_until(lambda: len(job_log.get_spans(jobs)) == len(jobs))
        idle = time.monotonic()
        shrunk = pool.wait_until(
            lambda: len(worker_registry.list_workers(pool)) == 2, interval=0.05
        )
    levels = job_log.compute_concurrency(job_log.get_spans(jobs))
    harness.assert_equal("the most jobs at once", max(level for _, level in levels), 6)
    return {
        "workers behind a limit of 1": behind_limit,
        "2 to 6 workers s": next(at for at, level in levels if level == 6) - enqueued,
        "back to 2 after the grace s": shrunk - idle - GRACE,
    }


def measure_idle_cpu() -> Figures:
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        headrace.noop.enqueue(0).result()
        pool.wait_seconds(1)
        return harness.measure_idle_cpu(pool)


def measure_uninstrumented_drain() -> Figures:
    command = headrace.build_supervisor_command("bench.uninstrumented")
    return headrace.measure_drain(harness.scale_size(JOBS), command=command)


WORKLOADS = [
    Workload("memory-cap", "sqlite", measure_memory_cap),
    Workload("light-burst", "sqlite", measure_light_burst),
    Workload("growth", "sqlite", measure_pool_growth),
    *(Workload("idle", db, measure_idle_cpu) for db in OUR_DATABASES),
    Workload("unmeasured", "sqlite", measure_uninstrumented_drain, rounds=3),
]

_CAP, _GROWTH = "pool/memory-cap/sqlite", "pool/growth/sqlite"

TARGETS = [
    Target(
        f"Jobs of {HEAVY_MB} MB pass a cap of 1 GiB by less than one job while it learns",
        (_CAP, "peak MB while learning"),
        "at most",
        CAP_MB + HEAVY_MB,
    ),
    Target("They stay under it with history", (_CAP, "peak MB with history"), "at most", CAP_MB),
    Target("They still run side by side", (_CAP, "jobs at once"), "at least", 2),
    Target(
        "100 light jobs of a new task start together",
        ("pool/light-burst/sqlite", "first to last start s"),
        "at most",
        1,
    ),
    Target("A backlog grows the pool", (_GROWTH, "2 to 6 workers s"), "at most", 2),
    Target("A blocked backlog does not", (_GROWTH, "workers behind a limit of 1"), "at most", 2),
    *(
        Target(
            f"An idle pool on {DATABASE_NAMES[db]}",
            (f"pool/idle/{db}", "% of a core"),
            "at most",
            1,
        )
        for db in OUR_DATABASES
    ),
    Target(
        "Drain with all the measuring, against one with none",
        get_drain_figure("sqlite"),
        "at least",
        0.9,
        baselines=(("pool/unmeasured/sqlite", "jobs/s"),),
    ),
]
