"""Quotas, plans and credit, on the sandbox's clock."""

import asyncio
import pickle
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from headrace import (
    AnyOf,
    Batch,
    InvalidValue,
    NotFound,
    QuotaExceeded,
    Throttled,
    Workflow,
    current_job,
)

ACME = "group:tenant:acme"
FEBRUARY = datetime(2028, 2, 1, tzinfo=UTC)
VILNIUS = ZoneInfo("Europe/Vilnius")


def get_cents(app):
    return app.get_quota(ACME)["cents"]


def spend_now(app, box, *args, **kwargs):
    job = app.spend.enqueue(*args, **kwargs)
    box.drain()
    job.result()


def advance_to(box, time):
    box.advance(time.astimezone(UTC) - box.now)


def test_job_that_does_not_fit_fails_unstarted_and_a_cheaper_one_still_runs(shop, box):
    first, refused, cheaper = [shop.spend.enqueue(cents) for cents in (400, 200, 100)]
    other_tenant = shop.spend.enqueue(500, tenant="globex")
    box.drain()
    assert [job.status().state for job in (first, cheaper, other_tenant)] == ["succeeded"] * 3
    with pytest.raises(QuotaExceeded, match=r"100 cents left .* 500/month.* needs 200") as caught:
        refused.result()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.group, error.meter, error.resets_at) == ("tenant:acme", "cents", FEBRUARY)
    assert refused.status().attempts == 0
    quota = get_cents(shop)
    assert (quota.limit, quota.used, quota.reserved, quota.remaining) == (500, 500, 0, 0)


def test_enqueue_refuses_only_a_job_that_is_due_before_the_reset(shop, box):
    spend_now(shop, box, 450)
    for task in (shop.spend, shop.spend.using(delay="1d")):
        with pytest.raises(QuotaExceeded):
            task.enqueue(51)
    with pytest.raises(QuotaExceeded):
        shop.spend.enqueue_many([(1,), (51,)])
    assert len(box.enqueued(shop.spend)) == 1
    next_month = shop.spend.using(run_at=FEBRUARY).enqueue(500)
    advance_to(box, FEBRUARY)
    box.drain()
    assert next_month.status().state == "succeeded"


def test_refused_async_enqueue_does_not_fail_those_that_share_its_commit(shop, box):
    async def enqueue_concurrently():
        calls = [shop.spend.aenqueue(cents) for cents in (1, 501, 2, 502, 3)]
        return await asyncio.gather(*calls, return_exceptions=True)

    results = asyncio.run(enqueue_concurrently())
    assert [type(result) for result in results[1::2]] == [QuotaExceeded] * 2
    assert [job.status().cost["cents"] for job in results[::2]] == [1, 2, 3]


def test_duplicate_of_a_unique_job_is_not_refused(shop, box):
    task = shop.spend.using(unique_key="order-1", unique_for="1d")
    job = task.enqueue(500)
    box.drain()
    assert task.enqueue(500) == job


@pytest.mark.parametrize("options", [{"debounce": "5s"}, {"on_conflict": "cancel"}])
def test_replacement_over_the_quota_is_refused_and_keeps_the_earlier_call(shop, box, options):
    task = shop.spend.using(unique_key="order-1", **options)
    job = task.enqueue(100)
    with pytest.raises(QuotaExceeded):
        task.enqueue(501)
    box.advance("5s")
    box.drain()
    assert (job.status().state, get_cents(shop).used) == ("succeeded", 100)


def test_plan_with_a_misspelled_meter_cannot_be_assigned(shop, box):
    shop.define_plan("team", quota={"cent": "5/day"})
    with pytest.raises(InvalidValue, match=r'plan "team".*"cent".*Did you mean "cents"'):
        shop.set_plan(ACME, "team")


def test_charges_correct_the_reservation(shop, box):
    seen = []

    @shop.task(concurrency_group="tenant:acme", cost_units={"cents": 100})
    def observe() -> None:
        seen.append(get_cents(shop))
        current_job().charge(cents=30)

    observe.enqueue()
    box.drain()
    assert (seen[0].used, seen[0].reserved, seen[0].remaining) == (0, 100, 400)
    assert get_cents(shop).used == 30
    spend_now(shop, box, 10, charge=600)
    assert (get_cents(shop).used, get_cents(shop).remaining) == (630, 0)


