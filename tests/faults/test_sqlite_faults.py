"""SQLite under a long write lock, a full disk and a fork. No job is lost."""

import resource
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support import assert_remains_true, wait_until

TASKS = """
    @app.task(concurrency_limit=2)
    async def echo(text: str, wait: str = "") -> str:
        with log.hold_slots("pool", 2), log.record_span():
            if wait:
                await latch(wait).await_open()
        return text
"""


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


def test_long_write_lock_interrupts_nothing_and_loses_nothing(project, tmp_path):
    tasks = project(TASKS)
    supervisors = [tasks.start_supervisor("--lease=2s", "--workers=1") for _ in range(2)]
    jobs = tasks.echo.enqueue_many([("a", "during"), ("b", "after")])
    wait_until(lambda: len(tasks.log.get_open_spans()) == 2)
    db = sqlite3.connect(tmp_path / "headrace.db", timeout=30)
    with ThreadPoolExecutor() as pool, closing(db):
        db.execute("BEGIN IMMEDIATE")
        enqueue_future = pool.submit(tasks.echo.enqueue, "c")
        tasks.latch("during").open()
        assert_remains_true(lambda: tasks.app.counts()["running"] == 2, 10)
        db.rollback()
    assert enqueue_future.result().result(timeout=30) == "c"
    tasks.latch("after").open()
    assert [job.result(timeout=30) for job in jobs] == ["a", "b"]
    assert (tasks.log.count_entries(), [supervisor.alive for supervisor in supervisors]) == (
        3,
        [True] * 2,
    )


# A limit on the size of files fails writes as a full disk does, and needs no privilege.
FULL_DISK_SCRIPT = """
import resource
from headrace import HeadraceError
from {module} import echo

echo.enqueue("before")
resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
try:
    echo.enqueue("x" * 2**22)
except HeadraceError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
echo.enqueue("after")
"""


def test_enqueue_on_a_full_disk_raises_and_succeeds_once_space_is_free(project):
    tasks = project(TASKS)
    command = [sys.executable, "-c", FULL_DISK_SCRIPT.format(module=tasks.module.__name__)]
    output = subprocess.check_output(
        command, cwd=tasks.directory, env=tasks.build_environment(), text=True
    )
    assert "disk" in output
    assert sorted(status.args["text"] for status in tasks.app.jobs()) == ["after", "before"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_supervisor_keeps_a_result_until_disk_space_is_free(project):
    tasks = project(TASKS)
    supervisor = tasks.start_supervisor()
    job = tasks.echo.enqueue("kept", "go")
    wait_until(tasks.log.get_open_spans)
    resource.prlimit(supervisor.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    tasks.latch("go").open()
    assert_remains_true(lambda: job.status().state == "running", 1)
    resource.prlimit(supervisor.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert (job.result(timeout=30), tasks.log.count_entries()) == ("kept", 1)


FORK_SCRIPT = """
import os, threading
from {module} import app, echo

@app.task
def forked(): ...

def enqueue_until_done():
    while not done.is_set():
        echo.enqueue_many([("thread",)] * 20)

done = threading.Event()
thread = threading.Thread(target=enqueue_until_done)
thread.start()
try:
    for _ in range(20):
        if not (pid := os.fork()):
            try:
                forked.enqueue()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
finally:
    done.set()
"""


def test_child_forked_during_another_threads_write_can_write(project):
    tasks = project(TASKS)
    command = [sys.executable, "-c", FORK_SCRIPT.format(module=tasks.module.__name__)]
    subprocess.run(command, cwd=tasks.directory, env=tasks.build_environment(), check=True)
    with closing(sqlite3.connect(tasks.directory / "headrace.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert len(tasks.app.jobs(task="forked")) == 20
