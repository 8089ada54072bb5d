"""An in-process worker that loses its lease cannot kill a `def` job."""

from contextlib import ExitStack

import pytest

from support import assert_remains_true, wait_until
from support.inline_worker import run_inline_worker


@pytest.fixture
def url(proxy):
    return proxy.url


@pytest.mark.parametrize(("worker_count", "thread_count"), [(1, 1), (1, 4), (2, 1)])
def test_job_never_starts_beside_its_earlier_execution(project, proxy, worker_count, thread_count):
    tasks = project("""
        @app.task
        def wait_for_latch():
            with log.record_span():
                log.record_event("started")
                while not current_job().cancelled and not latch("finish").is_open():
                    time.sleep(0.01)
                log.record_event("fenced")
                latch("finish").wait()
    """)
    job = tasks.wait_for_latch.enqueue()
    with ExitStack() as stack:
        for _ in range(worker_count):
            stack.enter_context(run_inline_worker(tasks.app, lease=1, threads=thread_count))
        stack.callback(tasks.latch("finish").open)
        wait_until(lambda: tasks.log.count_entries("started"))
        proxy.stall()
        wait_until(lambda: tasks.log.count_entries("fenced"))
        proxy.resume()
        assert_remains_true(lambda: tasks.log.count_entries("started") == 1, 2)
        tasks.latch("finish").open()
        job.result(timeout=30)
    assert tasks.log.get_peak_cost("job") == 1
