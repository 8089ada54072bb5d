"""`wf.continue_as_new`."""

import asyncio
import threading
from contextlib import closing
from datetime import timedelta

import pytest

from headrace import App, BudgetExceeded, InvalidState, InvalidValue, JobFailed, RunFailed
from support.connections import connect
from support.inline_worker import run_inline_worker
from support.waiting import WAIT_TIMEOUT, wait_until


@pytest.fixture
def echo(app, executed):
    @app.task(max_attempts=1, cost_units=2)
    def echo(value):
        executed.append(value)
        assert value != "bad"
        return value

    return echo


@pytest.mark.parametrize("cache_size", [0, 10])
def test_generation_has_new_history_and_budgets_but_keeps_cost(app, echo, monkeypatch, cache_size):
    monkeypatch.setattr("headrace.workflows.execution.cache.MAX_BODIES", cache_size)

    @app.workflow(max_transitions=3)
    async def flow(wf, draws: list[str]):
        assert wf.budget["usage"]["transitions"] == 0
        assert wf.budget["usage"]["cost_units"] == 2 * len(draws)
        wf.publish_event(len(draws))
        for draw in (str(wf.generate_uuid()), str(wf.random.random())):
            draws = [*draws, await wf.step(echo, draw)]
        if len(draws) < 8:
            await wf.continue_as_new(draws)
        await wf.wait_for("end")
        return draws

    keyed = flow.using(unique_key="k", tags={"a": "b"})
    run = keyed.dispatch([])
    app.work(once=True)
    status = run.status()
    assert (status.generation, status.tags, keyed.dispatch([]).id) == (3, {"a": "b"}, run.id)
    assert [call.kind for call in run.history()] == ["continue_as_new", "step", "step", "wait_for"]
    assert len(run.tree().input["draws"]) == 6
    assert "it is in generation 3" in run.why()
    run.signal("end")
    app.work(once=True)
    assert len(set(run.result(timeout=0))) == 8
    assert [event.value for event in run.read_events()] == [0, 2, 4, 6]


def test_unread_signals_and_seen_event_ids_carry_over(app):
    @app.workflow
    async def flow(wf, values):
        if (value := await wf.wait_for("value")) is None:
            return values
        await wf.continue_as_new([*values, value])

    run = flow.dispatch([])
    for value in (1, 2, 3):
        run.signal("value", value, event_id=str(value))
    assert run.status().unread_signals == 3
    app.work(once=True)
    run.signal("value", 1, event_id="1")
    run.signal("value", None)
    app.work(once=True)
    assert run.result(timeout=0) == [1, 2, 3]


def test_timeout_spans_generations(app, box):
    times = []

    @app.workflow(timeout="1h")
    async def flow(wf):
        times.append(wf.now())
        await wf.sleep("25m")
        await wf.continue_as_new()

    run = flow.dispatch()
    for _ in range(3):
        box.drain()
        box.advance("25m")
    box.drain()
    assert (run.status().state, run.status().generation) == ("failed", 2)
    assert "timeout of 1h" in run.status().error
    assert times[-1] - times[0] >= timedelta(minutes=50)


def test_cost_budget_spans_generations_and_retry_resumes_the_last(app, echo, executed):
    @app.workflow(max_cost_units=6)
    async def flow(wf, number):
        if await wf.step(echo, number) < 4:
            await wf.continue_as_new(number + 1)

    run = flow.dispatch(0)
    app.work(once=True)
    with pytest.raises(BudgetExceeded):
        run.result(timeout=0)
    run.retry(max_cost_units=10)
    app.work(once=True)
    assert (run.status().state, executed) == ("succeeded", [0, 1, 2, 3, 4])


