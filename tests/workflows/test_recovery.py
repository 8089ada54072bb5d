"""Retries, changed code, and bodies that break the rules of replay."""

import asyncio
import gc
import threading
from contextlib import suppress

import anyio
import pytest

from headrace import App, Cancelled, InvalidState, InvalidValue, JobFailed, RunFailed
from support.inline_worker import drain_and_get_result
from support.waiting import WAIT_TIMEOUT, wait_until


@pytest.fixture
def failing_names():
    return set()


@pytest.fixture
def deploy_version(url, executed, failing_names):
    """`deploy_version(body)` builds a new version of the program, with an empty body cache."""
    apps = []

    def deploy_version(body, **options):
        apps.append(app := App(url))

        def task(name):
            def call(value=None):
                executed.append(name if value is None else value)
                assert executed[-1] not in failing_names
                return executed[-1]

            return app.task(name=name, max_attempts=1)(call)

        tasks = {name: task(name) for name in "abc"}

        @app.workflow(**options)
        async def flow(wf):
            return await body(wf, **tasks)

        app.flow = flow
        return app

    yield deploy_version
    for app in apps:
        app.close()


async def original(wf, a, b, c):
    return [await wf.step(a), await wf.wait_for("go"), await wf.step(c)]


async def swapped(wf, a, b, c):
    return [await wf.step(b), await wf.wait_for("go")]


async def shortened(wf, a, b, c):
    return await wf.step(a)


async def widened(wf, a, b, c):
    return await wf.gather(wf.step(a), wf.step(b))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (swapped, 'expected step "a", found step "b"'),
        (shortened, 'expected wait_for "go", found no call'),
        (widened, 'expected no call, found step "b"'),
    ],
)
def test_changed_body_fails_and_resumes_once_restored(deploy_version, executed, body, message):
    app = deploy_version(original)
    run = app.flow.dispatch()
    app.work(once=True)
    run.signal("go")
    with pytest.raises(RunFailed, match=message):
        drain_and_get_result(deploy_version(body), run)
    run.retry()
    assert drain_and_get_result(deploy_version(original), run) == ["a", True, "c"]
    assert executed == ["a", "c"]


def test_patched_lets_a_body_change_under_live_runs(deploy_version):
    async def patched(wf, a, b, c):
        first = await wf.step(b if wf.patched("early") else a)
        await wf.wait_for("go")
        return [first, await wf.step(b if wf.patched("late") else c), wf.patched("early")]

    app = deploy_version(original)
    old = app.flow.dispatch()
    app.work(once=True)
    app = deploy_version(patched)
    new = app.flow.dispatch()
    app.work(once=True)
    old.signal("go")
    new.signal("go")
    assert drain_and_get_result(deploy_version(patched), old) == ["a", "b", False]
    assert new.result(timeout=0) == ["b", "b", True]


def test_time_and_budget_are_the_same_on_every_replay(deploy_version):
    seen = []

    async def body(wf, a, b, c):
        seen.append(run_calls := [(wf.now(), wf.budget)])
        await wf.step(a)
        run_calls.append((wf.now(), wf.budget))
        await wf.step(b)

    app = deploy_version(body, max_cost_units=1)
    run = app.flow.dispatch()
    app.work(once=True)
    run.retry(max_cost_units=2)
    assert drain_and_get_result(deploy_version(body), run) is None
    assert len(seen) >= 2
    assert seen[0] == seen[-1]


def test_retry_repeats_only_the_failed_call_and_its_consequences(
    deploy_version, executed, failing_names
):
    async def body(wf, a, b, c):
        await wf.step(a)
        try:
            items = await wf.for_each(b, ["x", "y", "z"])
        except JobFailed:
            await wf.step(c, "alarm")
            raise
        return [*items, await wf.step(a, "end")]

    failing_names.add("z")
    app = deploy_version(body)
    run = app.flow.dispatch()
    with pytest.raises(RunFailed):
        drain_and_get_result(app, run)
    failing_names.clear()
    run.retry()
    assert drain_and_get_result(app, run) == ["x", "y", "z", "end"]
    assert executed == ["a", "x", "y", "z", "alarm", "z", "end"]
    assert app.counts()["failed"] == 0
    with pytest.raises(InvalidState):
        run.retry()


def test_retry_resumes_after_a_bug_in_the_body_is_fixed(deploy_version, executed):
    def version(divisor):
        async def body(wf, a, b, c):
            await wf.step(a)
            try:
                return await wf.step(b, 1 / divisor)
            finally:
                await wf.step(c)

        return body

    app = deploy_version(version(0))
    run = app.flow.dispatch()
    with pytest.raises(RunFailed, match="ZeroDivisionError") as raised:
        drain_and_get_result(app, run)
    assert "1 / divisor" in raised.value.traceback
    run.retry()
    assert drain_and_get_result(deploy_version(version(2)), run) == 0.5
    assert executed == ["a", "c", 0.5, "c"]