def test_each_attempt_is_paid_for_and_a_throttled_one_is_free(shop, box):
    errors = [Throttled(0), RuntimeError(), RuntimeError()]

    @shop.task(concurrency_group="tenant:acme", cost_units={"cents": 200}, retry_delay=0)
    def flaky() -> None:
        raise errors.pop(0)

    job = flaky.enqueue()
    box.drain()
    with pytest.raises(QuotaExceeded):
        job.result()
    assert (errors, get_cents(shop).used) == ([], 400)
    assert shop.usage("group")["tenant:acme"].cost["cents"] == 400


def test_job_that_omits_the_meter_reserves_nothing_but_needs_some_left(shop, box):
    @shop.task(concurrency_group="tenant:acme")
    def unpriced() -> int:
        current_job().charge(cents=250)
        return get_cents(shop).reserved

    jobs = [unpriced.enqueue() for _ in range(3)]
    box.drain()
    assert [job.result() for job in jobs[:2]] == [0, 0]
    with pytest.raises(QuotaExceeded):
        jobs[2].result()


def test_waiting_job_starts_in_the_next_period_or_with_credit(shop, box):
    shop.set_limit(ACME, on_quota_exceeded="wait")
    oversized, *jobs = [shop.spend.enqueue(cents) for cents in (5000, 400, 400, 400)]
    box.drain()
    assert "100 cents left of its quota of 500/month" in jobs[1].why()
    assert "resets at 2028-02-01 00:00:00 UTC" in jobs[1].why()
    assert "can never start unless that is raised" in oversized.why()
    assert {wait.reason for wait in shop.overview().waits} == {"quota", "too big"}
    assert shop.demand().demand == 0
    advance_to(box, FEBRUARY)
    box.drain()
    assert [job.status().state for job in jobs] == ["succeeded", "succeeded", "waiting"]
    shop.add_credit(ACME, {"cents": 300})
    box.drain()
    assert jobs[2].status().state == "succeeded"
    shop.add_credit(ACME, {"cents": 5000})
    box.drain()
    assert oversized.status().state == "succeeded"


def test_cancelling_a_job_that_waits_for_the_reset_starts_the_cheaper_one_behind_it(shop, box):
    shop.set_limit(ACME, on_quota_exceeded="wait")
    spend_now(shop, box, 400)
    shop.spend.using(priority=1).enqueue(200)
    blocker, cheaper = shop.spend.enqueue(200), shop.spend.enqueue(100)
    box.drain()
    assert f"behind job {blocker.id}" in cheaper.why()
    blocker.cancel()
    box.drain()
    assert cheaper.status().state == "succeeded"


def test_step_raises_quota_exceeded_in_its_workflow(shop, box):
    @shop.workflow()
    async def buy(wf: Workflow, handles_error: bool) -> str:
        try:
            await wf.step(shop.spend, 501)
        except QuotaExceeded as error:
            if not handles_error:
                raise
            return f"{error.group} {error.meter} {error.resets_at:%F}"
        return "bought"

    shop.set_limit("queue:default", quota={"cents": "600/day"})
    handled, unhandled = buy.dispatch(True), buy.dispatch(False)
    box.drain()
    assert handled.result() == "tenant:acme cents 2028-02-01"
    with pytest.raises(QuotaExceeded) as caught:
        unhandled.result()
    assert caught.value.resets_at == FEBRUARY
    shop.add_credit(ACME, {"cents": 1})
    unhandled.retry()
    box.drain()
    assert unhandled.result() == "bought"


def test_messages_wait_for_a_spent_quota(shop, box):
    queue, received = shop.queue("events", quota="1/day"), []

    @shop.consumer("events", max_batch_size=1, max_batch_timeout=0)
    def consume(batch: Batch[int]) -> None:
        received.extend(message.body for message in batch.messages)

    queue.send(1)
    queue.send(2)
    box.drain()
    assert received == [1]
    box.advance("1d")
    box.drain()
    assert received == [1, 2]


