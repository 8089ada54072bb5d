"""A job's lifecycle: enqueued, ordered, run, retried, cancelled and pruned."""

import asyncio
from datetime import UTC, date, datetime, timedelta
from functools import partial

import pytest

from headrace import App, Cancelled, Fail, HeadraceError, JobFailed, NotFound, current_job
from support import assert_remains_true, wait_until
from support.inline_worker import run_inline_worker


@pytest.fixture
def add(app):
    @app.task
    def add(a: int, b: int = 0) -> int:
        return a + b

    return add


def test_calling_a_task_calls_the_plain_function(app, add):
    assert add(1, b=2) == 3
    assert app.jobs() == []


def test_job_reports_its_result_and_its_status(app, add):
    job = add.enqueue(1, b=2)
    waiting = job.status()
    assert (waiting.id, waiting.task, waiting.queue) == (job.id, "add", "default")
    assert (waiting.state, waiting.attempts, waiting.started_at) == ("waiting", 0, None)
    assert waiting.args == {"a": 1, "b": 2}
    app.work(once=True)
    done = app.job(job.id).status()
    assert job.result() == 3
    assert (done.state, done.attempts, done.interruptions) == ("succeeded", 1, 0)
    assert (done.error, done.run_id, len(done.errors)) == (None, None, 0)
    assert done.enqueued_at <= done.started_at <= done.finished_at
    assert abs(datetime.now(UTC) - done.finished_at) < timedelta(minutes=1)


def test_async_methods_work_on_successive_event_loops(app):
    @app.task
    async def double(n: int) -> int:
        return 2 * n

    async def main():
        async with app.worker():
            jobs = await asyncio.gather(*(double.aenqueue(n) for n in range(20)))
            jobs += await double.aenqueue_many([(20,)])
            results = [await job.aresult(timeout=30) for job in jobs]
            return results, (await jobs[0].astatus()).state

    for _ in range(2):
        assert asyncio.run(main()) == (list(range(0, 42, 2)), "succeeded")


def test_bulk_enqueue_takes_tuples_and_dicts_in_order(app, add):
    jobs = add.enqueue_many([(1,), (1, 2), {"a": 3, "b": 4}])
    assert add.enqueue_many([]) == []
    app.work(once=True)
    assert [job.result() for job in jobs] == [1, 3, 7]


def test_result_times_out_while_the_job_waits(add):
    with pytest.raises(TimeoutError):
        add.enqueue(1).result(timeout="50ms")


@pytest.mark.parametrize("unknown", ["999999", "nonsense", "", "9" * 40, "1\0"])
def test_unknown_id_is_not_found(app, unknown):
    with pytest.raises(NotFound):
        app.job(unknown).status()


def test_higher_priority_starts_first_and_equal_priority_is_fifo(app):
    order = []

    @app.task(concurrency_limit=1)
    def note(label: str):
        order.append(label)

    for label, priority in [("c", 0), ("e", -100), ("a", 100), ("d", 0), ("b", 5)]:
        note.using(priority=priority).enqueue(label)
    app.work(once=True)
    assert "".join(order) == "abcde"


def test_delayed_job_does_not_start_before_it_is_due(app, add):
    at = datetime.now(UTC) + timedelta(seconds=0.5)
    jobs = [add.using(delay="500ms").enqueue(1), add.using(run_at=at).enqueue(1)]
    with run_inline_worker(app):
        assert [job.result(timeout=30) for job in jobs] == [1, 1]
    assert all(job.status().started_at >= at - timedelta(milliseconds=1) for job in jobs)


def test_job_still_waiting_at_its_deadline_fails_without_starting(app, add):
    app.pause("queue:default")
    job = add.using(deadline="200ms").enqueue(1)
    with run_inline_worker(app), pytest.raises(JobFailed, match=r"(?i)deadline"):
        job.result(timeout=30)
    assert job.status().attempts == 0


