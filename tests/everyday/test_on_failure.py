"""`app.on_failure`: one job for each final failure that no workflow handled."""

from contextlib import suppress

import pytest

from headrace import Fail, InvalidValue, JobFailed, JobStatus, RunStatus
from support import wait_until


@pytest.fixture
def failures(app):
    statuses = []
    app.on_failure(statuses.append)
    return statuses


@pytest.fixture
def fail(app):
    @app.task(max_attempts=2, retry_delay=0, retry_on=KeyError)
    def fail(kind):
        raise {"retried": KeyError, "Fail": Fail, "not retried": OSError}[kind]("broken")

    return fail


@pytest.mark.parametrize(("kind", "attempts"), [("retried", 2), ("Fail", 1), ("not retried", 1)])
def test_error_fires_once_after_the_last_attempt(box, failures, fail, kind, attempts):
    job = fail.enqueue(kind)
    box.drain()
    assert failures == [job.status()]
    assert isinstance(failures[0], JobStatus)
    assert (failures[0].attempts, failures[0].args) == (attempts, {"kind": kind})


def test_deadline_fires_and_cancel_does_not(box, failures, fail):
    late = fail.using(delay="1h", deadline="1m").enqueue("Fail")
    fail.enqueue("Fail").cancel()
    box.advance("2m")
    box.drain()
    assert [(s.id, s.errors[-1].type) for s in failures] == [(late.id, "DeadlineExceeded")]


def test_no_quota_or_max_backlog_refuses_the_handler(app, box, failures):
    app.queue("default", quota="1/day", max_backlog=3)
    jobs = app.task(lambda: None, name="spend").enqueue_many([(), (), ()])
    box.drain()
    assert [(s.id, s.errors[-1].type) for s in failures] == [
        (job.id, "QuotaExceeded") for job in jobs[1:]
    ]


@pytest.mark.parametrize("cause", ["step", "child", "body", "budget"])
def test_failed_run_fires_once_and_its_calls_do_not(app, box, failures, fail, cause):
    @app.workflow(max_cost_units=5)
    async def flow(wf, cause):
        if cause == "child":
            await wf.call(flow, "step")
        if cause == "body":
            raise ValueError("broken")
        await wf.step(fail.using(cost_units=9 if cause == "budget" else 1), "Fail")

    run = flow.dispatch(cause)
    box.drain()
    assert failures == [run.status()]
    assert isinstance(failures[0], RunStatus)
    assert failures[0].state == "failed"


@pytest.mark.parametrize("join", ["at once", "later", "never", "parent ended"])
def test_only_a_child_that_was_never_joined_fires(app, box, failures, fail, join):
    @app.workflow
    async def child(wf):
        await wf.step(fail, "Fail")

    @app.workflow
    async def parent(wf):
        with suppress(JobFailed):
            await wf.step(fail, "Fail")
        started = await wf.start(child)
        if join in ("later", "never"):
            await wf.sleep("1m")
        if join in ("at once", "later"):
            with suppress(JobFailed):
                await wf.join(started)

    run = parent.dispatch()
    for _ in range(2):
        box.drain()
        box.advance("1m")
    assert run.status().state == "succeeded"
    expected = ["child"] if join in ("never", "parent ended") else []
    assert [status.workflow for status in failures] == expected


def test_failing_handler_is_retried_and_fires_no_handler(app, box, failures, fail):
    calls = []

    @app.on_failure(max_attempts=2, retry_delay=0)
    async def alert(status):
        calls.append(status.id)
        raise RuntimeError("down")

    job = fail.enqueue("Fail")
    box.drain()
    assert (calls, len(failures)) == ([job.id] * 2, 1)


def test_handler_gets_the_failure_though_the_job_was_retried(app, box, fail):
    states = []
    app.queue("alerts")
    app.on_failure(lambda status: states.append(status.state), queue="alerts")
    app.pause("queue:alerts")
    job = fail.enqueue("Fail")
    box.drain()
    app.pause("queue:default")
    job.retry()
    app.resume("queue:alerts")
    box.drain()
    assert states == ["failed"]


def test_timeout_and_crash_fire_once(project):
    tasks = project("""
        @app.task(max_attempts=1, timeout=0.1)
        async def hang():
            await asyncio.sleep(60)

        @app.task(max_attempts=1)
        def crash():
            os._exit(1)

        @app.task
        def record(task): ...

        @app.on_failure
        def alert(status):
            record.enqueue(status.task)
    """)
    tasks.start_supervisor()
    for task in (tasks.hang, tasks.crash):
        with pytest.raises(JobFailed):
            task.enqueue().result(timeout=30)
    wait_until(lambda: len(tasks.app.jobs(task="record")) == 2)
    assert {job.args["task"] for job in tasks.app.jobs(task="record")} == {"hang", "crash"}
    assert len(tasks.app.jobs(task="on_failure:alert")) == 2


def test_handler_must_take_one_argument(app):
    with pytest.raises(InvalidValue, match="one argument"):
        app.on_failure(lambda: None)
