"""`debounce` and `on_conflict="cancel"`: a later call supersedes the work of its unique key."""

import asyncio
import contextvars
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from headrace import Cancelled, InvalidValue
from support.fake_supervisor import FakeSupervisor


@pytest.fixture
def calls():
    return []


@pytest.fixture
def index(app, calls):
    @app.task
    def index(value):
        calls.append(value)
        return value

    return index


def start_supervisor(app):
    return FakeSupervisor(app.client, app.registry.build_manifest())


def claim_values(supervisor):
    return [json.loads(job.args)["value"] for job in supervisor.run_cycle(8).jobs]


def test_each_call_replaces_the_arguments_and_restarts_the_delay(app, box, index, calls):
    app.queue("other")
    debounced = index.using(unique_key="k", debounce="5s")
    first = debounced.enqueue(1)
    box.advance("4s")
    second = asyncio.run(debounced.using(queue="other").aenqueue(2))
    assert (first.created, second.created, second.id) == (True, False, first.id)
    box.advance("4s")
    box.drain()
    assert calls == []
    box.advance("1s")
    box.drain()
    assert (calls, first.result()) == ([2], 2)
    assert [job.id for job in app.jobs(queue="other")] == [first.id]
    assert debounced.enqueue(3).created


def test_max_debounce_bounds_the_wait(box, index, calls):
    for value in range(8):
        index.using(unique_key="k", debounce="5s", max_debounce="10s").enqueue(value)
        box.advance("3s")
        box.drain()
    assert calls == [3, 7]


def test_calls_while_it_runs_make_one_job_that_starts_after_it(app, index):
    supervisor, debounced = start_supervisor(app), index.using(unique_key="k", debounce=1e-4)
    first = index.using(unique_key="k").enqueue(1)
    assert claim_values(supervisor) == [1]
    second, third = debounced.enqueue_many([(2,), (3,)])
    assert first != second == third
    assert claim_values(supervisor) == []
    assert f"starts when job {first.id}," in third.why()
    supervisor.finish_jobs(supervisor.held)
    assert claim_values(supervisor) == [3]


def test_successor_of_a_cancelled_successor_still_waits(app, index):
    supervisor, debounced = start_supervisor(app), index.using(unique_key="k", debounce=1e-4)
    debounced.enqueue(1)
    assert claim_values(supervisor) == [1]
    debounced.enqueue(2).cancel()
    debounced.enqueue(3)
    assert claim_values(supervisor) == []
    supervisor.finish_jobs(supervisor.held)
    assert claim_values(supervisor) == [3]


def test_cancel_starts_the_last_call_when_the_earlier_job_has_stopped(app, index):
    supervisor, latest = start_supervisor(app), index.using(unique_key="k", on_conflict="cancel")
    first = latest.enqueue(1)
    assert claim_values(supervisor) == [1]
    second, _ = latest.enqueue(2), latest.enqueue(3)
    reply = supervisor.run_cycle(8)
    assert (reply.jobs, reply.stopping_ids) == ([], [int(first.id)])
    supervisor.finish_jobs(supervisor.held)
    assert claim_values(supervisor) == [3]
    assert first.status().state == second.status().state == "cancelled"


def test_racing_calls_make_one_job(app, index):
    debounced = index.using(unique_key="k", debounce="1h")
    debounced.using(unique_key="other").enqueue(0)
    with ThreadPoolExecutor(6) as pool:
        jobs = list(pool.map(debounced.enqueue, range(24)))
    assert (len(set(jobs)), sum(job.created for job in jobs)) == (1, 1)


@pytest.fixture
def review(app, index):
    @app.workflow
    async def review(wf, value):
        await wf.step(index, value)
        return [value, await wf.wait_for("verdict")]

    return review


def test_debounced_run_keeps_its_signals_and_its_successor_waits_for_it(box, review, calls):
    debounced = review.using(unique_key="k", debounce="5s")
    first = debounced.using(tags={"old": "1"}).dispatch(1)
    first.signal("verdict", "early")
    assert debounced.using(tags={"new": "2"}).dispatch(2) == first
    box.advance("5s")
    box.drain()
    assert (first.result(), first.status().tags) == ([2, "early"], {"new": "2"})

    suspended = debounced.dispatch(3)
    box.advance("5s")
    box.drain()
    assert suspended != debounced.dispatch(4) == debounced.dispatch(5)
    box.advance("1m")
    box.drain()
    assert calls == [2, 3]
    suspended.signal("verdict", "late")
    box.drain()
    assert calls == [2, 3, 5]


