"""Short jobs under a limit take over each other's slots, and still obey every change."""

import time

import pytest

from support.waiting import assert_remains_true, wait_until

ALSO_POOLED = pytest.mark.parametrize("url", ["sqlite", "postgres", "pgbouncer"], indirect=True)

# Jobs from `blocked_from` on wait for a latch, which stops the queue with successors claimed.
SOURCE = """
    app.group("api", {settings})

    @app.task(concurrency_group="api", retry_delay=0)
    async def call(number, blocked_from=10_000):
        with log.record_span("call", number=number, attempt=current_job().attempt):
            await asyncio.sleep(0.01)
            if number >= blocked_from:
                await latch("release").await_open()
            if latch("throttle").is_open() and not log.count_entries("throttle"):
                log.record_event("throttle")
                raise Throttled(retry_after=60)

    @app.task(concurrency_group="api", priority=1)
    async def urgent():
        log.record_event("urgent")
"""


def start_calls(project, count, settings="concurrency_limit=4", **arguments):
    tasks = project(SOURCE.format(settings=settings))
    jobs = tasks.call.enqueue_many([{"number": number, **arguments} for number in range(count)])
    return tasks, jobs, tasks.start_supervisor("--workers=1")


def wait_for_successor(tasks, jobs):
    """Return one of `jobs` that is claimed as a successor."""

    def find_successor():
        index = tasks.log.count_entries("call")
        return next((job for job in jobs[index : index + 4] if "next to start" in job.why()), None)

    return wait_until(find_successor)


def list_starts_after(tasks, after):
    return [entry for entry in tasks.log.get_entries("call") if entry.start > after]


def test_successors_keep_a_limit_of_one_exact_and_in_order(project):
    tasks, jobs, _ = start_calls(project, 80, "concurrency_limit=1")
    wait_for_successor(tasks, jobs)
    jobs[-1].result(timeout=40)
    assert [entry.number for entry in tasks.log.get_entries("call")] == list(range(80))
    assert tasks.log.get_peak_cost("call") == 1


@ALSO_POOLED
def test_successors_on_two_supervisors_obey_concurrency_and_rate(project):
    tasks, jobs, _ = start_calls(project, 300, 'concurrency_limit=4, rate="200/s"')
    tasks.start_supervisor("--workers=1")
    wait_for_successor(tasks, jobs)
    assert len(tasks.app.jobs(state="running")) <= 4
    for job in jobs:
        job.result(timeout=40)
    assert (tasks.log.count_entries("call"), tasks.log.get_peak_cost("call")) == (300, 4)
    assert tasks.log.get_peak_window_cost(1, "call") <= 200


@ALSO_POOLED
@pytest.mark.parametrize("change", ["pause", "throttle"])
def test_pause_and_throttle_stop_successors_within_a_second(project, change):
    tasks, jobs, _ = start_calls(project, 2_000)
    wait_for_successor(tasks, jobs)
    if change == "pause":
        tasks.app.pause("group:api")
        changed_at = time.monotonic()
    else:
        tasks.latch("throttle").open()
        changed_at = wait_until(lambda: tasks.log.get_entries("throttle"))[0].start
    assert_remains_true(lambda: not list_starts_after(tasks, changed_at + 1), seconds=1.3)
    assert tasks.app.jobs(state="running") == []


@ALSO_POOLED
def test_lowered_limit_applies_to_successors_within_a_second(project):
    tasks, jobs, _ = start_calls(project, 2_000)
    wait_for_successor(tasks, jobs)
    tasks.app.set_limit("group:api", concurrency_limit=1)
    deadline = time.monotonic() + 1
    wait_until(lambda: len(list_starts_after(tasks, deadline)) >= 10)
    spans = tasks.log.get_entries("call")
    for later in [span for span in spans if span.start > deadline]:
        assert not [span for span in spans if span.start < later.start < span.end]


def test_successors_do_not_starve_a_job_of_higher_priority(project):
    tasks, jobs, _ = start_calls(project, 2_000)
    wait_for_successor(tasks, jobs)
    urgent = tasks.urgent.enqueue()
    urgent.result(timeout=40)
    assert tasks.log.count_entries("call") < 1_000


def test_successor_expires_behind_a_long_job_and_can_be_cancelled(project):
    tasks, jobs, supervisor = start_calls(project, 40, "concurrency_limit=1", blocked_from=20)
    wait_until(lambda: tasks.log.count_entries("call") == 21)
    jobs[21].cancel()
    wait_until(lambda: jobs[21].status().state == "cancelled" and "api" in jobs[22].why())
    tasks.latch("release").open()
    jobs[-1].result(timeout=40)
    assert supervisor.stop() == 0
    calls = [(entry.number, entry.attempt) for entry in tasks.log.get_entries("call")]
    assert calls == [(number, 1) for number in range(40) if number != 21]


def test_shutdown_returns_successors_unstarted(project):
    tasks, jobs, supervisor = start_calls(project, 400)
    wait_for_successor(tasks, jobs)
    assert supervisor.stop() == 0
    statuses = tasks.app.jobs(limit=400)
    assert sum(s.state == "succeeded" for s in statuses) == tasks.log.count_entries("call") < 400
    assert not [s for s in statuses if s.state == "running" or s.interruptions]
