"""`max_backlog`: producers get `BacklogFull` while that many jobs or messages wait."""

import asyncio

import pytest

from headrace import BacklogFull, InvalidValue
from support.fake_supervisor import start_fake_supervisor
from support.waiting import wait_until


@pytest.fixture
def work(app):
    @app.task(concurrency_group="tenant:{tenant}")
    def work(tenant): ...

    return work


def fill_backlog(task, *args):
    """Enqueue until a job is refused, and return how many were accepted."""
    for count in range(20):
        try:
            task.enqueue(*args)
        except BacklogFull:
            return count
    raise AssertionError("No job was refused.")


@pytest.mark.parametrize("key", ["group:tenant:a", "queue:default"])
def test_only_waiting_jobs_count(app, work, key):
    app.group("tenant:*", max_backlog=3 if key.startswith("group") else None)
    app.queue("default", max_backlog=3 if key.startswith("queue") else None)
    delayed = work.using(delay="1h").enqueue("a")
    assert fill_backlog(work, "a") == 2
    with pytest.raises(BacklogFull, match="3 jobs waiting") as raised:
        work.enqueue("a")
    assert (raised.value.limit, raised.value.max_backlog) == (key, 3)

    supervisor = start_fake_supervisor(app)
    supervisor.run_cycle(1)
    assert fill_backlog(work, "a") == 1
    supervisor.finish_jobs(supervisor.held)
    supervisor.run_cycle(0)
    assert fill_backlog(work, "a") == 0
    delayed.cancel()
    delayed.retry()
    assert fill_backlog(work, "a") == 0
    delayed.delete()
    assert fill_backlog(work, "a") == 1


def test_batch_is_refused_whole_and_other_tenants_are_not(app, work):
    app.group("tenant:*", max_backlog=2)
    with pytest.raises(BacklogFull, match="3 more"):
        work.enqueue_many([("ab",), ("a",), ("a",), ("a",)])
    assert app.jobs() == []
    assert (fill_backlog(work, "ab"), fill_backlog(work, "a")) == (2, 2)


def test_duplicate_of_a_waiting_job_is_not_refused(app, work):
    app.group("tenant:*", max_backlog=1)
    unique = work.using(unique_key="k")
    assert unique.enqueue("a") == unique.enqueue("a")


def test_override_and_plan_count_the_existing_backlog(app, box, work):
    app.group("tenant:*")
    app.define_plan("pro", max_backlog=5)
    work.using(delay="1h").enqueue_many([("a",), ("a",), ("b",)])
    box.drain()
    work.enqueue("a")
    app.set_limit("group:tenant:a", max_backlog=4)
    app.set_plan("group:tenant:b", "pro")
    assert (fill_backlog(work, "a"), fill_backlog(work, "b")) == (1, 4)
    app.set_limit("group:tenant:b", max_backlog="unlimited")
    work.enqueue("b")
    box.drain()
    assert fill_backlog(work, "a") == 2


def test_async_calls_that_share_a_commit_are_refused_separately(app, work):
    app.group("tenant:*", max_backlog=3)
    queue = app.queue("events", max_backlog=2)

    async def count_refusals(calls):
        results = await asyncio.gather(*calls, return_exceptions=True)
        return sum(isinstance(result, BacklogFull) for result in results)

    assert asyncio.run(count_refusals([work.aenqueue(name) for name in "aaaaab"])) == 2
    assert asyncio.run(count_refusals([queue.asend(index) for index in range(5)])) == 3
    assert (len(app.jobs()), queue.status().backlog) == (4, 2)


def test_messages_are_refused_until_they_are_consumed(app, box):
    queue = app.queue("events", max_backlog=3)

    @app.consumer("events", max_batch_timeout=0)
    def consume(batch): ...

    queue.send_batch([1, 2])
    with pytest.raises(BacklogFull, match="2 messages waiting"):
        queue.send_batch([3, 4])
    box.drain()
    assert len(queue.send_batch([3, 4, 5])) == 3


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "many"])
def test_invalid_value_is_refused(app, value):
    with pytest.raises(InvalidValue, match="max_backlog"):
        app.group("tenant:*", max_backlog=value)


@pytest.mark.parametrize("options", [{"debounce": 0.001}, {"on_conflict": "cancel"}])
def test_replacement_is_refused_only_if_it_adds_a_waiting_job(app, work, options):
    app.group("tenant:*", max_backlog=1)
    latest = work.using(unique_key="k", **options)
    work.using(delay="1h").enqueue("b")
    latest.enqueue("a")
    job = latest.enqueue("a")
    with pytest.raises(BacklogFull, match="tenant:b"):
        latest.enqueue("b")
    supervisor = start_fake_supervisor(app)
    wait_until(lambda: supervisor.run_cycle(1).jobs)
    work.enqueue("a")
    with pytest.raises(BacklogFull, match="tenant:a"):
        latest.enqueue("a")
    assert "asked to stop" not in job.why()
