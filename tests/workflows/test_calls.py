"""Each `wf` call does what the manual says."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from headrace import (
    BudgetExceeded,
    Cancelled,
    InvalidState,
    InvalidValue,
    JobFailed,
    NotFound,
    RunFailed,
    current_job,
)
from support.inline_worker import drain_and_get_result
from support.waiting import WAIT_TIMEOUT, wait_until


@dataclass
class Quote:
    price: Decimal
    at: datetime


def test_steps_pass_typed_values_and_belong_to_their_run(app):
    when = datetime(2027, 1, 2, tzinfo=UTC)

    @app.task
    def quote(price: Decimal) -> Quote:
        return Quote(price, when)

    @app.task
    async def get_run_id() -> str:
        return current_job().run_id

    @app.workflow
    async def buy(wf, price: Decimal) -> tuple[Quote, bool]:
        matches = await wf.step(quote, price=price * 2)
        assert isinstance(matches, Quote)
        return matches, await wf.step(get_run_id) == wf.id

    run = buy.dispatch(Decimal("1.10"))
    assert drain_and_get_result(app, run) == (Quote(Decimal("2.20"), when), True)
    assert [(each.kind, each.name, each.state) for each in run.history()] == [
        ("step", "quote", "succeeded"),
        ("step", "get_run_id", "succeeded"),
    ]
    assert {job.run_id for job in app.jobs()} == {run.id}
    assert app.counts()["succeeded"] == 2


def test_huge_numbers_stay_exact_and_nan_is_refused(app):
    @app.task
    def same(value):
        return value

    @app.workflow
    async def carry(wf, numbers):
        back = await wf.for_each(same, numbers)
        with pytest.raises(InvalidValue, match="value"):
            await wf.step(same, float("nan"))
        return [*back, await wf.step(same, numbers[1]), await wf.wait_for("more")]

    run = carry.dispatch([2**53 + 1, 10**30])
    app.work(once=True)
    run.signal("more", 10**30 + 1)
    assert drain_and_get_result(app, run) == [2**53 + 1, 10**30, 10**30, 10**30 + 1]


def test_step_raises_after_its_last_attempt(app):
    @app.task(max_attempts=3, retry_delay=0)
    def flaky():
        raise KeyError(f"attempt {current_job().attempt}")

    @app.workflow
    async def catch_failure(wf):
        try:
            await wf.step(flaky)
        except JobFailed as error:
            return [error.type, error.message, error.job_id]

    kind, message, job_id = drain_and_get_result(app, catch_failure.dispatch())
    assert (kind, message) == ("KeyError", "'attempt 3'")
    assert app.job(job_id).status().attempts == 3


def test_for_each_keeps_item_order_and_collects_failures(app):
    @app.task(max_attempts=1)
    async def invert(number, scale):
        await asyncio.sleep(0.01 * (3 - number))
        return scale / number

    @app.workflow
    async def fan_out(wf):
        assert await wf.for_each(invert, []) == []
        matches = await wf.for_each(invert, [1, 0, 2], kwargs={"scale": 4}, on_error="collect")
        return [each.type if isinstance(each, JobFailed) else each for each in matches]

    assert drain_and_get_result(app, fan_out.dispatch()) == [4, "ZeroDivisionError", 2]


@pytest.mark.parametrize("items", ["abc", {"a": 1}, None, {1, 2}])
def test_for_each_rejects_items_that_are_not_a_list(app, items):
    @app.task
    def noop(item): ...

    @app.workflow
    async def fan_out(wf):
        await wf.for_each(noop, items)

    with pytest.raises(RunFailed, match="must be a list"):
        drain_and_get_result(app, fan_out.dispatch())
    assert app.jobs() == []


def test_for_each_in_a_loop_gets_new_items_each_iteration(app):
    @app.task
    def double(number):
        return number * 2

    @app.workflow
    async def grow(wf):
        numbers = [1]
        for _ in range(3):
            numbers += await wf.for_each(double, numbers)
        return numbers

    assert drain_and_get_result(app, grow.dispatch()) == [1, 2, 2, 4, 2, 4, 4, 8]


def test_gather_runs_branches_concurrently(app):
    arrived = set()

    @app.task
    async def wait_at_barrier(name):
        arrived.add(name)
        while len(arrived) < 3:
            await asyncio.sleep(0.005)
        return name

    @app.workflow
    async def run_concurrently(wf):
        async def run_branches():
            return await wf.gather(wf.step(wait_at_barrier, "b"), wf.step(wait_at_barrier, "c"))

        return [await wf.gather(wf.step(wait_at_barrier, "a"), run_branches()), await wf.gather()]

    assert drain_and_get_result(app, run_concurrently.dispatch()) == [["a", ["b", "c"]], []]


def test_failed_branch_cancels_the_other_branches(app):
    executed = []

    @app.task(max_attempts=1)
    def note(subject):
        executed.append(subject)
        assert subject != "bad"

    @app.workflow
    async def run_concurrently(wf):
        async def wait_long():
            try:
                await wf.step(note.using(delay="1h"), "never")
            finally:
                await wf.step(note, "cleanup")

        await wf.gather(wait_long(), wf.wait_for("nothing"), wf.step(note, "bad"))

    with pytest.raises(RunFailed, match="AssertionError"):
        drain_and_get_result(app, run_concurrently.dispatch())
    assert executed == ["bad", "cleanup"]
    assert app.counts()["waiting"] == 0


def test_children_are_called_started_and_joined(app):
    @app.workflow
    async def square(wf, number: int) -> int:
        return number * number

    @app.workflow
    async def wait_indefinitely(wf):
        return await wf.wait_for("go")

    @app.workflow
    async def parent(wf):
        started = [await wf.start(square, number) for number in (3, 4)]
        left = await wf.start(wait_indefinitely)
        return [await wf.call(square, 2), await wf.join(*started), await wf.join(), left.id]

    *results, left = drain_and_get_result(app, parent.dispatch())
    assert results == [4, [9, 16], []]
    assert app.run(left).status().state == "waiting"
    app.run(left).signal("go", "late")
    assert drain_and_get_result(app, app.run(left)) == "late"


def test_failed_or_cancelled_child_wakes_its_parent(app):
    @app.workflow
    async def child(wf, fails):
        assert not fails, "broken"
        await wf.wait_for("never")

    @app.workflow
    async def parent(wf):
        with pytest.raises(RunFailed, match="broken"):
            await wf.call(child, True)
        with pytest.raises(RunFailed, match="broken"):
            await wf.join(await wf.start(child, True))
        with pytest.raises(Cancelled):
            await wf.join(await wf.start(child, False))
        return "woken"

    run = parent.dispatch()
    app.work(once=True)
    (waiting,) = app.runs(workflow="child", state="waiting")
    app.run(waiting.id).cancel()
    assert drain_and_get_result(app, run) == "woken"


def test_sleep_and_timeouts_follow_the_clock(app, work):
    @app.workflow
    async def wait_long(wf):
        start = wf.now()
        await wf.sleep("200ms")
        with pytest.raises(TimeoutError, match="answer"):
            await wf.wait_for("answer", timeout=0.05)
        fallback = await wf.wait_for("answer", timeout=0, default="none")
        return fallback, (wf.now() - start).total_seconds()

    work()
    fallback, waited = wait_long.dispatch().result(timeout=WAIT_TIMEOUT)
    assert fallback == "none"
    assert waited >= 0.25


def test_signals_are_buffered_in_order_and_consumed_once(app):
    @app.workflow
    async def listen(wf):
        first = await wf.wait_for("price", type=Decimal)
        return [repr(first), await wf.wait_for("price"), await wf.wait_for("done", timeout="1h")]

    run = listen.dispatch()
    run.signal("price", Decimal("1.5"), event_id="a")
    run.signal("price", "repeat", event_id="a")
    run.signal("price", 2)
    app.work(once=True)
    assert run.status().waiting_for.startswith('the signal "done" until 2')
    assert run.status().signals == ["done"]
    assert 'the signal "done"' in run.why()
    run.signal("done", event_id="b")
    assert drain_and_get_result(app, run) == ["Decimal('1.5')", 2, True]
    run.signal("done", event_id="b")
    with pytest.raises(InvalidState, match="succeeded"):
        run.signal("done")


def test_cancel_reaches_steps_and_descendants(app, work):
    started, stopped = [], []

    @app.task
    async def endless():
        started.append(1)
        try:
            await asyncio.sleep(WAIT_TIMEOUT)
        finally:
            stopped.append(1)

    @app.workflow
    async def leaf(wf):
        await wf.step(endless)

    @app.workflow
    async def middle(wf):
        await wf.start(leaf)

    @app.workflow
    async def root(wf):
        await wf.call(middle)
        await wf.gather(wf.call(leaf), wf.step(endless.using(delay="1h")))

    work()
    run = root.dispatch()
    wait_until(lambda: len(started) == 2)
    run.cancel()
    with pytest.raises(Cancelled):
        run.result(timeout=WAIT_TIMEOUT)
    wait_until(lambda: app.counts()["cancelled"] == 3)
    assert len(stopped) == 2
    assert sorted(each.state for each in app.runs()) == ["cancelled"] * 3 + ["succeeded"]


def test_why_explains_the_step_that_waits(app):
    app.group("gpu", concurrency_limit=1)

    @app.task(concurrency_group="gpu")
    def render(): ...

    @app.workflow
    async def film(wf):
        await wf.step(render)

    run = film.dispatch()
    app.pause("group:gpu")
    app.work(once=True)
    assert 'step "render"' in run.why()
    assert "paused" in run.why()


def test_runs_are_listed_by_workflow_state_and_tags(app):
    @app.workflow
    async def quick(wf): ...

    @app.workflow
    async def slow(wf):
        await wf.sleep("1h")

    a = quick.using(tags={"tenant": "a'%", "plan": "pro"}).dispatch()
    b = quick.using(tags={"tenant": "b"}).dispatch()
    c = slow.using(tags={"tenant": "a'%"}).dispatch()
    app.work(once=True)

    def list_ids(**filters):
        return {each.id for each in app.runs(**filters)}

    assert list_ids(workflow="quick") == {a.id, b.id}
    assert list_ids(state="waiting") == {c.id}
    assert list_ids(tags={"tenant": "a'%"}) == {a.id, c.id}
    assert list_ids(tags={"tenant": "a'%", "plan": "pro"}) == {a.id}
    assert a.status().tags == {"tenant": "a'%", "plan": "pro"}
    page = app.runs(limit=2)
    assert {each.id for each in page + app.runs(after=page[-1].id)} == list_ids()
    with pytest.raises(NotFound):
        app.run("999999").status()


def test_async_methods_match_the_sync_methods(app):
    @app.workflow
    async def listen(wf):
        return await wf.wait_for("word")

    async def main():
        async with app.worker():
            run = await listen.adispatch()
            await run.asignal("word", "hello")
            assert await run.aresult(timeout=WAIT_TIMEOUT) == "hello"
            assert (await run.astatus()).state == "succeeded"
            assert [each.value for each in await run.ahistory()] == ["hello"]
            assert [each.id for each in await app.aruns()] == [run.id]

    asyncio.run(main())


def test_history_is_paginated(app):
    @app.workflow
    async def sleep_repeatedly(wf):
        for _ in range(5):
            await wf.sleep(0)

    drain_and_get_result(app, run := sleep_repeatedly.dispatch())
    first = run.history(limit=2)
    assert first + run.history(after=first[-1].number) == run.history()
    assert (len(run.history()), run.tree(calls=2).omitted) == (5, 3)


def test_calls_refuse_what_a_run_cannot_start(app):
    @app.task
    def noop(): ...

    @app.workflow
    async def ignore_failure(wf):
        (twice := wf.sleep(0)).close()
        for call, message in [
            (lambda: wf.step(print), "takes a task"),
            (lambda: wf.step(ignore_failure), "takes a task"),
            (lambda: wf.call(noop), "takes a workflow"),
            (lambda: wf.step(noop.using(unique_key="k")), "unique_key"),
            (lambda: wf.step(noop, 1), "Wrong call"),
            (lambda: wf.for_each(noop, [], on_error="ignore"), "on_error"),
            (lambda: wf.join("17"), "wf.start"),
            (lambda: wf.gather(3), "not yet awaited"),
            (lambda: wf.gather(twice, twice), "twice"),
            (lambda: wf.sleep("soon"), "wf.sleep"),
        ]:
            with pytest.raises(InvalidValue, match=message):
                await call()
        return wf.budget["usage"]["transitions"]

    assert drain_and_get_result(app, ignore_failure.dispatch()) == 0


def test_bad_declarations_are_refused(app):
    async def body(wf): ...

    with pytest.raises(InvalidValue, match="async def"):
        app.workflow(lambda wf: None)
    with pytest.raises(InvalidValue, match='Did you mean "max_cost_units"'):
        app.workflow(max_cost_unit=3)(body)
    with pytest.raises(InvalidValue, match="max_transitions"):
        app.workflow(max_transitions=-1)(body)
    app.workflow(body)
    with pytest.raises(InvalidValue, match="body"):
        app.workflow(body)


def test_time_and_budget_come_from_the_journal(app):
    @app.task(cost_units=5)
    async def ask():
        current_job().charge(3)

    @app.workflow
    async def read_clock_and_budget(wf):
        await wf.step(ask)
        await wf.step(ask)
        return wf.budget["usage"]["cost_units"], wf.now().timestamp()

    run = read_clock_and_budget.dispatch()
    app.work(once=True)
    assert run.result(timeout=0) == [6, run.history()[1].finished_at.timestamp()]


def test_result_over_max_state_bytes_starts_no_further_call(app, executed):
    @app.task
    async def echo(word):
        executed.append(word[:5])
        return word

    @app.workflow(max_state_bytes=100)
    async def return_large_result(wf):
        try:
            await wf.step(echo, "x" * 200)
        except BudgetExceeded:
            return "refused"
        return await wf.step(echo, "after")

    run = return_large_result.dispatch()
    app.work(once=True)
    assert (run.result(timeout=0), executed) == ("refused", ["xxxxx"])


def test_failure_in_the_body_is_reported_once_and_can_be_retried(app, executed):
    echo = app.task(lambda: executed.append(1), name="echo")
    divisor = [0]

    @app.workflow
    async def divide(wf):
        await wf.step(echo)
        return 1 / divisor[0]

    run = divide.dispatch()
    app.work(once=True)
    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        run.result(timeout=0)
    divisor[0] = 2
    run.retry()
    app.work(once=True)
    assert (run.result(timeout=0), executed) == (0.5, [1])


@pytest.mark.parametrize("limit", [{}, {"concurrency_limit": 1}, {"rate": "1000/s"}])
def test_next_step_respects_queue_order_and_a_pause(app, executed, limit):
    app.group("api", **limit)

    @app.task(concurrency_group="api")
    def note(word):
        executed.append(word)
        if word == "first":
            note.enqueue("older")
        elif word == "third":
            app.pause("group:api")

    @app.workflow
    async def chain(wf):
        for word in ("first", "second", "third", "last"):
            await wf.step(note, word)

    run = chain.dispatch()
    app.work(once=True)
    assert (executed, app.counts()["waiting"]) == (["first", "older", "second", "third"], 1)
    app.resume("group:api")
    app.work(once=True)
    assert (run.result(timeout=0), app.counts()["succeeded"]) == (None, 5)
