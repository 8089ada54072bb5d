"""How fast consumers drain, ramp up, back off, recover, and follow a deploy."""

import asyncio
import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

from bench import harness, job_log
from bench.areas.drain import JOBS, get_drain_figure
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import start_processes
from bench.systems import BULK, headrace
from bench.systems.headrace import app
from headrace import Batch

CAPACITY = 10  # calls that the downstream takes at a time
MAX_INVOCATIONS = 32  # the most invocations that call it
CALLS = Path("calls.log")
OUTAGE = Path("outage")


@app.consumer("quick", max_batch_size=100)
async def consume_noop(batch: Batch[int]) -> None:
    for message in batch.messages:
        job_log.record_start(message.body)


@app.consumer("slow", max_batch_size=1)
async def consume_slowly(batch: Batch[int]) -> None:
    await job_log.record_sleep(batch.messages[0].body, 10)


@app.consumer("steady", max_batch_size=1)
async def consume_steadily(batch: Batch[int]) -> None:
    await job_log.record_sleep(batch.messages[0].body, 0.1)


@app.consumer("crowded", max_batch_size=1)
async def call_limited_downstream(batch: Batch[int]) -> None:
    with log_call(), acquire_downstream_slot():
        await asyncio.sleep(0.1)


@app.consumer("fragile", max_batch_size=1, max_concurrency=MAX_INVOCATIONS)
async def call_unreliable_downstream(batch: Batch[int]) -> None:
    with log_call():
        await asyncio.sleep(0.1)
        if OUTAGE.exists():
            raise ConnectionError("The downstream is down.")


@contextmanager
def log_call() -> Iterator[None]:
    start, succeeded = time.monotonic(), 0
    try:
        yield
        succeeded = 1
    finally:
        with CALLS.open("a") as log:
            log.write(f"{start} {time.monotonic()} {succeeded}\n")


