"""A budget is checked before anything is spent, and holds for a whole tree of runs."""

import asyncio
import threading
from contextlib import closing, suppress

import pytest

from headrace import (
    BudgetExceeded,
    Cancelled,
    InvalidState,
    InvalidValue,
    JobFailed,
    RunFailed,
    Throttled,
    current_job,
)
from support.connections import connect
from support.waiting import WAIT_TIMEOUT, wait_until


@pytest.fixture
def spend(app, executed):
    @app.task(cost_units=lambda cost: cost)
    def spend(cost):
        executed.append(cost)
        return cost

    return spend


def get_exceeded_budget(app, run):
    app.work(once=True)
    with pytest.raises(BudgetExceeded) as raised:
        run.result(timeout=0)
    assert run.status().state == "failed"
    return raised.value.limit


def get_usage(run):
    return run.status().budget["usage"]


def test_budget_reports_limits_and_usage(app, spend):
    @app.workflow(
        max_transitions=20,
        max_for_each_items=12,
        max_state_bytes="32KiB",
        max_cost_units=40,
        max_started_workflows=8,
    )
    async def research(wf, topic):
        assert wf.budget["usage"]["cost_units"] == 0
        await wf.step(spend, 1)
        await wf.for_each(spend, [5] * 7)
        return wf.budget

    run = research.dispatch("solar")
    app.work(once=True)
    expected = {
        "limits": {
            "max_transitions": 20,
            "max_for_each_items": 12,
            "max_state_bytes": 32768,
            "max_cost_units": 40,
            "max_started_workflows": 8,
        },
        "usage": {
            "transitions": 2,
            "for_each_items": 7,
            "state_bytes": len('{"topic":"solar"}') + 8,
            "cost_units": 36,
            "started_workflows": 0,
        },
    }
    assert run.result(timeout=0) == run.status().budget == expected


def test_step_over_max_cost_units_starts_only_after_the_budget_is_raised(app, spend, executed):
    @app.workflow(max_cost_units=10)
    async def over_budget(wf):
        return await wf.step(spend, 9) + await wf.step(spend, 50)

    run = over_budget.dispatch()
    assert get_exceeded_budget(app, run) == "max_cost_units"
    assert (executed, get_usage(run)["cost_units"], get_usage(run)["transitions"]) == ([9], 9, 1)
    run.retry()
    assert get_exceeded_budget(app, run) == "max_cost_units"
    run.retry(max_cost_units=59)
    app.work(once=True)
    assert (run.result(timeout=0), executed) == (59, [9, 50])


def test_for_each_is_refused_atomically_and_the_body_can_catch_the_error(app, spend, executed):
    @app.workflow(max_cost_units=40, max_for_each_items=12)
    async def fall_back(wf):
        limits = []
        for items in ([0] * 13, [5] * 12, [5] * 8):
            try:
                await wf.for_each(spend, items)
            except BudgetExceeded as error:
                limits.append(error.limit)
        return limits

    run = fall_back.dispatch()
    app.work(once=True)
    assert run.result(timeout=0) == ["max_for_each_items", "max_cost_units"]
    assert executed == [5] * 8


def test_endless_loop_stops_at_max_transitions(app, spend, executed):
    @app.workflow(max_transitions=7)
    async def endless(wf):
        while True:
            await wf.step(spend, 0)
            await wf.sleep(0)

    run = endless.dispatch()
    assert get_exceeded_budget(app, run) == "max_transitions"
    assert (len(executed), get_usage(run)["transitions"]) == (4, 7)


def test_result_over_max_state_bytes_is_stored(app, executed):
    @app.task
    def verbose(size):
        executed.append(size)
        return "x" * size

    @app.workflow(max_state_bytes=100)
    async def single(wf, padding=""):
        return len(await wf.step(verbose, 500))

    @app.workflow(max_state_bytes=100)
    async def many(wf):
        return len("".join(await wf.for_each(verbose, [60, 61])))

    for workflow, expected in ((single, 500), (many, 121)):
        run = workflow.dispatch()
        assert get_exceeded_budget(app, run) == "max_state_bytes"
        run.retry(max_state_bytes="1kB")
        app.work(once=True)
        assert run.result(timeout=0) == expected
    assert sorted(executed) == [60, 61, 500]
    with pytest.raises(BudgetExceeded, match="max_state_bytes"):
        single.dispatch("x" * 100)


