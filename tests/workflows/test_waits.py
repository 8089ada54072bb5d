"""Signals, sleeps and detached jobs across failures and retries."""

import asyncio
import threading
from contextlib import suppress

import pytest

from headrace import App, JobFailed
from headrace.testing import sandbox
from support.waiting import wait_until


def test_signal_for_a_cancelled_branch_goes_to_the_next_wait_for(app):
    app.queue("bodies")
    broken = app.task(lambda: 1 / 0, name="broken", max_attempts=1)

    @app.workflow(queue="bodies")
    async def flow(wf):
        with pytest.raises(JobFailed):
            await wf.gather(wf.step(broken), wf.wait_for("word"))
        return [await wf.wait_for("word"), await wf.wait_for("word")]

    run = flow.dispatch()
    # The step fails, and the signals arrive before the body receives that failure.
    app.work(once=True, queue="bodies")
    app.work(once=True, queue="default")
    run.signal("word", "first")
    run.signal("word", "second")
    app.work(once=True)
    assert run.result(timeout=0) == ["first", "second"]
    assert run.status().budget["usage"]["state_bytes"] == len('{}"first""second"')


def test_sleep_ends_on_time_after_a_retry():
    app = App()

    @app.workflow
    async def flow(wf):
        await wf.sleep("30d")

    with sandbox(app) as box:
        run = flow.dispatch()
        box.drain()
        box.advance("29d")
        run.cancel()
        run.retry()
        box.drain()
        assert run.status().state == "waiting"
        box.advance("1d")
        box.drain()
        assert run.status().state == "succeeded"


def test_retry_after_a_cancel_resumes_detached_jobs(app, work, executed):
    app.queue("later")
    release = threading.Event()
    queued = app.task(lambda: executed.append("queued"), name="queued", queue="later")

    @app.task
    async def slow():
        executed.append("slow")
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)

    @app.task
    async def fan_out():
        await queued.aenqueue()
        await slow.aenqueue()

    @app.workflow
    async def flow(wf):
        await wf.step(fan_out)
        await wf.wait_for("never")

    app.pause("queue:later")
    work()
    run = flow.dispatch()
    try:
        wait_until(lambda: executed and run.status().signals)
        run.cancel()
        run.retry()
    finally:
        release.set()
    app.resume("queue:later")
    wait_until(lambda: app.counts()["succeeded"] == 3)
