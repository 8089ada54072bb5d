"""Rates count all the usage of their period, and withhold no more capacity than they must."""

import pytest

from headrace import InvalidValue, TokenBucket, current_job
from support.fake_supervisor import FakeSupervisor, start_fake_supervisor


def declare_task(app, **limits):
    app.queue("calls")
    app.group("provider", **limits)
    app.group("tenant:*")

    @app.task(
        queue="calls",
        concurrency_group=["provider", "tenant:{tenant}"],
        cost_units={"cents": lambda cents: cents},
    )
    def call_provider(tenant: str = "a", cents: int = 10, charge: int | None = None) -> None:
        if charge is not None:
            current_job().charge(cents=charge)

    return call_provider


def count_starts(supervisor):
    """Run jobs until none can start, and return how many ran."""
    start_count = 0
    while (reply := supervisor.run_cycle(100)).jobs or reply.wait_seconds <= 0:
        start_count += len(reply.jobs)
        supervisor.finish_jobs([job.id for job in reply.jobs])
    return start_count


@pytest.mark.parametrize("key", ["group:provider", "queue:calls", "group:tenant:*"])
@pytest.mark.parametrize(
    "override",
    [
        {"rate": "12/7d"},
        {"cost_rate": {"cents": "120/7d"}},
        {"rate": TokenBucket("1/30d", burst=12)},
    ],
    ids=["rate", "cost_rate", "bucket"],
)
def test_new_rate_counts_the_usage_before_it(app, clock, key, override):
    call_provider, supervisor = declare_task(app), start_fake_supervisor(app)
    for _ in range(2):
        call_provider.enqueue_many([()] * 5)
        assert count_starts(supervisor) == 5
        clock.now += 2 * 86400
        supervisor.run_cycle(0, run_maintenance=True)

    app.set_limit(key, **override)
    call_provider.enqueue_many([()] * 20)

    assert count_starts(supervisor) == 2


def test_changed_period_keeps_earlier_starts_until_they_leave_the_new_window(app, clock):
    call_provider, supervisor = declare_task(app, rate="10/day"), start_fake_supervisor(app)
    call_provider.enqueue_many([()] * 30)
    assert count_starts(supervisor) == 10

    for rate in ("10/7d", None, "10/7d"):
        app.set_limit("group:provider", rate=rate)
        assert app.limits("group:provider").caps[0].used == 10
    clock.now += 7 * 86400 - 1
    assert count_starts(supervisor) == 0
    clock.now += 1
    assert count_starts(supervisor) == 10


def test_deployed_rate_counts_finished_and_running_jobs(app, clock):
    call_provider, old_supervisor = declare_task(app), start_fake_supervisor(app)
    call_provider.enqueue_many([()] * 3)
    assert count_starts(old_supervisor) == 3
    call_provider.enqueue_many([()] * 20)
    assert len(old_supervisor.run_cycle(4).jobs) == 4

    app.group("provider", rate="10/day")

    assert count_starts(start_fake_supervisor(app)) == 3


def test_charge_of_a_job_that_started_before_the_rate_counts(app, clock):
    call_provider, supervisor = declare_task(app), start_fake_supervisor(app)
    job_id = int(call_provider.enqueue().id)
    supervisor.run_cycle(1)
    supervisor.run_cycle(0, charges={job_id: {"cents": 30}})
    app.set_limit("group:provider", cost_rate={"cents": "100/day"})
    supervisor.run_cycle(0, charges={job_id: {"cents": 70}})
    assert app.limits("group:provider").caps[0].used == 70


@pytest.mark.parametrize("rate", ["100/day", "100/day burst 100"])
@pytest.mark.parametrize(
    ("cost_units", "charge", "expected_count"), [(1, 60, 2), (1, 50, 2), ({"cents": 0}, 60, 2)]
)
def test_spent_rate_blocks_jobs_that_declare_no_cost(
    app, box, rate, cost_units, charge, expected_count
):
    call_provider = declare_task(app).using(cost_units=cost_units)
    box.drain()
    app.set_limit("group:provider", cost_rate={"cents": rate})
    jobs = call_provider.enqueue_many([{"charge": charge}] * 6)
    box.drain()
    assert app.counts()["succeeded"] == expected_count
    assert f"{2 * charge} of its cost_rate of {rate} cents used" in jobs[2].why()
    box.advance("1d")
    box.drain()
    assert app.counts()["succeeded"] > expected_count


