"""The overview ranks what truly holds back the most, and the search finds every tenant."""

import json
import random
import sqlite3
from contextlib import closing

import pytest

from headrace import NotFound
from headrace.database.migrations.v2.ready_sample import IS_SAMPLED
from headrace.engine.repositories.group_search import list_unflushed_groups
from headrace.monitoring import backlog_sizes, waits
from support import wait_until
from support.inline_worker import run_inline_worker


@pytest.fixture
def tenant_task(app):
    app.group("tenant:*", concurrency_limit=1)

    @app.task(concurrency_group="tenant:{tenant}")
    async def call(tenant: str) -> None: ...

    return call


@pytest.mark.parametrize("min_sample_size", [1000, 1], ids=["counted", "sampled"])
def test_the_largest_backlog_is_found_among_many_tenants(
    app, tenant_task, operator, monkeypatch, min_sample_size
):
    monkeypatch.setattr(backlog_sizes, "MIN_SAMPLE_SIZE", min_sample_size)
    app.pause("group:tenant:*")
    tenants = [f"a{n}" for n in range(300)] + ["large"] * 498 + [f"z{n}" for n in range(300)]
    tenant_task.enqueue_many([(tenant,) for tenant in tenants])
    app.work(once=True)
    with run_inline_worker(app):
        wait_until(lambda: any(s.state == "live" for s in operator.overview().supervisors))
        report = operator.overview()
    assert (report.bottleneck.limit, report.bottleneck.jobs) == ("group:tenant:large", 498)
    assert report.waits[0] == report.bottleneck
    for first in (report.limits[0], operator.search_limits("tenant", 3)[0]):
        assert (first.name, first.waiting, first.more_waiting) == ("group:tenant:large", 498, False)


def test_truncated_counts_are_ranked_by_their_whole_size(app, tenant_task, operator, monkeypatch):
    monkeypatch.setattr(backlog_sizes, "MAX_COUNT", 105)
    app.pause("group:tenant:*")
    tenant_task.enqueue_many([("a",)] * 110 + [("b",)] * 300 + [("c",)] * 200)
    app.work(once=True)
    report = operator.overview()
    expected = [f"group:tenant:{name}" for name in "bca"]
    assert [wait.limit for wait in report.waits] == expected
    assert [limit.name for limit in report.limits[:3]] == expected


@pytest.mark.parametrize("layout", ["oldest", "newest", "shuffled"])
def test_a_narrow_lead_is_found_although_the_sample_is_noisy(
    app, tenant_task, operator, monkeypatch, layout
):
    monkeypatch.setattr(backlog_sizes, "MIN_SAMPLE_SIZE", 1)
    app.pause("group:tenant:*")
    others, leader = [(f"t{n}",) for n in range(15)] * 200, [("large",)] * 205
    random.Random(0).shuffle(others)
    calls = leader + others if layout == "oldest" else others + leader
    if layout == "shuffled":
        random.Random(0).shuffle(calls)
    tenant_task.enqueue_many(calls)
    app.work(once=True)
    first = operator.overview().waits[0]
    assert (first.jobs, first.more) == (205, False)
    assert operator.search_limits("tenant", 3)[0].name == "group:tenant:large"


def test_an_estimate_does_not_outrank_a_counted_backlog(app, tenant_task, operator, monkeypatch):
    monkeypatch.setattr(backlog_sizes, "MIN_SAMPLE_SIZE", 1)
    monkeypatch.setattr(backlog_sizes, "RECOUNT_BUDGET", 500)
    app.pause("group:tenant:*")
    calls = [(f"t{n}",) for n in range(20)] * 150
    random.Random(0).shuffle(calls)
    tenant_task.enqueue_many(calls)
    app.work(once=True)
    limits = operator.overview().limits
    assert (limits[0].waiting, limits[0].more_waiting) == (150, False)
    assert any(limit.more_waiting for limit in limits)


