"""Pools that size themselves, workers' hooks, crashes, and the flags that govern them."""

import os
import signal
import threading

import pytest
from click.testing import CliRunner

from headrace import App, HeadraceError, InvalidValue, JobFailed
from headrace.cli import main
from support import assert_remains_true, wait_until
from support.marks import on_sqlite
from support.pools import get_pool_status, list_worker_states

HOLD = """
        @app.task
        def hold(name: str):
            with log.record_span(name):
                latch(name).wait()
"""


def test_a_pool_follows_startable_work_and_never_retires_a_busy_worker(memory_project):
    tasks = memory_project(f"""{HOLD}
        app.group("one", concurrency_limit=1)
    """)
    tasks.start_supervisor("--min-workers=2", "--max-workers=4", "--idle-grace=300ms")
    tasks.hold.using(concurrency_group="one").enqueue_many([("limited",)] * 9)
    wait_until(lambda: list_worker_states(tasks.app) == ["busy", "idle"])
    assert_remains_true(
        lambda: tasks.log.count_entries("spawned") == len(list_worker_states(tasks.app)) == 2
    )
    tasks.latch("limited").open()
    wait_until(lambda: tasks.app.counts()["succeeded"] == 9)
    assert tasks.log.count_entries("spawned") == 2

    tasks.hold.enqueue_many([("long",)] * 3 + [("short",)] * 5)
    wait_until(
        lambda: (
            len(tasks.log.get_open_spans()) == 4
            and "at the maximum" in get_pool_status(tasks.app).reason
        )
    )
    tasks.latch("short").open()
    wait_until(lambda: list_worker_states(tasks.app) == ["busy"] * 3)
    assert_remains_true(lambda: tasks.log.count_entries("stopped") == 1)
    tasks.latch("long").open()
    wait_until(lambda: list_worker_states(tasks.app) == ["idle"] * 2)
    assert tasks.log.count_entries("spawned") == 4
    assert {(job.state, job.interruptions) for job in tasks.app.jobs()} == {("succeeded", 0)}


@on_sqlite
def test_a_pool_scales_to_zero_workers(memory_project):
    tasks = memory_project(HOLD)
    tasks.latch("go").open()
    tasks.start_supervisor("--min-workers=0", "--idle-grace=0")
    for count in (1, 2):
        tasks.hold.enqueue("go").result(timeout=30)
        wait_until(
            lambda count=count: (
                tasks.log.count_entries("stopped") == count and not list_worker_states(tasks.app)
            )
        )


@on_sqlite
def test_a_hundred_light_jobs_of_a_new_task_all_run_in_one_worker(memory_project):
    tasks = memory_project("""
        @app.task
        async def light():
            with log.record_span("light"):
                await asyncio.sleep(60)
    """)
    tasks.light.enqueue_many([()] * 100)
    tasks.start_supervisor("--max-memory=300MiB")
    wait_until(lambda: len(tasks.log.get_open_spans("light")) == 100)
    assert tasks.log.count_entries("spawned") == 1


@on_sqlite
def test_a_worker_is_replaced_after_its_max_jobs(memory_project):
    tasks = memory_project("""
        @app.task
        async def pid() -> int:
            return os.getpid()
    """)
    jobs = tasks.pid.enqueue_many([()] * 50)
    tasks.drain_jobs("--workers=1", env={"HEADRACE_MAX_JOBS": "20"})
    pids = [job.result() for job in jobs]
    assert sorted(map(pids.count, set(pids))) == [10, 20, 20]
    assert tasks.log.count_entries("spawned") == tasks.log.count_entries("stopped") == 3


def test_a_job_that_kills_its_worker_fails_and_concurrent_jobs_finish(project):
    tasks = project("""
        @app.task
        async def job(poison: bool):
            if poison:
                log.record_event("poison")
                await latch("go").await_open()
                os.kill(os.getpid(), signal.SIGKILL)
            log.record_event("healthy")
            await latch("go").await_open()
            await asyncio.sleep(0.05)
    """)
    poison, *healthy = tasks.job.enqueue_many([(True,)] + [(False,)] * 20)
    supervisor = tasks.start_supervisor("--once", "--workers=2")
    wait_until(lambda: tasks.log.count_entries("healthy") == 20)
    tasks.latch("go").open()
    assert supervisor.wait() == 0
    assert {(job.status().state, job.status().attempts) for job in healthy} == {("succeeded", 1)}
    with pytest.raises(JobFailed, match="WorkerLost.*SIGKILL"):
        poison.result()
    assert tasks.log.count_entries("poison") == 4


