"""Event streams: the latency to a reader, the write rate, and the cost to a drain."""

import asyncio
import statistics
import time

from bench import harness, job_log
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import start_processes
from bench.systems import headrace
from headrace import App, current_job

STREAM_COUNT = 200
EVENTS_PER_SECOND = 50
TOKEN = {"delta": "token"}

app = App()
app.queue("backlog")


@app.task
async def publish_times(count: int) -> None:
    started_at = time.monotonic()
    for index in range(count):
        await asyncio.sleep(started_at + index / EVENTS_PER_SECOND - time.monotonic())
        current_job().publish_event(time.monotonic())


@app.task
def publish_burst(count: int) -> float:
    started_at = time.monotonic()
    for _ in range(count):
        current_job().publish_event(TOKEN)
    return started_at


@app.task
async def record_start(number: int) -> None:
    job_log.record_start(number)


def measure_latency() -> Figures:
    with start_processes(headrace.build_supervisor_command(__name__)):
        job = publish_times.enqueue(harness.scale_size(500, minimum=50))
        delays = [1000 * (time.monotonic() - event.value) for event in job.read_events()]
    return {"p50 ms": statistics.median(delays), "p99 ms": statistics.quantiles(delays, n=100)[-1]}


def measure_write_rate() -> Figures:
    """One job's events, from the first call until its outcome, and so all of them, are stored."""
    count = harness.scale_size(200_000)
    with start_processes(headrace.build_supervisor_command(__name__)):
        job = publish_burst.enqueue(count)
        started_at = job.result()
        seconds = time.monotonic() - started_at
    harness.assert_equal("stored events", sum(1 for _ in job.read_events()), count)
    return {"events/s": count / seconds}


def measure_dbos_write_rate() -> Figures:
    from bench.systems import dbos

    return {"events/s": dbos.measure_stream_writes(TOKEN, harness.scale_size(3_000))}


def measure_drain(stream_count: int) -> Figures:
    """Drain a paused backlog once `stream_count` other jobs are publishing."""
    numbers = harness.allocate_numbers(harness.scale_size(200_000))
    app.pause("queue:backlog")
    headrace.enqueue_all(record_start.using(queue="backlog"), zip(numbers))
    publishers = [publish_times.enqueue(600 * EVENTS_PER_SECOND) for _ in range(stream_count)]
    with start_processes(headrace.build_supervisor_command(__name__, "--grace=0s")) as pool:
        for job in publishers:
            next(job.read_events())
        app.resume("queue:backlog")
        pool.wait_until(lambda: job_log.have_all_started(numbers), interval=0.2)
    start_times = job_log.get_start_times(numbers)
    return {"jobs/s": len(numbers) / (max(start_times) - min(start_times))}


WORKLOADS = [
    Workload(name, db, measure)
    for db in OUR_DATABASES
    for name, measure in {
        "latency": measure_latency,
        "write-headrace": measure_write_rate,
        "write-dbos": measure_dbos_write_rate,
        "drain-alone": lambda: measure_drain(0),
        "drain-with-streams": lambda: measure_drain(STREAM_COUNT),
    }.items()
]

TARGETS = [
    target
    for db in OUR_DATABASES
    for target in (
        Target(
            f"From publishing an event to a reader in another process on {DATABASE_NAMES[db]}, "
            "median ms",
            (f"streams/latency/{db}", "p50 ms"),
            "at most",
            20,
        ),
        Target(
            f"Events written on {DATABASE_NAMES[db]}, against DBOS",
            (f"streams/write-headrace/{db}", "events/s"),
            "at least",
            5,
            baselines=((f"streams/write-dbos/{db}", "events/s"),),
        ),
        Target(
            f"Drain beside {STREAM_COUNT} streams of {EVENTS_PER_SECOND} events a second on "
            f"{DATABASE_NAMES[db]}, against none",
            (f"streams/drain-with-streams/{db}", "jobs/s"),
            "at least",
            0.7,
            baselines=((f"streams/drain-alone/{db}", "jobs/s"),),
        ),
    )
]
