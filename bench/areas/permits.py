"""What a permit adds to a call, alone and among many that wait."""

import asyncio
import statistics
import time

from bench import harness
from bench.model import DATABASE_NAMES, LATENCY_DATABASES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import start_processes
from bench.systems import headrace
from bench.systems.headrace import app
from headrace import current_job

CALLS = 600
CALL_SECONDS = 0.005
WAITING_JOBS = 200
SLOTS = 8

app.group("model", concurrency_limit=100, cost_rate={"tokens": "1000000000/min"})
app.group("customer:*", quota={"microdollars": "1000000000/month"})
app.group("scarce", concurrency_limit=SLOTS)


@app.task(concurrency_group="customer:acme")
async def call_model(count: int) -> list[float]:
    """Return the seconds that each call took beyond its own, for acquiring and releasing."""
    overheads = []
    for _ in range(count):
        cost = {"tokens": 2000, "microdollars": 300}
        requested_at = time.perf_counter()
        async with current_job().acquire_limits("model", cost_units=cost) as permit:
            granted_at = time.perf_counter()
            await asyncio.sleep(CALL_SECONDS)
            answered_at = time.perf_counter()
            permit.charge(tokens=1000, microdollars=100)
        overheads.append(granted_at - requested_at + time.perf_counter() - answered_at)
    return overheads


@app.task(concurrency_group="customer:{customer}")
async def call_scarce(customer: int, count: int) -> list[float]:
    """Return when each permit was granted."""
    times = []
    for _ in range(count):
        async with current_job().acquire_limits("scarce"):
            times.append(time.monotonic())
            await asyncio.sleep(CALL_SECONDS)
    return times


def measure_uncontended() -> Figures:
    count = harness.scale_size(CALLS, minimum=50)
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        job = call_model.enqueue(count)
        pool.wait_until(lambda: job.status().finished_at is not None, interval=0.5)
    used = app.get_quota("group:customer:acme")["microdollars"].used
    harness.assert_equal("microdollars counted", used, 100 * count)
    percentiles = statistics.quantiles(job.result(timeout=0), n=100, method="inclusive")
    return {"p50 ms": 1000 * percentiles[49], "p99 ms": 1000 * percentiles[98]}


def measure_contended() -> Figures:
    count = harness.scale_size(10, minimum=3)
    jobs = [call_scarce.enqueue(index % 20, count) for index in range(WAITING_JOBS)]
    with start_processes(*[headrace.build_supervisor_command(__name__)] * 2) as pool:
        pool.wait_until(lambda: headrace.count_jobs("succeeded") == len(jobs), interval=0.5)
    times = [at for job in jobs for at in job.result(timeout=0)]
    harness.assert_equal("permits granted", len(times), WAITING_JOBS * count)
    return {"permits/s": len(times) / (max(times) - min(times))}


WORKLOADS = [
    *(Workload("uncontended", db, measure_uncontended) for db in LATENCY_DATABASES),
    *(Workload("contended", db, measure_contended) for db in OUR_DATABASES),
]

TARGETS = [
    Target(
        f"Milliseconds that an uncontended permit adds to a call on {DATABASE_NAMES[db]}",
        (f"permits/uncontended/{db}", "p50 ms"),
        "at most",
        3,
    )
    for db in OUR_DATABASES
]