def test_children_of_children_count_against_the_root(app):
    @app.workflow(max_started_workflows=5)
    async def nest(wf, depth):
        return (
            depth if depth == 8 else await wf.call(nest.using(max_started_workflows=99), depth + 1)
        )

    run = nest.dispatch(0)
    assert get_exceeded_budget(app, run) == "max_started_workflows"
    assert (len(app.runs()), get_usage(run)["started_workflows"]) == (6, 5)
    run.retry(max_started_workflows=8)
    app.work(once=True)
    assert (run.result(timeout=0), len(app.runs())) == (8, 9)


def test_each_retry_is_charged_before_it_starts(app, executed):
    @app.task(cost_units=4, max_attempts=9, retry_delay=0)
    def flaky():
        executed.append(1)
        assert len(executed) == 4

    @app.workflow(max_cost_units=11)
    async def retry_on_refusal(wf):
        await wf.step(flaky)

    run = retry_on_refusal.dispatch()
    assert get_exceeded_budget(app, run) == "max_cost_units"
    assert (len(executed), get_usage(run)["cost_units"]) == (2, 8)
    run.retry(max_cost_units=100)
    app.work(once=True)
    assert (run.status().state, get_usage(run)["cost_units"]) == ("succeeded", 16)


def test_throttled_attempt_is_free(app, work, executed):
    @app.task(cost_units=4)
    def throttled():
        executed.append(1)
        if len(executed) < 3:
            raise Throttled(retry_after=0.01)

    @app.workflow(max_cost_units=4)
    async def wait_on_throttle(wf):
        await wf.step(throttled)

    work()
    run = wait_on_throttle.dispatch()
    run.result(timeout=WAIT_TIMEOUT)
    assert (len(executed), get_usage(run)["cost_units"]) == (3, 4)


def test_charges_replace_the_declared_cost_by_meter(app):
    @app.task(cost_units={"tokens": 100, "cents": 2})
    def call_model(tokens):
        current_job().charge(tokens=tokens - 1)
        current_job().charge(tokens=1)

    @app.workflow(max_cost_units={"tokens": 150, "cents": 50})
    async def chat(wf):
        for tokens in (10, 30, 90, 5):
            await wf.step(call_model, tokens)

    run = chat.dispatch()
    assert get_exceeded_budget(app, run) == "max_cost_units"
    assert get_usage(run)["cost_units"] == {"tokens": 130, "cents": 6}
    assert '"tokens"' in run.status().error

    for misspelt in (500, {"token": 500}):
        with pytest.raises(InvalidValue, match="tokens, cents"):
            run.retry(max_cost_units=misspelt)
    run.retry(max_cost_units={"tokens": 500})
    assert run.status().budget["limits"]["max_cost_units"] == {"tokens": 500, "cents": 50}


def test_nothing_starts_after_a_charge_overdraws(app, executed):
    @app.task(cost_units=5, concurrency_limit=1)
    def call_model(charge):
        executed.append(charge)
        current_job().charge(charge)

    @app.workflow
    async def child(wf):
        return len(await wf.for_each(call_model, [60, 5, 5, 5]))

    @app.workflow(max_cost_units=40)
    async def root(wf):
        return await wf.call(child)

    run = root.dispatch()
    assert get_exceeded_budget(app, run) == "max_cost_units"
    assert (executed, get_usage(run)["cost_units"]) == ([60], 60)
    run.retry(max_cost_units=75)
    app.work(once=True)
    assert (run.result(timeout=0), executed) == (4, [60, 5, 5, 5])


