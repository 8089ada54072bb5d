"""No limit is ever exceeded, according to the log that the jobs write."""

import asyncio

import pytest

from headrace import JobFailed, Throttled, current_job
from support import assert_remains_true, wait_until
from support.inline_worker import run_inline_worker

# Under 1 s, because a job logs its start after its worker records it, later still under load.
RATE_WINDOW_SECONDS = 0.9


def test_four_racing_supervisors_never_exceed_a_limit(project):
    tasks = project("""
        app.group("budget", cost_budget=10)

        @app.task(concurrency_limit=1)
        async def alone():
            with log.record_span("alone"):
                await asyncio.sleep(0.001)

        @app.task(concurrency_group="budget", cost_units=lambda cost: cost)
        async def weighed(cost: int):
            with log.record_span("weighed", cost=cost):
                await asyncio.sleep(0.005)
    """)
    tasks.alone.enqueue_many([()] * 500)
    tasks.weighed.enqueue_many([(n * 7 % 10 + 1,) for n in range(200)])
    supervisors = [tasks.start_supervisor("--once", "--workers=1") for _ in range(4)]
    assert [supervisor.wait(100) for supervisor in supervisors] == [0] * 4
    assert (tasks.log.count_entries("alone"), tasks.log.count_entries("weighed")) == (500, 200)
    assert (tasks.log.get_peak_cost("alone"), tasks.log.get_peak_cost("weighed")) == (1, 10)


def test_job_needs_capacity_in_its_queue_and_all_its_groups(app, log, latch):
    app.queue("providers", concurrency_limit=7)
    app.group("tenant:*", concurrency_limit=1)
    app.group("tenant:big-*", concurrency_limit=2)
    app.group("tenant:big-acme", concurrency_limit=3)
    app.group("gpu", cost_budget={"gigabytes": 16})

    @app.task(queue="providers", concurrency_group=["tenant:{tenant}", "gpu"])
    async def infer(tenant: str):
        with log.record_span(tenant):
            await latch("go").await_open()

    peaks = {"a": 1, "b": 1, "big-co": 2, "big-acme": 3}
    infer.using(cost_units={"gigabytes": 2}).enqueue_many([(t,) for t in peaks for _ in range(5)])
    with run_inline_worker(app):
        wait_until(lambda: len(log.get_open_spans()) == 7)
        latch("go").open()
        wait_until(lambda: app.counts()["succeeded"] == 20)
    assert {tenant: log.get_peak_cost(tenant) for tenant in peaks} == peaks


def test_each_meter_has_its_own_budget_and_a_free_job_needs_none(app, log, latch):
    app.group("gpu", cost_budget={"gigabytes": 16, "units": 3})

    @app.task(concurrency_group="gpu")
    async def infer():
        with log.record_span():
            await latch("go").await_open()

    with run_inline_worker(app):
        infer.using(cost_units={"gigabytes": 8, "units": 1}).enqueue_many([()] * 3)
        wait_until(lambda: len(log.get_open_spans()) == 2)
        assert_remains_true(lambda: len(log.get_open_spans()) == 2, 0.3)
        infer.using(cost_units={"gigabytes": 0, "units": 0}, priority=1).enqueue()
        wait_until(lambda: len(log.get_open_spans()) == 3)
        latch("go").open()


RATE_LIMITED_SOURCE = """
    app.group("api", rate="{rate}")

    @app.task(concurrency_group="api", max_attempts=1)
    async def call():
        log.record_event("call", attempt=current_job().attempt)
"""


@pytest.mark.parametrize("supervisors", [1, 4])
def test_rate_is_shared_and_waiting_for_it_uses_no_attempt(project, supervisors):
    tasks = project(RATE_LIMITED_SOURCE.format(rate="10/s"))
    tasks.call.enqueue_many([()] * 50)
    for supervisor in [tasks.start_supervisor("--once", "--workers=1") for _ in range(supervisors)]:
        assert supervisor.wait() == 0
    assert tasks.log.count_entries("call", attempt=1) == tasks.app.counts()["succeeded"] == 50
    assert tasks.log.get_peak_window_cost(RATE_WINDOW_SECONDS) == 10


def test_restart_grants_no_fresh_burst(project):
    tasks = project(RATE_LIMITED_SOURCE.format(rate="5/h"))
    tasks.call.enqueue_many([()] * 10)
    with run_inline_worker(tasks.app):
        wait_until(lambda: tasks.app.counts()["succeeded"] == 5)
    with run_inline_worker(tasks.app):
        tasks.call.using(concurrency_group=[]).enqueue().result(timeout=30)
        assert_remains_true(lambda: tasks.log.count_entries() == 6)


def test_every_rate_in_a_list_is_enforced(app, log):
    app.group("api", cost_rate=["6/s", "15/h"])

    @app.task(concurrency_group="api", cost_units=3)
    async def call():
        log.record_event("call", cost=3)

    call.enqueue_many([()] * 8)
    with run_inline_worker(app):
        wait_until(lambda: log.count_entries() == 5)
        assert_remains_true(lambda: log.count_entries() == 5, 1.2)
    assert log.get_peak_window_cost(RATE_WINDOW_SECONDS) == 6


@pytest.mark.parametrize(("charges", "starts"), [([5, 5], 6), ([500], 1)])
def test_charges_replace_the_declared_cost_even_when_the_attempt_fails(app, log, charges, starts):
    app.group("llm", concurrency_limit=1, cost_rate={"tokens": "100/h"})

    @app.task(concurrency_group="llm", cost_units={"tokens": 50}, max_attempts=1)
    async def call_model():
        for tokens in charges:
            current_job().charge(tokens=tokens)
        log.record_event("charged")
        raise ConnectionError

    call_model.enqueue_many([()] * 10)
    with run_inline_worker(app):
        wait_until(lambda: app.counts()["failed"] == starts)
        assert_remains_true(lambda: log.count_entries() == starts, 0.3)


