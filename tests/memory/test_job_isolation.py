"""A job that cannot be stopped, or leaves threads running, harms neither its limits nor others."""

import pytest

from headrace import JobFailed
from support.marks import on_sqlite
from support.project import is_alive
from support.waiting import assert_remains_true, wait_until

SHORT_STOP_TIMEOUT = """
    from headrace.supervisor import job_stopper
    job_stopper.STOP_TIMEOUT = job_stopper.LINGER_TIMEOUT = 0.3
"""
ASYNC_TASKS = """
    @app.task(max_attempts=1)
    async def wait_for_latch():
        log.record_event("neighbour")
        await latch("finish").await_open()

    @app.task(timeout=0.5, max_attempts=1)  # Long enough for the thread to start.
    async def exceed_timeout():
        await asyncio.to_thread(latch("unblock").wait)
"""
THREADED_TASKS = """
    @app.task(max_attempts=1)
    def wait_for_latch():
        log.record_event("neighbour")
        latch("finish").wait()

    @app.task(timeout=0.1, max_attempts=1)
    def exceed_timeout():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        time.sleep(600)
"""


def start_draining_worker(project, source):
    tasks = project(SHORT_STOP_TIMEOUT + source)
    neighbours = tasks.wait_for_latch.enqueue_many([()] * 5)
    supervisor = tasks.start_supervisor("--workers=1", "--threads=8")
    wait_until(lambda: tasks.log.count_entries("neighbour") == 5)
    unstoppable = tasks.exceed_timeout.enqueue()
    wait_until(lambda: "did not stop" in supervisor.output)
    return tasks, neighbours, unstoppable


@pytest.mark.parametrize("source", [ASYNC_TASKS, THREADED_TASKS], ids=["async", "threads"])
def test_worker_of_an_unstoppable_job_is_killed_after_its_other_jobs_finish(project, source):
    tasks, neighbours, unstoppable = start_draining_worker(project, source)
    later_job = tasks.wait_for_latch.enqueue()
    assert_remains_true(lambda: tasks.log.count_entries("neighbour") == 5, 0.3)
    tasks.latch("finish").open()
    for job in [*neighbours, later_job]:
        job.result(timeout=30)
    with pytest.raises(JobFailed, match="TimeoutError"):
        unstoppable.result(timeout=30)
    first, *_, last = tasks.log.get_entries("neighbour")
    assert first.pid != last.pid


@on_sqlite
def test_draining_worker_takes_jobs_again_if_the_job_stops_by_itself(project):
    tasks, _, _ = start_draining_worker(project, ASYNC_TASKS)
    tasks.wait_for_latch.enqueue()
    tasks.latch("unblock").open()
    wait_until(lambda: tasks.log.count_entries("neighbour") == 6)
    assert len({entry.pid for entry in tasks.log.get_entries("neighbour")}) == 1


@on_sqlite
def test_draining_worker_is_killed_if_its_event_loop_stays_blocked(project):
    tasks = project("""
        @app.task
        async def wait_for_latch():
            log.record_event("neighbour")
            await latch("finish").await_open()

        @app.task(timeout=0.1, max_attempts=1)
        async def block_loop():
            time.sleep(600)
    """)
    neighbour = tasks.wait_for_latch.enqueue()
    tasks.start_supervisor("--workers=1")
    wait_until(lambda: tasks.log.count_entries("neighbour"))
    with pytest.raises(JobFailed, match="TimeoutError"):
        tasks.block_loop.enqueue().result(timeout=30)
    tasks.latch("finish").open()
    neighbour.result(timeout=30)
    assert neighbour.status().attempts == 1