def test_siblings_of_a_failed_item_hold_their_limits_and_unstarted_ones_are_refunded(
    app, work, executed
):
    app.group("api", concurrency_limit=2)
    release = threading.Event()

    @app.task(concurrency_group="api", cost_units=5, max_attempts=1)
    async def item(name):
        executed.append(name)
        while name == "bad" and "slow" not in executed:
            await asyncio.sleep(0.005)
        assert name != "bad"
        try:
            await asyncio.sleep(WAIT_TIMEOUT)
        finally:
            while not release.is_set():
                await asyncio.sleep(0.005)

    @app.workflow(max_cost_units=100)
    async def fan_out(wf):
        await wf.for_each(item, ["slow", "bad", "never", "never"])

    work()
    run = fan_out.dispatch()
    try:
        with pytest.raises(RunFailed):
            run.result(timeout=WAIT_TIMEOUT)
        assert app.counts()["running"] == 1
    finally:
        release.set()
    wait_until(lambda: app.counts()["cancelled"] == 3)
    assert (sorted(executed), get_usage(run)["cost_units"]) == (["bad", "slow"], 10)


def test_jobs_enqueued_by_a_step_count_against_its_run(app, spend, executed):
    @app.workflow
    async def start_detached(wf):
        await wf.step(spend, 3)

    @app.task(cost_units=0)
    def enqueue_from_step():
        spend.enqueue(4)
        start_detached.dispatch()
        with pytest.raises(BudgetExceeded, match="max_started_workflows"):
            start_detached.dispatch()
        spend.enqueue_many([(4,), (4,)])

    @app.workflow(max_cost_units=10, max_started_workflows=1)
    async def outer(wf):
        await wf.step(enqueue_from_step)

    run = outer.dispatch()
    assert get_exceeded_budget(app, run) == "max_cost_units"
    assert sorted(executed) == [3, 4]
    assert (get_usage(run)["cost_units"], get_usage(run)["started_workflows"]) == (7, 1)


def test_body_that_loops_on_refusals_fails_without_affecting_other_runs(
    app, spend, executed, monkeypatch
):
    monkeypatch.setattr("headrace.workflows.persistence.progress.MAX_CONSECUTIVE_REFUSALS", 20)

    @app.workflow(max_cost_units=1)
    async def spin_forever(wf):
        while True:
            try:
                await wf.step(spend, 2)
            except BudgetExceeded:
                continue

    @app.workflow
    async def healthy(wf):
        return await wf.step(spend, 1)

    run, other = spin_forever.dispatch(), healthy.dispatch()
    assert get_exceeded_budget(app, run) == "max_cost_units"
    assert "keeps catching" in run.status().error
    assert (other.result(timeout=0), executed) == (1, [1])


def test_job_retry_is_charged_to_its_run(app):
    @app.task(cost_units=3, max_attempts=1)
    def broken():
        raise OSError

    @app.workflow(max_cost_units=5)
    async def once(wf):
        with pytest.raises(JobFailed):
            await wf.step(broken)

    run = once.dispatch()
    app.work(once=True)
    job = app.job(app.jobs()[0].id)
    with pytest.raises(BudgetExceeded):
        job.retry()
    assert (job.status().state, get_usage(run)["cost_units"]) == ("failed", 3)
    other = broken.enqueue()
    app.work(once=True)
    assert app.retry(task="broken") == 1
    assert (job.status().state, other.status().state) == ("failed", "waiting")


def test_budget_for_an_unknown_meter_raises_or_warns(app, caplog):
    app.task(lambda: None, name="ask", cost_units={"cents": 2})

    @app.workflow(max_cost_units={"watts": 10})
    async def flow(wf): ...

    with pytest.raises(InvalidValue, match='Did you mean "cents"'):
        flow.using(max_cost_units={"cent": 10}).dispatch()
    app.work(once=True)
    assert 'the meter "watts", which no task names' in caplog.text


def test_charge_counts_while_its_job_still_runs(app, work, spend, executed):
    release = threading.Event()

    @app.task(cost_units=1)
    async def expensive():
        current_job().charge(50)
        while not release.is_set():
            with suppress(asyncio.CancelledError):  # The overdraft asks it to stop.
                await asyncio.sleep(0.005)
        current_job().charge(2)

    @app.workflow(max_cost_units=40)
    async def both(wf):
        async def spend_after_signal():
            await wf.wait_for("go")
            with pytest.raises(BudgetExceeded):
                await wf.step(spend, 0)

        await wf.gather(wf.step(expensive), spend_after_signal())

    work()
    run = both.dispatch()
    try:
        wait_until(lambda: get_usage(run)["cost_units"] == 50)
        run.signal("go")
        wait_until(lambda: run.history()[-1].state == "refused")
    finally:
        release.set()
    with pytest.raises(BudgetExceeded):
        run.result(timeout=WAIT_TIMEOUT)
    assert (executed, get_usage(run)["cost_units"]) == ([], 52)