@pytest.mark.parametrize(
    ("faulty_source", "expected_message", "starts"),
    [
        ("app.on_worker_start(lambda: 1 / 0)", "ZeroDivisionError", 1),
        ("in_worker and __import__('no_such_library')", "no_such_library", 1),
        ("in_worker and os._exit(7)", "status 7", 5),
    ],
    ids=["hook", "import", "exit"],
)
def test_a_worker_that_cannot_start_ends_the_supervisor(
    project, faulty_source, expected_message, starts
):
    tasks = project(f"""{HOLD}
        if in_worker := sys.argv[0].endswith("process.py"):
            log.record_event("tried")
        {faulty_source}
    """)
    job = tasks.hold.enqueue("never")
    done = tasks.run_command("work", tasks.target)
    assert done.returncode == 1
    assert expected_message in done.stderr
    assert tasks.log.count_entries("tried") == starts
    assert (job.status().state, job.status().interruptions) == ("waiting", 0)


@on_sqlite
def test_one_startup_failure_in_a_working_pool_harms_no_job(memory_project):
    tasks = memory_project(f"""{HOLD}
        @app.on_worker_start
        def connect():
            if log.count_entries("spawned") == 2:
                raise ConnectionError
    """)
    tasks.hold.enqueue_many([("go",)] * 2)
    supervisor = tasks.start_supervisor("--once")
    wait_until(lambda: len(tasks.log.get_open_spans("go")) == 2)
    tasks.latch("go").open()
    assert supervisor.wait() == 0
    assert "ConnectionError" in supervisor.output


@on_sqlite
def test_an_idle_worker_that_is_killed_is_replaced(memory_project):
    tasks = memory_project(HOLD)
    tasks.latch("go").open()
    tasks.start_supervisor()
    wait_until(lambda: list_worker_states(tasks.app) == ["idle"])
    os.kill(get_pool_status(tasks.app).workers[0].pid, signal.SIGKILL)
    wait_until(lambda: tasks.log.count_entries("spawned") == 2)
    tasks.hold.enqueue("go").result(timeout=30)


HOOKED = """
        import threading
        made = {}

        @app.on_worker_start
        def open_file():
            made["thread"] = threading.get_ident()

        @app.on_worker_start
        async def open_pool():
            made["loop"] = asyncio.get_running_loop()

        @app.on_worker_stop
        def close_file():
            log.record_event("file closed")

        @app.on_worker_stop
        async def close_pool():
            log.record_event("pool closed")
            raise OSError

        @app.task
        def same_thread() -> bool:
            return made["thread"] == threading.get_ident()

        @app.task
        async def same_loop() -> bool:
            return made["loop"] is asyncio.get_running_loop()
"""


@on_sqlite
@pytest.mark.parametrize(
    "run",
    [lambda tasks: tasks.drain_jobs("--workers=1"), lambda tasks: tasks.app.work(once=True)],
    ids=["processes", "in-process"],
)
def test_hooks_run_where_the_jobs_do_and_tear_down_in_reverse(project, run):
    tasks = project(HOOKED)
    jobs = [tasks.same_thread.enqueue(), tasks.same_loop.enqueue()]
    run(tasks)
    assert [job.result() for job in jobs] == [True, True]
    assert [note.name for note in tasks.log.get_entries()] == ["pool closed", "file closed"]


def test_a_start_hook_that_raises_in_process_raises_from_work(sqlite_url):
    app = App(sqlite_url)
    app.on_worker_start(lambda: 1 / 0)
    threads = threading.active_count()
    with pytest.raises(HeadraceError, match="ZeroDivisionError"):
        app.work()
    wait_until(lambda: threading.active_count() <= threads)
    with pytest.raises(InvalidValue, match="no arguments"):
        app.on_worker_stop(lambda worker: None)
    with pytest.raises(InvalidValue, match="max_jobs= is for the worker processes"):
        app.work(max_jobs=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-workers=3 --max-workers=2", "--min-workers (3) is above --max-workers (2)"),
        ("--workers=2 --max-workers=2", "leave out --max-workers"),
        ("--workers=2 --min-workers=1", "leave out --min-workers"),
        ("--workers=0", "--workers"),
        ("--max-memory=lots", "--max-memory"),
        ("--max-jobs=0", "--max-jobs"),
        ("--time-limit=0", "--time-limit must be at least 1s"),
    ],
)
def test_contradictory_flags_are_refused_before_anything_is_imported(flags, message):
    result = CliRunner().invoke(main, ["work", "missing:app", *flags.split()])
    assert result.exit_code == 2
    assert message in result.output


@on_sqlite
@pytest.mark.parametrize("flag", ["--max-memory", "--max-worker-memory"])
def test_a_cap_below_one_idle_worker_is_refused(project, flag):
    tasks = project(HOLD)
    job = tasks.hold.enqueue("never")
    done = tasks.run_command(
        "work", tasks.target, f"{flag}=10MiB", "--workers=1", env={"HEADRACE_MAX_WORKERS": "9"}
    )
    assert done.returncode == 2
    assert f"{flag} is 10MiB, but" in done.stderr
    assert job.status().interruptions == tasks.log.count_entries() == 0
