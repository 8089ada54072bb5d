"""Ordered groups: one job at a time, in the order of enqueueing."""

import random
from collections import defaultdict

import pytest

from headrace import Fail, InvalidValue
from headrace.domain.records import ExitReason
from support.fake_supervisor import FakeSupervisor


@pytest.fixture
def calls():
    return []


@pytest.fixture
def record(app, calls):
    @app.task(concurrency_group="account:{account}", retry_delay="1m", max_attempts=2)
    def record(account, value):
        calls.append(value)
        if value == "fail" or (value == "flaky" and calls.count(value) == 1):
            raise RuntimeError(value)

    return record


def test_order_holds_across_tasks_priorities_and_queues(app, box, record, calls):
    app.group("account:*", ordered=True)
    app.queue("other")

    @app.task(concurrency_group="account:{account}", queue="other", priority=50)
    def urgent(account, value):
        calls.append(value)

    for value in range(9):
        [record, urgent, record.using(priority=-5)][value % 3].enqueue("a", value)
    box.drain()
    assert calls == list(range(9))


def test_retry_holds_only_its_own_group_and_last_failure_releases_it(app, box, record, calls):
    app.group("account:*", ordered=True)
    flaky, failing, last, _ = record.enqueue_many(
        [("a", "flaky"), ("a", "fail"), ("a", "last"), ("b", "other")]
    )
    box.drain()
    assert sorted(calls) == ["flaky", "other"]
    assert last.why() == f'group "account:a" is ordered, and job {flaky.id} is first in it'
    for _ in range(2):
        box.advance("1m")
        box.drain()
    assert calls[2:] == ["flaky", "fail", "fail", "last"]
    assert failing.status().state == "failed"


def test_delayed_job_joins_when_it_is_due(app, box, record, calls):
    app.group("account:*", ordered=True)
    record.using(delay="10s").enqueue("a", "delayed")
    record.using(delay="1h").enqueue("a", "not due")
    record.enqueue("a", "before")
    box.advance("20s")
    record.enqueue("a", "after")
    box.drain()
    assert calls == ["before", "delayed", "after"]


def test_cancelled_job_passes_its_turn_and_rejoins_last(app, box, record, calls):
    app.group("account:*", ordered=True)
    first, *_ = record.enqueue_many([("a", "flaky"), ("a", 2), ("a", 3)])
    box.drain()
    first.cancel()
    box.advance("1s")
    first.retry()
    box.drain()
    assert calls == ["flaky", 2, 3, "flaky"]


def test_override_orders_a_backlog_and_its_removal_releases_it(app, box, record, calls):
    app.group("account:*")
    app.pause("group:account:*")
    for priority, value in enumerate([0, 1, "flaky", 3]):
        record.using(priority=priority).enqueue("a", value)
    box.drain()
    app.set_limit("group:account:a", ordered=True)
    app.resume("group:account:*")
    record.using(priority=9).enqueue("a", 4)
    box.drain()
    assert calls == [0, 1, "flaky"]
    app.set_limit("group:account:a", ordered=None)
    box.drain()
    assert calls[3:] == [4, 3]


def test_steps_of_runs_keep_the_order(app, box, calls):
    app.group("ledger", ordered=True)

    @app.task(concurrency_group="ledger")
    def post(value):
        calls.append(value)
        if value == 1:
            raise Fail("rejected")

    @app.workflow
    async def post_all(wf):
        await wf.for_each(post, range(4), on_error="collect")

    run = post_all.dispatch()
    box.drain()
    assert (calls, run.status().state) == ([0, 1, 2, 3], "succeeded")


def test_queue_cannot_be_ordered(app):
    with pytest.raises(InvalidValue, match="ordered"):
        app.set_limit("queue:default", ordered=True)


@pytest.mark.parametrize("seed", range(3))
def test_random_schedules_keep_the_order_and_leave_no_group_idle(app, seed):
    """Jobs have up to two ordered groups, and meet interruptions, lost supervisors and cancels."""
    rng = random.Random(seed)
    app.group("ordered:*", ordered=True)
    tasks = [app.task(lambda: None, name=name, max_attempts=100) for name in "ab"]
    manifest = app.registry.build_manifest()
    supervisors = [FakeSupervisor(app.client, manifest) for _ in range(2)]
    unfinished, ids_by_group = {}, defaultdict(list)

    def remove_job(job_id):
        for group in unfinished.pop(job_id):
            ids_by_group[group].remove(job_id)

    def list_running_ids():
        return {job_id for supervisor in supervisors for job_id in supervisor.held}

    def list_first_ids():
        return {
            job_id
            for job_id, groups in unfinished.items()
            if all(ids_by_group[group][0] == job_id for group in groups)
        }

    for round_number in range(100):
        for _ in range(rng.randrange(3) if round_number < 25 else 0):
            groups = rng.sample([f"ordered:{index}" for index in range(4)], rng.randint(1, 2))
            task = rng.choice(tasks).using(concurrency_group=groups, priority=rng.randrange(3))
            unfinished[job_id := int(task.enqueue().id)] = groups
            for group in groups:
                ids_by_group[group].append(job_id)
        index, action = rng.randrange(2), rng.random()
        held_ids = sorted(supervisors[index].held)
        if action < 0.1:
            supervisors[index].expire_lease()
            supervisors[index] = FakeSupervisor(app.client, manifest)
        elif action < 0.2 and (waiting_ids := sorted(unfinished.keys() - list_running_ids())):
            app.job(str(job_id := rng.choice(waiting_ids))).cancel()
            remove_job(job_id)
        elif action < 0.35:
            supervisors[index].finish_jobs(held_ids, ExitReason.INTERRUPTED)
        else:
            supervisors[index].finish_jobs(held_ids)
            for job_id in held_ids:
                remove_job(job_id)
        while supervisors[index].run_cycle(8).wait_seconds <= 0:
            assert list_running_ids() <= list_first_ids()
        assert list_running_ids() == list_first_ids()
    assert not unfinished


def test_real_workers_keep_the_order_through_crashes_and_retries(project, tmp_path):
    tasks = project("""
        app.group("ledger", ordered=True)

        @app.task(concurrency_group="ledger", retry_delay=0.01)
        def post(path, value):
            with open(path, "a") as file:
                print(value, file=file)
            with open(path) as file:
                is_first_attempt = file.read().split().count(str(value)) == 1
            if is_first_attempt and value == 5:
                os._exit(1)
            if is_first_attempt and value % 10 == 9:
                raise RuntimeError("transient")
    """)
    path = tmp_path / "ledger.txt"
    for _ in range(2):
        tasks.start_supervisor("--workers", "1", "--threads", "4")
    jobs = [tasks.post.using(priority=value % 3).enqueue(str(path), value) for value in range(30)]
    jobs[-1].result(timeout=60)
    assert [int(line) for line in path.read_text().split()] == sorted([*range(30), 5, 9, 19, 29])