def test_step_is_charged_for_jobs_with_a_unique_key_or_an_external_transaction(
    app, url, spend, executed
):
    @app.task(cost_units=0)
    async def keyed():
        jobs = [await spend.using(unique_key="once").aenqueue(3) for _ in range(2)]
        return [job.created for job in jobs]

    @app.task(cost_units=0)
    def in_transaction():
        with closing(connect(url)) as connection:
            spend.using(connection=connection).enqueue(4)
            connection.commit()
            with pytest.raises(BudgetExceeded):
                spend.using(connection=connection).enqueue(4)
            connection.commit()

    @app.workflow(max_cost_units=10)
    async def outer(wf):
        return [await wf.step(keyed), await wf.step(in_transaction)]

    run = outer.dispatch()
    app.work(once=True)
    assert run.result(timeout=0) == [[True, False], None]
    assert (sorted(executed), get_usage(run)["cost_units"]) == ([3, 4], 7)


def test_step_of_a_cancelled_run_starts_nothing_more(app, work, spend, executed):
    started, refusals = threading.Event(), []

    @app.task
    async def retry_on_refusal():
        started.set()
        try:
            await asyncio.sleep(WAIT_TIMEOUT)
        finally:
            with pytest.raises(Cancelled) as raised:
                spend.enqueue(1)
            refusals.append(raised.value)

    @app.workflow
    async def outer(wf):
        await wf.step(retry_on_refusal)

    work()
    run = outer.dispatch()
    wait_until(started.is_set)
    run.cancel()
    wait_until(lambda: refusals)
    assert [job.task for job in app.jobs()] == ["retry_on_refusal"]


def test_oversized_for_each_is_refused_without_reading_its_items(app, spend):
    @app.workflow
    async def huge(wf):
        await wf.for_each(spend, range(10**12))

    assert get_exceeded_budget(app, huge.dispatch()) == "max_for_each_items"


def test_steps_with_a_cost_budget_are_not_prefetched(app, executed):
    @app.task
    def call_model(charge):
        executed.append(charge)
        current_job().charge(charge)

    @app.task(cost_units=0)
    def fan_out(charges):
        call_model.enqueue_many([(charge,) for charge in charges])

    @app.workflow(max_cost_units=100)
    async def flow(wf, from_step):
        charges = [1] * 20 + [100] * 20
        await (wf.step(fan_out, charges) if from_step else wf.for_each(call_model, charges))

    for from_step in (False, True):
        executed.clear()
        run = flow.dispatch(from_step)
        app.work(once=True)
        assert (sum(executed), get_usage(run)["cost_units"]) == (120, 120)
        run.retry(max_cost_units=2020)
        app.work(once=True)
        assert (run.result(timeout=0), sum(executed), get_usage(run)["cost_units"]) == (
            None,
            2020,
            2020,
        )


@pytest.mark.parametrize("final_state", ["succeeded", "waiting", "failed"])
def test_raised_budget_resumes_the_detached_children_that_it_refused(
    app, spend, executed, final_state
):
    @app.workflow
    async def child(wf):
        return await wf.step(spend, 3) + await wf.step(spend, 4)

    @app.workflow(max_cost_units=5)
    async def root(wf):
        started = await wf.start(child)
        if final_state == "waiting":
            await wf.wait_for("done")
        assert final_state != "failed"
        return started.id

    run = root.dispatch()
    app.work(once=True)
    stopped = app.run(app.runs(workflow="child")[0].id)
    assert f"max_cost_units of run {run.id} " in stopped.status().error
    run.retry(max_cost_units=7)
    app.work(once=True)
    assert (stopped.result(timeout=0), executed, run.status().state) == (7, [3, 4], final_state)
    if final_state != "failed":
        with pytest.raises(InvalidState):
            run.retry(max_cost_units=8)
        assert run.status().budget["limits"]["max_cost_units"] == 7