def test_cancel_waits_for_the_running_step_of_the_earlier_run(app, box, calls):
    later = []

    @app.task
    def supersede(value):
        if value == 1:
            later.append(contextvars.Context().run(latest.dispatch, 2))  # Not as this step.
            calls.append(later[0].why())

    @app.workflow
    async def build(wf, value):
        await wf.step(supersede, value)
        return value

    latest = build.using(unique_key="k", on_conflict="cancel")
    first = latest.dispatch(1)
    box.drain()
    assert f"starts when job {box.enqueued(supersede)[0].id}," in calls[0]
    assert later[0].result() == 2
    with pytest.raises(Cancelled):
        first.result()


@pytest.mark.parametrize("is_called", [False, True])
@pytest.mark.parametrize("ending", ["replace", "replace twice", "cancel", "delete", "delete later"])
def test_successor_waits_for_the_cleanups_of_the_earlier_run(app, calls, is_called, ending):
    app.group("browser", concurrency_limit=2)
    app.queue("cleanups")
    note = app.task(lambda text: calls.append(text), name="note")

    @app.workflow
    async def browse(wf, value):
        wf.add_cleanup(note.using(queue="cleanups"), f"log out {value}")
        async with wf.hold_limits("browser"):
            wf.add_cleanup(note.using(queue="cleanups"), f"close {value}")
            await wf.step(note, f"open {value}")
            await wf.wait_for("end")

    @app.workflow
    async def call_browse(wf, value):
        await wf.call(browse, value)

    latest = (call_browse if is_called else browse).using(unique_key="k", on_conflict="cancel")
    first = latest.dispatch(1)
    app.work(once=True)
    if ending in ("cancel", "delete"):
        getattr(first, ending)()
    if ending == "replace twice":
        latest.dispatch(0)
    second = latest.dispatch(2)
    if ending == "delete later":
        first.delete()
    app.work(once=True, queue="default")
    assert calls == ["open 1"]
    assert f"starts when job {first.id}," in second.why()
    app.work(once=True)
    assert calls == ["open 1", "close 1", "log out 1", "open 2"]
    assert app.limits("group:browser").in_use["jobs"] == 1


def test_debounced_run_has_the_step_groups_of_the_last_call(app, box):
    app.group("tenant:*")

    @app.workflow(step_groups="tenant:{tenant}")
    async def sync(wf, tenant): ...

    debounced = sync.using(unique_key="k", debounce="1m")
    debounced.dispatch("a")
    assert debounced.dispatch("b").status().step_groups == ["tenant:b"]


def test_steps_that_debounce_a_job_pay_for_it_once(app, box, index, calls):
    @app.task
    def notify(value):
        index.using(unique_key="k", debounce="5s").enqueue(value)

    @app.workflow(max_cost_units=5)
    async def edit(wf):
        for value in range(3):
            await wf.step(notify, value)

    run = edit.dispatch()
    box.drain()
    box.advance("5s")
    box.drain()
    assert (calls, run.status().state) == ([2], "succeeded")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"debounce": 1, "unique_key": None}, "needs a unique_key"),
        ({"on_conflict": "cancel", "unique_key": None}, "needs a unique_key"),
        ({"debounce": 0}, "greater than 0"),
        ({"max_debounce": 1}, "needs a debounce"),
        ({"debounce": 2, "max_debounce": 1}, "no longer"),
        ({"debounce": 1, "delay": 1}, "remove its delay"),
        ({"debounce": 1, "unique_for": 1}, "unique_for"),
        ({"on_conflict": "replace"}, '"cancel" or None'),
    ],
)
def test_invalid_options_are_refused(app, index, options, message):
    with pytest.raises(InvalidValue, match=message):
        index.using(**{"unique_key": "k"} | options).enqueue(1)


def test_connection_is_refused(index):
    with (
        closing(sqlite3.connect(":memory:")) as connection,
        pytest.raises(InvalidValue, match="after the commit"),
    ):
        index.using(unique_key="k", debounce=1, connection=connection).enqueue(1)
