"""Permits under real supervisors: exact, fair, shown as holders, and released by any death."""

import asyncio
import json
import os
import signal

import pytest

from headrace import BudgetExceeded, current_job
from support import assert_remains_true, wait_until

SOURCE = """
    app.group("api", concurrency_limit=2)
    app.group("single", concurrency_limit=1)
    app.group("other", concurrency_limit=1)
    app.group("paced", rate="20/s", cost_rate={"tokens": "1000/s"})
    app.group("tenant:*", quota={"cents": "100/month"})

    @app.task
    async def call_async(count: int) -> None:
        async def call():
            async with current_job().acquire_limits("api"):
                with log.record_span("call"):
                    await asyncio.sleep(0.01)
        await asyncio.gather(*[call() for _ in range(count)])

    @app.task
    def call_sync(count: int) -> None:
        for _ in range(count):
            with current_job().acquire_limits("api"), log.record_span("call"):
                time.sleep(0.01)

    @app.task(concurrency_group="api")
    async def call_own_group(count: int) -> None:
        async def call():
            async with current_job().acquire_limits("api"):
                with log.record_span("call"):
                    await asyncio.sleep(0.01)
        await asyncio.gather(*[call() for _ in range(count)])

    @app.task(concurrency_group="single")
    async def plain_job() -> None:
        log.record_event("turn", tenant="plain")

    @app.task
    async def call_paced(count: int, tokens: int) -> None:
        for _ in range(count):
            async with current_job().acquire_limits("paced", cost_units={"tokens": tokens}):
                log.record_event("paced", cost=tokens)

    @app.task(concurrency_group="tenant:{tenant}")
    async def take_turns(tenant: str, count: int) -> None:
        async def call():
            async with current_job().acquire_limits("single"):
                log.record_event("turn", tenant=tenant)
        await asyncio.gather(*[call() for _ in range(count)])

    @app.task(concurrency_group="tenant:acme", max_attempts=1)
    async def hold_permit(name: str, cents: int = 60, actual: int = 5) -> None:
        async with current_job().acquire_limits("single", cost_units={"cents": cents}) as permit:
            log.record_event("holding", label=name)
            await latch(name).await_open()
            permit.charge(cents=actual)

    @app.task
    def wait_sync() -> None:
        with current_job().acquire_limits("single"):
            log.record_event("holding", label="sync")

    @app.task
    async def spend_forever() -> None:
        while True:
            async with current_job().acquire_limits(cost_units={"cents": 10}) as permit:
                await asyncio.sleep(0.005)
                log.record_event("paid", cost=3)
                permit.charge(cents=3)

    @app.workflow
    async def spend_in_child(wf) -> None:
        await wf.step(spend_forever)

    @app.workflow(max_cost_units={"cents": 100})
    async def spend_budget(wf) -> None:
        calls = [wf.step(spend_forever), wf.step(spend_forever), wf.call(spend_in_child)]
        for result in await asyncio.gather(*calls, return_exceptions=True):
            raise result

    @app.task(max_attempts=1)
    async def nest_permits(outer: str, inner: str) -> None:
        async with current_job().acquire_limits(outer):
            latch(outer).open()
            await latch(inner).await_open()
            async with current_job().acquire_limits(inner):
                pass
"""


@pytest.fixture
def tasks(project):
    return project(SOURCE)


def start_holder(tasks, name="first", *flags):
    supervisor, job = tasks.start_supervisor(*flags), tasks.hold_permit.enqueue(name)
    wait_until(lambda: tasks.log.count_entries("holding", label=name))
    return supervisor, job


def test_sync_and_async_permits_on_two_supervisors_fill_a_limit_and_never_pass_it(tasks):
    jobs = [
        task.enqueue(15)
        for task in (tasks.call_async, tasks.call_sync, tasks.call_async, tasks.call_sync)
    ]
    tasks.start_supervisor("--workers=2", "--concurrency=1")
    tasks.start_supervisor("--workers=2", "--concurrency=1")
    for job in jobs:
        job.result(timeout=40)
    assert (tasks.log.count_entries("call"), tasks.log.get_peak_cost("call")) == (60, 2)
    assert tasks.app.limits("group:api").in_use["jobs"] == 0


def test_jobs_that_fill_a_group_use_their_own_slots_for_permits(tasks):
    tasks.call_own_group.enqueue_many([{"count": 5}] * 4)
    tasks.drain_jobs()
    assert tasks.log.count_entries("call") == 20
    assert tasks.log.get_peak_cost("call") <= 2


def test_rates_count_every_permit(tasks):
    jobs = [tasks.call_paced.enqueue(10, tokens) for tokens in (10, 10, 120)]
    tasks.drain_jobs()
    assert [job.status().state for job in jobs] == ["succeeded"] * 3
    starts = [entry.start for entry in tasks.log.get_entries("paced")]
    assert min(later - first for first, later in zip(starts, starts[20:], strict=False)) > 0.99
    assert tasks.log.get_peak_window_cost(0.99, "paced") <= 1000


def test_tenants_and_plain_jobs_take_turns(tasks):
    start_holder(tasks)
    jobs = [tasks.take_turns.enqueue("large", 30)]
    wait_until(lambda: tasks.app.limits("group:single").waiting == 30)
    jobs += [tasks.take_turns.enqueue("small", 3), *[tasks.plain_job.enqueue() for _ in range(3)]]
    wait_until(lambda: tasks.app.limits("group:single").waiting == 36)
    tasks.latch("first").open()
    for job in jobs:
        job.result(timeout=40)
    turns = [entry.tenant for entry in tasks.log.get_entries("turn")]
    assert turns[:11].count("small") == 3, turns
    assert turns[:20].count("plain") == 3, turns