def test_finally_blocks_and_cleanups_run_before_the_next_generation(app, echo, executed):
    @app.workflow
    async def flow(wf, number):
        await wf.step(echo, f"start {number}")
        if number == 0:
            wf.add_cleanup(echo.using(queue="closing"), "cleanup")
            wf.add_compensation(echo, "compensation")
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(wf.continue_as_new(1))
            finally:
                await wf.step(echo, "finally")

    app.queue("closing")
    app.pause("queue:closing")
    run = flow.dispatch(0)
    app.work(once=True)
    assert "the cleanup of call 2, and then continues as new" in run.why()
    app.resume("queue:closing")
    app.work(once=True)
    assert executed == ["start 0", "finally", "cleanup", "start 1"]
    assert (run.status().state, run.status().budget["usage"]["cost_units"]) == ("succeeded", 8)


def test_started_child_carries_over_and_is_cancelled_with_the_run(app):
    @app.workflow
    async def child(wf):
        await wf.wait_for("never")

    @app.workflow
    async def flow(wf, is_first):
        if is_first:
            await wf.start(child)
            await wf.continue_as_new(False)
        await wf.wait_for("never")

    run = flow.dispatch(True)
    app.work(once=True)
    assert [status.state for status in app.runs()] == ["waiting"] * 2
    run.cancel()
    assert [status.state for status in app.runs()] == ["cancelled"] * 2


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("hold", "inside wf.hold_limits"),
        ("call", 'the wait_for "go" is unfinished'),
        ("arguments", "case"),
    ],
)
def test_invalid_continue_is_a_clear_error(app, case, message):
    app.group("browser", concurrency_limit=1)

    @app.workflow
    async def flow(wf, case):
        if case == "hold":
            async with wf.hold_limits("browser"):
                await wf.continue_as_new(case)
        elif case == "call":
            await wf.gather(wf.wait_for("go"), wf.continue_as_new(case))
        await wf.continue_as_new()

    run = flow.dispatch(case)
    app.work(once=True)
    with pytest.raises(RunFailed, match=message):
        run.result(timeout=0)
    assert run.status().generation == 0


def test_earlier_generations_are_pruned_while_the_run_continues(url):
    with closing(App(url, keep_finished=0)) as app, closing(connect(url)) as connection:

        @app.task(max_attempts=1)
        def read(text):
            assert text != "bad"

        @app.workflow
        async def flow(wf, number):
            with pytest.raises(JobFailed):
                await wf.step(read, "bad")
            await wf.step(read, "shared," * 5000)
            await wf.step(read, str(number) * 20_000)
            if number < 3:
                await wf.continue_as_new(number + 1)
            await wf.wait_for("end")

        with run_inline_worker(app, grace=0):
            run = flow.dispatch(0)
            wait_until(lambda: run.status().signals and len(app.jobs()) == 3)
            texts = {app.job(job.id).status().args["text"] for job in app.jobs()}
        assert texts == {"bad", "shared," * 5000, "3" * 20_000}
        query = "SELECT count(DISTINCT first_call_number) FROM headrace_shared_values"
        assert connection.execute(query).fetchone()[0] == 1


def test_signals_that_race_with_continue_as_new_arrive_once_and_in_order(project):
    tasks = project("""
        @app.task
        async def answer(value):
            return value

        @app.workflow
        async def session(wf, values):
            # The second wait is often cancelled just as its signal arrives.
            values.append(await wf.wait_for("message"))
            waiter = asyncio.create_task(wf.wait_for("message"))
            await wf.step(answer, 0)
            if not waiter.cancel():
                values.append(waiter.result())
            if None in values:
                return values
            await wf.continue_as_new(values)
    """)
    tasks.start_supervisor("--workers=2")
    run = tasks.session.dispatch([])
    wait_until(lambda: run.status().signals)
    for value in [*range(60), None]:
        run.signal("message", value)
    assert run.result(timeout=WAIT_TIMEOUT) == [*range(60), None]
    assert run.status().generation >= 30


