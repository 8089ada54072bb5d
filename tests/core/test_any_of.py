"""`AnyOf`: each attempt counts in the first of several groups that has capacity."""

from collections import Counter

import pytest

from headrace import AnyOf, InvalidValue, QuotaExceeded, Throttled, Workflow, current_job
from support.fake_supervisor import start_fake_supervisor
from support.manual_clock import use_manual_clock


@pytest.fixture
def ask(app):
    app.group("key:*", concurrency_limit=1)
    app.group("tenant:*")

    @app.task(concurrency_group=[AnyOf("key:a", "key:b", "key:c"), "tenant:{tenant}"])
    def ask(tenant: str = "acme", throttled_keys: tuple[str, ...] = ()) -> tuple[str, ...]:
        if current_job().groups[0] in throttled_keys:
            raise Throttled("1m")
        return current_job().groups

    return ask


def claim_keys(supervisor, free_slots=10):
    return [job.groups[0] for job in supervisor.run_cycle(free_slots).jobs]


def find_holder(supervisor, group):
    return [job.id for job in supervisor.held.values() if group in job.groups]


def test_members_fill_in_order_and_a_release_of_any_one_starts_the_next_job(app, ask):
    jobs = ask.enqueue_many([()] * 6)
    supervisor = start_fake_supervisor(app)
    assert claim_keys(supervisor) == ["key:a", "key:b", "key:c"]
    assert jobs[1].status().groups == ("key:b", "tenant:acme")
    assert app.limits("group:key:b").holders == [jobs[1].id]
    assert jobs[3].why().count("1 of 1 slots in use") == 3
    for key in ("key:c", "key:b", "key:a"):
        supervisor.finish_jobs(find_holder(supervisor, key))
        assert claim_keys(supervisor) == [key]
    supervisor.run_cycle(10)
    sql = "SELECT name FROM headrace_wait_lists WHERE name <> ''"
    assert not app.client.run_read(lambda tx: tx.fetch_rows(sql))


def test_a_member_released_by_a_cycle_that_claims_nothing_wakes_another_supervisor(app, ask):
    ask.enqueue_many([()] * 4)
    first, second = start_fake_supervisor(app), start_fake_supervisor(app)
    first.run_cycle(10)
    first.finish_jobs(find_holder(first, "key:c"))
    first.run_cycle(0, expected_claim_count=0)
    assert claim_keys(second) == ["key:c"]


def test_throttled_holds_back_the_chosen_member_and_the_job_moves_to_the_next(app, ask, box):
    first, second = ask.enqueue(throttled_keys=("key:a",)), ask.enqueue()
    box.drain()
    assert first.result(timeout=0) == second.result(timeout=0) == ("key:b", "tenant:acme")
    assert first.status().attempts == 1
    assert app.limits("group:key:a").throttled_until
    usage = app.usage(by="group")
    assert (usage["key:b"].cost["units"], "key:c" in usage) == (2, False)
    box.advance("1m")
    third = ask.enqueue()
    box.drain()
    assert third.result(timeout=0)[0] == "key:a"


def test_a_job_waits_for_the_first_member_whose_throttle_or_pause_ends(app, ask, box):
    app.pause("group:key:c")
    job = ask.enqueue(throttled_keys=("key:a", "key:b"))
    box.drain()
    assert job.why().count("is throttled until") == 2
    app.resume("group:key:c")
    box.drain()
    assert job.result(timeout=0)[0] == "key:c"


def test_a_job_that_is_too_big_for_one_member_uses_another(app, box):
    app.group("small", cost_budget=2)
    app.group("large", cost_budget=10)

    @app.task(concurrency_group=AnyOf("small", "large"), cost_units=lambda size: size)
    def render(size: int) -> str:
        return current_job().groups[0]

    jobs = render.enqueue_many([(5,), (2,)])
    box.drain()
    assert [job.result(timeout=0) for job in jobs] == ["large", "small"]
    with pytest.raises(InvalidValue, match="could never start"):
        render.enqueue(11)


