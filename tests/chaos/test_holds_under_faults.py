"""The hold workload alone, on supervisors that are killed while resources are open."""

from chaos.workloads import group_entries
from support.waiting import wait_until


def test_ten_runs_never_have_three_resources_open(project):
    tasks = project("""
        from chaos.holds import HeldResources

        load = HeldResources(app, log)
    """)
    supervisors = [tasks.start_supervisor("--workers=1", "--lease=3s") for _ in range(2)]
    tasks.load.submit_work(None, 10)
    for use_count in (3, 12):
        wait_until(lambda count=use_count: tasks.log.count_entries("browser used") >= count)
        supervisors.pop(0).kill()
        supervisors.append(tasks.start_supervisor("--workers=1", "--lease=3s"))
    wait_until(
        lambda: all(run.finished_at and not run.pending_cleanups for run in tasks.app.runs())
    )
    entries = group_entries(tasks.log.get_entries(), "name")
    assert [*tasks.load.find_violations(entries), *tasks.load.find_leaks()] == []
    # A run may time out before its turn.
    assert len({entry.n for entry in entries["browser closed"]}) >= 9