def test_override_of_a_misspelled_meter_is_refused(app, box):
    declare_task(app, cost_budget=10)
    box.drain()
    for meter, known in {"unit": "units", "cent": "cents", "Cents": "cents"}.items():
        with pytest.raises(InvalidValue, match=f'Did you mean "{known}"'):
            app.set_limit("group:provider", cost_budget={meter: 15})
    app.set_limit("group:provider", cost_budget={"cents": 15, "tokens": 15})


@pytest.mark.parametrize("delay", [3600, 10 * 86400])
def test_cheap_jobs_use_what_a_reserved_job_does_not_need(app, clock, delay):
    call_provider = declare_task(app, cost_rate={"cents": "100/30d"})
    supervisor, expires_at = start_fake_supervisor(app), clock.now + 30 * 86400
    call_provider.enqueue("a", 30)
    count_starts(supervisor)
    clock.now += delay
    costly = call_provider.enqueue("b", 90)
    assert count_starts(supervisor) == 0

    call_provider.enqueue_many([("c", 1)] * 50)
    assert count_starts(supervisor) == 10

    clock.now = expires_at
    assert count_starts(supervisor) == 1
    assert costly.status().state == "succeeded"


def test_cheap_job_passes_costly_ones_that_were_blocked_before_it(app, clock):
    call_provider = declare_task(app, cost_rate={"cents": "100/30d"})
    supervisor = start_fake_supervisor(app)
    for cents in (40, 60):
        call_provider.enqueue("a", cents)
        count_starts(supervisor)
        clock.now += 10 * 86400
    call_provider.enqueue_many([(f"costly{n}", 50) for n in range(30)])
    cheap = call_provider.enqueue("cheap", 1)
    assert count_starts(supervisor) == 0

    clock.now += 10 * 86400

    assert count_starts(supervisor) == 1
    assert cheap.status().state == "succeeded"


def test_job_that_waits_for_a_long_window_reserves_nothing_of_a_short_one(app, clock):
    call_provider = declare_task(app, rate="1/min", cost_rate={"cents": "100/30d"})
    supervisor = start_fake_supervisor(app)
    call_provider.enqueue("a", 60)
    count_starts(supervisor)
    call_provider.enqueue_many([("b", 50), ("c", 1)])
    clock.now += 60
    assert count_starts(supervisor) == 1


def test_job_that_waits_for_its_tenants_slot_reserves_no_shared_rate(app, clock):
    call_provider = declare_task(app, rate="1/min")
    app.group("tenant:*", concurrency_limit=1)
    supervisor = start_fake_supervisor(app)
    call_provider.enqueue_many([("a",)] * 2)
    assert len(supervisor.run_cycle(5).jobs) == 1
    supervisor.run_cycle(5)
    call_provider.enqueue_many([("b",)] * 3)
    for _ in range(3):
        clock.now += 60
        assert count_starts(supervisor) == 1


def test_token_bucket_admits_its_burst_and_then_refills_continuously(app, clock):
    call_provider = declare_task(app, cost_rate={"cents": TokenBucket("600/min", burst=50)})
    supervisor = start_fake_supervisor(app)
    jobs = call_provider.enqueue_many([()] * 30)
    assert count_starts(supervisor) == 5
    assert jobs[5].why() == (
        'group "provider": 50 of its cost_rate of 600/min burst 50 cents used; '
        "this job needs 10, and capacity is available in 1s"
    )
    for seconds, expected_count in [(0.5, 0), (0.5, 1), (2, 2), (3600, 5)]:
        clock.now += seconds
        assert count_starts(supervisor) == expected_count


def test_token_bucket_is_corrected_by_charges(app, box):
    call_provider = declare_task(app, cost_rate={"cents": TokenBucket("100/100s")})
    for charge, expected_usage in [(5, 5), (145, 150)]:
        call_provider.enqueue(cents=50, charge=charge)
        box.drain()
        assert app.limits("group:provider").caps[0].used == expected_usage
    assert "available in 1m" in call_provider.enqueue(cents=10).why()


