"""A tree of runs is pruned or deleted as a unit, and never while any of it is needed."""

import asyncio
from contextlib import closing

import pytest

from headrace import App, InvalidState, JobFailed, NotFound
from support.connections import connect
from support.waiting import WAIT_TIMEOUT, wait_until


@pytest.fixture
def app(url):
    with closing(App(url, keep_finished=0)) as app:
        yield app


@pytest.fixture
def echo(app):
    @app.task(max_attempts=1, cost_units=2)
    def echo(word):
        assert word != "bad"
        return word

    return echo


def count_rows(url):
    tables = ["jobs", "runs", "journal", "tags", "signals", "seen_events"]
    with closing(connect(url)) as connection:
        return sum(
            connection.execute(f"SELECT count(*) FROM headrace_{table}").fetchone()[0]
            for table in tables
        )


def wait_for_pruning(app, echo):
    """Wait until pruning has processed every job that has finished so far."""
    marker = echo.enqueue("marker")
    wait_until(lambda: marker.id not in [job.id for job in app.jobs()])


def test_pruning_waits_for_the_last_run_of_a_tree(app, url, work, echo):
    @app.workflow
    async def child(wf):
        words = await wf.for_each(echo, ["a", "b"])
        await wf.wait_for("go")
        return [*words, await wf.step(echo, "c")]

    @app.workflow(max_cost_units=8)
    async def parent(wf):
        with pytest.raises(JobFailed):
            await wf.step(echo, "bad")
        await wf.start(child)

    work()
    run = parent.using(tags={"a": "b"}).dispatch()
    [waiting] = wait_until(lambda: [each for each in app.runs() if each.signals])
    wait_for_pruning(app, echo)
    assert (run.status().state, run.status().budget["usage"]["cost_units"]) == ("succeeded", 6)
    assert len(app.jobs()) == 3
    app.run(waiting.id).signal("unwanted", event_id="1")
    app.run(waiting.id).signal("go")
    wait_until(lambda: not app.runs())
    assert count_rows(url) == sum(app.counts().values()) == 0


def test_failed_run_and_its_steps_are_retained_until_deleted(app, url, work, echo):
    @app.workflow
    async def child(wf):
        await wf.for_each(echo, ["good", "bad"])

    @app.workflow
    async def parent(wf):
        await wf.call(child)

    work()
    run = parent.dispatch()
    with pytest.raises(JobFailed):
        run.result(timeout=WAIT_TIMEOUT)
    wait_for_pruning(app, echo)
    assert app.delete(task="echo", dry_run=True) == 0
    assert app.retry(task="echo", dry_run=True) == 1 == len(app.jobs(state="failed"))
    assert (len(app.runs()), len(app.jobs()), app.delete(task="echo")) == (2, 2, 0)
    with pytest.raises(InvalidState, match=f"run {run.id} needs it"):
        app.run(app.runs(workflow="child")[0].id).delete()
    run.delete()
    assert count_rows(url) == sum(app.counts().values()) == 0
    with pytest.raises(NotFound):
        run.status()


def test_deleting_a_live_run_stops_its_steps_first(app, url, work, executed):
    @app.task(concurrency_limit=1)
    async def endless(_):
        executed.append("start")
        try:
            await asyncio.sleep(WAIT_TIMEOUT)
        finally:
            executed.append("stop")

    @app.workflow
    async def child(wf):
        await wf.for_each(endless, [1, 2])

    @app.workflow
    async def parent(wf):
        await wf.call(child)

    work()
    run = parent.dispatch()
    wait_until(lambda: executed)
    run.delete()
    wait_until(lambda: not count_rows(url))
    assert (executed, sum(app.counts().values())) == (["start", "stop"], 0)


def test_child_that_may_not_be_deleted_is_not_cancelled_either(app):
    @app.workflow
    async def child(wf):
        await wf.wait_for("go")

    @app.workflow
    async def parent(wf):
        await wf.call(child)

    parent.dispatch()
    app.work(once=True)
    with pytest.raises(InvalidState, match="needs it"):
        app.run(app.runs(workflow="child")[0].id).delete()
    assert [run.state for run in app.runs()] == ["waiting", "waiting"]
