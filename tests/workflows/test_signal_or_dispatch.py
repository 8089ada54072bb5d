"""`signal_or_dispatch`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from headrace import InvalidValue
from support.connections import connect
from support.marks import on_postgres
from support.waiting import wait_until


@pytest.fixture
def reader(app):
    @app.workflow
    async def reader(wf, count: int):
        return [await wf.wait_for("message") for _ in range(count)]

    return reader.using(unique_key="k")


def list_results(app):
    return [app.run(id).result(timeout=0) for id in sorted((run.id for run in app.runs()), key=int)]


def test_first_call_starts_the_run_and_later_ones_signal_it(app, reader):
    first = reader.signal_or_dispatch("message", "a", 2)
    second = asyncio.run(reader.asignal_or_dispatch("message", "b", count=9))
    assert (first.created, second.created, second.id) == (True, False, first.id)
    app.work(once=True)
    assert list_results(app) == [["a", "b"]]


def test_unread_signals_go_to_new_runs_in_order(app, reader):
    for value in range(6):
        reader.signal_or_dispatch("message", value, 2)
    app.work(once=True)
    assert list_results(app) == [[0, 1], [2, 3], [4, 5]]


def test_run_that_reads_no_signal_drops_only_the_one_that_started_it(app, reader):
    reader.signal_or_dispatch("message", "a", 0)
    reader.signal_or_dispatch("message", "b", 0)
    reader.signal_or_dispatch("message", "c", 1)
    app.work(once=True)
    assert list_results(app) == [[], [], ["c"]]


def test_signal_that_a_cancelled_wait_received_is_forwarded(app):
    @app.workflow
    async def flow(wf, is_first):
        waiter = asyncio.create_task(wf.wait_for("message"))
        return await (wf.wait_for("stop") if is_first else waiter)

    keyed = flow.using(unique_key="k")
    run = keyed.dispatch(True)
    app.work(once=True)
    run.signal("stop", "stopped")
    keyed.signal_or_dispatch("message", "a", False)
    app.work(once=True)
    assert list_results(app) == ["stopped", "a"]


def test_cancelled_run_keeps_its_signals_for_a_retry(app, reader):
    run = reader.signal_or_dispatch("message", "a", 1)
    run.cancel()
    app.work(once=True)
    assert (len(app.runs()), run.status().unread_signals) == (1, 1)
    run.retry()
    app.work(once=True)
    assert list_results(app) == [["a"]]


def test_rollback_sends_nothing(app, url, reader):
    app.work(once=True)
    with closing(connect(url)) as connection:
        reader.using(connection=connection).signal_or_dispatch("message", "lost", 1)
        connection.rollback()
        reader.using(connection=connection).signal_or_dispatch("message", "kept", 1)
        connection.commit()
    app.work(once=True)
    assert list_results(app) == [["kept"]]


def test_step_can_signal_or_dispatch(app, reader):
    @app.task
    def send(value):
        reader.signal_or_dispatch("message", value, 2)

    @app.workflow
    async def sender(wf):
        await wf.step(send, "a")
        await wf.step(send, "b")

    sender.dispatch()
    app.work(once=True)
    assert list_results(app) == [None, ["a", "b"]]


@on_postgres
def test_forwarding_never_waits_for_a_transaction_that_has_the_key(app, url, reader, work):
    echo = app.task(lambda: "done", name="echo")
    run = reader.signal_or_dispatch("message", "a", 1)
    reader.signal_or_dispatch("message", "b", 1)
    with closing(connect(url)) as connection:
        connection.execute("SELECT 1 FROM headrace_unique_keys FOR UPDATE")
        work()
        assert (run.result(timeout=10), echo.enqueue().result(timeout=10)) == (["a"], "done")
        assert len(app.runs()) == 1
        connection.commit()
    wait_until(lambda: len(app.runs(state="succeeded")) == 2)
    assert list_results(app) == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("options", "message"), [({"unique_key": None}, "unique_key"), ({"debounce": 1}, "debounce")]
)
def test_invalid_options_are_a_clear_error(app, reader, options, message):
    with pytest.raises(InvalidValue, match=message):
        reader.using(**options).signal_or_dispatch("message", 1, 1)
    assert app.runs() == []


def test_no_signal_is_lost_while_runs_keep_ending(project):
    tasks = project("""
        @app.workflow
        async def session(wf):
            return [await wf.wait_for("message")]
    """)
    tasks.start_supervisor("--workers=1")
    keyed = tasks.session.using(unique_key="k")
    keyed.signal_or_dispatch("message", 0).result(timeout=30)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda value: keyed.signal_or_dispatch("message", value), range(1, 30)))
    wait_until(lambda: len(tasks.app.runs(state="succeeded")) == 30)
    assert sorted(list_results(tasks.app)) == [[value] for value in range(30)]