def test_token_bucket_refunds_nothing_that_it_has_refilled_since(app, clock):
    call_provider = declare_task(app, cost_rate={"cents": TokenBucket("100/100s")})
    supervisor = start_fake_supervisor(app)
    slow_id = int(call_provider.enqueue(cents=100).id)
    supervisor.run_cycle(1)
    supervisor.run_cycle(0)
    clock.now += 100
    call_provider.enqueue_many([()] * 20)
    assert count_starts(supervisor) == 10

    supervisor.finish_jobs([slow_id])
    supervisor.attempts[0][1].charged = {"cents": 1}

    assert count_starts(supervisor) == 0


def test_changed_token_bucket_stays_empty(app, clock):
    call_provider = declare_task(app, rate=TokenBucket("10/10s"))
    supervisor = start_fake_supervisor(app)
    call_provider.enqueue_many([()] * 60)
    for _ in range(20):
        clock.now += 1
        count_starts(supervisor)
    app.set_limit("group:provider", rate="20/10s burst 12")
    assert count_starts(supervisor) == 2


def test_peak_and_sustained_buckets_both_hold(app, clock):
    call_provider = declare_task(app, rate=[TokenBucket("4/s"), TokenBucket("1/s", burst=6)])
    supervisor, start_counts = start_fake_supervisor(app), []
    call_provider.enqueue_many([()] * 20)
    for _ in range(4):
        start_counts.append(count_starts(supervisor))
        clock.now += 1
    assert start_counts == [4, 3, 1, 1]


def test_job_larger_than_the_bucket_is_refused(app):
    call_provider = declare_task(app, cost_rate={"cents": "600/min burst 50"})
    with pytest.raises(InvalidValue, match=r'51 cents.*"provider".*600/min burst 50.*never start'):
        call_provider.enqueue(cents=51)


def test_job_larger_than_the_rate_fits_a_larger_bucket(app, box):
    job = declare_task(app, cost_rate={"cents": "10/s burst 50"}).enqueue(cents=50)
    box.drain()
    assert job.status().state == "succeeded"


@pytest.mark.parametrize("text", ["5/s burst", "5/s burst 0", "5/s burst 1.5", "burst 5"])
def test_malformed_token_bucket_is_refused_by_name(app, text):
    with pytest.raises(InvalidValue, match='The rate of the group "provider"'):
        app.group("provider", rate=text)


def test_token_bucket_equals_its_text():
    assert str(TokenBucket("400,000/minute")) == "400000/min burst 400000"
    assert TokenBucket("5/s") == TokenBucket("5/s", burst=5) != TokenBucket("5/s", burst=6)
    with pytest.raises(InvalidValue, match="The burst of a TokenBucket"):
        TokenBucket("5/s", burst=0)


@pytest.mark.parametrize(
    ("priority", "age", "is_reserved"), [(10, 0, False), (0, 6, False), (0, 0, True)]
)
def test_capacity_is_reserved_for_a_full_supervisor_only_if_it_gets_a_slot_soon(
    app, clock, priority, age, is_reserved
):
    app.queue("busy")
    app.queue("idle")
    app.group("shared", concurrency_limit=1)

    @app.task(concurrency_group="shared")
    def call_provider() -> None: ...

    busy, idle = (
        FakeSupervisor(app.client, app.registry.build_manifest([queue]))
        for queue in ("busy", "idle")
    )
    call_provider.using(queue="busy", priority=priority, concurrency_group=None).enqueue()
    call_provider.using(queue="busy").enqueue()
    call_provider.using(queue="idle").enqueue()
    idle.run_cycle(1)
    busy.run_cycle(1)
    call_provider.using(queue="idle").enqueue()
    idle.finish_jobs(idle.held)
    clock.now += age

    for _ in range(4):
        idle.run_cycle(1 - len(idle.held))
        clock.now += 0.6
        busy.run_cycle(0)

    assert len(idle.held) == (0 if is_reserved else 1)
