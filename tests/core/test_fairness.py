"""No starvation of expensive jobs, of low-volume tenants, or of jobs behind a blocked one."""

import asyncio

from support import wait_until
from support.inline_worker import run_inline_worker


def test_heavy_job_is_not_starved_by_light_ones(app, log):
    app.queue("stream")
    app.group("shared", cost_budget=10)

    @app.task(queue="stream", concurrency_group="shared")
    async def light(n: int):
        with log.record_span("light"):
            await asyncio.sleep(0.01 + n % 7 / 200)

    @app.task(concurrency_group="shared", cost_units=10)
    async def heavy():
        with log.record_span("heavy", cost=10):
            pass

    light.enqueue_many([(n,) for n in range(3000)])
    with run_inline_worker(app):
        wait_until(lambda: log.count_entries() > 20)
        job = heavy.enqueue()
        log.record_event("enqueued")
        job.result(timeout=30)
    names = [entry.name for entry in log.get_entries()]
    assert names.index("heavy") - names.index("enqueued") < 100
    assert log.get_peak_cost() == 10


def test_jobs_that_need_two_saturated_groups_start_and_do_not_wait_on_each_other(app, log):
    app.group("a", cost_budget=4)
    app.group("b", cost_budget=4)

    @app.task(concurrency_group="a")
    async def light(n: int):
        with log.record_span("light"):
            await asyncio.sleep(0.01 + n % 7 / 200)

    @app.task(concurrency_group=["a", "b"], cost_units=4)
    async def one():
        log.record_event("both")

    @app.task(concurrency_group=["b", "a"], cost_units=4)
    async def other():
        log.record_event("both")

    for group in "ab":
        light.using(concurrency_group=group).enqueue_many([(n,) for n in range(1500)])
    with run_inline_worker(app):
        wait_until(lambda: log.count_entries() > 20)
        jobs = [one.enqueue(), other.enqueue()]
        log.record_event("enqueued")
        for job in jobs:
            job.result(timeout=30)
    enqueued, last = log.get_entries("enqueued")[0], log.get_entries("both")[1]
    assert sum(enqueued.start < entry.start < last.start for entry in log.get_entries()) < 200


def test_blocked_tenant_with_a_large_high_priority_backlog_delays_no_other(app, log, latch):
    app.group("tenant:*", concurrency_limit=1)

    @app.task(concurrency_group="tenant:{tenant}")
    async def serve(tenant: str):
        log.record_event(tenant)
        if tenant == "a":
            await latch("go").await_open()

    serve.using(priority=50).enqueue_many([("a",)] * 100_000)
    with run_inline_worker(app):
        wait_until(log.count_entries)
        serve.enqueue("b").result(timeout=30)
        assert log.count_entries("a") == 1
        latch("go").open()


def test_low_volume_tenant_alternates_with_a_backlogged_one(app, log):
    app.group("provider", concurrency_limit=1)
    app.group("tenant:*", concurrency_limit=5)

    @app.task(concurrency_group=["provider", "tenant:{tenant}"])
    async def serve(tenant: str):
        log.record_event(tenant)

    serve.enqueue_many([("a",)] * 10_000)
    with run_inline_worker(app):
        wait_until(lambda: log.count_entries() > 30)
        serve.enqueue_many([("b",)] * 10)[-1].result(timeout=30)
    start_order = "".join(entry.name for entry in log.get_entries()).strip("a")
    assert start_order.count("b") == 10
    assert "aaa" not in start_order
    assert "bbb" not in start_order


def test_tenants_share_by_cost_not_by_count(app):
    app.group("provider", concurrency_limit=1)
    app.group("tenant:*", concurrency_limit=1)
    order = []

    @app.task(concurrency_group=["provider", "tenant:{cost}"], cost_units=lambda cost: cost)
    async def serve(cost: int):
        order.append(cost)

    serve.enqueue_many([(1,)] * 60 + [(5,)] * 60)
    app.work(once=True)
    assert 9 <= order[:60].count(5) <= 11


def test_queues_are_served_in_rotation(app):
    order = []

    @app.task(concurrency_limit=1)
    async def serve(queue: str):
        order.append(queue)

    for queue in "ab":
        app.queue(queue)
        serve.using(queue=queue).enqueue_many([(queue,)] * 10)
    app.work(once=True)
    assert 4 <= order[:10].count("a") <= 6


def test_job_over_a_lowered_budget_is_explained_and_blocks_no_other(app):
    app.group("pool", cost_budget=10)

    @app.task(concurrency_group="pool", cost_units=lambda cost: cost)
    async def return_cost(cost: int) -> int:
        return cost

    big, *small = return_cost.enqueue_many([(8,), (2,), (5,), (2,)])
    app.set_limit("group:pool", cost_budget=5)
    with run_inline_worker(app):
        assert [job.result(timeout=30) for job in small] == [2, 5, 2]
        assert all(part in big.why() for part in ['"pool"', "8", "5"])
        app.set_limit("group:pool", cost_budget=None)
        assert big.result(timeout=30) == 8


def test_heavy_job_keeps_its_reservation_while_a_worker_drains_for_it(project):
    tasks = project("""
        app.queue("stream")
        app.group("shared", cost_budget=4)

        @app.task(queue="stream")
        async def light(n: int):
            log.record_event("light")
            await asyncio.sleep(0.02 + n % 7 / 100)

        @app.task(concurrency_group="shared", cost_units=4)
        def heavy():
            log.record_event("heavy")
    """)
    for groups in ([], ["shared"]):
        tasks.light.using(concurrency_group=groups).enqueue_many([(n,) for n in range(3000)])
    tasks.start_supervisor("--workers=2", "--concurrency=8")
    wait_until(lambda: len({entry.pid for entry in tasks.log.get_entries()[-20:]}) == 2)
    job = tasks.heavy.enqueue()
    tasks.log.record_event("enqueued")
    job.result(timeout=30)
    names = [entry.name for entry in tasks.log.get_entries()]
    assert names.index("heavy") - names.index("enqueued") < 200
