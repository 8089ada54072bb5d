"""Cleanups, compensations and `retry(from_call=)`."""

import asyncio
import threading

import pytest

from headrace import (
    BudgetExceeded,
    Fail,
    InvalidState,
    InvalidValue,
    JobFailed,
    NotFound,
    RunFailed,
    current_job,
)
from support.waiting import wait_until


@pytest.fixture
def note(app, executed):
    @app.task
    def note(text: str) -> str:
        executed.append(text)
        return text

    return note


@pytest.fixture
def fail_once(app, executed):
    @app.task
    def fail_once() -> None:
        executed.append("attempt")
        if executed.count("attempt") == 1:
            raise Fail("declined")

    return fail_once


def list_calls(run):
    return [(call.kind, call.state) for call in run.history() if call.kind != "retry"]


def test_cleanups_run_in_reverse_order_before_the_result(app, note, executed, work):
    @app.workflow
    async def flow(wf):
        wf.add_cleanup(note, "first")
        wf.add_compensation(note, "undo")
        await wf.step(note, "work")
        wf.add_cleanup(note, text="second")
        return 7

    work()
    run = flow.dispatch()
    assert run.result(timeout=30) == 7
    assert executed == ["work", "second", "first"]
    assert [state for _, state in list_calls(run)] == ["succeeded", "skipped", *["succeeded"] * 2]
    assert run.status().budget["usage"]["cost_units"] == 3


def test_compensation_added_just_before_an_error_runs(app, note, executed):
    @app.workflow
    async def flow(wf):
        wf.add_cleanup(note, "close")
        await wf.step(note, "charge")
        wf.add_compensation(note, "refund")
        wf.set_metadata({"stage": "charged"})
        raise ValueError("no stock")

    run = flow.dispatch()
    app.work(once=True)
    with pytest.raises(RunFailed, match="no stock"):
        run.result(timeout=0)
    assert executed == ["charge", "refund", "close"]


@pytest.mark.parametrize(
    "end_cause", ["cancel", "delete", "timeout", "parent cancel", "parent delete"]
)
def test_cleanup_waits_for_the_running_step_to_stop(app, note, executed, work, end_cause):
    @app.task
    async def browse() -> None:
        executed.append("start")
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.1)
            executed.append("stop")

    @app.workflow(timeout="1.5s" if end_cause == "timeout" else None)
    async def flow(wf):
        wf.add_compensation(note, "close")
        await wf.step(browse)

    @app.workflow
    async def parent(wf):
        wf.add_cleanup(note, "close parent")
        await wf.call(flow)

    work()
    run = (parent if "parent" in end_cause else flow).dispatch()
    wait_until(lambda: executed)
    if end_cause != "timeout":
        getattr(run, end_cause.split()[-1])()
    expected = ["start", "stop", "close", *["close parent"] * ("parent" in end_cause)]
    wait_until(lambda: len(executed) == len(expected))
    assert executed == expected
    if "delete" in end_cause:
        wait_until(lambda: not app.runs() and not app.jobs())
        with pytest.raises(NotFound):
            run.status()


def test_no_budget_or_quota_refuses_a_cleanup_or_its_retries(app, executed):
    app.group("vendor", quota="0/month")

    @app.task(concurrency_group="vendor", retry_delay=0)
    def close() -> None:
        executed.append(current_job().attempt)
        current_job().charge(units=2)
        if len(executed) < 3:
            raise OSError

    @app.task
    def overdraw() -> None:
        current_job().charge(units=10)

    @app.workflow(max_cost_units=3)
    async def flow(wf):
        wf.add_cleanup(close)
        await wf.step(overdraw)

    run = flow.dispatch()
    app.work(once=True)
    with pytest.raises(BudgetExceeded):
        run.result(timeout=0)
    assert executed == [1, 2, 3]
    assert run.status().budget["usage"]["cost_units"] == 16


