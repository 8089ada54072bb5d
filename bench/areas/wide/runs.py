"""Long-lived runs: many of one call in a run, many runs, and the operations on them."""

import asyncio
import json
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench import harness, job_log, web
from bench.areas.wide import timing
from bench.areas.wide.timing import COMMAND_SAMPLES, Case, Cost, time_async_calls, time_calls
from headrace import Run, Workflow

app = timing.create_app()
app.group("browser", concurrency_limit=8)
app.group("user:*", concurrency_limit=4)


@app.task
async def echo(number: int) -> int:
    return number


@app.task
async def record(number: int) -> None:
    job_log.record_start(number)


@app.task(max_attempts=1)
async def fail_odd(number: int) -> None:
    if number % 2:
        raise ValueError(f"{number} is odd.")


@app.workflow
async def add_cleanups(wf: Workflow, count: int) -> int:
    for number in range(count):
        wf.add_cleanup(echo, number)
    return count


@app.workflow
async def hold_repeatedly(wf: Workflow, count: int) -> int:
    for _ in range(count):
        async with wf.hold_limits("browser"):
            pass
    return count


@app.workflow
async def restart(wf: Workflow, count: int, generation: int = 0) -> int:
    if generation < count:
        await wf.continue_as_new(count, generation + 1)
    return generation


@app.workflow
async def report_turns(wf: Workflow, count: int) -> int:
    for number in range(count):
        wf.set_metadata({"turn": await wf.step(echo, number)})
        wf.publish_event(number)
    return count


@app.workflow
async def run_task_group(wf: Workflow, count: int) -> int:
    semaphore = asyncio.Semaphore(10)

    async def run_step(number: int) -> int:
        async with semaphore, asyncio.timeout(3600):
            return await wf.step(echo, number)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(run_step(number)) for number in range(count)]
    return sum(task.result() == number for number, task in enumerate(tasks))


@app.workflow
async def collect_failures(wf: Workflow, count: int) -> int:
    return len(await wf.for_each(fail_odd, list(range(count)), max_failures=count))


@app.workflow
async def await_quorum(wf: Workflow, count: int) -> int:
    return len(await wf.for_each(echo, list(range(count)), min_successes=1 + count // 2))


@app.workflow(step_groups="user:{user}", timeout="1d")
async def browse(wf: Workflow, number: int, user: int) -> None:
    async with wf.hold_limits("browser"):
        wf.add_cleanup(record, number)
        await wf.step(echo, number)


@app.workflow
async def converse(wf: Workflow) -> None:
    while True:
        number = await wf.wait_for("message")
        wf.set_metadata({"last": number})
        await wf.step(record, number)


@app.workflow
async def fail_at_end(wf: Workflow, count: int) -> None:
    await wf.gather(*(wf.step(echo, number) for number in range(count)))
    raise ValueError("This run always fails.")


BODIES: dict[str, Any] = {
    "cleanup": add_cleanups,
    "hold": hold_repeatedly,
    "continue_as_new": restart,
    "step with metadata and event": report_turns,
    "asyncio task": run_task_group,
    "max_failures": collect_failures,
    "min_successes": await_quorum,
}


def run_body(workflow: Any, count: int) -> None:
    harness.assert_equal("the run's result", workflow.dispatch(count).result(), count)


def measure_bodies(size: int) -> Iterator[Cost]:
    with timing.start_supervisor(__name__):
        for workflow in BODIES.values():
            yield timing.time_after_warm_up(size, partial(run_body, workflow))


def measure_holds(size: int) -> Iterator[Cost]:
    async def dispatch_runs(numbers: range) -> None:
        users = timing.draw_skewed(len(numbers), 1 + len(numbers) // 5)
        await asyncio.gather(*map(browse.adispatch, numbers, users, strict=True))

    def run_all(count: int) -> None:
        asyncio.run(dispatch_runs(numbers := harness.allocate_numbers(count)))
        timing.wait_for_jobs(pool, numbers)

    with timing.start_supervisor(__name__) as pool:
        yield timing.time_after_warm_up(size, run_all)


def measure_sessions(size: int) -> Iterator[Cost]:
    """Start `size` sessions, signal each again, and then search and check them as they wait."""
    keys = [str(key) for key in random.Random(size).sample(range(size), size)]
    sessions = [converse.using(unique_key=key, tags={"key": key}) for key in keys]

    def send_messages() -> None:
        numbers = harness.allocate_numbers(size)
        for session, number in zip(sessions, numbers, strict=True):
            session.signal_or_dispatch("message", number)
        timing.wait_for_jobs(pool, numbers)

    async def send_messages_async() -> None:
        numbers = harness.allocate_numbers(size)
        for session, number in zip(sessions, numbers, strict=True):
            await session.asignal_or_dispatch("message", number)
        timing.wait_for_jobs(pool, numbers)

    with timing.start_supervisor(__name__) as pool:
        echo.enqueue(0).result()
        yield timing.time_per_item(size, send_messages)
        yield timing.time_per_item(size, lambda: asyncio.run(send_messages_async()))
    [status] = app.runs(tags={"key": keys[0]})
    harness.assert_equal("the keys of the run's metadata", [*status.metadata], ["last"])
    yield time_calls(lambda key: app.runs(tags={"key": key}), keys[:31])
    yield time_async_calls(lambda key: app.aruns(tags={"key": key}), keys[:31])
    yield time_calls(
        lambda key: timing.run_headrace(f"runs --tag=key={key}"), keys[:COMMAND_SAMPLES]
    )
    with web.start_server() as client:
        yield time_calls(lambda key: client.get(f"/api/runs?tag=key={key}"), keys[:31])
    for check in (
        app.check_compatibility,
        lambda: asyncio.run(app.acheck_compatibility()),
        lambda: json.loads(timing.run_headrace(f"check {__name__}:app --json"))["problems"],
    ):
        yield timing.time_per_item(
            size, lambda check=check: harness.assert_equal("problems", check(), [])
        )


def measure_retries(size: int) -> Iterator[Cost]:
    """Retry a run of `size` calls from its middle."""
    with timing.start_supervisor(__name__) as pool:
        runs: list[Run[None]] = [fail_at_end.dispatch(size) for _ in timing.INTERFACES]
        pool.wait_until(lambda: all(run.status().error for run in runs), interval=0.1)
    call = runs[0].history()[size // 2].number
    with web.start_server() as client:
        for retry in (
            partial(runs[0].retry, from_call=call),
            lambda: asyncio.run(runs[1].aretry(from_call=call)),
            partial(timing.run_headrace, f"retry {runs[2].id} --from-call={call}"),
            partial(client.post, f"/api/run/{runs[3].id}/retry", {"from_call": call}),
        ):
            yield timing.time_per_item(size, retry)
    harness.assert_equal("runs that are still failed", app.runs(state="failed"), [])


CASES = {
    "calls-of-one-run": Case(measure_bodies, 500, [*BODIES]),
    "runs-awaiting-holds": Case(measure_holds, 500, ["run"]),
    "sessions": Case(
        measure_sessions,
        1000,
        [
            *timing.list_labels("signal_or_dispatch", interfaces=("sync", "async")),
            *timing.list_labels("find by tag"),
            *timing.list_labels("check", interfaces=("sync", "async", "command")),
        ],
    ),
    "calls-to-retry": Case(measure_retries, 2000, timing.list_labels("from_call")),
}