def test_generation_and_unread_signals_show_in_the_cli_and_the_api(app, cli, site):
    @app.workflow
    async def flow(wf, is_first):
        await (wf.continue_as_new(False) if is_first else wf.wait_for("end"))

    run = flow.using(unique_key="k").signal_or_dispatch("other", 1, True)
    app.work(once=True)
    api_status = site.get(f"/api/run/{run.id}")["tree"]["status"]
    for shown in (cli.read_json("show", run.id), api_status):
        assert (shown["generation"], shown["unread_signals"]) == (1, 1)
    assert "continue_as_new succeeded" in cli("show", run.id)
    assert "its unread signal count is 1; it is in generation 1" in cli("why", run.id)


def test_next_generation_waits_for_a_cancelled_step_to_stop(app, work):
    has_started, may_stop = threading.Event(), threading.Event()

    @app.task
    async def linger():
        has_started.set()
        try:
            await asyncio.Future()
        finally:
            await asyncio.to_thread(may_stop.wait, WAIT_TIMEOUT)

    @app.workflow
    async def flow(wf, is_first):
        if is_first:
            step = asyncio.create_task(wf.step(linger))
            await wf.wait_for("go")
            step.cancel()
            await wf.continue_as_new(False)

    work()
    run = flow.dispatch(True)
    assert has_started.wait(WAIT_TIMEOUT)
    run.signal("go")
    wait_until(lambda: "to stop, and then continues as new" in run.why())
    may_stop.set()
    run.result(timeout=WAIT_TIMEOUT)
    assert run.status().generation == 1


@pytest.fixture
def browsing_run(app, echo):
    """Each of its two generations holds a group. Its run's own cleanups are in a paused queue."""
    app.group("browser", concurrency_limit=1)
    app.queue("cleanups")

    @app.workflow
    async def flow(wf, turn: int):
        wf.add_compensation(echo, f"undo {turn}")
        wf.add_cleanup(echo.using(queue="cleanups"), f"log out {turn}")
        async with wf.hold_limits("browser"):
            wf.add_cleanup(echo.using(concurrency_group="browser"), f"close {turn}")
            await wf.step(echo.using(concurrency_group="browser"), f"open {turn}")
        if not turn:
            await wf.continue_as_new(1)

    app.pause("queue:cleanups")
    run = flow.dispatch(0)
    app.work(once=True)
    assert "the cleanup of call 2, and then continues as new" in run.why()
    app.resume("queue:cleanups")
    return run


def test_each_generation_has_its_own_holds_and_cleanups(app, browsing_run, executed):
    app.work(once=True)
    assert executed == [f"{verb} {n}" for n in (0, 1) for verb in ("open", "close", "log out")]
    status = browsing_run.status()
    assert (status.state, status.generation, status.pending_cleanups) == ("succeeded", 1, 0)
    assert status.budget["usage"]["cost_units"] == 2 * len(executed)
    assert app.limits("group:browser").in_use["jobs"] == 0


def test_cancel_between_generations_compensates_and_can_be_retried(app, browsing_run, executed):
    browsing_run.cancel()
    app.work(once=True)
    assert executed == ["open 0", "close 0", "log out 0", "undo 0"]
    assert browsing_run.status().generation == 0
    with pytest.raises(InvalidState, match="from_call=1"):
        browsing_run.retry()
    browsing_run.retry(from_call=1)
    app.work(once=True)
    assert executed[4:] == [f"{verb} {n}" for n in (0, 1) for verb in ("open", "close", "log out")]
    assert browsing_run.status().state == "succeeded"


def test_retry_from_a_call_of_an_earlier_generation_is_an_error(app, echo):
    @app.workflow
    async def flow(wf, value):
        await wf.step(echo, value)
        await wf.continue_as_new("bad")

    run = flow.dispatch("good")
    app.work(once=True)
    with pytest.raises(InvalidValue, match="from_call"):
        run.retry(from_call=1)
    assert run.status().state == "failed"