@contextmanager
def acquire_downstream_slot() -> Iterator[None]:
    """File locks, because the invocations run in several processes."""
    for slot in range(CAPACITY):
        with open(f"slot-{slot}", "w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield
            return
    raise ConnectionError("The downstream is overloaded.")


def read_calls(since: float, succeeded: bool | None = None) -> list[tuple[float, float]]:
    rows = (line.split() for line in CALLS.read_text().splitlines()) if CALLS.exists() else ()
    return [
        (float(start), float(end))
        for start, end, ok in rows
        if float(start) >= since and succeeded in (None, ok == "1")
    ]


def send_messages(queue: str, size: int) -> range:
    messages = harness.allocate_numbers(size)
    for bulk in batched(messages, BULK, strict=False):
        app.queue(queue).send_batch(list(bulk))
    return messages


def measure_drain() -> Figures:
    messages = send_messages("quick", 100 * harness.scale_size(JOBS // 100))
    queue = app.queue("quick")
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        figures = harness.measure_drain(
            pool, messages, lambda: not queue.status().backlog, unit="message"
        )
    harness.assert_equal("messages that failed", queue.status().failed, 0)
    return figures


def measure_ramp() -> Figures:
    messages = send_messages("slow", 200)
    with start_processes(headrace.build_supervisor_command(__name__, "--grace=0s")) as pool:
        pool.wait_until(lambda: job_log.count_single_executions(messages) >= 100)
    starts = sorted(job_log.get_start_times(messages))
    return {"1 to 100 invocations s": starts[99] - starts[0]}


def measure_overload() -> Figures:
    send_messages("crowded", 20_000)
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        pool.wait_until(CALLS.exists)
        pool.wait_seconds(harness.scale_size(8, minimum=3))
    good = read_calls(0, succeeded=True)
    return {
        "succeeded %": 100 * len(good) / len(read_calls(0)),
        "mean calls in flight": job_log.compute_mean_concurrency(good),
    }


def measure_outage() -> Figures:
    def get_peak_concurrency(since: float, succeeded: bool) -> int:
        return job_log.compute_peak_concurrency(read_calls(since, succeeded))

    send_messages("fragile", 20_000)
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        pool.wait_until(lambda: get_peak_concurrency(0, True) == MAX_INVOCATIONS, interval=0.2)
        OUTAGE.touch()
        pool.wait_seconds(5)
        lowest = get_peak_concurrency(time.monotonic() - 2, False)
        OUTAGE.unlink()
        restored_at = time.monotonic()
        pool.wait_until(
            lambda: get_peak_concurrency(restored_at, True) == MAX_INVOCATIONS, interval=0.2
        )
    after = read_calls(restored_at, succeeded=True)
    recovered = next(
        at for at, level in job_log.compute_concurrency(after) if level == MAX_INVOCATIONS
    )
    return {
        "invocations while down": lowest,
        "recovery s": recovered - min(end for _, end in after),
    }


def deploy_settings(*settings: str) -> float:
    lines = ["[[queues.consumers]]", 'queue = "steady"', *settings]
    Path("headrace.toml").write_text("\n".join(lines))
    harness.run_command(*harness.HEADRACE, "deploy")
    return time.monotonic()


def measure_deploy_latency() -> Figures:
    def find_times_at_concurrency(since: float, level: int) -> list[float]:
        return [
            at
            for at, n in job_log.compute_concurrency(job_log.get_spans(messages))
            if n >= level and at > since
        ]

    messages = send_messages("steady", 50_000)
    with start_processes(*[headrace.build_supervisor_command(__name__)] * 3) as pool:
        pool.wait_until(lambda: find_times_at_concurrency(0, 10), interval=0.2)
        pool.wait_seconds(1)
        capped = deploy_settings("max_concurrency = 1")
        pool.wait_seconds(2.5)
        in_force = max(find_times_at_concurrency(capped, 2), default=capped)
        ran = sum(start > in_force for start in job_log.get_start_times(messages))
        harness.assert_equal("the consumer ran under the cap", ran > 0, True)
        freed = deploy_settings()
        pool.wait_until(lambda: find_times_at_concurrency(freed, 10), interval=0.2)
    return {
        "down to 1 s": in_force - capped,
        "back to 10 s": find_times_at_concurrency(freed, 10)[0] - freed,
    }


WORKLOADS = [
    *(Workload("drain", db, measure_drain) for db in OUR_DATABASES),
    Workload("ramp", "postgres", measure_ramp),
    Workload("overload", "postgres", measure_overload),
    Workload("outage", "postgres", measure_outage),
    Workload("deploy", "postgres", measure_deploy_latency),
]

_OVERLOAD, _OUTAGE = "consumers/overload/postgres", "consumers/outage/postgres"

TARGETS = [
    *(
        Target(
            f"Messages in batches of 100 on {DATABASE_NAMES[db]}, against no-op jobs",
            (f"consumers/drain/{db}", "messages/s"),
            "at least",
            1,
            baselines=(get_drain_figure(db),),
        )
        for db in OUR_DATABASES
    ),
    Target(
        "Batches of 10 s reach 100 invocations before the first ends",
        ("consumers/ramp/postgres", "1 to 100 invocations s"),
        "at most",
        10,
    ),
    Target(
        f"Invocations succeed when a downstream takes {CAPACITY} at a time",
        (_OVERLOAD, "succeeded %"),
        "at least",
        80,
    ),
    Target(
        "That downstream is kept busy",
        (_OVERLOAD, "mean calls in flight"),
        "at least",
        0.7 * CAPACITY,
    ),
    Target("An outage brings concurrency to 1", (_OUTAGE, "invocations while down"), "at most", 1),
    Target(
        f"It is back at {MAX_INVOCATIONS} after the first success",
        (_OUTAGE, "recovery s"),
        "at most",
        10,
    ),
    Target(
        "A deployed `max_concurrency = 1` holds on three supervisors",
        ("consumers/deploy/postgres", "down to 1 s"),
        "at most",
        1,
    ),
]
