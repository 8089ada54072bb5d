"""A supervisor's surroundings: signals, terminals, logging, buffering, PID 1 and crashes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from headrace import JobFailed
from support.marks import on_sqlite
from support.waiting import wait_until

PRINTING_TASK = """
    @app.task(max_attempts=1)
    def print_progress():
        print("first line")
        log.record_event("started")
        latch("finish").wait()
        print("last line")
"""
BOTH_ENTRY_POINTS = pytest.mark.parametrize("in_process", [False, True], ids=["command", "work"])


@contextmanager
def start_worker(tasks, in_process, output, hangup_handler=signal.SIG_DFL):
    """Run `headrace work --once` or `app.work(once=True)`, with stdout and stderr on `output`."""
    module = tasks.target.partition(":")[0]
    arguments = ["-m", "headrace", "work", tasks.target, "--once", "--workers=1"]
    if in_process:
        arguments = ["-c", f"import {module}; {module}.app.work(once=True, lease=1)"]
    previous_handler = signal.signal(signal.SIGHUP, hangup_handler)
    try:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=tasks.directory,
            env=tasks.build_environment({"PYTHONUNBUFFERED": ""}),
            stdout=output,
            stderr=output,
        )
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@on_sqlite
@BOTH_ENTRY_POINTS
def test_closed_terminal_starts_a_graceful_shutdown(project, in_process):
    tasks = project(PRINTING_TASK)
    running_job, waiting_job = tasks.print_progress.enqueue_many([(), ()])
    controller_fd, terminal_fd = os.openpty()
    with start_worker(tasks, in_process, terminal_fd) as process:
        os.close(terminal_fd)
        wait_until(lambda: tasks.log.count_entries("started"))
        os.close(controller_fd)
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: "shutting down" in waiting_job.why())
        tasks.latch("finish").open()
        assert process.wait(30) == (-signal.SIGHUP if in_process else 0)
    assert (running_job.status().state, waiting_job.status().state) == ("succeeded", "waiting")


@on_sqlite
def test_sighup_stays_ignored_under_nohup(project):
    tasks = project(PRINTING_TASK)
    tasks.print_progress.enqueue_many([(), ()])
    with start_worker(tasks, False, subprocess.DEVNULL, signal.SIG_IGN) as process:
        wait_until(lambda: tasks.log.count_entries("started"))
        process.send_signal(signal.SIGHUP)
        tasks.latch("finish").open()
        assert process.wait(30) == 0
    assert tasks.app.counts()["succeeded"] == 2


@on_sqlite
@BOTH_ENTRY_POINTS
def test_printed_line_reaches_a_file_at_once(project, tmp_path, in_process):
    tasks = project(PRINTING_TASK)
    tasks.print_progress.enqueue()
    path = tmp_path / "output"
    with path.open("wb") as output, start_worker(tasks, in_process, output):
        wait_until(lambda: tasks.log.count_entries("started"))
        assert "first line\n" in path.read_text()


@on_sqlite
@pytest.mark.parametrize("is_at_import", [True, False], ids=["import", "job"])
def test_dict_config_does_not_disable_headrace_logging(project, is_at_import):
    tasks = project(f"""
        import logging.config

        def configure_logging():
            handlers = dict(console={{"class": "logging.StreamHandler"}})
            root = dict(handlers=["console"], level="INFO")
            logging.config.dictConfig(dict(version=1, handlers=handlers, root=root))

        if {is_at_import} and os.environ.get("IS_WORKER"):
            configure_logging()

        @app.task(max_attempts=1)
        def divide_by_zero():
            if not {is_at_import}:
                configure_logging()
            return 1 / 0
    """)
    tasks.divide_by_zero.enqueue()
    output = tasks.drain_jobs(env={"IS_WORKER": "1"}).output
    for fragment in ("Database:", "Traceback", "ZeroDivisionError"):
        assert fragment in output


@on_sqlite
@pytest.mark.parametrize("arguments", ["", "thread=False"])
def test_gevent_monkey_patching_is_refused_by_name(project, arguments):
    tasks = project(f"""
        if os.environ.get("IS_WORKER"):
            import gevent.monkey
            gevent.monkey.patch_all({arguments})
    """)
    result = tasks.run_command("work", tasks.target, env={"IS_WORKER": "1"})
    assert result.returncode != 0
    assert "gevent has monkey-patched" in result.stderr


@on_sqlite
@pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
def test_supervisor_that_adopts_orphans_reaps_them(project):
    tasks = project("""
        if "work" in sys.argv:
            import ctypes
            PR_SET_CHILD_SUBREAPER = 36
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

        @app.task
        def start_background_process() -> int:
            return int(subprocess.check_output("sleep 600 >&- & echo $!", shell=True))
    """)
    jobs = tasks.start_background_process.enqueue_many([()] * 5)
    supervisor = tasks.start_supervisor("--workers=1")
    orphans = [psutil.Process(job.result(timeout=30)) for job in jobs]
    assert {orphan.ppid() for orphan in orphans} == {supervisor.pid}
    for orphan in orphans:
        orphan.kill()
    wait_until(lambda: not any(psutil.pid_exists(orphan.pid) for orphan in orphans))
    assert supervisor.stop() == 0


@on_sqlite
def test_jobs_of_an_in_process_worker_that_was_killed_once_still_run_concurrently(project):
    tasks = project("""
        @app.task
        async def wait_for_latch():
            log.record_event("started")
            await latch("finish").await_open()
    """)
    tasks.wait_for_latch.enqueue_many([()] * 3)
    for start_count in (3, 6):
        with start_worker(tasks, True, subprocess.DEVNULL):
            wait_until(lambda count=start_count: tasks.log.count_entries("started") == count)


def test_job_that_crashes_an_in_process_worker_fails_at_the_fourth_crash(project):
    tasks = project("""
        @app.task
        def crash_process():
            log.record_event("crashed")
            os.kill(os.getpid(), signal.SIGKILL)

        @app.task
        def do_nothing(): ...
    """)
    crashing_job = tasks.crash_process.using(priority=1).enqueue()
    tasks.do_nothing.enqueue_many([()] * 3)

    def restart_worker():
        with start_worker(tasks, True, subprocess.DEVNULL) as process:
            process.wait(30)
        return crashing_job.status().state == "failed"

    wait_until(restart_worker)
    with pytest.raises(JobFailed, match="WorkerLost"):
        crashing_job.result()
    assert (tasks.log.count_entries("crashed"), tasks.app.counts()["succeeded"]) == (4, 3)