def test_any_of_skips_a_spent_member_and_fails_only_when_all_are(shop, box):
    shop.group("key:*", quota="1/day")

    @shop.task(concurrency_group=AnyOf("key:a", "key:b"))
    def call() -> str:
        return current_job().groups[0]

    for expected in ("key:a", "key:b"):
        job = call.enqueue()
        box.drain()
        assert job.result() == expected
    with pytest.raises(QuotaExceeded):
        call.enqueue()


def test_credit_is_spent_after_the_amount_and_does_not_expire(shop, box):
    assert shop.add_credit(ACME, {"cents": 1000}, idempotency_key="invoice-7")
    assert not shop.add_credit(ACME, {"cents": 1000}, idempotency_key="invoice-7")
    with pytest.raises(InvalidValue, match="already added"):
        shop.add_credit(ACME, {"cents": 5}, idempotency_key="invoice-7")
    spend_now(shop, box, 400)
    assert (get_cents(shop).credit, get_cents(shop).remaining) == (1000, 1100)
    spend_now(shop, box, 700)
    quota = get_cents(shop)
    assert (quota.used, quota.credit, quota.remaining) == (1100, 400, 400)
    box.advance("400d")
    box.drain()
    quota = get_cents(shop)
    assert (quota.used, quota.credit, quota.remaining) == (0, 400, 900)


def test_quota_of_zero_runs_only_on_credit(shop, box):
    shop.set_limit(ACME, quota={"cents": "0/month"})
    with pytest.raises(QuotaExceeded):
        shop.spend.enqueue(1)
    assert shop.limits(ACME).share == 1
    shop.add_credit(ACME, {"cents": 10})
    spend_now(shop, box, 10)
    assert get_cents(shop).remaining == 0


def test_override_beats_the_plan_which_beats_the_declaration(shop, box):
    shop.set_plan(ACME, "pro")
    assert (get_cents(shop).limit, shop.limits(ACME).attributes["weight"]) == (2000, 5)
    assert shop.get_quota("group:tenant:globex")["cents"].limit == 500
    shop.set_limit(ACME, quota={"cents": "7/month"})
    assert get_cents(shop).limit == 7
    shop.set_limit(ACME, quota=None)
    assert get_cents(shop).limit == 2000
    shop.set_plan(ACME, None)
    assert get_cents(shop).limit == 500


def test_no_change_of_plan_forgets_what_was_spent(shop, box):
    spend_now(shop, box, 400)
    shop.set_plan(ACME, "pro")
    assert (get_cents(shop).used, get_cents(shop).remaining) == (400, 1600)
    shop.set_plan(ACME, "unmetered")
    assert shop.get_quota(ACME) == {}
    spend_now(shop, box, 3000)
    box.advance("2d")
    shop.set_plan(ACME, "daily")
    spend_now(shop, box, 250)
    assert get_cents(shop).used == 250
    shop.set_plan(ACME, None)
    assert (get_cents(shop).used, get_cents(shop).remaining) == (3650, 0)


def test_change_of_anchor_keeps_the_spend_and_adds_that_of_the_new_period(shop, box):
    spend_now(shop, box, 100)
    advance_to(box, datetime(2028, 1, 20, tzinfo=UTC))
    spend_now(shop, box, 20)
    advance_to(box, datetime(2028, 2, 5, tzinfo=UTC))
    spend_now(shop, box, 3)
    shop.set_plan(ACME, "pro", quota_anchor=datetime(2027, 1, 17, tzinfo=VILNIUS))
    quota = get_cents(shop)
    assert (quota.used, quota.resets_at) == (23, datetime(2028, 2, 17, tzinfo=VILNIUS))
    shop.set_limit(ACME, quota_anchor=box.now + timedelta(days=-1))
    assert get_cents(shop).used == 23
    box.advance("1h")
    shop.set_limit(ACME, quota_anchor=box.now)
    assert (get_cents(shop).used, get_cents(shop).resets_at) == (23, box.now.replace(month=3))


