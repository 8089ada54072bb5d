"""A later release, simulated by adding a migration to this one, meets this release's database."""

import subprocess
import sys

import pytest

from headrace import App, DatabaseError
from support import wait_until

TASKS = """
    @app.task
    def double(n: int) -> int:
        return 2 * n
"""
LATER_RELEASE = """
from types import SimpleNamespace
from headrace.database import migrations
from headrace.database.migrations.script import execute_script
from {module} import *

migrations.VERSION += 1
sys.modules[f"{{migrations.__name__}}.v{{migrations.VERSION}}"] = SimpleNamespace(
    apply_migration=lambda connection: execute_script(connection, {script!r})
)
log.record_event("ready")
latch("go").wait()
double.enqueue(1)
"""
# It fails if it runs twice.
ADD_COLUMN = "ALTER TABLE headrace_jobs ADD COLUMN colour text;"


def start_later_release(tasks, script):
    code = LATER_RELEASE.format(module=tasks.module.__name__, script=script)
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=tasks.directory, env=tasks.build_environment()
    )


def test_concurrent_processes_migrate_once_and_the_old_release_refuses(project):
    tasks = project(TASKS)
    tasks.double.enqueue(0)
    processes = [start_later_release(tasks, ADD_COLUMN) for _ in range(4)]
    try:
        wait_until(lambda: tasks.log.count_entries("ready") == 4)
    finally:
        tasks.latch("go").open()
    assert [process.wait(60) for process in processes] == [0] * 4
    assert tasks.app.counts()["waiting"] == 5

    with pytest.raises(DatabaseError, match="knows only version .* Upgrade Headrace"):
        App(tasks.url).counts()
    refused = tasks.run_command("work", tasks.target, "--once")
    assert (refused.returncode, "Upgrade Headrace" in refused.stderr) == (1, True)
    assert tasks.app.counts()["waiting"] == 5


def test_running_processes_stop_at_a_newer_format(project):
    tasks = project(TASKS)
    supervisor = tasks.start_supervisor("--workers=1")
    assert tasks.double.enqueue(2).result(timeout=30) == 4
    tasks.latch("go").open()
    assert start_later_release(tasks, ADD_COLUMN).wait(60) == 0

    assert supervisor.wait() == 1
    assert "Upgrade Headrace" in supervisor.output
    assert "Traceback" not in supervisor.output
    with pytest.raises(DatabaseError, match="Upgrade Headrace"):
        tasks.double.enqueue(3)
    assert tasks.app.counts()["waiting"] == 1


def test_failed_migration_changes_nothing(project):
    tasks = project(TASKS)
    tasks.double.enqueue(0)
    tasks.latch("go").open()
    assert start_later_release(tasks, ADD_COLUMN * 2).wait(60) == 1
    assert App(tasks.url).counts()["waiting"] == 1
    assert start_later_release(tasks, ADD_COLUMN).wait(60) == 0
