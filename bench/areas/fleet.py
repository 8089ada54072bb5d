"""Supervisors that share one limit, each a millisecond away from PostgreSQL."""

import random
import time
from collections.abc import Callable
from functools import partial

import psutil

from bench import harness, job_log, worker_registry
from bench.model import Figures, Target, Workload
from bench.processes import start_processes
from bench.systems import headrace
from bench.systems.headrace import app
from headrace import Workflow

FLEET_SIZES = (4, 16, 64)
LIMIT = 192
# On its defaults a worker has 100 slots, so a few supervisors hold the whole limit and the others
# stay idle. With this flag at least 48 of 64 have outcomes to record.
SPREAD_FLAG = "--concurrency=4"

app.on_worker_start(worker_registry.register_worker)
app.group("provider", concurrency_limit=LIMIT)


@app.task(concurrency_group="provider")
async def hold_slot(number: int) -> None:
    await job_log.record_sleep(number, random.Random(number).uniform(0.5, 1.5))


@app.workflow
async def run_agent(wf: Workflow, numbers: list[int]) -> None:
    for number in numbers:
        await wf.step(hold_slot, number)


def enqueue_jobs(calls: range) -> None:
    headrace.enqueue_all(hold_slot, zip(calls))


def dispatch_runs(calls: range) -> None:
    for index in range(LIMIT):
        run_agent.dispatch(list(calls[index::LIMIT]))


def measure_utilization(
    submit: Callable[[range], None], supervisor_count: int, *flags: str
) -> Figures:
    """Report the idle CPU too, so that a busy machine is not mistaken for a slow lock."""
    calls = harness.allocate_numbers(LIMIT * harness.scale_size(15, minimum=4))
    headrace.install_schema()
    # One worker each, because they all share this machine's cores.
    command = headrace.build_supervisor_command(__name__, "--workers=1", *flags)
    with start_processes(*[command] * supervisor_count) as pool:
        pool.wait_until(
            lambda: len(worker_registry.list_workers(pool)) == supervisor_count, interval=1
        )
        harness.wait_until_idle(pool)
        submit(calls)
        submitted_at = time.monotonic()
        psutil.cpu_percent()
        pool.wait_until(lambda: job_log.have_all_started(calls), interval=0.5)
        idle_cpu = 100 - psutil.cpu_percent()
        pool.wait_until(lambda: len(job_log.get_spans(calls)) == len(calls), interval=0.2)
    spans = job_log.get_spans(calls)
    harness.assert_equal("calls that ran once", job_log.count_single_executions(calls), len(calls))
    harness.assert_equal(
        "calls past the limit", max(0, job_log.compute_peak_concurrency(spans) - LIMIT), 0
    )
    # From when all the work is submitted until the first run has started its last step.
    window = submitted_at + 1, min(job_log.get_start_times(calls[-LIMIT:]))
    return {
        "limit used %": 100 * job_log.compute_mean_concurrency(spans, window) / LIMIT,
        "idle CPU %": idle_cpu,
    }


WORKLOADS = [
    Workload(f"{name}{suffix}", "postgres-1ms", partial(measure_utilization, submit, *arguments))
    for name, submit in (("jobs", enqueue_jobs), ("steps", dispatch_runs))
    for suffix, arguments in (
        *[(f"-{size}", (size,)) for size in FLEET_SIZES],
        ("-spread-64", (64, SPREAD_FLAG)),
    )
]

TARGETS = [
    Target(
        f"64 supervisors 1 ms away share a limit of {LIMIT}, on {name} of 0.5 to 1.5 s",
        (f"fleet/{name}-64/postgres-1ms", "limit used %"),
        "at least",
        percent,
    )
    for name, percent in (("jobs", 95), ("steps", 92))
]