def test_holder_and_waiter_are_shown(tasks):
    _, holder = start_holder(tasks)
    waiter, plain = tasks.wait_sync.enqueue(), tasks.plain_job.enqueue()
    wait_until(lambda: tasks.app.limits("group:single").waiting == 2)
    status = tasks.app.limits("group:single")
    assert (status.holders, status.in_use["jobs"]) == ([holder.id], 1)
    assert sorted(status.waiters) == sorted([waiter.id, plain.id])
    in_use = f'group "single": 1 of 1 slots in use by job {holder.id}'
    assert f"waits for a permit: {in_use}" in waiter.why()
    assert in_use in plain.why()
    assert 'holds a permit of the group "single"' in holder.why()
    assert tasks.app.get_quota("group:tenant:acme")["cents"].reserved == 60
    shown = json.loads(tasks.run_command("limit", "group:single", "--json").stdout)
    assert (shown["holders"], shown["waiting"]) == ([holder.id], 2)


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
def test_death_releases_a_permit_and_costs_its_reservation(tasks, victim):
    supervisor, holder = start_holder(tasks, "first", "--lease=2")
    if victim == "worker":
        os.kill(tasks.log.get_entries("holding")[0].pid, signal.SIGKILL)
    else:
        supervisor.kill()
        tasks.start_supervisor()
    tasks.wait_sync.enqueue().result(timeout=40)
    assert holder.status().state == "failed"
    quota = tasks.app.get_quota("group:tenant:acme")["cents"]
    assert (quota.used, quota.reserved) == (60, 0)


def test_cancelled_job_stops_waiting_for_its_permit(tasks):
    _, holder = start_holder(tasks)
    waiters = [tasks.wait_sync.enqueue(), tasks.take_turns.enqueue("other", 1)]
    wait_until(lambda: tasks.app.limits("group:single").waiting == 2)
    for job in waiters:
        job.cancel()
    wait_until(lambda: all(job.status().state == "cancelled" for job in waiters))
    assert tasks.app.limits("group:single").waiting == 0
    assert holder.status().state == "running"


def test_draining_supervisor_still_grants_permits(tasks):
    supervisor, _ = start_holder(tasks)
    waiter = tasks.take_turns.enqueue("other", 3)
    wait_until(lambda: tasks.app.limits("group:single").waiting == 3)
    supervisor.signal(signal.SIGTERM)
    wait_until(lambda: "Shutting down" in supervisor.output)
    tasks.latch("first").open()
    assert supervisor.wait() == 0
    assert waiter.status().state == "succeeded"


@pytest.mark.parametrize(("actual", "state"), [(5, "succeeded"), (50, "failed")])
def test_permit_waits_for_the_quota_that_an_open_permit_reserves(tasks, actual, state):
    tasks.app.set_limit("group:single", concurrency_limit=2)
    tasks.start_supervisor()
    tasks.hold_permit.enqueue("first", actual=actual)
    wait_until(lambda: tasks.log.count_entries("holding"))
    tasks.latch("second").open()
    second = tasks.hold_permit.enqueue("second")
    wait_until(lambda: "waits for a permit" in second.why())
    assert_remains_true(lambda: tasks.log.count_entries("holding") == 1, 0.2)
    tasks.latch("first").open()
    wait_until(lambda: second.status().state == state)


def test_parallel_steps_and_child_runs_use_a_budget_up_and_never_pass_it(tasks):
    run = tasks.spend_budget.dispatch()
    tasks.start_supervisor("--concurrency=2", "--workers=1")
    tasks.start_supervisor("--concurrency=2", "--workers=1")
    with pytest.raises(BudgetExceeded, match="A permit would pass the max_cost_units"):
        run.result(timeout=40)
    paid = sum(entry.cost for entry in tasks.log.get_entries("paid"))
    assert paid == 93  # The last call for which 10 could be reserved.
    assert run.status().budget["usage"]["cost_units"] == {"cents": paid}


def test_permits_nested_in_opposite_orders_raise_instead_of_deadlocking(tasks):
    jobs = [
        tasks.nest_permits.enqueue("single", "other"),
        tasks.nest_permits.enqueue("other", "single"),
    ]
    tasks.drain_jobs()
    statuses = sorted([job.status() for job in jobs], key=lambda status: status.state)
    assert [status.state for status in statuses] == ["failed", "succeeded"]
    assert "Deadlock" in statuses[0].error


def test_permits_work_in_an_embedded_worker(app):
    app.group("api", concurrency_limit=1)

    @app.task
    async def call_async() -> tuple[str, ...]:
        async with current_job().acquire_limits("api") as permit:
            return permit.groups

    @app.task
    def call_sync() -> tuple[str, ...]:
        with current_job().acquire_limits("api") as permit:
            return permit.groups

    async def run_jobs():
        async with app.worker():
            jobs = [await call_async.aenqueue(), await call_sync.aenqueue()]
            return await asyncio.gather(*[job.aresult(timeout=40) for job in jobs])

    assert asyncio.run(run_jobs()) == [("api",), ("api",)]
