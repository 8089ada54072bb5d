"""What `overview`, `search_limits` and `demand` tell an operator."""

import asyncio
from contextlib import closing

import pytest

from headrace import Fail, InvalidValue, State
from headrace.monitoring import demand, limit_shares
from support import wait_until
from support.connections import connect


def count_waits(app):
    return {
        (wait.queue, wait.reason, wait.limit or wait.task): wait.jobs
        for wait in app.overview().waits
    }


def test_empty_database_has_an_empty_overview(operator):
    report = operator.overview()
    assert (report.queues, report.limits, report.waits, report.supervisors) == ([], [], [], [])
    assert operator.search_limits() == []
    assert asyncio.run(operator.ademand()).demand == 0


def test_overview_names_the_bottleneck_its_holders_and_its_waiters(
    provider_task, hold_running_jobs, operator
):
    jobs = provider_task.enqueue_many([("acme", 1)] * 7)
    with hold_running_jobs(2):
        report = operator.overview()
        why = jobs[2].why()
    queue = next(queue for queue in report.queues if queue.name == "providers")
    assert (queue.counts[State.RUNNING], queue.counts[State.WAITING]) == (2, 5)
    first, second = report.limits
    assert (first.name, first.waiting, first.more_waiting) == ("group:tenant:acme", 5, False)
    assert (first.share, first.holders) == (1, [job.id for job in jobs[:2]])
    assert first.waiters == [job.id for job in jobs[2:]]
    assert (second.name, second.share, second.waiting) == ("group:llm", 0.2, 0)
    assert report.declared == ["group:llm", "queue:default", "queue:providers"]
    [wait] = report.waits
    assert (wait.reason, wait.limit, wait.jobs, wait.job_id) == ("full", first.name, 5, jobs[2].id)
    assert wait.why == why.replace("this job", f"job {jobs[2].id}")
    [supervisor] = report.supervisors
    assert (supervisor.state, supervisor.running) == ("live", 2)


def test_waits_are_grouped_by_reason(app, provider_task, hold_running_jobs, operator):
    app.queue("held")
    app.queue("elsewhere")
    app.pause("queue:held")
    provider_task.enqueue_many([(f"t{number}",) for number in range(3)])
    provider_task.using(queue="held").enqueue_many([("a",), ("b",), ("b",)])
    provider_task.using(queue="elsewhere").enqueue_many([("a",)] * 4)
    provider_task.using(delay="1h").enqueue_many([("a",), ("b",)])
    with hold_running_jobs(1, queue="providers,held", concurrency=1):
        actual = count_waits(operator)
    # A supervisor without capacity may not have checked the paused queue yet.
    assert (
        actual.pop(("held", "paused", "queue:held"), 0) + actual.pop(("held", "workers", "call"), 0)
        == 3
    )
    assert actual == {
        ("providers", "workers", "call"): 2,
        ("elsewhere", "unserved", "call"): 4,
        ("providers", "delayed", None): 2,
    }


def test_jobs_still_in_the_enqueue_log_have_a_wait_reason(provider_task, operator):
    jobs = [provider_task.enqueue(tenant) for tenant in "aabc"]
    jobs[0].cancel()
    report = operator.overview()
    [wait] = report.waits
    assert (wait.reason, wait.jobs, wait.more) == ("unserved", 3, False)
    assert "headrace work" in wait.why
    age = (report.at - jobs[1].status().enqueued_at).total_seconds()
    assert report.queues[0].oldest_age == pytest.approx(age, abs=1e-4)


def test_finished_and_delayed_jobs_have_no_age(app, operator):
    @app.task
    def broken() -> None:
        raise Fail("no")

    broken.enqueue()
    broken.using(delay="1h").enqueue()
    app.work(once=True)
    [queue] = operator.overview().queues
    assert (queue.counts[State.FAILED], queue.counts[State.WAITING]) == (1, 1)
    assert queue.oldest_age is None


def test_oldest_job_is_found_beyond_the_sampled_partitions(
    app, provider_task, operator, monkeypatch
):
    monkeypatch.setattr("headrace.monitoring.backlog.MAX_PARTITIONS", 4)
    app.pause("queue:providers")
    oldest = provider_task.using(priority=-1).enqueue("last in line")
    provider_task.enqueue_many([(f"t{number}",) for number in range(20)])
    app.work(once=True)
    report = operator.overview()
    age = (report.at - oldest.status().enqueued_at).total_seconds()
    assert report.queues[1].oldest_age == pytest.approx(age, abs=1e-4)


def test_overview_flags_truncated_tenants_and_counts(app, provider_task, operator, monkeypatch):
    monkeypatch.setattr("headrace.monitoring.backlog_sizes.MIN_COUNT", 2)
    monkeypatch.setattr("headrace.monitoring.backlog_sizes.MAX_COUNT", 3)
    app.pause("group:tenant:*")
    provider_task.enqueue_many([(f"t{number}",) for number in range(40)] * 4)
    app.work(once=True)
    report = operator.overview()
    tenants = [limit for limit in report.limits if limit.waiting]
    assert 0 < len(tenants) < 40
    assert len(tenants) + report.unlisted == 40
    assert {(limit.waiting, limit.more_waiting) for limit in tenants} == {(3, True)}