def test_quota_that_a_deploy_adds_counts_the_period_so_far(shop, box):
    shop.group("team:*")

    @shop.task(concurrency_group="team:{team}", cost_units={"cents": 40})
    def work(team: str) -> None: ...

    work.enqueue_many([("a",), ("a",), ("b",)])
    box.drain()
    shop.group("team:*", quota={"cents": "100/month"})
    box.drain()
    used = [shop.get_quota(f"group:team:{team}")["cents"].used for team in "ab"]
    assert used == [80, 40]


@pytest.mark.parametrize(
    ("period", "anchor", "expected"),
    [
        (
            "month",
            "2027-01-31T00:00Z",
            ["01-31 00:00", "02-29 00:00", "03-31 00:00", "04-30 00:00"],
        ),
        ("month", "2030-05-29T08:30Z", ["01-29 08:30", "02-29 08:30", "03-29 08:30"]),
        (
            "month",
            "2027-01-17T00:00[Europe/Vilnius]",
            ["01-16 22:00", "02-16 22:00", "03-16 22:00", "04-16 21:00"],
        ),
        ("week", None, ["01-17 00:00", "01-24 00:00"]),
        ("day", "2027-06-01T00:00+05:45", ["01-10 18:15", "01-11 18:15"]),
    ],
)
def test_period_ends_exactly_at_its_anchor(shop, box, period, anchor, expected):
    shop.set_limit(ACME, quota={"cents": f"10/{period}"}, quota_anchor=anchor)
    for text in expected:
        resets_at = datetime.fromisoformat(f"2028-{text}Z")
        assert get_cents(shop).resets_at == resets_at
        spend_now(shop, box, 10)
        advance_to(box, resets_at - timedelta(seconds=1))
        with pytest.raises(QuotaExceeded):
            shop.spend.enqueue(1)
        box.advance(1)


@pytest.mark.parametrize(
    ("start", "expected_hours"),
    [(datetime(2028, 3, 25, 4), [23, 24, 24]), (datetime(2028, 10, 28, 4), [25, 24, 24])],
)
def test_day_follows_a_change_of_clocks(shop, box, start, expected_hours):
    shop.set_plan(ACME, "daily", quota_anchor=start.replace(tzinfo=VILNIUS))
    advance_to(box, start.replace(tzinfo=VILNIUS))
    for hours in expected_hours:
        assert get_cents(shop).resets_at - box.now == timedelta(hours=hours)
        box.advance(hours * 3600)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda app: app.group("g", quota="5/year"), 'quota of the group "g".*"month"'),
        (lambda app: app.group("g", quota="-5/day"), "whole number"),
        (lambda app: app.group("g", quota={"cents": 5}), "whole number"),
        (lambda app: app.group("g", on_quota_exceeded="drop"), '"fail" or "wait"'),
        (lambda app: app.group("g", quota_anchor=datetime(2027, 1, 1)), "no time zone"),
        (lambda app: app.group("g", quota_anchor="2027-01-01[Mars/Base]"), "time with a zone"),
        (lambda app: app.define_plan("pro", weight=2), "defined twice"),
        (lambda app: app.define_plan("none"), 'cannot be named "none"'),
        (lambda app: app.define_plan("team", qouta="1/day"), 'Did you mean "quota"'),
        (lambda app: app.set_plan(ACME, "por"), 'plan "por".*Did you mean "pro"'),
        (lambda app: app.set_plan(ACME, "pro", quota_anchor=datetime(2027, 1, 1)), "no time zone"),
        (lambda app: app.set_plan("queue:default", "pro"), "sets weight"),
        (lambda app: app.add_credit(ACME, {"cent": 5}), 'Did you mean "cents"'),
        (lambda app: app.add_credit(ACME, {"cents": -5}), "credit of cents"),
        (lambda app: app.add_credit("group:tenant:*", {"cents": 5}), "is a pattern"),
        (lambda app: app.spend.using(cost_units={"cent": 5}).enqueue(1), 'Did you mean "cents"'),
    ],
)
def test_bad_input_is_refused_by_name(shop, box, call, message):
    with pytest.raises(InvalidValue, match=message):
        call(shop)
    assert get_cents(shop).remaining == 500


def test_misspelled_limit_is_not_found(shop, box):
    with pytest.raises(NotFound):
        shop.get_quota("group:tennant:acme")
