"""One run that takes many turns, each a signal and a step, and continues as new."""

import time

from bench import harness, worker_registry
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import Processes, read_cpu_seconds, start_processes
from bench.systems import headrace
from bench.systems.headrace import app
from headrace import Run, Workflow

TURNS = 50_000
TURNS_PER_GENERATION = 250  # The sender is up to one generation ahead, so it races each restart.

app.on_worker_start(worker_registry.register_worker)


@app.task
async def take_turn(number: int) -> int:
    return number


@app.workflow
async def converse(wf: Workflow, first: int) -> None:
    for number in range(first, first + TURNS_PER_GENERATION):
        harness.assert_equal("the next signal", await wf.wait_for("message"), number)
        await wf.step(take_turn, number)
    await wf.continue_as_new(first + TURNS_PER_GENERATION)


def wait_for_turn(run: Run[None], number: int) -> None:
    """Wait until `run` has started the generation that has the turn `number`."""
    while (status := run.status()).generation < number // TURNS_PER_GENERATION:
        harness.assert_equal("the run's error", status.error, None)
        time.sleep(0.02)


def measure_turns(pool: Processes, run: Run[None], numbers: range) -> tuple[float, float]:
    """Return the wall and CPU seconds of these turns. A lost or reordered signal fails the run."""
    started_at, cpu_seconds = time.monotonic(), read_cpu_seconds(pool.list_processes())
    for number in numbers:
        if number % TURNS_PER_GENERATION == 0:
            wait_for_turn(run, number - TURNS_PER_GENERATION)
        run.signal("message", number)
    wait_for_turn(run, numbers.stop)
    return time.monotonic() - started_at, read_cpu_seconds(pool.list_processes()) - cpu_seconds


def measure_session() -> Figures:
    turn_count = 1000 * harness.scale_size(TURNS // 1000, minimum=2)
    with start_processes(headrace.build_supervisor_command(__name__)) as pool:
        take_turn.enqueue(0).result(timeout=60)
        run = converse.dispatch(0)
        first = measure_turns(pool, run, range(1000))
        middle = measure_turns(pool, run, range(1000, turn_count - 1000))
        last = measure_turns(pool, run, range(turn_count - 1000, turn_count))
    return {
        "turns": turn_count,
        "turns/s": turn_count / (first[0] + middle[0] + last[0]),
        "first thousand s": first[0],
        "last thousand s": last[0],
        "first thousand CPU s": first[1],
        "last thousand CPU s": last[1],
    }


WORKLOADS = [Workload("session", db, measure_session, timeout_factor=6) for db in OUR_DATABASES]

TARGETS = [
    Target(
        f"CPU for the last 1,000 of {TURNS:,} turns on {DATABASE_NAMES[db]}, against the first",
        (f"long_runs/session/{db}", "last thousand CPU s"),
        "at most",
        1.2,
        baselines=((f"long_runs/session/{db}", "first thousand CPU s"),),
    )
    for db in OUR_DATABASES
]
