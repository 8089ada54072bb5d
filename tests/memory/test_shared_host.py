"""Supervisors under one memory limit share it."""

from support import assert_remains_true, wait_until
from support.pools import USE_TEST_CGROUP, write_cgroup

RESERVING_TASK = """
        @app.task(memory="300MiB")
        def reserve_memory():
            with log.record_span():
                latch("finish").wait()
"""


def start_supervisors(tasks, environments):
    for environment in environments:
        tasks.start_supervisor("--workers=3", env=environment)
    wait_until(lambda: len(tasks.app.overview().supervisors) == len(environments))
    return tasks.reserve_memory.enqueue_many([()] * 6)


def test_two_supervisors_in_one_cgroup_reserve_its_memory_once(project, tmp_path):
    tasks = project(USE_TEST_CGROUP + RESERVING_TASK)
    jobs = start_supervisors(tasks, [write_cgroup(tmp_path, limit=650)] * 2)
    wait_until(tasks.log.count_entries)
    assert_remains_true(lambda: tasks.log.count_entries() == 1, 1.5)
    tasks.latch("finish").open()
    for job in jobs:
        job.result(timeout=30)
    assert tasks.log.get_peak_cost() == 1


def test_supervisors_in_separate_cgroups_each_use_their_own(project, tmp_path):
    tasks = project(USE_TEST_CGROUP + RESERVING_TASK)
    start_supervisors(tasks, [write_cgroup(tmp_path / name, limit=650) for name in "ab"])
    wait_until(lambda: tasks.log.count_entries() == 2)