def test_cleanup_is_paid_when_it_is_added(app, note, executed):
    @app.workflow(max_cost_units=1)
    async def flow(wf):
        wf.add_cleanup(note, "close")
        await wf.step(note, "open")

    run = flow.dispatch()
    app.work(once=True)
    with pytest.raises(BudgetExceeded):
        run.result(timeout=0)
    assert executed == ["close"]


def test_failed_cleanup_changes_neither_the_result_nor_the_others(app, note, fail_once, executed):
    @app.workflow
    async def flow(wf):
        wf.add_cleanup(note, "close")
        wf.add_cleanup(fail_once)
        return 1

    run = flow.dispatch()
    app.work(once=True)
    assert (run.result(timeout=0), executed) == (1, ["attempt", "close"])
    assert list_calls(run) == [("cleanup", "succeeded"), ("cleanup", "failed")]
    assert app.retry(state="failed") == 1


def test_waiting_cleanup_is_explained_and_survives_bulk_cancels(app, note, executed):
    app.queue("slow")

    @app.workflow
    async def flow(wf):
        wf.add_cleanup(note.using(queue="slow"), "close")
        wf.add_compensation(note, "undo")
        await wf.wait_for("go")

    run = flow.dispatch()
    app.work(once=True)
    assert "it has 2 pending cleanups" in run.why()
    assert list_calls(run)[0] == ("cleanup", "registered")
    run.signal("go")
    app.work(once=True, queue="default")
    assert (run.status().state, run.status().waiting_for) == ("waiting", "the cleanup of call 1")
    assert 'no worker serves the queue "slow"' in run.why()
    assert app.cancel(queue="slow") == 0
    assert run.cancel()
    app.work(once=True)
    assert (run.status().state, sorted(executed)) == ("cancelled", ["close", "undo"])


@pytest.mark.parametrize("end_cause", ["retry", "cancel", "delete"])
def test_changed_body_keeps_its_holds_and_cleanups(app, note, executed, monkeypatch, end_cause):
    monkeypatch.setattr("headrace.workflows.execution.cache.MAX_BODIES", 0)
    app.group("browser", concurrency_limit=1)
    is_changed = threading.Event()

    @app.workflow
    async def flow(wf):
        async with wf.hold_limits("browser"):
            wf.add_cleanup(note, "close")
            await (wf.sleep(0) if is_changed.is_set() else wf.step(note, "open"))
            await wf.wait_for("go")

    run = flow.dispatch()
    app.work(once=True)
    is_changed.set()
    run.signal("go")
    app.work(once=True)
    assert "no longer matches" in run.status().error
    assert (executed, run.status().held_groups) == (["open"], ["browser"])
    assert "until it is retried, cancelled or deleted" in run.why()
    is_changed.clear()
    getattr(run, end_cause)()
    app.work(once=True)
    assert executed == ["open", "close"]
    assert app.limits("group:browser").in_use["jobs"] == 0


def test_retry_needs_a_call_before_the_cleanup_that_ran(app, note, fail_once, executed):
    @app.workflow
    async def flow(wf):
        await wf.step(note, "plan")
        wf.add_cleanup(note, "close")
        await wf.step(note, "open")
        await wf.step(fail_once)

    run = flow.dispatch()
    app.work(once=True)
    for options in [{}, {"from_call": 3}]:
        with pytest.raises(InvalidState, match=r'cleanup "note" \(call 2\).*from_call=2'):
            run.retry(**options)
    with pytest.raises(InvalidState, match="Retry that run instead"):
        app.job(run.history()[3].job_ids[0]).retry()
    assert app.retry(state="failed") == 0
    run.retry(from_call=2)
    app.work(once=True)
    run.result(timeout=0)
    assert executed == ["plan", *["open", "attempt", "close"] * 2]
    assert [state for _, state in list_calls(run)[:4]] == ["succeeded", *["forgotten"] * 3]
    assert run.status().budget["usage"]["cost_units"] == 7