def test_throttle_blocks_the_whole_group_and_uses_no_attempt(app, log):
    @app.task(concurrency_group="api", concurrency_limit=1, max_attempts=1)
    async def call():
        log.record_event("call")
        if log.count_entries() == 1:
            raise Throttled(retry_after="500ms")

    jobs = call.enqueue_many([()] * 3)
    with run_inline_worker(app):
        for job in jobs:
            job.result(timeout=30)
    throttled, after, *_ = log.get_entries()
    assert after.start - throttled.start >= 0.49
    assert [job.status().attempts for job in jobs] == [1, 1, 1]


def test_throttle_with_no_group_delays_only_its_job(app):
    @app.task
    async def call(throttled: bool):
        if throttled:
            raise Throttled(retry_after="1h")

    held = call.enqueue(True)
    app.work(once=True)
    free = call.enqueue(False)
    app.work(once=True)
    assert (held.status().state, free.status().state) == ("waiting", "succeeded")


def test_single_bulk_delayed_and_retried_jobs_all_carry_their_limits(app, log):
    @app.task(concurrency_limit=2, max_attempts=2, retry_delay=0)
    async def fail():
        with log.record_span():
            await asyncio.sleep(0.02)
            raise ConnectionError

    for _ in range(3):
        fail.enqueue()
        fail.using(delay="10ms").enqueue()
    fail.enqueue_many([()] * 3)
    with run_inline_worker(app):
        wait_until(lambda: app.counts()["failed"] == 9)
        app.retry(state="failed")
        wait_until(lambda: app.counts()["failed"] == 9)
    assert (log.count_entries(), log.get_peak_cost()) == (36, 2)


def test_raised_limit_applies_at_once_and_lowered_limit_stops_no_job(app, log, latch):
    @app.task(concurrency_group="pool", concurrency_limit=5)
    async def hold(name: str):
        with log.record_span(name):
            await latch(name).await_open()

    hold.enqueue_many([("early",)] * 20 + [("late",)] * 10)
    with run_inline_worker(app):
        wait_until(lambda: len(log.get_open_spans()) == 5)
        app.set_limit("group:pool", concurrency_limit=20)
        wait_until(lambda: len(log.get_open_spans()) == 20)
        app.set_limit("group:pool", concurrency_limit=2)
        assert_remains_true(lambda: len(log.get_open_spans("early")) == 20, 1)
        latch("early").open()
        # Both slots fill, so none of the 20 earlier claims has leaked.
        wait_until(lambda: len(log.get_open_spans("late")) == 2)
        latch("late").open()
        wait_until(lambda: app.counts()["succeeded"] == 30)
        assert app.limits("group:pool").in_use == {"jobs": 0, "units": 0}
    assert (log.count_entries(), log.get_peak_cost("late")) == (30, 2)


def test_strictest_declaration_holds_while_supervisors_disagree(project):
    strict = project("""
        app.group("pool", concurrency_limit=2)

        @app.task
        async def ping(): ...
    """)
    lenient = project("""
        @app.task(concurrency_group="pool", concurrency_limit=5)
        async def hold():
            with log.record_span():
                await latch("go").await_open()
    """)
    with run_inline_worker(lenient.app):
        with run_inline_worker(strict.app):
            strict.ping.enqueue().result(timeout=30)
            lenient.hold.enqueue_many([()] * 8)
            wait_until(lambda: len(lenient.log.get_open_spans()) == 2)
            assert_remains_true(lambda: len(lenient.log.get_open_spans()) == 2)
        wait_until(lambda: len(lenient.log.get_open_spans()) == 5)
        lenient.latch("go").open()


def test_slot_freed_on_one_machine_goes_to_a_job_that_only_another_can_run(project):
    tasks = project("""
        app.queue("here")
        app.queue("there")

        @app.task(concurrency_limit=1)
        async def hold(name: str):
            with log.record_span(name):
                await latch("go").await_open()
    """)
    tasks.start_supervisor("--queue=here")
    tasks.start_supervisor("--queue=there")
    tasks.hold.using(queue="here").enqueue("first")
    wait_until(tasks.log.get_open_spans)
    second = tasks.hold.using(queue="there").enqueue("second")
    wait_until(lambda: "in use" in second.why())
    tasks.latch("go").open()
    second.result(timeout=20)
    assert tasks.log.get_peak_cost() == 1
    assert len({entry.pid for entry in tasks.log.get_entries()}) == 2


def test_waiting_for_a_job_blocked_by_the_callers_limit_raises(app):
    app.group("solo", concurrency_limit=1)

    @app.task(concurrency_group="solo")
    def child(): ...

    @app.task(concurrency_group="solo", max_attempts=1)
    def parent():
        child.enqueue().result(timeout=20)

    with run_inline_worker(app, threads=2), pytest.raises(JobFailed, match='"solo"') as caught:
        parent.enqueue().result(timeout=30)
    assert caught.value.type != "TimeoutError"


@pytest.mark.parametrize("override", [9, "unlimited"])
def test_a_job_above_the_declared_budget_is_accepted_under_an_override(app, override):
    app.group("tenant:*", cost_budget=5)
    heavy = app.task(lambda: 1, name="heavy", concurrency_group="tenant:acme", cost_units=9)
    with pytest.raises(ValueError, match="could never start"):
        heavy.enqueue()
    app.set_limit("group:tenant:*", cost_budget=override)
    job = heavy.enqueue()
    app.work(once=True)
    assert job.result(timeout=0) == 1
