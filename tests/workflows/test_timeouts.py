"""A run's `timeout`."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest

from headrace import InvalidValue, RunFailed
from headrace.testing import sandbox
from support.waiting import WAIT_TIMEOUT, wait_until


def test_timeout_cancels_steps_and_children_and_a_retry_restarts_it(app, work, executed):
    @app.task
    async def slow():
        try:
            await asyncio.sleep(0 if executed else WAIT_TIMEOUT)
        finally:
            executed.append("stopped")

    @app.workflow
    async def child(wf):
        await wf.wait_for("never")

    @app.workflow(timeout=1)
    async def flow(wf):
        await wf.start(child)
        await wf.step(slow)
        await wf.wait_for("never")

    work()
    run = flow.dispatch()
    for step_count in (1, 2):
        with pytest.raises(RunFailed, match=r"TimeoutError: .* within its timeout of 1s"):
            run.result(timeout=WAIT_TIMEOUT)
        wait_until(lambda: len(executed) == step_count)  # noqa: B023
        [child_tree] = run.tree().children.values()
        assert child_tree.status.state == "cancelled"
        assert run.history()[-1].state == "cancelled"
        run.retry()


def test_timeout_that_expires_while_the_body_runs_starts_no_call(app, work, executed):
    release = threading.Event()
    note = app.task(lambda: executed.append("step"), name="note")

    @app.workflow(timeout=0.3)
    async def flow(wf):
        release.wait(WAIT_TIMEOUT)
        await wf.step(note)

    work()
    run = flow.dispatch()
    wait_until(lambda: datetime.now(UTC) > run.status().timeout_at + timedelta(seconds=0.1))
    release.set()
    with pytest.raises(RunFailed, match="within its timeout"):
        run.result(timeout=WAIT_TIMEOUT)
    assert (run.history(), executed) == ([], [])


def test_timeout_starts_when_the_run_is_due_and_a_parent_can_catch_it(app):
    @app.workflow(timeout="1d")
    async def child(wf):
        await wf.sleep("2h")

    @app.workflow(timeout="1d")
    async def parent(wf):
        await wf.call(child)
        try:
            await wf.call(child.using(timeout="1h", delay="3h"))
        except RunFailed as error:
            return error.type

    with sandbox(app, now=datetime(2030, 1, 1, tzinfo=UTC)) as box:
        run = parent.dispatch()
        for duration in (0, "2h", "3h", "59m"):
            box.advance(duration)
            box.drain()
        assert "it times out at 2030-01-02 00:00:00 UTC" in run.why()
        box.advance("1m")
        box.drain()
        assert run.result(timeout=0) == "TimeoutError"


def test_machine_times_out(app, work):
    machine = app.machine("order", "open", timeout=0.2)
    machine.state("open", on={"close": "closed"})
    machine.state("closed", final=True)
    work()
    with pytest.raises(RunFailed, match="within its timeout"):
        machine.dispatch().result(timeout=WAIT_TIMEOUT)


def test_timeout_must_be_positive(app):
    with pytest.raises(InvalidValue, match="greater than 0"):
        app.pipeline("invalid", timeout=0)