@pytest.mark.parametrize("period", [32, 89, 377, 987, 1000])
def test_the_sample_includes_a_tenant_whose_jobs_are_periodic(period):
    with closing(sqlite3.connect(":memory:")) as connection:
        for first_id in range(1, 100_000, 10_007):
            ids = json.dumps(list(range(first_id, first_id + 1600 * period, period)))
            sql = f"SELECT count(*) FROM (SELECT value AS id FROM json_each(?)) WHERE {IS_SAMPLED}"
            assert 25 <= connection.execute(sql, [ids]).fetchone()[0] <= 75


@pytest.mark.parametrize("has_run", [False, True], ids=["waiting", "idle"])
def test_search_ignores_case_in_any_alphabet(app, tenant_task, operator, has_run):
    long_name = "АБВГДЕЖЗИКЛМНОПРСТУФХЦЧШЭЮЯ"
    names = ["ЯрославПетров", "İzmir", "東京", "100%_", 'a"b', long_name]
    tenant_task.enqueue_many([(f"Абонент-{n}",) for n in range(20)] + [(name,) for name in names])
    if has_run:
        with run_inline_worker(app):
            wait_until(lambda: app.counts()["succeeded"] == 26)
            wait_until(lambda: not app.client.run_read(list_unflushed_groups))
    for name in names:
        for text in (name, name[1:].swapcase(), name.upper()):
            assert [s.name for s in operator.search_limits(text, 2)] == [f"group:tenant:{name}"]
            if has_run:
                assert list(operator.usage("group", search=text, limit=1)) == [f"tenant:{name}"]


def test_no_limit_is_blamed_while_no_supervisor_is_alive(app, operator, cli):
    app.group("api", rate="1/day")
    app.task(name="call", concurrency_group="api")(lambda: None).enqueue_many([()] * 3)
    with run_inline_worker(app):
        wait_until(lambda: app.counts()["succeeded"])
        wait_until(lambda: operator.overview().bottleneck)
        assert 'The bottleneck is the group "api".' in cli("status")
    [wait] = operator.overview().waits
    assert (wait.reason, wait.limit, wait.jobs) == ("unserved", None, 2)
    assert "The bottleneck is a lack of workers." in cli("status")


def test_messages_that_wait_for_a_worker_are_the_bottleneck(app, operator, latch, monkeypatch):
    monkeypatch.setattr(waits, "MIN_WORKER_WAIT_SECONDS", 0)

    @app.consumer("events", max_batch_size=1)
    async def store(batch):
        await latch.await_open()

    def describe_bottleneck():
        wait = operator.overview().bottleneck
        return wait and (wait.reason, wait.kind, wait.jobs)

    app.work(once=True)
    app.messages("events").send_batch(range(20))
    assert describe_bottleneck() == ("unserved", "message", 20)
    with run_inline_worker(app, concurrency=1):
        try:
            wait_until(lambda: describe_bottleneck() == ("workers", "message", 19))
        finally:
            latch.open()


def test_search_finds_every_tenant_that_has_had_work_and_no_other(app, tenant_task, operator):
    def search_names(text, limit=50):
        return [status.name for status in operator.search_limits(text, limit)]

    tenant_task.enqueue_many([(name,) for name in ("acust-17", "cust-17", "cust-170", "a*b")])
    tenant_task.using(delay="1h").enqueue("later")
    with run_inline_worker(app):
        wait_until(lambda: app.counts()["succeeded"] == 4)
    assert len(search_names("cust-17")) == 3
    assert search_names("tenant:cust-17", 1) == ["group:tenant:cust-17"]
    assert search_names("later") == ["group:tenant:later"]
    assert search_names("tenant:cust-1") == ["group:tenant:cust-17", "group:tenant:cust-170"]
    assert search_names("tenant:nobody") == []
    assert operator.limits("group:tenant:a*b").caps[0].allowed == 1
    with pytest.raises(NotFound):
        operator.limits("group:tenant:b*")