def test_retry_gives_a_failed_step_the_arguments_of_the_fixed_body(deploy_version, failing_names):
    failing_names.add("typo")
    app = deploy_version(lambda wf, a, b, c: wf.step(a, "typo"))
    run = app.flow.dispatch()
    app.work(once=True)
    run.retry()
    assert (
        drain_and_get_result(deploy_version(lambda wf, a, b, c: wf.step(a, "right")), run)
        == "right"
    )


def test_retry_resumes_the_branches_that_a_failure_cancelled(
    deploy_version, executed, failing_names
):
    async def body(wf, a, b, c):
        async def other():
            return [await wf.step(b), await wf.wait_for("go"), await wf.step(c)]

        async def failing():
            await wf.wait_for("first")
            return await wf.step(a)

        return await wf.gather(failing(), other())

    failing_names.add("a")
    app = deploy_version(body)
    run = app.flow.dispatch()
    app.work(once=True)
    run.signal("first")
    with pytest.raises(RunFailed):
        drain_and_get_result(app, run)
    failing_names.clear()
    run.retry()
    run.signal("go")
    assert drain_and_get_result(app, run) == ["a", ["b", True, "c"]]
    assert executed == ["b", "a", "a", "c"]


def test_one_retry_resumes_every_failed_branch(deploy_version, failing_names):
    failing_names.update("ab")
    app = deploy_version(widened)
    run = app.flow.dispatch()
    with pytest.raises(RunFailed):
        drain_and_get_result(app, run)
    failing_names.clear()
    run.retry()
    assert drain_and_get_result(app, run) == ["a", "b"]


def test_retry_after_a_signal_of_the_wrong_type_waits_for_another(deploy_version):
    app = deploy_version(lambda wf, a, b, c: wf.wait_for("count", type=int))
    run = app.flow.dispatch()
    run.signal("count", "many")
    with pytest.raises(RunFailed, match='The signal "count" does not fit int'):
        drain_and_get_result(app, run)
    run.retry()
    run.signal("count", 3)
    assert drain_and_get_result(app, run) == 3


def test_retry_keeps_the_delay_of_a_step_that_never_started(deploy_version, executed):
    app = deploy_version(lambda wf, a, b, c: wf.step(a.using(delay="1h")))
    run = app.flow.dispatch()
    app.work(once=True)
    run.cancel()
    run.retry()
    app.work(once=True)
    assert executed == []
    assert "delayed until" in run.why()


def test_body_evicted_from_the_cache_is_replayed(deploy_version, monkeypatch):
    monkeypatch.setattr("headrace.workflows.execution.cache.MAX_BODIES", 2)
    app = deploy_version(original)
    runs = [app.flow.dispatch() for _ in range(6)]
    app.work(once=True)
    for number, run in enumerate(runs):
        run.signal("go", number)
    app.work(once=True)
    assert [run.result(timeout=0) for run in runs] == [["a", n, "c"] for n in range(6)]


def test_cached_body_catches_up_with_another_workers_progress(deploy_version):
    replays = []

    async def body(wf, a, b, c):
        replays.append(1)

        async def count():
            return [await wf.step(a, await wf.wait_for("next")) for _ in range(4)]

        return await wf.gather(wf.wait_for("last"), count())

    apps = [deploy_version(body), deploy_version(body)]
    run = apps[0].flow.dispatch()
    for number in range(4):
        run.signal("next", number + 1)
        if number == 1:
            run.signal("last")
        apps[number % 2].work(once=True)
    assert (run.result(timeout=0), len(replays)) == ([True, [1, 2, 3, 4]], 2)


def test_cancelled_run_can_be_retried(deploy_version, executed):
    app = deploy_version(original)
    run = app.flow.dispatch()
    app.work(once=True)
    run.cancel()
    with pytest.raises(Cancelled):
        run.result(timeout=0)
    run.retry()
    run.signal("go")
    assert (drain_and_get_result(app, run), executed) == (["a", True, "c"], ["a", "c"])


@pytest.mark.parametrize("many", [False, True])
def test_retrying_a_failed_step_resumes_its_run_and_its_ancestors(app, failing_names, many):
    @app.task(max_attempts=1)
    def fetch(name):
        assert not failing_names
        return name

    @app.workflow
    async def child(wf):
        return await wf.for_each(fetch, ["x"]) if many else [await wf.step(fetch, "x")]

    @app.workflow
    async def parent(wf):
        return await wf.call(child)

    failing_names.add(1)
    run = parent.dispatch()
    app.work(once=True)
    failing_names.clear()
    assert app.retry(state="failed") == 1
    assert run.status().state == "waiting"
    assert drain_and_get_result(app, run) == ["x"]
    assert run.status().budget["usage"]["cost_units"] == 2


