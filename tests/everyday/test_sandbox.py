"""The sandbox that users' tests run in."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from datetime import timedelta

import pytest

from headrace import App, BudgetExceeded, InvalidState, JobFailed
from headrace.testing import sandbox


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.fixture
def double(app):
    @app.task(max_attempts=2, retry_delay="1h")
    def double(n: int) -> int:
        return n * 2

    return double


def test_real_database_is_unchanged_and_restored_on_exit(app, double):
    real = double.enqueue(1)
    for _ in range(2):
        with sandbox(app) as box:
            assert box.enqueued(double) == []
            job = double.enqueue(2)
            box.drain()
            assert job.result() == 4
    assert [(job.id, job.state) for job in app.jobs()] == [(real.id, "waiting")]


def test_advancing_the_clock_expires_a_signal_timeout(app, box, double):
    @app.workflow
    async def approval(wf):
        approved = await wf.wait_for("approved", timeout="2d", default=False)
        return await wf.step(double, 21) if approved else "expired"

    approved, ignored = approval.dispatch(), approval.dispatch()
    box.drain()
    box.advance("47h")
    approved.signal("approved")
    box.drain()
    assert (approved.result(), ignored.status().state) == (42, "waiting")
    box.advance("1h")
    box.drain()
    assert ignored.result() == "expired"


def test_rate_limit_blocks_jobs_until_the_clock_advances(app, box, double):
    app.group("api", rate="2/min")
    jobs = double.using(concurrency_group="api").enqueue_many([(n,) for n in range(5)])
    for expected_count in (2, 4):
        box.drain()
        assert app.counts()["succeeded"] == expected_count
        assert 'group "api"' in jobs[-1].why()
        box.advance("65s")


def test_run_budget_is_enforced(app, box, double):
    @app.workflow(max_cost_units=2)
    async def over_budget(wf):
        return await wf.for_each(double, [1, 2, 3])

    run = over_budget.dispatch()
    box.drain()
    with pytest.raises(BudgetExceeded):
        run.result()
    assert box.enqueued(double) == []


def test_stub_keeps_retry_options_and_is_removed_on_exit(app, double):
    with sandbox(app) as box:
        box.stub(double, lambda n: 1 / 0)
        job = double.enqueue(1)
        box.drain()
        assert (job.status().attempts, job.status().due_at) == (1, box.now + timedelta(hours=1))
        box.advance("1h")
        box.drain()
        with pytest.raises(JobFailed, match="ZeroDivisionError"):
            job.result()
    assert double(2) == 4


def test_stub_may_be_sync_or_async(app, box, double):
    @app.task
    async def fetch(n: int) -> int:
        raise AssertionError

    async def triple(n):
        return n * 3

    box.stub(fetch, lambda n: -n)
    box.stub(double, triple)
    jobs = fetch.enqueue(1), double.enqueue(1)
    box.drain()
    assert [job.result() for job in jobs] == [-1, 3]


def test_jobs_run_in_the_tests_own_thread_and_loop(app, box):
    @app.task
    def thread() -> int:
        return threading.get_ident()

    @app.task
    async def loop() -> int:
        return id(asyncio.get_running_loop())

    async def scenario():
        jobs = await thread.aenqueue(), await loop.aenqueue()
        await box.adrain()
        expected = [threading.get_ident(), id(asyncio.get_running_loop())]
        assert [await job.aresult() for job in jobs] == expected

    asyncio.run(scenario())


@pytest.mark.parametrize("is_async", [False, True])
def test_timeout_fails_the_attempt(box, double, is_async):
    async def hang(n):
        await asyncio.sleep(600)

    box.stub(double, hang if is_async else lambda n: time.sleep(600))
    job = double.using(timeout="10ms").enqueue(1)
    box.drain()
    assert (job.status().state, job.status().attempts) == ("waiting", 1)
    box.advance("1h")
    asyncio.run(box.adrain())
    with pytest.raises(JobFailed, match="passed its timeout"):
        job.result()


@pytest.mark.parametrize("hooks", [True, False])
def test_hooks_run_around_a_drain_on_the_loop_of_its_jobs(app, hooks):
    events, loops = [], set()

    async def record_event(event: str):
        events.append(event)
        loops.add(asyncio.get_running_loop())

    app.on_worker_start(lambda: record_event("start"))
    app.on_worker_stop(lambda: events.append("stop"))
    with sandbox(app, hooks=hooks) as box:
        app.task(record_event).enqueue("job")
        box.drain()
    assert (events, len(loops)) == (["start", "job", "stop"] if hooks else ["job"], 1)


def test_consumers_get_their_batches(app, box):
    batches = []

    @app.consumer("events", max_batch_size=2, max_batch_timeout="1m")
    def store(batch):
        batches.append([message.body for message in batch.messages])

    app.queue("events").send_batch([1, 2, 3])
    box.drain()
    assert batches == [[1, 2]]
    box.advance("1m")
    box.drain()
    assert batches == [[1, 2], [3]]


def test_code_that_passes_its_connection_works_unchanged(box, double):
    with closing(sqlite3.connect(":memory:")) as connection:
        double.using(connection=connection).enqueue(1)
    assert [job.args for job in box.enqueued(double)] == [{"n": 1}]


def test_enqueued_lists_every_job_oldest_first(box, double):
    double.enqueue_many([(n,) for n in range(1200)])
    assert [job.args["n"] for job in box.enqueued(double)] == list(range(1200))


def test_task_of_another_app_cannot_be_stubbed(box):
    with pytest.raises(ValueError, match="not a task of this app"):
        box.stub(App("sqlite:///other.db").task(lambda: 1), print)


def test_pytest_fixture_gives_each_test_its_own_sandbox(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "from headrace import App\n"
        "app = App('sqlite:///real.db')\n"
        "@app.task\n"
        "def one(): return 1\n"
        "@pytest.mark.parametrize('repetition', [1, 2])\n"
        "def test_it(repetition, headrace_sandbox):\n"
        "    box = headrace_sandbox(app)\n"
        "    job = one.enqueue()\n"
        "    box.drain()\n"
        "    assert (job.result(), len(box.enqueued(one))) == (1, 1)\n"
    )
    plugin = ["--disable-plugin-autoload", "-p", "headrace.pytest_plugin"]
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *plugin],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert "2 passed" in process.stdout, process.stdout + process.stderr
    assert not (tmp_path / "real.db").exists()


def test_result_of_an_unfinished_job_raises_timeout_error_immediately(box, double):
    job = double.using(delay="1h").enqueue(1)
    box.drain()
    with pytest.raises(TimeoutError, match="no result yet"):
        job.result()
    with pytest.raises(TimeoutError, match="no result yet"):
        asyncio.run(job.aresult())


def test_drain_in_an_async_test_raises_an_error_that_names_adrain(box):
    async def scenario():
        box.drain()

    with pytest.raises(InvalidState, match="adrain"):
        asyncio.run(scenario())


def test_run_left_waiting_never_leaks_into_the_next_sandbox(app):
    @app.workflow
    async def approval(wf, name: str):
        await wf.wait_for("go")
        return name

    for name in ("abandoned", "finished"):
        with sandbox(app) as box:
            run = approval.dispatch(name)
            box.drain()
            if name == "finished":
                run.signal("go")
                box.drain()
                assert run.result() == name


def test_machine_times_out_as_the_clock_advances(app, box):
    order = app.machine("order", initial="pending")
    order.state("pending", after=("30m", "cancelled"))
    order.state("cancelled", final=True)
    machine = order.dispatch({})
    for minutes, state in [(0, "pending"), (29, "pending"), (1, "cancelled")]:
        box.advance(timedelta(minutes=minutes))
        box.drain()
        assert machine.status().current == state


def test_drains_share_an_event_loop_and_leave_no_task_running(app):
    loops, tasks = [], []

    @app.task
    async def connect() -> None:
        loops.append(asyncio.get_running_loop())
        tasks.append(asyncio.create_task(asyncio.Event().wait()))

    for _ in range(2):
        with sandbox(app) as box:
            for _ in range(2):
                connect.enqueue()
                box.drain()
                assert tasks[-1].cancelled()
    assert loops == [loops[0]] * 4