def test_the_tenant_is_the_first_pattern_group_outside_any_of(app, ask):
    app.set_limit("group:tenant:large", weight=3)
    ask.enqueue_many([("large",)] * 100 + [("small",)] * 100)
    supervisor, starts = start_fake_supervisor(app), Counter()
    for _ in range(20):
        supervisor.finish_jobs(supervisor.held)
        starts.update(job.groups[1] for job in supervisor.run_cycle(10).jobs)
    assert starts["tenant:large"] == pytest.approx(45, abs=2)
    assert starts.total() == 60


def test_a_lost_attempt_is_billed_to_its_member_and_chooses_again(app, ask):
    app.pause("group:key:a")
    ask.enqueue()
    lost, survivor = start_fake_supervisor(app), start_fake_supervisor(app)
    assert claim_keys(lost) == ["key:b"]
    lost.expire_lease()
    app.resume("group:key:a")
    assert claim_keys(survivor) == ["key:a"]
    assert app.usage(by="group").keys() == {"key:b", "tenant:acme"}


def test_a_waiting_job_starts_when_the_first_rate_has_capacity(app, ask):
    for key, rate in {"a": "1/min", "b": "1/10s", "c": "1/h"}.items():
        app.set_limit(f"group:key:{key}", rate=rate)
    with use_manual_clock(app) as clock:
        ask.enqueue_many([()] * 4)
        supervisor = start_fake_supervisor(app)
        supervisor.run_cycle(10)
        supervisor.finish_jobs(supervisor.held)
        assert supervisor.run_cycle(10).wait_seconds == pytest.approx(10)
        clock.now += 10
        assert claim_keys(supervisor) == ["key:b"]


def test_demand_counts_the_capacity_of_every_member(app, ask):
    ask.enqueue_many([()] * 9)
    start_fake_supervisor(app).run_cycle(0, expected_claim_count=0)
    assert app.demand().startable == 3


def test_invalid_members_are_refused(app):
    with pytest.raises(InvalidValue, match="AnyOf needs from 1 to 100 groups"):
        AnyOf()
    for member in (["a", "b"], AnyOf("a"), "", None):
        with pytest.raises(InvalidValue, match="Each argument of AnyOf"):
            AnyOf(member)
    app.group("key")

    @app.task(concurrency_group=AnyOf("key", "kye"))
    def ask() -> None: ...

    with pytest.raises(InvalidValue, match='"kye", which is not declared'):
        ask.enqueue()


def test_a_worker_process_sees_the_group_of_each_job(project):
    tasks = project("""
        from headrace import AnyOf, current_job

        app.group("key:*", rate="2/h")

        @app.task(concurrency_group=AnyOf("key:a", "key:b"))
        async def ask() -> str:
            return current_job().groups[0]
    """)
    jobs = tasks.ask.enqueue_many([()] * 4)
    tasks.start_supervisor()
    assert [job.result(timeout=30) for job in jobs] == ["key:a", "key:a", "key:b", "key:b"]


def test_a_member_with_a_spent_quota_is_skipped_until_all_are_spent(app, box):
    app.group("account:*", quota="1/month")

    @app.task(concurrency_group=AnyOf("account:a", "account:b"))
    def ask() -> str:
        return current_job().groups[0]

    first = ask.enqueue()
    box.drain()
    second, third = ask.enqueue_many([()] * 2)
    box.drain()
    assert [job.result(timeout=0) for job in (first, second)] == ["account:a", "account:b"]
    with pytest.raises(QuotaExceeded):
        third.result(timeout=0)
    with pytest.raises(QuotaExceeded):
        ask.enqueue()


def test_a_consumer_and_a_step_each_get_one_member(app, ask, box):
    app.pause("group:key:a")
    consumer_groups = []

    @app.consumer("events", concurrency_group=AnyOf("key:a", "key:b"))
    def consume(batch) -> None:
        consumer_groups.append(current_job().groups)

    @app.workflow
    async def converse(wf: Workflow) -> tuple[str, ...]:
        return await wf.step(ask)

    run = converse.dispatch()
    app.queue("events").send(1)
    box.advance("1m")
    box.drain()
    assert run.result(timeout=0) == ("key:b", "tenant:acme")
    assert consumer_groups == [("key:b",)]