def test_search_finds_tenants_by_any_part_of_the_name(app, provider_task, operator):
    def search_names(text, **options):
        return {limit.name.split(":", 1)[1] for limit in operator.search_limits(text, **options)}

    app.pause("queue:providers")
    names = ["Acme", "acme-eu", "100%", "a_b", "axb", 'q"\\', "Ünal"]
    provider_task.enqueue_many([(name,) for name in names[:4]])
    app.work(once=True)
    provider_task.enqueue_many([(name,) for name in names[4:]])
    app.set_limit("group:tenant:idle-acme", concurrency_limit=9)
    assert search_names("ACME") == {"tenant:Acme", "tenant:acme-eu", "tenant:idle-acme"}
    assert search_names("%") == {"tenant:100%"}
    assert search_names("a_b") == {"tenant:a_b"}
    assert search_names('"\\') == {'tenant:q"\\'}
    assert search_names("ünal") == {"tenant:Ünal"}
    assert search_names("group:tenant:ax") == {"tenant:axb"}
    assert search_names("call") == set()
    assert len(search_names("tenant", limit=3)) == 3
    first = operator.search_limits()[0]
    assert (first.name, first.waiting) == ("queue:providers", 4)
    with pytest.raises(InvalidValue, match="control characters"):
        operator.search_limits("a\0")


def test_shares_tell_which_tenant_holds_a_limit_and_which_waits(
    provider_task, hold_running_jobs, operator
):
    provider_task.enqueue_many([("big", 6)] * 30 + [("small", 6)] * 2)
    with hold_running_jobs(1):
        report = operator.shares("group:llm")
        assert operator.shares("group:tenant:idle").shares == []
    assert [
        (share.task, share.groups, share.running + share.waiting) for share in report.shares
    ] == [
        ("call", ("tenant:big",), 30),
        ("call", ("tenant:small",), 2),
    ]
    assert [share.cost for share in report.shares if share.running] == [{"units": 6}]
    assert (report.limit.waiting, report.more) == (31, False)


def test_shares_flag_truncated_counts(app, provider_task, operator, monkeypatch):
    provider_task.enqueue_many([("flood",)] * 30 + [("a",), ("b",)])
    app.pause("group:llm")
    app.work(once=True)
    monkeypatch.setattr(limit_shares, "MAX_COUNT", 25)
    actual = operator.shares("group:llm").shares
    assert [(share.waiting, share.more_waiting) for share in actual] == [
        (25, True),
        (1, False),
        (1, False),
    ]


def test_shares_find_a_large_partition_deep_in_the_wait_list(
    app, provider_task, operator, monkeypatch
):
    app.pause("group:llm")
    for tenants in (range(40), ["flood"] * 60):
        provider_task.enqueue_many([(str(tenant),) for tenant in tenants])
        app.work(once=True)
    monkeypatch.setattr(limit_shares, "MAX_PARTITIONS", 2)
    report = operator.shares("group:llm")
    assert (report.shares[0].groups, report.shares[0].waiting) == (("tenant:flood",), 60)
    assert report.more and len(report.shares) < 10


def test_blocked_backlog_adds_no_demand(provider_task, hold_running_jobs, operator):
    provider_task.enqueue_many([("acme", 1)] * 50)
    with hold_running_jobs(2):
        report = operator.demand()
    assert (report.demand, report.running, report.startable, report.more) == (2, 2, 0, False)


def test_demand_is_what_the_limits_would_admit_given_workers(
    provider_task, hold_running_jobs, operator
):
    provider_task.enqueue_many([(f"t{number}", 3) for number in range(8)])
    with hold_running_jobs(1, concurrency=1):
        report = operator.demand()
        assert operator.demand("default").demand == 0
    assert (report.demand, report.running, report.startable) == (3, 1, 2)


def test_demand_scales_up_from_no_supervisor(app, provider_task, operator):
    provider_task.enqueue_many([("a",)] * 5)
    assert operator.demand().demand == 5  # Nobody has published a limit yet.
    app.cancel(task="call")
    app.work(once=True)
    provider_task.enqueue_many([("a",)] * 5)
    provider_task.using(delay="1h").enqueue("b")
    provider_task.using(delay="10ms").enqueue("c")
    wait_until(lambda: operator.demand(["providers"]).demand == 3)
    operator.pause("queue:providers")
    assert operator.demand().demand == 0


def test_a_signal_from_a_users_transaction_is_demand_for_the_run_that_it_wakes(app, url, operator):
    @app.workflow
    async def approval(wf):
        return await wf.wait_for("approved")

    run = approval.dispatch()
    app.work(once=True)
    with closing(connect(url)) as connection:
        for name, expected in [("unheard", 0), ("approved", 1), ("approved", 1)]:
            run.signal(name, connection=connection)
            connection.commit()
            assert operator.demand().demand == expected
    app.work(once=True)
    assert (run.result(0), operator.demand().demand) == (True, 0)


def test_demand_stops_counting_at_its_bound(app, operator, monkeypatch):
    free = app.task(lambda: None, name="free")
    free.enqueue_many([()] * 300)
    assert (operator.demand().demand, operator.demand().more) == (300, False)
    monkeypatch.setattr(demand, "MAX_STARTABLE", 100)
    report = operator.demand()
    assert report.more
    assert 100 <= report.demand < 300
