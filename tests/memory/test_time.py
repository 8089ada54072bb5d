"""Admission by time, and the CPU time that jobs are charged with."""

import sys
import time

import pytest

from headrace.domain.units import format_duration
from headrace.engine.repositories import task_history
from headrace.policy.resources.history import History
from support import wait_until
from support.marks import on_sqlite


def test_a_time_limit_leaves_a_task_whose_slow_runs_would_not_finish(app, caplog):
    caplog.set_level("INFO")
    uneven, quick = (app.task(lambda: None, name=name) for name in ("uneven", "quick"))
    app.client.run_write(
        task_history.sync_histories, {"job:uneven": History(wall=(1, 1, 1, 1, 90) * 4)}, ()
    )
    left, done = uneven.enqueue(), quick.enqueue()
    app.work(once=True, time_limit="60s")
    assert (left.status().state, done.status().state) == ("waiting", "succeeded")
    assert f'Left: job {left.id} of "uneven"' in caplog.text
    assert f"a slow job takes {format_duration(90)}" in caplog.text
    app.work(once=True, time_limit="5m")
    assert left.status().state == "succeeded"


def test_one_slow_run_does_not_keep_a_task_from_one_shot_runs_for_ever(app):
    jobs = {}
    for name, at in [("lately", time.time()), ("long ago", time.time() - 7200)]:
        jobs[name] = app.task(lambda: None, name=name).enqueue()
        app.client.run_write(
            task_history.sync_histories,
            {f"job:{name}": History(wall=(1, 1, 900), updated_at=at)},
            (),
        )
    app.work(once=True, time_limit="60s")
    assert [job.status().state for job in jobs.values()] == ["waiting", "succeeded"]


def test_history_is_shared_through_the_database(app):
    app.task(lambda: time.sleep(0.05), name="nap").enqueue()
    app.work(once=True)
    [nap] = app.task_history()
    assert (nap.task, nap.samples) == ("nap", 1)
    assert nap.cpu_seconds < 0.05 <= nap.wall_seconds


@on_sqlite
def test_a_supervisor_exits_by_its_time_limit_and_the_job_uses_no_attempt(project):
    tasks = project("""
        @app.task
        def stubborn():
            log.record_event("started")
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            time.sleep(600)
    """)
    job = tasks.stubborn.enqueue()
    supervisor = tasks.start_supervisor("--time-limit=6s", "--grace=none")
    wait_until(lambda: tasks.log.count_entries("started"))
    supervisor.wait()
    tasks.app.work(once=True, time_limit=1)
    status = job.status()
    assert (status.state, status.attempts, status.interruptions) == ("waiting", 0, 1)


@on_sqlite
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_job_is_charged_its_own_cpu_time_however_many_run_beside_it(project, concurrency):
    tasks = project("""
        def consume_cpu(seconds):
            until = time.thread_time() + seconds
            while time.thread_time() < until:
                pass

        async def part():
            await asyncio.sleep(0)
            consume_cpu(0.01)

        @app.task
        def busy_def():
            consume_cpu(0.04)

        @app.task
        async def busy_async():
            await part()
            await asyncio.gather(part(), part())
            await asyncio.to_thread(consume_cpu, 0.01)

        @app.task
        async def idle_async():
            await asyncio.sleep(0.05)
    """)
    for task in (tasks.busy_def, tasks.busy_async, tasks.idle_async):
        task.enqueue_many([()] * 4)
    tasks.drain_jobs("--workers=1", f"--threads={concurrency}", f"--concurrency={concurrency}")
    usage = tasks.app.usage()
    assert {used.invocations for used in usage.values()} == {4}
    assert 0.16 <= usage["busy_def"].cpu_seconds < 0.2
    assert 0.16 <= usage["busy_async"].cpu_seconds < 0.2
    assert usage["idle_async"].cpu_seconds < 0.02


@on_sqlite
def test_the_cpu_time_of_subprocesses_and_of_killed_jobs_counts(project):
    tasks = project("""
        BURN = "import time\\nwhile time.process_time() < 0.15: pass"

        @app.task
        def parent():
            subprocess.run([sys.executable, "-c", BURN], check=True)

        @app.task(max_attempts=1)
        def crash():
            until = time.thread_time() + 0.15
            while time.thread_time() < until:
                pass
            os._exit(1)
    """)
    tasks.parent.enqueue()
    tasks.crash.enqueue()
    tasks.drain_jobs("--workers=1")
    usage = tasks.app.usage()
    assert usage["parent"].cpu_seconds >= 0.15
    assert (usage["crash"].invocations, usage["crash"].failures) == (1, 1)
    if sys.platform == "linux":  # Elsewhere a dead process's times cannot be read.
        assert usage["crash"].cpu_seconds >= 0.1
