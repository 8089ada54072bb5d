"""Concurrent first use of an empty database."""

import subprocess
import sys

from support import wait_until

RACING_TASKS = """
    @app.task(concurrency_limit=2)
    async def record(n: int):
        with log.hold_slots("pool", 2):
            log.record_event("job", n=n)

    if not latch("go").is_open() and "RACER" in os.environ:
        log.record_event("ready")
        latch("go").wait()
"""


def test_four_producers_and_four_supervisors_create_one_schema(project):
    tasks = project(RACING_TASKS)
    racer_env = {"RACER": "1"}
    supervisors = [tasks.start_supervisor("--workers=1", env=racer_env) for _ in range(4)]
    code = f"from {tasks.module.__name__} import record\nfor n in range(25): record.enqueue(n)"
    producers = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=tasks.directory,
            env=tasks.build_environment(racer_env),
        )
        for _ in range(4)
    ]
    try:
        wait_until(lambda: tasks.log.count_entries("ready") == 8)
    finally:
        tasks.latch("go").open()
    assert [producer.wait(60) for producer in producers] == [0] * 4
    wait_until(lambda: tasks.app.counts()["succeeded"] == 100)
    assert (tasks.log.count_entries("job"), tasks.log.count_entries("breach")) == (100, 0)
    assert all(s.alive and "locked" not in s.output for s in supervisors)
