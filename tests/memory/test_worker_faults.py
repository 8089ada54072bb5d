"""Workers that stall, die or differ from their supervisor, with jobs waiting inside them."""

import os
import signal
import subprocess
import sys

import pytest

from support import wait_until
from support.marks import on_sqlite
from support.pools import get_pool_status, list_worker_states

SHORT_TASK = """
    import ctypes

    @app.task
    {kind} brief(what: str = ""):
        if what:
            log.record_event(what)
        if what == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if what == "sleep":
            latch("go").wait()
        if what == "lock":
            ctypes.PyDLL(None).read(os.open("fifo", os.O_RDWR), ctypes.create_string_buffer(1), 1)
"""


def start_warm_pool(project, kind):
    """A pool that knows the task to be short, and so prefetches its jobs."""
    tasks = project(SHORT_TASK.format(kind=kind))
    os.mkfifo(tasks.directory / "fifo")
    tasks.start_supervisor("--workers=2")
    tasks.brief.enqueue_many([()] * 3000)
    wait_until(
        lambda: (
            tasks.app.counts()["succeeded"] == 3000
            and list_worker_states(tasks.app) == ["idle"] * 2
        )
    )
    return tasks


@on_sqlite
@pytest.mark.parametrize(
    ("kind", "stall"), [("def", "sleep"), ("def", "lock"), ("async def", "lock")]
)
def test_prefetched_jobs_do_not_wait_behind_a_stalled_one_and_run_once(project, kind, stall):
    tasks = start_warm_pool(project, kind)
    stuck = tasks.brief.enqueue_many([(stall,)] + [("quick",)] * 100)[0]
    wait_until(lambda: tasks.app.counts()["succeeded"] == 3100)
    tasks.latch("go").open()
    with open(tasks.directory / "fifo", "r+b", 0) as fifo:
        fifo.write(b"x")
        stuck.result(timeout=30)
    # It takes both workers, so the stuck one is back in use.
    tasks.brief.enqueue_many([("lock",)] * 2)
    wait_until(lambda: tasks.log.count_entries("lock") == 2 + (stall == "lock"))
    assert (tasks.log.count_entries("quick"), stuck.status().interruptions) == (100, 0)


@on_sqlite
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_crash_is_attributed_to_no_job_that_had_not_started(project, kind):
    tasks = start_warm_pool(project, kind)
    poison, *others = tasks.brief.enqueue_many([("crash",)] + [()] * 100)
    wait_until(
        lambda: tasks.app.counts()["succeeded"] == 3100 and poison.status().state == "failed"
    )
    assert {job.status().interruptions for job in others} == {0}
    assert tasks.log.count_entries("crash") == 4


@on_sqlite
def test_a_process_that_a_job_forks_can_be_terminated(project):
    tasks = project("""
        import multiprocessing

        @app.task
        def fork() -> int:
            child = multiprocessing.get_context("fork").Process(target=latch("never").wait)
            child.start()
            while child.is_alive():
                child.terminate()
                child.join(0.05)
            return child.exitcode
    """)
    job = tasks.fork.enqueue()
    tasks.drain_jobs()
    assert job.result() == -signal.SIGTERM


@on_sqlite
def test_a_script_that_is_terminated_lets_its_running_job_finish(project):
    tasks = project("""
        @app.task
        def terminate():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.2)
    """)
    job = tasks.terminate.enqueue()
    script = f"from {tasks.module.__name__} import app; app.work()"
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tasks.directory,
        env=tasks.build_environment(),
        timeout=60,
    )
    assert (done.returncode, job.status().state) == (-signal.SIGTERM, "succeeded")


@on_sqlite
def test_code_that_is_replaced_under_a_supervisor_fails_no_job(project):
    tasks = project("""
        if not latch("deployed").is_open():
            @app.task
            def old(): ...
    """)
    supervisor = tasks.start_supervisor()
    wait_until(lambda: list_worker_states(tasks.app) == ["idle"])
    tasks.latch("deployed").open()
    os.kill(get_pool_status(tasks.app).workers[0].pid, signal.SIGKILL)
    wait_until(lambda: '"old" has changed or gone' in supervisor.output)
    job = tasks.old.enqueue()
    wait_until(lambda: supervisor.output.count("could not start") > 2)
    assert (job.status().state, job.status().interruptions) == ("waiting", 0)
