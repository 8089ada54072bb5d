"""asyncio and anyio in a workflow's body."""

import asyncio
from contextlib import aclosing, suppress

import anyio
import pytest

from headrace import App, BudgetExceeded, RunFailed
from headrace.testing import sandbox
from support.waiting import WAIT_TIMEOUT, wait_until


@pytest.fixture(params=["cached", "evicted"], autouse=True)
def cache_size(request, monkeypatch):
    if request.param == "evicted":
        monkeypatch.setattr("headrace.workflows.execution.cache.MAX_BODIES", 0)


class Program:
    """A workflow in a sandbox. Its step `note(name)` fails if `name` is in `failing_names`."""

    def __init__(self, app, box):
        self.app, self.box, self.executed, self.failing_names = app, box, [], set()

        @app.task(max_attempts=1)
        def note(name):
            self.executed.append(name)
            assert name not in self.failing_names
            return name

        self.note = note

    def start_run(self, body, **options):
        @self.app.workflow(**options)
        async def flow(wf):
            return await body(wf, lambda name, delay=0: wf.step(self.note.using(delay=delay), name))

        run = flow.dispatch()
        self.box.drain()
        return run

    def advance_clock(self, *durations):
        for duration in durations:
            self.box.advance(duration)
            self.box.drain()


@pytest.fixture
def program(tmp_path):
    app = App(f"sqlite:///{tmp_path}/unused.db")
    with sandbox(app) as box:
        yield Program(app, box)
    app.close()


def list_calls(run):
    return [(call.kind, call.state) for call in run.history()]


def test_sleep_is_durable(program):
    async def body(wf, step):
        started_at = asyncio.get_running_loop().time()
        await asyncio.sleep(0)
        await asyncio.sleep(3600)
        return round(asyncio.get_running_loop().time() - started_at)

    run = program.start_run(body)
    program.advance_clock(3599)
    assert "a sleep until" in run.why()
    program.advance_clock(1)
    assert run.result(timeout=0) == 3600
    assert list_calls(run) == [("sleep", "succeeded")]


@pytest.mark.parametrize("timeout", [asyncio.timeout, anyio.fail_after])
def test_timeout_cancels_its_step_and_a_retry_restarts_both(program, timeout):
    async def body(wf, step):
        if timeout is asyncio.timeout:
            async with timeout(10):
                return await step("slow", 15)
        with timeout(10):
            return await step("slow", 15)

    run = program.start_run(body)
    assert "a timeout until" in run.why()
    program.advance_clock(10, 10)
    with pytest.raises(RunFailed, match="TimeoutError"):
        run.result(timeout=0)
    assert list_calls(run) == [("step", "cancelled"), ("timeout", "timed out")]
    assert program.executed == []
    run.retry()
    program.box.drain()
    assert run.result(timeout=0) == "slow"


def test_timeout_around_code_that_does_not_wait_is_not_journaled(program):
    async def body(wf, step):
        async with asyncio.timeout(10):
            await asyncio.sleep(0)

    run = program.start_run(body)
    assert (run.result(timeout=0), run.history()) == (None, [])


def test_timer_that_a_budget_refuses_fails_the_run(program):
    async def body(wf, step):
        while True:
            await asyncio.sleep(1)

    run = program.start_run(body, max_transitions=2)
    program.advance_clock(1, 1)
    with pytest.raises(BudgetExceeded):
        run.result(timeout=0)


def test_retry_of_a_task_group_repeats_only_the_unfinished_steps(program):
    async def body(wf, step):
        async def clean_up_after(call):
            try:
                return await call
            except asyncio.CancelledError:
                await step("cleanup")
                raise

        async with asyncio.TaskGroup() as group:
            calls = [step("first"), step("bad", 1), clean_up_after(step("last", 5))]
            tasks = [group.create_task(call) for call in calls]
        return [task.result() for task in tasks]

    program.failing_names.add("bad")
    run = program.start_run(body)
    program.advance_clock(1)
    assert run.status().state == "failed"
    program.failing_names.clear()
    run.retry()
    program.advance_clock(0, 5)
    assert run.result(timeout=0) == ["first", "bad", "last"]
    assert program.executed == ["first", "bad", "cleanup", "bad", "last"]


