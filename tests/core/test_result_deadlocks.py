"""Jobs that wait in `result()` for work that only their own end would let start."""

import pytest

from headrace import JobFailed
from support.inline_worker import run_inline_worker
from support.marks import on_sqlite
from support.waiting import assert_remains_true, wait_until

SOURCE = """
    app.group("shared", concurrency_limit={limit})

    @app.task(concurrency_group="shared")
    def run_child():
        log.record_event("child")
        latch("finish").wait()

    @app.workflow
    async def run_workflow(wf):
        await wf.step(run_child)

    @app.task(concurrency_group="shared", max_attempts=1)
    def run_parent(through_workflow: bool = False):
        log.record_event("parent")
        latch("enqueue").wait()
        (run_workflow.dispatch() if through_workflow else run_child.enqueue()).result()

    @app.task(concurrency_group="shared", max_attempts=1)
    async def await_child():
        log.record_event("parent")
        await latch("enqueue").await_open()
        await (await run_child.aenqueue()).aresult(timeout=600)
"""


def release_parents(tasks):
    wait_until(lambda: tasks.log.count_entries("parent") == 2)
    tasks.latch("enqueue").open()


def assert_only_the_last_fails(tasks, parents, cause):
    tasks.latch("finish").open()
    release_parents(tasks)
    with pytest.raises(JobFailed, match=f"InvalidState: Deadlock: .*{cause}"):
        parents[1].result(timeout=30)
    parents[0].result(timeout=30)


@pytest.mark.parametrize(
    ("limit", "worker_count", "cause"),
    [(10, 1, "every worker"), (2, 2, 'concurrency_limit of 2 of the group "shared"')],
    ids=["workers", "limit"],
)
def test_deadlock_across_supervisors_fails_one_job(project, limit, worker_count, cause):
    tasks = project(SOURCE.format(limit=limit))
    parents = []
    for count in (1, 2):
        tasks.start_supervisor(f"--workers={worker_count}")
        parents.append(tasks.run_parent.enqueue())
        wait_until(lambda count=count: tasks.log.count_entries("parent") == count)
    assert_only_the_last_fails(tasks, parents, cause)


@on_sqlite
def test_deadlock_of_async_jobs_in_process_fails_one_job(project):
    tasks = project(SOURCE.format(limit=2))
    parents = tasks.await_child.enqueue_many([(), ()])
    with run_inline_worker(tasks.app, grace=0):
        tasks.latch("finish").open()
        release_parents(tasks)
        with pytest.raises(JobFailed, match=r"Deadlock: .*shared"):
            parents[1].result(timeout=30)


def test_deadlock_through_the_step_of_an_awaited_run_fails_one_job(project):
    tasks = project(SOURCE.format(limit=2))
    parents = tasks.run_parent.enqueue_many([(True,), (True,)])
    tasks.start_supervisor("--workers=3")
    assert_only_the_last_fails(tasks, parents, "shared")


@on_sqlite
def test_waiting_behind_a_slow_child_is_not_a_deadlock(project):
    tasks = project(SOURCE.format(limit=3))
    parents = tasks.run_parent.enqueue_many([(), ()])
    tasks.start_supervisor("--workers=3")
    release_parents(tasks)
    wait_until(lambda: tasks.log.count_entries("child") == 1)
    assert_remains_true(lambda: {job.status().state for job in parents} == {"running"}, 4)
    tasks.latch("finish").open()
    for job in parents:
        job.result(timeout=30)
