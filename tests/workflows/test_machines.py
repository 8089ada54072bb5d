"""State machines: events, guards, actions and timers."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace import (
    App,
    BudgetExceeded,
    Emit,
    InvalidEvent,
    InvalidState,
    InvalidValue,
    NotFound,
    RunFailed,
    Transition,
)
from support import assert_remains_true
from support.waiting import WAIT_TIMEOUT, wait_until


@pytest.fixture
def order(app):
    @app.task(cost_units=20, max_attempts=1)
    def charge(data) -> Emit | dict | None:
        assert data["card"] != "bad"
        return Emit("ok", {"receipt": 7})

    order = app.machine("order", initial="pending", max_cost_units=50)
    pay = Transition("charging", guard=lambda data: "card" in data)
    order.state("pending", on={"pay": pay, "cancel": "cancelled"}, after=("30m", "cancelled"))
    order.state("charging", action=charge, on={"ok": "paid", "error": "pending"}, defer=["shipped"])
    order.state("paid", on={"shipped": "done"})
    order.state("done", final=True)
    order.state("cancelled", final=True)
    return order


def test_events_actions_and_deferral_reach_the_final_state(app, order):
    machine_run = order.dispatch({"total": 30})
    assert (machine_run.status().current, machine_run.status().data) == ("pending", {"total": 30})
    machine_run.send("pay", {"card": "good"}, event_id="evt_1")
    machine_run.send("pay", {"card": "again"}, event_id="evt_1")
    machine_run.send("shipped", {"by": "post"})
    assert (machine_run.status().current, "by" in machine_run.status().data) == ("charging", False)
    app.work(once=True)
    assert machine_run.result(timeout=0) == {
        "total": 30,
        "card": "good",
        "receipt": 7,
        "by": "post",
    }
    assert order.get(machine_run.id).status().current == "done"
    assert [(each.kind, each.name) for each in machine_run.history()] == [
        ("transition", "pay"),
        ("deferred", "shipped"),
        ("action", "charge"),
        ("transition", "ok"),
        ("transition", "shipped"),
    ]
    machine_run.send("pay", event_id="evt_1")
    with pytest.raises(InvalidEvent):
        machine_run.send("pay")


def test_refused_event_changes_nothing(order):
    machine_run = order.dispatch({"total": 30})
    for event, message in (("shipped", 'takes "pay", "cancel"'), ("pay", "guard")):
        with pytest.raises(InvalidEvent, match=message) as raised:
            machine_run.send(event, {"note": 1}, event_id="same")
        assert raised.value.current == "pending"
    with pytest.raises(InvalidValue, match="dict"):
        machine_run.send("cancel", [1])
    assert (machine_run.status().data, machine_run.history()) == ({"total": 30}, [])
    machine_run.send("cancel", event_id="same")
    assert machine_run.result(timeout=0) == {"total": 30}


def test_failed_action_sends_error_and_the_budget_ends_the_retries(app, order):
    machine_run = order.dispatch()
    for _ in range(2):
        machine_run.send("pay", {"card": "bad"})
        app.work(once=True)
        assert machine_run.status().current == "pending"
    assert '"pay", "cancel"' in machine_run.why()
    machine_run.send("pay", {"card": "good"})
    app.work(once=True)
    with pytest.raises(BudgetExceeded):
        machine_run.result(timeout=0)
    with pytest.raises(InvalidState, match="failed"):
        machine_run.send("shipped")
    machine_run.retry(max_cost_units=60)
    app.work(once=True)
    assert machine_run.status().current == "paid"


def test_failed_action_that_no_state_handles_fails_the_run(app):
    attempts = []

    @app.task(max_attempts=1)
    def notify(data):
        attempts.append(1)
        assert len(attempts) > 1, "offline"
        return {"notified": True}

    machine = app.machine("note", initial="end")
    machine.state("end", action=notify, final=True)
    machine_run = machine.dispatch()
    app.work(once=True)
    with pytest.raises(RunFailed, match="offline"):
        machine_run.result(timeout=0)
    machine_run.retry()
    app.work(once=True)
    assert machine_run.result(timeout=0) == {"notified": True}


def test_after_timer_transitions_unless_the_state_was_exited(app, work):
    machine = app.machine("door", initial="open")
    machine.state("open", on={"hold": "held"}, after=("1h", "shut"))
    machine.state("held", on={"hold": "held"}, after=(0.05, "shut"))
    machine.state("shut", final=True)
    work()
    machine_run = machine.dispatch()
    machine_run.send("hold")
    machine_run.result(timeout=WAIT_TIMEOUT)
    assert [each.name for each in machine_run.history()] == ["hold", "after"]


def test_event_after_the_deadline_is_late_even_with_no_worker(app):
    machine = app.machine("offer", initial="open")
    machine.state("open", on={"accept": "taken"}, after=(0, "expired"))
    machine.state("taken", final=True)
    machine.state("expired", final=True)
    with pytest.raises(InvalidEvent) as raised:
        machine.dispatch().send("accept")
    assert raised.value.current == "expired"


def test_actions_that_emit_to_each_other_stop_at_max_transitions(app):
    @app.task
    def bounce(data):
        return Emit("hit", {"count": data["count"] + 1})

    machine = app.machine("rally", initial="ping", max_transitions=6)
    machine.state("ping", action=bounce, on={"hit": "pong"})
    machine.state("pong", action=bounce, on={"hit": "ping"})
    machine_run = machine.dispatch({"count": 0})
    app.work(once=True)
    with pytest.raises(BudgetExceeded) as raised:
        machine_run.result(timeout=0)
    assert (raised.value.limit, machine_run.status().data) == ("max_transitions", {"count": 6})
    machine_run.retry(max_transitions=8)
    app.work(once=True)
    assert machine_run.status().data == {"count": 8}


def test_late_action_changes_nothing_and_the_next_waits_for_it(app, work):
    visits, release = [], threading.Event()

    @app.task
    async def slow(data):
        visits.append(data["visit"])
        while data["visit"] == 1 and not release.is_set():
            try:
                await asyncio.sleep(0.005)
            except asyncio.CancelledError:
                continue
        return Emit("done", {"by": data["visit"]})

    machine = app.machine("job", initial="busy")
    machine.state("busy", action=slow, on={"again": "busy", "done": "end"})
    machine.state("end", final=True)
    work()
    machine_run = machine.dispatch({"visit": 1})
    try:
        wait_until(lambda: visits)
        machine_run.send("again", {"visit": 2})
        assert_remains_true(lambda: visits == [1], 0.3)
    finally:
        release.set()
    assert machine_run.result(timeout=WAIT_TIMEOUT) == {"visit": 2, "by": 2}


def test_concurrent_senders_lose_no_event(app, work):
    machine = app.machine("tally", initial="open")
    machine.state("open", on={"add": "open"})
    work()
    machine_run = machine.dispatch()
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: machine_run.send("add", {str(n % 20): 1}, event_id=str(n % 20)), range(40)
            )
        )
    assert (
        len(machine_run.status().data) == machine_run.status().budget["usage"]["transitions"] == 20
    )


def test_data_cannot_exceed_max_state_bytes(order):
    machine_run = order.using(max_state_bytes=50).dispatch()
    with pytest.raises(BudgetExceeded, match="max_state_bytes"):
        machine_run.send("pay", {"card": "x" * 50})
    assert machine_run.status().current == "pending"


def test_signal_reaches_a_machine_without_its_code(app, order, url):
    machine_run = order.dispatch()
    app_without_machine = App(url)
    app_without_machine.run(machine_run.id).signal("shipped")
    app_without_machine.run(machine_run.id).signal("cancel", {"by": "phone"})
    app_without_machine.close()
    app.work(once=True)
    assert machine_run.result(timeout=0) == {"by": "phone"}
    assert ("rejected", "shipped") in [(each.kind, each.name) for each in machine_run.history()]


def test_unknown_state_is_refused_at_first_use_and_by_a_worker(app):
    machine = app.machine("typo", initial="start")
    machine.state("start", on={"go": "finsh"})
    machine.state("finish", final=True)
    with pytest.raises(InvalidValue, match='Did you mean "finish"'):
        machine.dispatch()
    with pytest.raises(InvalidValue, match="finsh"):
        app.work(once=True)
    with pytest.raises(InvalidValue, match="twice"):
        machine.state("finish")


def test_machine_in_a_removed_state_reports_it_and_keeps_its_data(app, order, url):
    machine_run = order.dispatch({"total": 30})
    machine_run.send("pay", {"card": "good"})
    later = App(url)
    changed = later.machine("order", initial="pending")
    changed.state("pending")
    assert "no longer has" in changed.get(machine_run.id).why()
    with pytest.raises(InvalidState, match='"charging"'):
        changed.get(machine_run.id).send("shipped")
    later.work(once=True)
    later.close()
    assert "no longer has" in machine_run.status().error
    assert machine_run.status().data == {"total": 30, "card": "good"}
    machine_run.retry()
    app.work(once=True)
    assert machine_run.status().current == "paid"


def test_get_finds_only_this_machines_runs(app, order):
    @app.workflow
    async def other(wf): ...

    with pytest.raises(NotFound):
        order.get(other.dispatch().id)
    with pytest.raises(NotFound):
        order.get(unique_key="none")
    machine_run = order.using(unique_key="order-1").dispatch()
    again = order.using(unique_key="order-1").dispatch()
    assert (machine_run.created, again.created) == (True, False)
    assert order.get(unique_key="order-1").id == again.id == machine_run.id


def test_retry_reruns_a_cancelled_action_that_was_still_stopping(app, work, executed):
    release = threading.Event()

    @app.task
    async def act(data):
        executed.append(1)
        try:
            await asyncio.sleep(0 if release.is_set() else WAIT_TIMEOUT)
        finally:
            while not release.is_set():
                await asyncio.sleep(0.005)

    machine = app.machine("machine", initial="last").state("last", action=act, final=True)
    work()
    run = machine.dispatch()
    try:
        wait_until(lambda: executed)
        run.cancel()
        run.retry()
        wait_until(lambda: run.history()[0].state == "waiting")
    finally:
        release.set()
    assert (run.result(timeout=WAIT_TIMEOUT), len(executed)) == ({}, 2)
