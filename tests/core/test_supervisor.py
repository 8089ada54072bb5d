"""`headrace work` from start to shutdown, and across deploys."""

import asyncio
import os
import signal
from contextlib import suppress
from urllib.parse import urlsplit

import psutil
import pytest

from headrace.engine import outcomes
from support import assert_remains_true, wait_until
from support.inline_worker import run_inline_worker
from support.project import is_alive

HOLD = """
    @app.task
    {kind} hold(name: str):
        with log.record_span(name):
            {wait}
"""
ASYNC_HOLD = HOLD.format(kind="async def", wait="await latch(name).await_open()")
DEF_HOLD = HOLD.format(kind="def", wait="latch(name).wait()")


def signal_every_process(supervisor):
    """Send SIGTERM to each process of the service, as systemd does."""
    for process in [psutil.Process(supervisor.pid), *supervisor.list_descendants()]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()


@pytest.mark.parametrize(
    ("source", "interrupt"),
    [
        (ASYNC_HOLD, lambda supervisor: supervisor.signal(signal.SIGTERM)),
        (ASYNC_HOLD, lambda supervisor: os.killpg(supervisor.pid, signal.SIGINT)),
        (DEF_HOLD, signal_every_process),
    ],
    ids=["sigterm", "ctrl-c", "every-process"],
)
def test_shutdown_starts_nothing_finishes_short_jobs_and_requeues_long_ones(
    project, source, interrupt
):
    tasks = project(source)
    short, long = tasks.hold.enqueue_many([("short",), ("long",)])
    supervisor = tasks.start_supervisor("--workers=1", "--threads=3", "--grace=3s")
    wait_until(lambda: len(tasks.log.get_open_spans()) == 2)
    processes, initial_output = supervisor.list_descendants(), supervisor.output
    interrupt(supervisor)
    wait_until(lambda: supervisor.output != initial_output)
    late = tasks.hold.enqueue("short")
    tasks.latch("short").open()
    assert supervisor.wait() == 0
    assert [job.status().state for job in (short, long, late)] == ["succeeded", *["waiting"] * 2]
    assert (long.status().attempts, long.status().interruptions) == (0, 1)
    assert tasks.log.count_entries() == 2
    wait_until(lambda: not any(is_alive(process.pid) for process in processes))


@pytest.mark.parametrize(
    ("source", "flags", "env"),
    [(ASYNC_HOLD, ["--concurrency=3"], {}), (DEF_HOLD, [], {"HEADRACE_THREADS": "3"})],
    ids=["concurrency-flag", "threads-variable"],
)
def test_worker_runs_the_configured_number_of_jobs(project, source, flags, env):
    tasks = project(source)
    jobs = tasks.hold.enqueue_many([("go",)] * 5)
    supervisor = tasks.start_supervisor("--once", "--workers=1", *flags, env=env)
    wait_until(lambda: len(tasks.log.get_open_spans()) == 3)
    assert_remains_true(lambda: len(tasks.log.get_open_spans()) == 3, 0.3)
    assert "worker" in jobs[-1].why()
    tasks.latch("go").open()
    assert supervisor.wait() == 0
    assert (tasks.log.count_entries(), tasks.log.get_peak_cost()) == (5, 3)


def test_once_runs_admissible_jobs_and_lists_the_rest(project):
    tasks = project("""
        for name in ["mail", "sms", "on-hold", "video"]:
            app.queue(name, concurrency_limit=1)

        @app.task
        def send(): ...
    """)
    tasks.app.pause("queue:on-hold")
    for queue in ["mail", "mail", "sms", "on-hold", "video"]:
        tasks.send.using(queue=queue).enqueue()
    tasks.send.using(queue="mail", delay="1h").enqueue()
    output = tasks.drain_jobs("--queue=mail,sms", "--queue=on-hold").output
    assert sorted(s.queue for s in tasks.app.jobs(state="succeeded")) == ["mail", "mail", "sms"]
    assert "paused" in output
    assert (urlsplit(tasks.url).password or "no password") not in output


def test_deploy_that_changes_or_removes_a_task_loses_no_job(project):
    old = project("""
        @app.task
        def resize(path: str): ...

        @app.task
        def retired() -> int:
            return 1

        @app.task
        def greet(name: str): ...
    """)
    new = project("""
        @app.task
        def resize(path: str, width: int): ...

        @app.task
        def greet(greeting: str = "Hello", *, name: str) -> str:
            return f"{greeting}, {name}"
    """)
    changed, removed, kept = old.resize.enqueue("a"), old.retired.enqueue(), old.greet.enqueue("Al")
    with run_inline_worker(new.app):
        wait_until(lambda: '"width"' in changed.why())
        assert kept.result(timeout=30) == "Hello, Al"
        assert "retired" in removed.why()
    old.app.work(once=True)
    assert removed.result() == 1
    assert (changed.status().state, changed.status().attempts) == ("succeeded", 1)


@pytest.mark.parametrize("shuts_down", [False, True], ids=["working", "shutting-down"])
def test_large_results_are_recorded_in_bounded_batches(app, monkeypatch, shuts_down):
    batch_sizes, record_outcomes, started = [], outcomes.record_outcomes, []
    monkeypatch.setattr(outcomes, "MAX_RESULTS", 2_500)
    monkeypatch.setattr(
        outcomes, "record_outcomes", lambda *a: (batch_sizes.append(len(a[1])), record_outcomes(*a))
    )

    @app.task
    async def render() -> str:
        started.append(1)
        await go.wait()
        return "x" * 1_000

    async def main():
        async with app.worker():
            while len(started) < 30:
                await asyncio.sleep(0.01)
            asyncio.get_running_loop().call_later(0.05, go.set)
            if not shuts_down:
                await asyncio.gather(*[job.aresult(timeout=30) for job in jobs])

    go, jobs = asyncio.Event(), render.enqueue_many([()] * 30)
    asyncio.run(main())
    assert [job.result(timeout=0) for job in jobs] == ["x" * 1_000] * 30
    assert max(batch_sizes) == 3
