"""Unique keys: one job for a key while it is unfinished or within `unique_for`."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from headrace import App, Fail, JobFailed
from support import wait_until
from support.connections import connect
from support.marks import on_postgres, on_sqlite


@pytest.fixture
def echo(app):
    @app.task
    def echo(value):
        if value == "bad":
            raise Fail("no")
        return value

    return echo


def test_key_returns_the_unfinished_job_and_is_free_once_it_ends(app, echo):
    unique = echo.using(unique_key="k")
    first, second = unique.enqueue(1), unique.enqueue(2)
    assert (first.created, second.created, second.id) == (True, False, first.id)
    app.work(once=True)
    assert second.result() == 1
    third = unique.enqueue(3)
    assert third.created
    third.cancel()
    assert unique.enqueue(4).created


def test_unique_for_holds_the_key_after_the_job_ends(app, echo):
    long, short = (echo.using(unique_key=time, unique_for=time) for time in ("1h", "50ms"))
    first = long.enqueue(1)
    short.enqueue(1)
    app.work(once=True)
    assert long.enqueue(2).id == first.id
    wait_until(lambda: short.enqueue(2).created)


def test_deleting_a_job_frees_its_key(app, echo):
    unique = echo.using(unique_key="k", unique_for="1h")
    unique.enqueue(1)
    app.delete(task="echo")
    assert unique.enqueue(2).created


def test_each_task_has_keys_of_its_own(app, echo):
    @app.task
    def other(value): ...

    assert echo.using(unique_key="k").enqueue(1).created
    assert other.using(unique_key="k").enqueue(1).created


def test_bulk_calls_with_one_key_make_one_job(app, echo):
    jobs = echo.using(unique_key="k").enqueue_many([(1,), (2,), (3,)])
    assert [job.created for job in jobs] == [True, False, False]
    assert {job.id for job in jobs} == {app.jobs()[0].id}


def test_racing_enqueues_make_one_job_though_the_first_rolls_back(url, app, echo):
    unique = echo.using(unique_key="k")
    start = threading.Barrier(21)

    def enqueue_racing(number):
        start.wait()
        return unique.enqueue_many([(1,), (2,)]) if number % 2 else [unique.enqueue(1)]

    app.counts()
    with closing(connect(url)) as connection, ThreadPoolExecutor(20) as pool:
        unique.using(connection=connection).enqueue("rolled back")
        racing = pool.map(enqueue_racing, range(20))
        start.wait()
        connection.rollback()
        jobs = [job for batch in racing for job in batch]
    [stored] = app.jobs()
    assert {job.id for job in jobs} == {stored.id}
    assert sum(job.created for job in jobs) == 1
    assert stored.args == {"value": 1}


def test_racing_enqueues_take_over_a_freed_key_once(app, echo):
    unique = echo.using(unique_key="k")
    with ThreadPoolExecutor(8) as pool:
        for _ in range(5):
            jobs = list(pool.map(unique.enqueue, range(8)))
            assert sum(job.created for job in jobs) == 1
            assert len({job.id for job in jobs}) == 1
            jobs[0].cancel()


def test_async_callers_that_share_a_commit_get_their_own_jobs(app, echo):
    async def run_scenario():
        return await asyncio.gather(
            *[echo.using(unique_key=f"k{n % 5}").aenqueue(n % 5) for n in range(50)]
        )

    jobs = asyncio.run(run_scenario())
    assert sum(job.created for job in jobs) == 5
    assert [job.status().args["value"] for job in jobs] == [n % 5 for n in range(50)]


@on_postgres
def test_key_held_by_an_open_transaction_delays_no_other_async_caller(url, echo):
    async def run_scenario(connection):
        waiting = asyncio.create_task(echo.using(unique_key="k").aenqueue(2))
        for n in range(3):
            assert (await echo.using(unique_key=f"other {n}").aenqueue(3)).created
        assert not waiting.done()
        connection.commit()
        return await waiting

    with connect(url) as connection:
        first = echo.using(connection=connection, unique_key="k").enqueue(1)
        assert asyncio.run(run_scenario(connection)).id == first.id


def test_failed_job_can_be_retried_beside_a_newer_duplicate(app, echo):
    unique = echo.using(unique_key="k")
    old = unique.enqueue("bad")
    app.work(once=True)
    new = unique.enqueue("good")
    old.retry()
    assert unique.enqueue("third").id == new.id
    app.work(once=True)
    assert new.result() == "good"
    with pytest.raises(JobFailed):
        old.result()


@pytest.mark.parametrize(
    "options",
    [{"unique_key": ""}, {"unique_key": "k" * 256}, {"unique_key": "a\0"}, {"unique_for": "1h"}],
)
@on_sqlite
def test_bad_key_is_refused(echo, options):
    with pytest.raises(ValueError, match="unique_"):
        echo.using(**options).enqueue(1)


def test_runs_and_machines_have_unique_keys_too(app):
    @app.workflow
    async def approval(wf, n: int):
        return await wf.wait_for("answer")

    door = app.machine("door", initial="shut")
    door.state("shut", on={"push": "open"})
    door.state("open", final=True)

    run = approval.using(unique_key="k", tags={"n": "1"}).dispatch(1)
    machine = door.using(unique_key="k").dispatch({})
    app.work(once=True)
    duplicates = approval.using(unique_key="k").dispatch(2), door.using(unique_key="k").dispatch({})
    assert [(duplicate.id, duplicate.created) for duplicate in duplicates] == [
        (run.id, False),
        (machine.id, False),
    ]
    assert [status.id for status in app.runs(tags={"n": "1"})] == [run.id]

    run.signal("answer")
    door.get(unique_key="k").send("push")
    app.work(once=True)
    assert approval.using(unique_key="k").dispatch(3).created
    assert door.using(unique_key="k").dispatch({}).created


def test_pruning_retains_a_job_for_as_long_as_it_holds_its_key(url):
    app = App(url, keep_finished="10ms")
    echo = app.task(lambda value: value, name="echo")
    kept = echo.using(unique_key="kept", unique_for="1h").enqueue(1)
    echo.using(unique_key="pruned").enqueue(2)
    wait_until(lambda: app.work(once=True) or len(app.jobs()) == 1)
    assert echo.using(unique_key="kept").enqueue(3).id == kept.id
    assert echo.using(unique_key="pruned").enqueue(4).created
    app.close()