def test_failed_attempts_are_retried_after_their_delay_and_all_recorded(app, log):
    @app.task(max_attempts=3, retry_delay=lambda attempt: attempt * 0.2)
    def flaky():
        log.record_event("try")
        raise KeyError(f"attempt {current_job().attempt}")

    job = flaky.enqueue()
    with run_inline_worker(app), pytest.raises(JobFailed, match="attempt 3") as caught:
        job.result(timeout=30)
    assert caught.value.type == "KeyError"
    assert "in flaky" in caught.value.traceback
    status = job.status()
    assert (status.state, status.attempts, len(status.errors)) == ("failed", 3, 3)
    assert "attempt 1" in str(status.errors[0])
    first, second, third = (entry.start for entry in log.get_entries())
    assert second - first >= 0.19
    assert third - second >= 0.39


def test_fail_and_exceptions_outside_retry_on_are_final(app):
    @app.task(retry_on=(ConnectionError, Fail), retry_delay=0)
    def raise_error(use_fail: bool):
        raise Fail("no such user") if use_fail else ValueError("bad row")

    jobs = raise_error.enqueue_many([(True,), (False,)])
    app.work(once=True)
    assert [(job.status().state, job.status().attempts) for job in jobs] == [("failed", 1)] * 2
    assert "no such user" in jobs[0].status().error


def test_retry_keeps_the_id_and_grants_fresh_attempts(app):
    job_ids, delays = [], []

    @app.task(max_attempts=2, retry_delay=lambda attempt: delays.append(attempt) or 0)
    def succeed_on_fourth_call() -> int:
        job_ids.append(current_job().id)
        assert len(job_ids) == 4
        return 4

    job = succeed_on_fourth_call.enqueue()
    with run_inline_worker(app):
        with pytest.raises(JobFailed):
            job.result(timeout=30)
        job.retry()
        assert job.result(timeout=30) == 4
    assert set(job_ids) == {job.id}
    assert delays == [1, 2, 1]


def test_cancelled_job_never_starts(app, add):
    jobs = [add.enqueue(1), add.using(delay="1h").enqueue(1)]
    for job in jobs:
        job.cancel()
    app.work(once=True)
    for job in jobs:
        with pytest.raises(Cancelled):
            job.result()
        assert job.status().started_at is None


def test_def_job_in_process_sees_its_cancel_and_keeps_its_limit_until_it_returns(app, log, latch):
    @app.task(concurrency_limit=1)
    def slow(first: bool):
        with log.record_span():
            if first:
                wait_until(lambda: current_job().cancelled)
                log.record_event("cancel seen")
                latch("return").wait()

    first, second = slow.enqueue_many([(True,), (False,)])
    with run_inline_worker(app, threads=2):
        wait_until(log.get_open_spans)
        first.cancel()
        wait_until(lambda: log.count_entries("cancel seen"))
        assert_remains_true(lambda: log.count_entries("job") == 1)
        latch("return").open()
        second.result(timeout=30)
    assert log.get_peak_cost() == 1


def test_current_job_outside_a_job_is_an_error():
    with pytest.raises(HeadraceError):
        current_job()


def test_finished_jobs_are_pruned_but_failed_ones_stay(url):
    app = App(url, keep_finished="100ms")

    @app.task(max_attempts=1)
    def check(ok: bool):
        assert ok

    _, failed, cancelled = check.enqueue_many([(True,), (False,), (True,)])
    cancelled.cancel()
    app.work(once=True)
    with run_inline_worker(app):
        wait_until(lambda: [status.id for status in app.jobs()] == [failed.id])
    app.close()


async def weekday(offset, day: "date"):  # noqa: UP037 (as `from __future__` would leave it)
    return day.weekday() + offset


class Weekday:
    async def __call__(self, day: "date"):  # noqa: UP037
        return day.weekday()


@pytest.mark.parametrize("fn", [partial(weekday, 0), Weekday()], ids=["partial", "object"])
def test_any_callable_is_run_with_its_underlying_signature(app, fn):
    job = app.task(fn, name="weekday").enqueue(date(2027, 1, 5))
    app.work(once=True)
    assert job.result(timeout=0) == 1