def test_retry_before_a_due_cleanup_has_run_waits_for_it(app, note, executed):
    @app.workflow
    async def flow(wf):
        wf.add_cleanup(note, "close")
        await wf.step(note, "open")
        await wf.wait_for("go")

    run = flow.dispatch()
    app.work(once=True)
    run.cancel()
    run.retry(from_call=1)
    run.signal("go")
    app.work(once=True)
    assert executed == ["open", "close"] * 2


def test_retry_of_a_parent_names_the_call_whose_cleanup_ran(app, note, fail_once, executed):
    @app.workflow
    async def child(wf):
        wf.add_cleanup(note, "close")
        await wf.step(fail_once)

    @app.workflow
    async def parent(wf):
        await wf.step(note, "plan")
        await wf.call(child)

    run = parent.dispatch()
    app.work(once=True)
    with pytest.raises(InvalidState, match=r'a cleanup in the call "child".*from_call=2'):
        run.retry()
    app.run(run.history()[1].job_ids[0]).retry(from_call=1)
    app.work(once=True)
    run.result(timeout=0)
    assert executed == ["plan", *["attempt", "close"] * 2]


def test_from_call_keeps_a_handled_failure_and_replaces_started_children(
    app, note, fail_once, executed
):
    @app.workflow
    async def child(wf):
        await wf.wait_for("never")

    @app.workflow
    async def flow(wf):
        with pytest.raises(JobFailed):
            await wf.step(fail_once)
        await wf.step(note, "fallback")
        await wf.join(await wf.start(child))

    run = flow.dispatch()
    app.work(once=True)
    with pytest.raises(InvalidState, match="needs a failed or cancelled run"):
        run.retry(from_call=1)
    run.cancel()
    for from_call in [0, 99, "1"]:
        with pytest.raises(InvalidValue, match="from_call"):
            run.retry(from_call=from_call)
    run.retry(from_call=2)
    app.work(once=True)
    assert executed == ["attempt", "fallback", "fallback"]
    assert [status.state for status in app.runs(workflow="child")] == ["waiting", "cancelled"]


def test_command_line_shows_scopes_and_retries_from_a_call(project):
    tasks = project("""
        app.group("browser", concurrency_limit=1)
        app.group("tenant:*")
        close = app.task(lambda: None, name="close")

        @app.workflow(step_groups="tenant:acme")
        async def flow(wf):
            async with wf.hold_limits("browser"):
                wf.add_cleanup(close)
                await wf.wait_for("go")
    """)
    run = tasks.flow.dispatch()
    tasks.app.work(once=True)
    output = " ".join(tasks.run_command("show", run.id).stdout.split())
    assert "step groups tenant:acme holds browser cleanups 1 pending" in output
    assert "cleanup close (call 2) registered" in output
    run.cancel()
    tasks.run_command("retry", run.id, "--from-call=2")
    tasks.app.work(once=True)
    assert (run.status().held_groups, run.status().signals) == (["browser"], ["go"])


def test_json_api_shows_scopes_and_retries_from_a_call(app, site, note, fail_once, executed):
    app.group("browser")

    @app.workflow
    async def flow(wf):
        await wf.step(note, "plan")
        async with wf.hold_limits("browser"):
            wf.add_compensation(note, "refund")
            await wf.step(fail_once)
            await wf.wait_for("end")

    path = f"/api/run/{(run := flow.dispatch()).id}"
    app.work(once=True)
    for body, status_code in [({}, 409), ({"from_call": 4}, 409), ({"from_call": 0}, 400)]:
        response = site.client.post(f"{path}/retry", json=body)
        assert (response.status_code, "from_call" in response.text) == (status_code, True)
    assert site.post(f"{path}/retry", from_call=3)["state"] == "waiting"
    app.work(once=True)
    assert executed == ["plan", "attempt", "refund", "attempt"]
    shown = site.client.get(path).text
    for text in ('"held_groups":["browser"]', '"pending_cleanups":1', '"forgotten"'):
        assert text in shown
    assert run.status().signals == ["end"]