def test_retry_waits_for_a_cancelled_step_to_stop(app, work, executed):
    release = threading.Event()

    @app.task
    async def slow():
        executed.append("start")
        try:
            await asyncio.sleep(0 if release.is_set() else WAIT_TIMEOUT)
        finally:
            while not release.is_set():
                await asyncio.sleep(0.005)
            executed.append("stop")

    @app.workflow
    async def flow(wf):
        await wf.step(slow)
        return "done"

    work()
    run = flow.dispatch()
    wait_until(lambda: executed)
    run.cancel()
    run.retry()
    release.set()
    assert run.result(timeout=WAIT_TIMEOUT) == "done"
    assert executed[:2] == ["start", "stop"]


def test_closing_a_cached_body_starts_nothing(deploy_version, executed):
    closed = []

    async def body(wf, a, b, c):
        try:
            await wf.wait_for("go")
        except BaseException:
            closed.append(wf.id)
            await wf.step(a)
        finally:
            await wf.step(b)

    app = deploy_version(body)
    run = app.flow.dispatch()
    app.work(once=True)
    run.cancel()
    run.retry()
    app.work(once=True)
    wait_until(lambda: closed)
    assert executed == []
    run.signal("go")
    assert (drain_and_get_result(app, run), executed) == (None, ["b"])


class Foreign:
    def __await__(self):
        yield self


async def swallowed(wf, a, b, c):
    try:
        await asyncio.to_thread(print)
    except BaseException:
        await wf.step(a)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    "body",
    [
        lambda wf, a, b, c: asyncio.Event().wait(),
        lambda wf, a, b, c: asyncio.start_server(print, "127.0.0.1"),
        lambda wf, a, b, c: asyncio.gather(wf.step(a), asyncio.create_subprocess_exec("true")),
        lambda wf, a, b, c: wf.gather(asyncio.to_thread(print)),
        lambda wf, a, b, c: Foreign(),
        swallowed,
    ],
)
def test_awaiting_a_foreign_awaitable_is_a_clear_error(deploy_version, executed, body):
    app = deploy_version(body)
    with pytest.raises(RunFailed, match="may await only `wf` calls"):
        drain_and_get_result(app, app.flow.dispatch())
    assert executed == []
    wait_until(lambda: not gc.collect())  # So that the warning is this test's.


def test_anyio_calls_a_function_in_a_thread_only_outside_a_body(deploy_version, executed):
    app = deploy_version(lambda wf, a, b, c: anyio.to_thread.run_sync(executed.append, "body"))
    with pytest.raises(RunFailed, match="uses a thread"):
        drain_and_get_result(app, app.flow.dispatch())
    anyio.run(anyio.to_thread.run_sync, executed.append, "outside")
    assert executed == ["outside"]


def test_body_may_not_use_the_queue_directly(deploy_version, executed):
    async def body(wf, a, b, c):
        a.enqueue()

    app = deploy_version(body)
    with pytest.raises(RunFailed, match="into a step"):
        drain_and_get_result(app, app.flow.dispatch())
    assert executed == []


@pytest.mark.parametrize("name", ["plain", "awaited", "with options"])
def test_body_that_forgets_wf_step_spends_nothing(app, executed, name):
    @app.task(cost_units=5)
    def plain():
        executed.append("plain")

    @app.task(cost_units=5)
    async def awaited():
        executed.append("awaited")

    @app.workflow(max_cost_units=1)
    async def flow(wf):
        if name == "awaited":
            await awaited()
        else:
            (plain if name == "plain" else plain.using(priority=1))()

    with pytest.raises(RunFailed, match=r"await wf\.step\((plain|awaited), …\)"):
        drain_and_get_result(app, flow.dispatch())
    assert executed == []


def test_step_may_call_a_task_as_a_function(app):
    inner = app.task(lambda: 42, name="inner")
    outer = app.task(lambda: inner(), name="outer")

    @app.workflow
    async def flow(wf):
        return await wf.step(outer)

    assert drain_and_get_result(app, flow.dispatch()) == 42


@pytest.mark.parametrize("method", ["blocks", "spins", "repeats a bad call"])
def test_blocking_body_fails_without_affecting_other_runs(app, work, method):
    release = threading.Event()
    echo = app.task(lambda item: item, name="echo")

    @app.workflow(stall_timeout="0.5s")
    async def stuck(wf):
        while not release.wait(None if method == "blocks" else 0.001):
            if method == "repeats a bad call":
                with suppress(InvalidValue):
                    await wf.for_each(echo, [1, 2, object()])

    @app.workflow
    async def healthy(wf):
        await wf.sleep(0)
        return "fine"

    work()
    try:
        run, other = stuck.dispatch(), healthy.dispatch()
        with pytest.raises(RunFailed, match="blocks or spins") as raised:
            run.result(timeout=WAIT_TIMEOUT)
        assert "release" in raised.value.traceback
        assert other.result(timeout=WAIT_TIMEOUT) == "fine"
    finally:
        release.set()
