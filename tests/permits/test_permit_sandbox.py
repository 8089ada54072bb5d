"""The rules of permits, one at a time, in the sandbox."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from headrace import (
    AnyOf,
    BudgetExceeded,
    InvalidState,
    InvalidValue,
    QuotaExceeded,
    Throttled,
    current_job,
)
from headrace.testing import sandbox

START = datetime(2027, 1, 10, tzinfo=UTC)


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.fixture
def box(app):
    with sandbox(app, now=START) as box:
        yield box


@pytest.fixture
def run_job(app, box):
    """Run a function as a job with these task options, and return the job."""

    def run_job(function, **options):
        job = app.task(**options)(function).enqueue()
        box.drain()
        return job

    return run_job


def acquire_permit(*groups, **cost):
    return current_job().acquire_limits(*groups, cost_units=cost or None)


def get_used(app, group, meter):
    return next(cap.used for cap in app.limits(f"group:{group}").caps if cap.meter == meter)


def test_charge_replaces_the_reservation_in_every_group_and_counts_once(app, run_job):
    app.group("api", cost_rate={"tokens": "1000/min"}, quota={"cents": "50/day"})
    app.group("tenant:*", cost_rate={"tokens": "1000/min"}, quota={"cents": "50/day"})

    def call():
        with acquire_permit("api", tokens=400, cents=9) as permit:
            reserved = [
                get_used(app, g, m) for g in ("api", "tenant:a") for m in ("tokens", "cents")
            ]
            permit.charge(tokens=100, cents=0.5)
            permit.charge(cents=1.5)
        with acquire_permit("api", tokens=30, cents=1):
            return reserved

    assert run_job(call, concurrency_group="tenant:a").result() == [400, 9, 400, 9]
    for group in ("api", "tenant:a"):
        assert (get_used(app, group, "tokens"), get_used(app, group, "cents")) == (130, 3)
    usages = app.usage(by="group") | app.usage(by="task")
    assert {(u.cost["tokens"], u.cost["cents"]) for u in usages.values()} == {(130, 3)}
    assert (len(usages), usages["api"].invocations) == (3, 2)


def test_permit_draws_first_on_the_declared_cost(app, run_job):
    app.group("tenant:*", quota={"cents": "10/day"}, cost_budget={"cents": 10})

    def call():
        with (
            acquire_permit(cents=6),
            acquire_permit(),
            acquire_permit(cents=4),
            pytest.raises(QuotaExceeded),
        ):
            acquire_permit(cents=1).acquire()

    run_job(call, concurrency_group="tenant:a", cost_units={"cents": 10}).result()
    assert app.get_quota("group:tenant:a")["cents"].used == 10


@pytest.mark.parametrize("groups", [(), ("api",)], ids=["own", "named"])
def test_spent_quota_raises_before_the_call_and_is_not_retried(app, run_job, groups):
    app.group("api", quota={"cents": "10/day"})
    calls = []

    def call():
        while True:
            with acquire_permit(*groups, cents=4):
                calls.append(4)

    job = run_job(call, concurrency_group=None if groups else "api")
    with pytest.raises(QuotaExceeded, match="has 2 cents left.*a permit needs 4") as error:
        job.result()
    assert (error.value.group, error.value.meter) == ("api", "cents")
    assert (calls, job.status().attempts) == ([4, 4], 1)


@pytest.mark.parametrize("remedy", ["reset", "credit"])
def test_job_goes_back_when_its_quota_says_to_wait(app, box, run_job, remedy):
    app.group("tenant:*", quota={"cents": "10/day"}, on_quota_exceeded="wait")
    costs, starts = [8, 5], []

    def call():
        starts.append(box.now)
        while costs:
            with acquire_permit(cents=costs[0]):
                costs.pop(0)

    job = run_job(call, concurrency_group="tenant:a", max_attempts=1)
    status = job.status()
    assert (status.state, status.attempts, status.throttles) == ("waiting", 0, 1)
    assert "quota" in job.why()
    assert run_job(lambda: 1, name="free", concurrency_group="tenant:a").result() == 1
    if remedy == "reset":
        box.advance("1d")
    else:
        app.add_credit("group:tenant:a", {"cents": 3})
    box.drain()
    assert (job.status().state, len(starts)) == ("succeeded", 2)


def test_budget_refuses_a_permit_and_its_reservation_refuses_other_work(app, box):
    @app.task(cost_units={"microdollars": 5})
    def enqueued():
        pass

    @app.task
    def call():
        with acquire_permit(microdollars=8) as permit:
            with pytest.raises(BudgetExceeded):
                enqueued.enqueue()
            permit.charge(microdollars=3)
        acquire_permit(microdollars=8).acquire()

    @app.workflow(max_cost_units={"microdollars": 10})
    async def agent(wf):
        await wf.step(call)

    run = agent.dispatch()
    box.drain()
    with pytest.raises(BudgetExceeded, match="3 are spent and it needs 8"):
        run.result()
    assert run.status().budget["usage"]["cost_units"] == {"microdollars": 3}
    assert [status.attempts for status in box.enqueued(call)] == [1]


def test_budget_of_plain_units_refuses_a_permit_that_it_would_ignore(app, box):
    @app.task
    def call():
        with acquire_permit(microdollars=8):
            pytest.fail("the call was made")

    @app.workflow(max_cost_units=10)
    async def agent(wf):
        await wf.step(call)

    agent.dispatch()
    box.drain()
    [status] = box.enqueued(call)
    assert 'max_cost_units={"microdollars": ...}' in status.error


def test_any_of_permit_works_in_a_job_of_an_ordered_group(app, run_job):
    app.group("key:*")
    app.group("chat", ordered=True)

    def call():
        with acquire_permit(AnyOf("key:a", "key:b"), "chat") as permit:
            return list(permit.groups)

    assert run_job(call, concurrency_group="chat").result() == ["key:a", "chat"]


def test_ceilings_are_the_lowest_of_budget_quota_and_rate(app, box):
    app.group("api", cost_rate={"tokens": "500/min"}, cost_budget={"output_tokens": 70})
    app.group("tenant:*", quota={"microdollars": "90/day"}, cost_rate={"tokens": "900/min"})
    seen = []

    @app.task(concurrency_group="tenant:a", cost_units={"microdollars": 20})
    def call():
        with acquire_permit(microdollars=30):
            pass
        seen.append(current_job().get_cost_ceilings("api"))

    @app.workflow(max_cost_units={"microdollars": 50})
    async def agent(wf):
        await wf.step(call)

    agent.dispatch()
    box.drain()
    call.enqueue()
    box.drain()
    amounts = [{meter: ceiling.amount for meter, ceiling in found.items()} for found in seen]
    assert amounts == [{"tokens": 500, "output_tokens": 70, "microdollars": n} for n in (20, 30)]
    assert [type(found["microdollars"].error) for found in seen] == [BudgetExceeded, QuotaExceeded]


def test_clock_advances_while_a_permit_waits_for_a_rate(app, box, run_job):
    app.group("api", rate="2/min")

    def call():
        for _ in range(5):
            with acquire_permit("api"):
                pass

    run_job(call).result()
    assert box.now - START == timedelta(minutes=2)


def test_permits_share_their_jobs_slot_one_at_a_time(app, run_job):
    app.group("api", concurrency_limit=2)
    active, peaks = set(), []

    async def call_once(index):
        async with acquire_permit("api"):
            active.add(index)
            await asyncio.sleep(0.001)
            peaks.append(len(active))
            active.remove(index)

    async def call():
        await asyncio.gather(*map(call_once, range(6)))

    run_job(call, concurrency_group="api").result()
    assert (len(peaks), max(peaks)) == (6, 2)


def test_nested_permit_uses_the_slot_of_the_enclosing_one(app, run_job):
    app.group("api", concurrency_limit=1)

    def call():
        with acquire_permit("api"), acquire_permit("api"):
            return app.limits("group:api").in_use["jobs"]

    assert run_job(call).result() == 1


def test_own_slot_stays_usable_when_limits_are_lowered_or_the_queue_is_paused(app, run_job):
    app.group("api", cost_budget=5)

    def call():
        app.set_limit("group:api", cost_budget=2)
        app.pause("queue:default")
        with acquire_permit("api"):
            return "granted"

    assert run_job(call, concurrency_group="api", cost_units=5).result() == "granted"


def test_any_of_skips_members_that_are_full_throttled_or_spent(app, box, run_job):
    app.group("key:*", concurrency_limit=1, quota={"cents": "5/day"})
    keys = AnyOf("key:a", "key:b", "key:c")

    def call():
        permits = [acquire_permit(keys, cents=5) for _ in range(4)]
        permits[0].acquire()
        permits[1].acquire()
        permits[0].throttle("1m")
        permits[0].release()
        permits[1].release()
        for permit in permits[2:]:
            with permit:
                pass
        with pytest.raises(QuotaExceeded):
            acquire_permit(keys, cents=5).acquire()
        return [permit.groups[0] for permit in permits]

    assert run_job(call).result() == ["key:a", "key:b", "key:c", "key:a"]
    assert box.now - START == timedelta(minutes=1)


def test_throttled_in_a_block_holds_back_the_permits_group_and_costs_nothing(app, run_job):
    app.group("api")
    app.group("tenant:*", quota={"cents": "10/day"})

    def call():
        with acquire_permit("api", cents=5):
            raise Throttled(30)

    job = run_job(call, concurrency_group="tenant:a")
    assert (job.status().state, job.status().throttles) == ("waiting", 1)
    assert app.limits("group:api").throttled_until == START + timedelta(seconds=30)
    assert app.limits("group:tenant:a").throttled_until is None
    assert app.get_quota("group:tenant:a")["cents"].used == 0


def test_adaptive_group_learns_from_throttled_permits(app, run_job):
    app.group("api", adaptive=True)
    ceilings = []

    async def call_once(is_refused):
        async with acquire_permit("api") as permit:
            await asyncio.sleep(0.001)
            if is_refused:
                permit.throttle(1)

    async def call():
        for is_refused, count in [(False, 30), (True, 4)]:
            await asyncio.gather(*[call_once(is_refused) for _ in range(count)])
            ceilings.append(app.limits("group:api").caps[0].allowed)

    run_job(call).result()
    assert ceilings[0] > ceilings[1] >= 1


def test_permit_left_to_background_work_ends_with_its_job(app, run_job):
    app.group("api", concurrency_limit=1, quota={"cents": "10/day"})
    run_job(lambda: acquire_permit("api", cents=4).acquire(), name="leak").result()
    assert app.limits("group:api").in_use["jobs"] == 0
    assert app.get_quota("group:api")["cents"].used == 4


def test_wait_that_no_job_of_the_sandbox_could_end_raises(app, run_job):
    app.group("api")

    def call():
        app.pause("group:api")
        with pytest.raises(InvalidState, match='group "api" is paused'):
            acquire_permit("api").acquire()

    run_job(call).result()


@pytest.mark.parametrize(
    ("groups", "cost", "message"),
    [
        (["apii"], {}, 'Did you mean "api"'),
        ([["api"]], {}, "Each group of acquire_limits"),
        (["api"], {}, 'must name the meter "pages"'),
        (["api"], {"pages": 1, "token": 5}, 'Did you mean "tokens"'),
        (["api"], {"pages": -1}, "cost_units of acquire_limits"),
        (["api"], {"pages": 1, "jobs": 1}, 'cannot name the meter "jobs"'),
        (["api"], {"pages": 11}, "could never be granted"),
    ],
)
def test_invalid_permit_fails_its_job_with_no_retry(app, run_job, groups, cost, message):
    app.group("api", cost_rate={"pages": "10/min", "tokens": "10/min"})
    status = run_job(lambda: acquire_permit(*groups, **cost).acquire(), name="call").status()
    assert (status.state, status.attempts) == ("failed", 1)
    assert message in status.error


def test_misuse_of_a_permit_is_named(app, run_job):
    async def call():
        with pytest.raises(InvalidValue, match="async with"), acquire_permit():
            pass
        async with acquire_permit() as permit:
            with pytest.raises(InvalidState, match="for one block"):
                await permit.aacquire()
            permit.charge(1)
        with pytest.raises(InvalidValue, match="inside the permit's block"):
            permit.charge(1)

    run_job(call).result()


@pytest.mark.parametrize("meter", ["input_tokens", "output_tokens", "tokens", "microdollars"])
def test_job_may_omit_a_meter_of_model_calls(app, run_job, meter):
    app.group("api", cost_rate={meter: "10/min"}, cost_budget={meter: 10})
    assert run_job(lambda: 1, name="call", concurrency_group="api").result() == 1
