"""Groups that learn their limits: from `Throttled`, and from `report_capacity`."""

import pytest

from headrace import InvalidValue, JobFailed, current_job
from headrace.domain.records import ExitReason, Outcome
from support import wait_until
from support.fake_supervisor import start_fake_supervisor

STEP_SECONDS = 0.5


@pytest.fixture
def ask(app):
    app.group("provider", adaptive=True)

    @app.task(concurrency_group="provider")
    def ask() -> None: ...

    return ask


def start_supervisors(app, count=1):
    return [start_fake_supervisor(app) for _ in range(count)]


def simulate_provider(supervisors, clock, capacity, step_count):
    """Run calls that last one step, refusing those over `capacity`. Return (served, refused)."""
    samples = []
    for _ in range(step_count):
        for supervisor in supervisors:
            supervisor.run_cycle(12)
        calls = [(s, id) for s in supervisors for id in s.held]
        for supervisor, id in calls[capacity:]:
            outcome = Outcome(id, ExitReason.THROTTLED, retry_after=0.5, group="provider")
            supervisor.attempts.append((supervisor.held.pop(id), outcome))
        for supervisor in supervisors:
            if supervisor.attempts:
                supervisor.run_cycle(0, expected_claim_count=0)
        clock.now += STEP_SECONDS
        for supervisor in supervisors:
            supervisor.finish_jobs(supervisor.held)
            supervisor.run_cycle(0, expected_claim_count=0)
        samples.append((min(len(calls), capacity), max(len(calls) - capacity, 0)))
    return [sum(column) for column in zip(*samples, strict=True)]


def get_ceiling(app):
    [cap] = [cap for cap in app.limits("group:provider").caps if cap.setting == "adaptive"]
    return cap.allowed


def test_a_fleet_follows_a_hidden_limit_down_and_up(app, ask, clock):
    ask.enqueue_many([()] * 2500)
    supervisors = start_supervisors(app, 3)
    for capacity in (20, 5, 20):
        simulate_provider(supervisors, clock, capacity, 27)
        served, refused = simulate_provider(supervisors, clock, capacity, 20)
        assert served >= 0.95 * capacity * 20
        assert refused <= 0.03 * served
    history = [ceiling for _, ceiling in app.limits("group:provider").adaptive_history]
    assert 5 in history
    assert history[-1] == get_ceiling(app)


def test_the_ceiling_doubles_before_a_long_job_ends_up_to_the_declared_limit(app, ask, clock):
    app.group("provider", concurrency_limit=20)
    jobs = ask.enqueue_many([()] * 50)
    [supervisor] = start_supervisors(app)
    assert supervisor.run_cycle(50).wait_seconds == pytest.approx(1)
    assert "4 of 4 slots in use" in jobs[-1].why()
    assert "adaptive" in jobs[-1].why()
    for expected_count in (8, 16, 20, 20):
        clock.now += 1
        supervisor.run_cycle(50)
        assert len(supervisor.held) == expected_count


def test_the_ceiling_does_not_rise_without_waiting_jobs(app, ask, box):
    for _ in range(20):
        ask.enqueue()
        box.drain()
        box.advance("2s")
    assert get_ceiling(app) == 4


def test_an_outage_takes_the_ceiling_to_one_and_recovery_is_quick(app, ask, clock):
    ask.enqueue_many([()] * 600)
    supervisors = start_supervisors(app, 2)
    simulate_provider(supervisors, clock, 20, 6)
    simulate_provider(supervisors, clock, 0, 12)
    assert get_ceiling(app) == 1
    simulate_provider(supervisors, clock, 20, 10)
    assert get_ceiling(app) >= 16


def test_adaptive_is_a_setting_like_any_other(app, ask, cli):
    start_supervisors(app)
    assert "0 of 4" in cli("limit", "group:provider")
    cli("limit", "group:provider", "--adaptive", "false")
    assert not app.limits("group:provider").caps
    with pytest.raises(InvalidValue, match="must be true or false"):
        app.set_limit("group:provider", adaptive=2)
    with pytest.raises(InvalidValue, match="adaptive"):
        app.queue("default", adaptive=True)


@pytest.fixture
def call(app):
    app.group("claude")

    @app.task(concurrency_group="claude", cost_units={"tokens": 100})
    def call(arguments: dict | None = None) -> None:
        if arguments:
            current_job().report_capacity(**{"group": "claude", "meter": "tokens"} | arguments)

    return call


def count_succeeded(jobs):
    return sum(job.status().state == "succeeded" for job in jobs)


def test_a_group_obeys_the_reported_limit_and_remaining(app, call, box):
    call.enqueue({"limit": "600", "remaining": "250", "period": "10m"})
    jobs = call.enqueue_many([()] * 20)
    box.drain()
    assert count_succeeded(jobs) == 2
    assert "reported_cost_rate of 600/10m" in jobs[2].why()
    box.advance("160s")
    box.drain()
    assert count_succeeded(jobs) == 4


def test_a_stale_remaining_adds_no_capacity_and_a_raised_limit_does(app, call, box):
    report = {"meter": "requests", "limit": 3, "remaining": 2, "period": "1h"}
    jobs = call.enqueue_many([(report,)] * 2 + [(report | {"limit": 5, "remaining": 4},)] * 9)
    box.drain()
    assert count_succeeded(jobs) == 5


def test_a_declared_rate_still_applies_beside_a_higher_reported_one(app, call, box):
    app.group("claude", cost_rate={"tokens": "300/h"})
    jobs = call.enqueue_many([({"limit": 10_000},)] * 9)
    box.drain()
    assert count_succeeded(jobs) == 3


def test_a_report_expires_so_that_a_job_too_big_for_it_is_not_stuck(app, call, box):
    call.enqueue({"limit": 50})
    job = call.enqueue()
    box.drain()
    assert job.status().state == "waiting"
    box.advance("2h")
    box.drain()
    assert job.status().state == "succeeded"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"group": "cluade"}, 'Did you mean "claude"'),
        ({"meter": "token"}, 'Did you mean "tokens"'),
        ({"limit": 0}, "The limit of report_capacity"),
        ({"remaining": "many"}, "The remaining of report_capacity"),
        ({"period": 0}, "The period of report_capacity"),
    ],
)
def test_an_invalid_report_fails_the_job_without_a_retry(call, box, arguments, message):
    job = call.enqueue(arguments)
    box.drain()
    with pytest.raises(JobFailed, match=message):
        job.result(timeout=0)


def test_a_report_applies_while_its_job_is_still_running(project):
    tasks = project("""
        app.group("claude")

        @app.task(concurrency_group="claude")
        async def call():
            current_job().report_capacity("claude", "requests", limit=50, remaining=0, period="1d")
            await asyncio.sleep(60)
    """)
    job = tasks.call.enqueue()
    tasks.start_supervisor()
    wait_until(lambda: tasks.app.limits("group:claude").caps)
    [cap] = tasks.app.limits("group:claude").caps
    assert (cap.setting, cap.used, cap.allowed) == ("reported_rate", 50, 50)
    job.cancel()


def test_the_json_api_sets_adaptive_and_metrics_show_the_ceiling(app, ask, site):
    start_supervisors(app)
    assert 'setting="adaptive"} 4' in site.client.get("/metrics").text
    status = site.post("/api/limit/set", name="group:provider", adaptive=False)
    assert (status["override"], status["caps"]) == ({"adaptive": False}, [])