def test_wait_and_as_completed_keep_the_order_of_their_arguments(program):
    names = [str(number) for number in range(12)]

    async def body(wf, step):
        completed = [await call for call in asyncio.as_completed([step(name) for name in names])]
        futures = [asyncio.gather(step(name)) for name in names]
        done, _ = await asyncio.wait(futures[::-1])
        return [completed, [future.result()[0] for future in done]]

    assert program.start_run(body).result(timeout=0) == [names, names[::-1]]


def test_tasks_that_outlive_the_body_are_cancelled_and_clean_up(program):
    async def body(wf, step):
        async def run_in_background():
            try:
                await step("never", 60)
            finally:
                await step("cleanup")

        task = asyncio.create_task(run_in_background())
        await step("main")
        return task.done()

    run = program.start_run(body)
    program.advance_clock(60)
    assert (run.result(timeout=0), program.executed) == (False, ["main", "cleanup"])


def test_async_generator_may_call_steps_while_it_is_closed(program):
    async def body(wf, step):
        async def generate_pages(name):
            try:
                yield await step(name)
            finally:
                await step(f"close {name}")

        async with aclosing(generate_pages("a")) as pages:
            await anext(pages)
        async for _ in generate_pages("b"):
            break
        await asyncio.sleep(1)

    run = program.start_run(body)
    program.advance_clock(1)
    assert run.result(timeout=0) is None
    assert program.executed == ["a", "close a", "b", "close b"]


def test_wf_gather_resumes_and_cancels_its_branches_in_the_released_order(program):
    async def body(wf, step):
        async def guard(name, call):
            try:
                return await call
            finally:
                await step(f"after {name}")

        def branch(name):
            return guard(name, step(name, 5))

        await wf.gather(wf.gather(branch("a"), branch("b")), branch("c"), step("bad"))

    program.failing_names.add("bad")
    run = program.start_run(body)
    jobs = [program.app.job(call.job_ids[0]) for call in run.history()]
    assert [job.status().args["name"] for job in jobs] == [
        *("c", "bad", "a", "b"),
        *("after a", "after b", "after c"),
    ]


def test_evicting_a_body_with_tasks_starts_nothing(program):
    async def body(wf, step):
        async def wait_for_signal():
            try:
                await wf.wait_for("never")
            finally:
                await asyncio.gather(step("cleanup"), asyncio.sleep(1))

        async with anyio.create_task_group() as outer, asyncio.TaskGroup() as inner:
            outer.start_soon(wait_for_signal)
            inner.create_task(wait_for_signal())
            await step("first")

    run = program.start_run(body)
    program.advance_clock(5)
    assert list_calls(run) == [("step", "succeeded"), *[("wait_for", "waiting")] * 2]
    assert program.executed == ["first"]


def test_pydantic_ai_agent_calls_steps_from_its_tools(program):
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    async def body(wf, step):
        async def search() -> str:
            return await step("found")

        async def fetch() -> str:
            return await step("fetched")

        return (await Agent(TestModel(), tools=[search, fetch]).run("Go.")).output

    assert program.start_run(body).result(timeout=0) == '{"search":"found","fetch":"fetched"}'
    assert program.executed == ["found", "fetched"]


def test_lock_that_two_runs_share_is_a_clear_error(program):
    lock = asyncio.Lock()

    async def body(wf, step):
        await lock.acquire()

    assert program.start_run(body, name="first").result(timeout=0) is None
    with pytest.raises(RunFailed, match="ForeignAwait"):
        program.start_run(body, name="second").result(timeout=0)


@pytest.mark.parametrize("cancels_calls", [False, True])
def test_body_that_polls_without_a_timer_has_stalled(program, cancels_calls):
    async def body(wf, step):
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await (wf.wait_for("go") if cancels_calls else asyncio.sleep(0))

    with pytest.raises(RunFailed, match="blocks or spins"):
        program.start_run(body, stall_timeout=0.2).result(timeout=0)


def test_cancelling_a_task_stops_its_running_step(app, work, executed):
    @app.task
    async def slow():
        executed.append("start")
        try:
            await asyncio.sleep(WAIT_TIMEOUT)
        finally:
            executed.append("stop")

    @app.workflow
    async def flow(wf):
        task = asyncio.create_task(wf.step(slow))
        await wf.wait_for("stop")
        task.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(wf.wait_for("never"), 0.05)
        await wf.wait_for("finish")
        return task.cancelled()

    work()
    run = flow.dispatch()
    wait_until(lambda: executed)
    run.signal("stop")
    wait_until(lambda: executed == ["start", "stop"])
    run.signal("finish")
    assert run.result(timeout=WAIT_TIMEOUT) is True
