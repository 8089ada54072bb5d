"""A process that is stopped while it holds SQLite's write lock."""

import signal
import subprocess
import sys
from contextlib import closing

import pytest

from headrace import DatabaseUnavailable
from headrace.database.client import Client
from support import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/locks")

SOURCE = """
    if os.environ.get("FREEZE"):
        from headrace.database.sqlite.connection import SQLiteConnection

        def commit_or_freeze(self, commit=SQLiteConnection.commit):
            if latch("freeze").is_open() and self._raw.total_changes > self.change_count:
                log.record_event("frozen")
                os.kill(os.getpid(), signal.SIGSTOP)
                time.sleep(1)  # Until the signal has stopped this thread too.
            self.change_count = self._raw.total_changes
            commit(self)

        SQLiteConnection.commit, SQLiteConnection.change_count = commit_or_freeze, 0

    @app.task
    def do_nothing(): ...
"""


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


def freeze_in_a_transaction(tasks, lease):
    frozen = tasks.start_supervisor(f"--lease={lease}", env={"FREEZE": "1"})
    tasks.do_nothing.enqueue().result(timeout=30)
    job = tasks.do_nothing.using(delay=0.5).enqueue()
    tasks.latch("freeze").open()
    wait_until(lambda: tasks.log.count_entries("frozen"))
    return frozen, job


def write_with_short_timeout(tasks):
    with closing(Client(tasks.app.client.database, False, 0.1)) as client:
        client.run_write(lambda tx: None)


def test_supervisor_frozen_in_a_transaction_is_killed_so_that_others_continue(project):
    tasks = project(SOURCE)
    frozen, job = freeze_in_a_transaction(tasks, lease=2)
    tasks.start_supervisor()
    job.result(timeout=30)
    assert frozen.wait() == -signal.SIGKILL
    wait_until(lambda: "it was frozen" in frozen.output)


def test_error_of_a_blocked_writer_names_the_frozen_supervisor(project):
    tasks = project(SOURCE)
    frozen, _ = freeze_in_a_transaction(tasks, lease=60)
    with pytest.raises(DatabaseUnavailable, match=f"Process {frozen.pid} .*which is stopped"):
        write_with_short_timeout(tasks)


def test_error_of_a_blocked_writer_names_another_program(project, tmp_path):
    tasks = project(SOURCE)
    tasks.do_nothing.enqueue()
    script = "import sqlite3; db = sqlite3.connect('headrace.db'); db.execute('BEGIN IMMEDIATE')"
    command = [sys.executable, "-c", f"{script}; print(flush=True); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(DatabaseUnavailable, match=f"Process {holder.pid} "):
            write_with_short_timeout(tasks)