@on_sqlite
@pytest.mark.parametrize(
    ("statement", "timeout", "error"),
    [
        ("executor.submit(call_provider).result()", 0.3, "timeout of"),
        ("thread = Thread(target=call_provider); thread.start(); thread.join()", 0.3, "timeout of"),
        ("thread_pool.apply(call_provider)", 0.3, "timeout of"),
        ("executor.submit(call_provider); raise Fail('gave up')", None, "gave up"),
    ],
    ids=["executor", "thread", "multiprocessing", "raised"],
)
def test_limit_is_held_until_the_threads_of_a_job_have_stopped(project, statement, timeout, error):
    source = f"""
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing.pool import ThreadPool
    from threading import Thread

    executor = ThreadPoolExecutor(4)
    app.on_worker_start(lambda: globals().update(thread_pool=ThreadPool(4)))

    def call_provider():
        with log.hold_slots("provider"):
            log.record_event("called")
            time.sleep(600)

    @app.task(concurrency_limit=1, timeout={timeout}, max_attempts=1)
    def start_call():
        {statement}
    """
    tasks = project(SHORT_STOP_TIMEOUT + source)
    jobs = tasks.start_call.enqueue_many([()] * 2)
    tasks.start_supervisor("--workers=1")
    for job in jobs:
        with pytest.raises(JobFailed, match=error):
            job.result(timeout=30)
    assert (tasks.log.count_entries("called"), tasks.log.count_entries("breach")) == (2, 0)


@on_sqlite
def test_limit_is_held_until_a_subprocess_in_another_session_is_killed(project):
    source = """
    @app.task(timeout=0.5, max_attempts=1)
    def start_process():
        child = subprocess.Popen(["sleep", "60"], start_new_session=True)
        log.record_event("started", child=child.pid)
        time.sleep(600)
    """
    tasks = project(SHORT_STOP_TIMEOUT + source)
    tasks.start_process.enqueue()
    tasks.drain_jobs("--workers=1")
    [entry] = tasks.log.get_entries("started")
    assert not is_alive(entry.child)


@on_sqlite
def test_timeout_interrupts_a_job_on_any_thread(project):
    tasks = project("""
        @app.task(timeout=0.3, max_attempts=1)
        def loop_forever():
            with log.record_span():
                latch("never").wait()
    """)
    jobs = tasks.loop_forever.enqueue_many([()] * 4)
    tasks.drain_jobs("--workers=1", "--threads=4")
    assert all("TimeoutError" in job.status().error for job in jobs)
    assert (tasks.log.count_entries(), tasks.log.get_open_spans()) == (4, [])


@on_sqlite
def test_idle_threads_do_not_cost_a_timed_out_job_its_worker(project):
    tasks = project("""
        from concurrent.futures import ThreadPoolExecutor

        executor = ThreadPoolExecutor(4)

        @app.task(timeout=0.2, max_attempts=2, retry_delay=0)
        def time_out_once():
            executor.submit(log.record_event, "called").result()
            time.sleep(600 if current_job().attempt == 1 else 0)
    """)
    job = tasks.time_out_once.enqueue()
    tasks.start_supervisor("--workers=1")
    job.result(timeout=30)
    assert len({entry.pid for entry in tasks.log.get_entries("called")}) == 1


def test_in_process_job_holds_its_limit_until_its_thread_returns(project):
    tasks = project("""
        def call_provider():
            with log.record_span():
                time.sleep(0.3)

        @app.task(concurrency_limit=1, timeout=0.05, max_attempts=1)
        async def start_call():
            await asyncio.to_thread(call_provider)
    """)
    tasks.start_call.enqueue_many([()] * 2)
    tasks.app.work(once=True)
    assert (tasks.log.count_entries(), tasks.log.get_peak_cost()) == (2, 1)


@on_sqlite
@pytest.mark.parametrize("inherit_context", ["0", "1"])
def test_thread_never_sees_another_job_as_current(project, inherit_context):
    tasks = project("""
        import queue, threading
        from concurrent.futures import Future, ThreadPoolExecutor

        executor, requests = ThreadPoolExecutor(1), queue.Queue()

        def get_job_id():
            try:
                return current_job().id
            except InvalidState:
                return None

        def serve_requests():
            while True:
                requests.get().set_result(get_job_id())

        @functools.cache
        def start_server():
            threading.Thread(target=serve_requests, daemon=True).start()

        @app.task
        async def read_job_ids() -> list:
            start_server()
            requests.put(response := Future())
            run = asyncio.get_running_loop().run_in_executor
            ids = [await run(None, get_job_id), await run(executor, get_job_id)]
            return [*ids, await asyncio.wrap_future(response), sys.flags.thread_inherit_context]
    """)
    jobs = tasks.read_job_ids.enqueue_many([()] * 5)
    tasks.drain_jobs("--workers=1", env={"PYTHON_THREAD_INHERIT_CONTEXT": inherit_context})
    expected = [[job.id, job.id, None, int(inherit_context)] for job in jobs]
    assert [job.result() for job in jobs] == expected
