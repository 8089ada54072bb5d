"""Many short runs, long runs, wide runs, and other work beside sleeping runs."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from inspect import unwrap
from itertools import batched
from typing import Any

from bench import harness, job_log, worker_registry
from bench.areas.drain import JOBS, get_drain_figure
from bench.model import (
    DATABASE_NAMES,
    LATENCY_DATABASES,
    OUR_DATABASES,
    Database,
    Figures,
    Target,
    Workload,
)
from bench.processes import MB, Processes, start_processes, sum_readings
from bench.systems import headrace
from bench.systems.headrace import app, noop
from headrace import Run, Workflow

SLEEPING = 100_000
CHECKED_RUNS = 10_000

app.on_worker_start(worker_registry.register_worker)
app.group("steps", concurrency_limit=8)


@app.workflow
async def run_chain(wf: Workflow, first: int, steps: int) -> int:
    return sum([await wf.step(noop, number) for number in range(first, first + steps)])


@app.workflow
async def run_limited_chain(wf: Workflow, first: int, steps: int) -> int:
    limited_noop = noop.using(concurrency_group="steps")
    return sum([await wf.step(limited_noop, number) for number in range(first, first + steps)])


@app.workflow
async def run_fan_out(wf: Workflow, first: int, steps: int) -> int:
    return sum(await wf.for_each(noop, list(range(first, first + steps))))


# The same bodies with no argument digests, as baselines.
run_unmatched_chain = app.workflow(
    unwrap(run_chain), name="run_unmatched_chain", match_arguments=False
)
run_unmatched_fan_out = app.workflow(
    unwrap(run_fan_out), name="run_unmatched_fan_out", match_arguments=False
)


@app.workflow
async def await_approval(wf: Workflow, first: int) -> None:
    for number in range(first, first + 10):
        await wf.step(noop, number)
    await wf.wait_for("approved")


@app.workflow
async def sleep_one_day(wf: Workflow, number: int) -> None:
    job_log.record_start(number)
    await wf.sleep("1d")


def measure_headrace(
    dispatch: Callable[[int, int], Run[Any]], runs: int, steps_per_run: int
) -> Figures:
    steps = harness.allocate_numbers(runs * steps_per_run)
    handles = [dispatch(first, steps_per_run) for first in steps[::steps_per_run]]

    def is_drained() -> bool:
        return not any(app.runs(state=state, limit=1) for state in ("waiting", "running"))

    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        figures = harness.measure_drain(pool, steps, is_drained, unit="step")
    harness.assert_equal(
        "the sum of the results", sum(run.result(timeout=0) for run in handles), sum(steps)
    )
    return figures


def measure_dbos(runs: int, steps_per_run: int) -> Figures:
    from bench.systems import dbos as system

    system.install_schema()
    steps = harness.allocate_numbers(runs * steps_per_run)
    with start_processes(*system.prepare_chains(steps, steps_per_run)) as pool:
        return harness.measure_drain(pool, steps, system.is_drained, unit="step")


def measure_many_runs(measure: Callable[[int, int], Figures]) -> Figures:
    return measure(harness.scale_size(1000), 10)


def measure_one_run(measure: Callable[[int, int], Figures], steps: int) -> Figures:
    return measure(1, harness.scale_size(steps))


def dispatch_sleeping_runs(pool: Processes, size: int) -> float:
    """Add sleeping runs, and return the memory of the largest worker."""
    runs = harness.allocate_numbers(size)

    async def dispatch() -> None:
        for some in batched(runs, 1000, strict=False):
            await asyncio.gather(*map(sleep_one_day.adispatch, some))

    asyncio.run(dispatch())
    pool.wait_until(lambda: job_log.have_all_started(runs))
    harness.wait_until_idle(pool)
    return (
        max(
            sum_readings(lambda w: w.memory_info().rss, [worker])
            for worker in worker_registry.list_workers(pool)
        )
        / MB
    )


def measure_drain_beside_sleeping() -> Figures:
    size = harness.scale_size(SLEEPING, minimum=10)
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        few = dispatch_sleeping_runs(pool, size // 10)
        all_of_them = dispatch_sleeping_runs(pool, size - size // 10)
    figures = headrace.measure_drain(
        harness.scale_size(JOBS), command=headrace.build_supervisor_command(__name__)
    )
    harness.assert_equal(
        "runs that ended", app.runs(state="succeeded") + app.runs(state="failed"), []
    )
    return figures | {"worker MB at a tenth": few, "worker MB": all_of_them}


def measure_check() -> Figures:
    """Time `headrace check`, with its start-up, over runs that wait after 10 steps."""
    run_count = harness.scale_size(CHECKED_RUNS)
    steps = harness.allocate_numbers(run_count * 10)

    async def dispatch() -> list[Run[None]]:
        return await asyncio.gather(*map(await_approval.adispatch, steps[::10]))

    runs = asyncio.run(dispatch())
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        pool.wait_until(lambda: job_log.have_all_started(steps))
        harness.wait_until_idle(pool)
    waiting_count = sum(run.status().signals == ["approved"] for run in runs)
    harness.assert_equal("runs that wait for the signal", waiting_count, run_count)
    command = [sys.executable, "-m", "headrace", "check", f"{__name__}:app", "--json"]
    started_at = time.monotonic()
    report = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    seconds = time.monotonic() - started_at
    harness.assert_equal("problems", json.loads(report)["problems"], [])
    return {"seconds": seconds, "runs/s": run_count / seconds}


_unmatched_chain = partial(measure_headrace, run_unmatched_chain.dispatch)
_unmatched_fan = partial(measure_headrace, run_unmatched_fan_out.dispatch)
_chain = partial(measure_headrace, run_chain.dispatch)
_limited_chain = partial(measure_headrace, run_limited_chain.dispatch)
_fan = partial(measure_headrace, run_fan_out.dispatch)

WORKLOADS = [
    workload
    for db in LATENCY_DATABASES
    for workload in (
        Workload("many-headrace", db, partial(measure_many_runs, _chain)),
        Workload("many-dbos", db, partial(measure_many_runs, measure_dbos)),
        Workload("chain-1000-headrace", db, partial(measure_one_run, _chain, 1000)),
        Workload("limited-chain-headrace", db, partial(measure_one_run, _limited_chain, 1000)),
        Workload("chain-1000-dbos", db, partial(measure_one_run, measure_dbos, 1000)),
    )
] + [
    workload
    for db in OUR_DATABASES
    for workload in (
        Workload("chain-10000-headrace", db, partial(measure_one_run, _chain, 10_000)),
        Workload("for-each-1000-headrace", db, partial(measure_one_run, _fan, 1000)),
        Workload("for-each-10000-headrace", db, partial(measure_one_run, _fan, 10_000)),
        Workload("many-unmatched", db, partial(measure_many_runs, _unmatched_chain)),
        Workload("for-each-10000-unmatched", db, partial(measure_one_run, _unmatched_fan, 10_000)),
        Workload("check", db, measure_check),
        Workload("beside-sleeping", db, measure_drain_beside_sleeping),
    )
]


def _create_targets(db: Database) -> list[Target]:
    on, sleeping = f"on {DATABASE_NAMES[db]}", f"workflows/beside-sleeping/{db}"
    return [
        *(
            Target(
                f"{description} {on}, against {baseline_name}",
                (f"workflows/{name}-headrace/{db}", "steps/s"),
                "at least",
                factor,
                baselines=((f"workflows/{other}/{db}", "steps/s"),),
            )
            for description, name, factor, baseline_name, other in (
                ("1,000 runs of 10 steps", "many", 12, "DBOS", "many-dbos"),
                ("One run of 10,000 steps", "chain-10000", 1 / 1.5, "1,000", "chain-1000-headrace"),
                (
                    "`for_each` of 10,000",
                    "for-each-10000",
                    1 / 1.5,
                    "1,000",
                    "for-each-1000-headrace",
                ),
            )
        ),
        *(
            Target(
                f"{description} {on}, against no argument digests",
                (f"workflows/{name}-headrace/{db}", "steps/s"),
                "at least",
                0.9,
                baselines=((f"workflows/{name}-unmatched/{db}", "steps/s"),),
            )
            for description, name in (
                ("1,000 runs of 10 steps", "many"),
                ("`for_each` of 10,000", "for-each-10000"),
            )
        ),
        Target(
            f"`headrace check` of {CHECKED_RUNS:,} waiting runs of 10 steps {on}",
            (f"workflows/check/{db}", "seconds"),
            "at most",
            30,
        ),
        Target(
            f"Drain beside {SLEEPING:,} sleeping runs {on}, against none",
            (sleeping, "jobs/s"),
            "at least",
            0.9,
            baselines=(get_drain_figure(db),),
        ),
        Target(
            f"Worker memory with those runs {on}, against a tenth of them",
            (sleeping, "worker MB"),
            "at most",
            1.1,
            baselines=((sleeping, "worker MB at a tenth"),),
        ),
    ]


TARGETS = [
    *(
        Target(
            f"Sequential steps under a limit on {DATABASE_NAMES[db]}, against DBOS",
            (f"workflows/limited-chain-headrace/{db}", "steps/s"),
            "at least",
            factor,
            baselines=((f"workflows/chain-1000-dbos/{db}", "steps/s"),),
        )
        for db, factor in (("postgres-1ms", 2.5), ("postgres", 1), ("sqlite", 2))
    ),
    *(target for db in OUR_DATABASES for target in _create_targets(db)),
]
