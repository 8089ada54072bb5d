"""Filtering jobs, bulk operations, and wait reasons."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from headrace import HeadraceError
from support import assert_remains_true, wait_until
from support.inline_worker import run_inline_worker


@pytest.fixture
def send(app):
    app.queue("mail")
    app.group("tenant:*", concurrency_limit=5)

    @app.task(queue="mail", concurrency_group="tenant:{tenant}", max_attempts=1)
    async def send(tenant: str, error: str = ""):
        if error:
            raise RuntimeError(error)

    return send


def get_sorted_ids(jobs):
    return sorted(job.id for job in jobs)


def test_filters_find_exactly_their_jobs(app, send):
    @app.task
    async def other(): ...

    succeeded, full, odd = send.enqueue_many([("a",), ("a", "100% full"), ("a_b", "1000 bounces")])
    plain = other.enqueue()
    app.work(once=True)
    assert get_sorted_ids(app.jobs(state="failed")) == get_sorted_ids([full, odd])
    assert (
        get_sorted_ids(app.jobs(queue="default"))
        == get_sorted_ids(app.jobs(task="other"))
        == [plain.id]
    )
    assert get_sorted_ids(app.jobs(group="tenant:a")) == get_sorted_ids([succeeded, full])
    assert get_sorted_ids(app.jobs(error="100%")) == [full.id]
    assert app.jobs(since=datetime.now(UTC) + timedelta(hours=1)) == []
    assert app.jobs(task="x' OR '1'='1") == []
    zero_counts = {"waiting": 0, "running": 0, "cancelled": 0}
    assert app.counts() == zero_counts | {"succeeded": 2, "failed": 2}
    assert app.counts("mail") == zero_counts | {"succeeded": 1, "failed": 2}


def test_pagination_returns_every_job_once(app, send):
    jobs = send.enqueue_many([("a",)] * 25)
    listed = app.jobs(limit=10)
    assert len(listed) == 10
    while page := app.jobs(limit=10, after=listed[-1].id):
        listed += page
    assert get_sorted_ids(listed) == get_sorted_ids(jobs)


def test_bulk_actions_count_and_a_dry_run_changes_nothing(app, send):
    send.enqueue_many([("a", "boom")] * 3 + [("b", "boom")] * 2)
    app.work(once=True)
    assert app.retry(group="tenant:a", dry_run=True) == 3
    assert app.delete(state="failed", dry_run=True) == app.counts()["failed"] == 5
    assert app.retry(group="tenant:a") == app.counts()["waiting"] == 3
    assert app.cancel(queue="mail") == app.counts()["cancelled"] == 3
    assert app.delete(state="failed") == 2
    assert len(app.jobs()) == 3


@pytest.mark.parametrize("action", ["retry", "cancel", "delete"])
def test_bulk_action_needs_a_filter(app, send, action):
    job = send.enqueue("a")
    with pytest.raises(ValueError, match="filter"):
        getattr(app, action)()
    assert job.status().state == "waiting"


@pytest.mark.parametrize("name", ["queue:mail", "group:tenant:a"])
def test_pause_blocks_jobs_until_resume(app, send, name):
    app.pause(name)
    job = send.enqueue("a")
    with run_inline_worker(app):
        wait_until(lambda: "paused" in job.why())
        assert_remains_true(lambda: job.status().state == "waiting", 0.3)
        app.resume(name)
        job.result(timeout=30)


def test_override_replaces_the_declared_limit_until_it_is_removed(app, log):
    @app.task(concurrency_group="pool", concurrency_limit=2)
    async def wait_for_peers(name: str, peer_count: int):
        with log.record_span(name):
            while log.count_entries(name) < peer_count:
                await asyncio.sleep(0.02)
            await asyncio.sleep(0.02)

    for value, peak in [(4, 4), ("unlimited", 8), (None, 2)]:
        app.set_limit("group:pool", concurrency_limit=value)
        wait_for_peers.enqueue_many([(str(value), peak)] * 8)
        app.work(once=True)
        assert log.get_peak_cost(str(value)) == peak


def test_malformed_limit_key_or_setting_is_rejected(app):
    with pytest.raises(HeadraceError, match="queue:"):
        app.pause("mail")
    with pytest.raises((TypeError, ValueError), match="cost_budget"):
        app.set_limit("queue:default", cost_budgte=3)


def test_why_gives_the_limit_the_numbers_and_the_holders(app, log, latch):
    app.group("openai", cost_budget=12)

    @app.task(concurrency_group="openai", cost_units=5)
    async def call_model():
        with log.record_span():
            await latch("go").await_open()

    first, second, third = call_model.enqueue_many([()] * 3)
    with run_inline_worker(app):
        wait_until(lambda: len(log.get_open_spans()) == 2)
        why = third.why()
        latch("go").open()
    holders = f"jobs {first.id}, {second.id}"
    assert f'group "openai": 10 of 12 cost units in use by {holders}; this job needs 5' in why


def test_why_explains_delays_rates_and_missing_workers(app, send):
    app.group("slow", rate="1/h")
    later = send.using(delay="1h").enqueue("a")
    first, second = send.using(concurrency_group="slow").enqueue_many([("a",)] * 2)
    assert "no worker" in first.why().lower()
    assert "until" in later.why()
    with run_inline_worker(app):
        first.result(timeout=30)
        assert 'group "slow"' in second.why()
