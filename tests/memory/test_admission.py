"""Admission by memory and the pressure interrupt, with jobs that allocate real memory.

The caps leave room for idle processes of 30 to 60 MiB each.
"""

import os
import re
import signal

from support import assert_remains_true, wait_until
from support.marks import on_sqlite
from support.pools import MIB, USE_TEST_CGROUP, get_pool_status, list_worker_states, write_cgroup

ALLOCATING_TASK = """
        @app.task
        def hog(mib: int, until: str | None = None):
            with log.record_span("hog", mib=mib):
                ballast = allocate_memory(mib)
                log.record_event("grown", mib=mib)
                latch(until).wait() if until else time.sleep(0.05)
"""


def get_memory_estimates(app):
    return {each.task: each.memory_bytes // MIB for each in app.task_history()}


def test_heavy_jobs_with_no_declaration_share_a_cap_and_use_no_attempts(memory_project):
    p = memory_project(ALLOCATING_TASK)
    flags = ("--workers=4", "--max-memory=950MiB")
    jobs = p.hog.enqueue_many([(300,)] * 5)
    p.drain_jobs(*flags)
    assert [(job.status().state, job.status().attempts) for job in jobs] == [("succeeded", 1)] * 5
    assert 300 <= get_memory_estimates(p.app)["hog"] < 320

    p.log.clear()
    jobs = p.hog.enqueue_many([(300, "go")] * 4)
    supervisor = p.start_supervisor("--once", *flags)
    wait_until(lambda: p.log.count_entries("grown") == 2 and len(list_worker_states(p.app)) == 4)
    wait_until(
        lambda: re.search(r"needs 3\d\d.* is free of 950MiB \(--max-memory\)", jobs[3].why())
    )
    p.latch("go").open()
    assert supervisor.wait() == 0
    assert p.log.get_peak_cost("hog") == 2
    assert [job.status().interruptions for job in jobs] == [0] * 4
    assert supervisor.output.count("is deferred") == 1


def test_the_same_headroom_goes_to_one_job_and_small_jobs_backfill(memory_project, tmp_path):
    p = memory_project(f"""{USE_TEST_CGROUP}
        @app.task(memory="400MiB")
        def declared():
            with log.record_span("declared"):
                latch("go").wait()

        @app.task
        def light(): ...
    """)
    # 10% is the safety margin, which leaves 500 MiB.
    p.start_supervisor("--workers=3", env=write_cgroup(tmp_path, limit=2000, used=1300))
    wait_until(lambda: list_worker_states(p.app) == ["idle"] * 3)
    jobs = p.declared.enqueue_many([()] * 8)
    wait_until(lambda: p.log.get_open_spans("declared"))
    p.light.enqueue().result(timeout=30)
    assert "cgroup v2" in jobs[-1].why()
    p.latch("go").open()
    jobs[-1].result(timeout=30)
    assert p.log.get_peak_cost("declared") == 1


def test_a_full_container_holds_jobs_unless_it_is_full_of_cache(memory_project, tmp_path):
    p = memory_project(USE_TEST_CGROUP + ALLOCATING_TASK)
    job = p.hog.enqueue(1)
    p.start_supervisor(env=write_cgroup(tmp_path, limit=2000, used=1900))
    wait_until(lambda: "memory is full" in job.why())
    wait_until(lambda: get_pool_status(p.app).reason == "jobs wait for memory, not for a worker")
    assert p.log.count_entries("hog") == 0
    assert re.search(
        r"1 of \d+ .*\(cgroup v2\) +jobs wait for memory", p.run_command("status").stdout
    )
    write_cgroup(tmp_path, limit=2000, used=1900, cache=1700)
    job.result(timeout=30)


@on_sqlite
def test_the_systems_memory_can_be_ignored(memory_project, tmp_path):
    p = memory_project(USE_TEST_CGROUP + ALLOCATING_TASK)
    job, full = p.hog.enqueue(1), write_cgroup(tmp_path, limit=2000, used=2000)
    assert "memory is full" in p.drain_jobs(env=full).output
    assert job.status().state == "waiting"
    p.drain_jobs("--no-system-memory", env=full)
    assert job.status().state == "succeeded"


def test_a_job_too_big_for_the_machine_waits_for_a_bigger_one_and_blocks_nothing(memory_project):
    p = memory_project(ALLOCATING_TASK)
    huge, second, *others = p.hog.enqueue_many([(400, "go")] * 2 + [(1,)] * 3)
    small = p.start_supervisor("--workers=1", "--max-memory=300MiB")
    for job in others:
        job.result(timeout=30)
    both_numbers = r"it needs \S+MiB of memory, and the most that a job can have here is \S+MiB"
    wait_until(lambda: re.search(both_numbers, huge.why()))
    for status in (huge.status(), second.status()):
        assert (status.state, status.attempts, status.interruptions) == ("waiting", 0, 1)
    assert small.stop() == 0
    assert get_memory_estimates(p.app)["hog"] > 100
    assert re.search(
        f"Left: job {huge.id} .*{both_numbers}", p.drain_jobs("--max-memory=300MiB").output
    )
    p.latch("go").open()
    p.drain_jobs()
    assert (huge.status().state, huge.status().attempts) == ("succeeded", 1)


def test_jobs_that_grow_late_and_together_are_interrupted_and_then_isolated(memory_project):
    p = memory_project("""
        @app.task
        async def late():
            with log.record_span("late"):
                await latch("grow").await_open()
                ballast = await asyncio.to_thread(allocate_memory, 150)
                await asyncio.sleep(0.4)
    """)
    jobs = p.late.enqueue_many([()] * 3)
    supervisor = p.start_supervisor("--once", "--workers=1", "--max-memory=400MiB")
    wait_until(lambda: len(p.log.get_open_spans("late")) == 3)
    p.latch("grow").open()
    assert supervisor.wait() == 0
    assert "Memory has run out" in supervisor.output
    assert {(s.state, s.attempts) for s in p.app.jobs()} == {("succeeded", 1)}
    assert all(job.status().interruptions for job in jobs)


def test_a_light_task_stays_light_after_a_heavy_one_and_the_bloated_worker_is_replaced(
    memory_project,
):
    p = memory_project("""
        kept = []

        @app.task
        def leak():
            kept.append(allocate_memory(150))

        @app.task
        def light(): ...

        @app.task(memory="200MiB")
        def roomy(): ...
    """)
    supervisor = p.start_supervisor("--workers=1", "--max-memory=400MiB")
    p.leak.enqueue().result(timeout=30)
    p.light.enqueue().result(timeout=30)
    assert p.log.count_entries("spawned") == 1
    p.roomy.enqueue().result(timeout=30)
    assert (p.log.count_entries("stopped"), p.log.count_entries("spawned")) == (1, 2)
    assert supervisor.stop() == 0
    memory = get_memory_estimates(p.app)
    assert memory["light"] < 5
    assert memory["leak"] >= 149


@on_sqlite
def test_a_worker_takes_no_job_that_would_pass_its_own_cap(memory_project):
    p = memory_project("""
        kept = []

        @app.task(memory="60MiB")
        def leak():
            kept.append(allocate_memory(60))
            log.record_event("leaked", total=60 * len(kept))

        @app.task(memory="1GiB")
        def huge(): ...
    """)
    huge = p.huge.enqueue()
    p.leak.enqueue_many([()] * 4)
    output = p.drain_jobs("--workers=1", "--max-worker-memory=200MiB").output
    assert [note.total for note in p.log.get_entries("leaked")] == [60, 120, 60, 120]
    assert re.search(f"Left: job {huge.id} .*1GiB.*--max-worker-memory", output)


@on_sqlite
def test_a_job_that_needs_nearly_all_the_memory_gets_that_of_the_busy_workers_too(memory_project):
    p = memory_project("""
        @app.task(memory="1MiB")
        def stream():
            stream.enqueue()
            time.sleep(0.1)

        @app.task(memory=os.environ.get("NEED", "1MiB"))
        def heavy(): ...

        @app.task(memory="9GiB")
        def impossible(): ...
    """)
    p.impossible.enqueue()
    flags = ("--max-workers=3", "--max-memory=600MiB")
    max_mib = re.search(r"can have here is (\d+)", p.drain_jobs(*flags).output)[1]
    p.stream.enqueue_many([()] * 9)
    p.start_supervisor(*flags, env={"NEED": f"{int(max_mib) - 25}MiB"})
    wait_until(lambda: list_worker_states(p.app) == ["busy"] * 3)
    p.heavy.enqueue().result(timeout=30)


@on_sqlite
def test_a_heavy_job_is_not_starved_by_a_stream_of_lighter_ones(memory_project):
    p = memory_project("""
        @app.task(memory="100MiB")
        async def stream():
            log.record_event("stream")
            await stream.aenqueue()
            await asyncio.sleep(0.1)

        @app.task(memory="450MiB")
        def heavy(): ...
    """)
    p.stream.enqueue_many([()] * 10)
    p.start_supervisor("--workers=2", "--max-memory=700MiB")
    wait_until(lambda: p.log.count_entries("stream") > 10)
    p.heavy.enqueue().result(timeout=30)


@on_sqlite
def test_a_job_that_waits_for_memory_keeps_its_reservation_in_a_limit(memory_project):
    p = memory_project("""
        app.group("api", concurrency_limit=1)

        @app.task(memory="400MiB")
        async def hold(name: str):
            with log.record_span(name):
                await latch(name).await_open()

        @app.task(concurrency_group="api", memory="1MiB")
        async def light(name: str):
            with log.record_span(name):
                await latch(name).await_open()
    """)
    p.start_supervisor("--workers=2", "--max-memory=700MiB")
    p.hold.enqueue("ballast"), p.light.enqueue("first")
    wait_until(lambda: len(p.log.get_open_spans()) == 2)
    heavy = p.hold.using(concurrency_group="api").enqueue("heavy")
    wait_until(lambda: 'group "api"' in heavy.why())
    p.light.enqueue("endless")
    p.latch("first").open()
    wait_until(lambda: "of memory" in heavy.why())
    assert_remains_true(lambda: not p.log.count_entries("endless"))
    p.latch("heavy").open(), p.latch("ballast").open()
    heavy.result(timeout=30)
    wait_until(lambda: p.log.count_entries("endless"))


@on_sqlite
def test_a_rarely_heavy_job_among_many_is_soon_isolated(memory_project):
    p = memory_project("""
        @app.task
        async def page(mib: int):
            log.record_event("page")
            await latch("grow").await_open()
            ballast = mib and await asyncio.to_thread(allocate_memory, mib)
            await asyncio.sleep(0.3)
    """)
    huge, *light = p.page.enqueue_many([(600,)] + [(0,)] * 15)
    supervisor = p.start_supervisor("--once", "--workers=2", "--max-memory=300MiB")
    wait_until(lambda: p.log.count_entries("page") == 16)
    p.latch("grow").open()
    assert supervisor.wait() == 0
    assert {job.status().state for job in light} == {"succeeded"}
    assert huge.status().state == "waiting"
    assert huge.status().interruptions <= 4  # Twice among others, and twice to learn its size.


@on_sqlite
def test_the_subprocesses_of_a_job_count_as_its_memory(memory_project):
    p = memory_project("""
        @app.task
        def convert():
            code = "import time; ballast = b'x' * 2**27; time.sleep(1.5)"
            subprocess.run([sys.executable, "-c", code], check=True)
    """)
    p.convert.enqueue()
    p.drain_jobs()
    assert get_memory_estimates(p.app)["convert"] >= 128


@on_sqlite
def test_the_pool_grows_only_where_memory_suffices_for_a_worker_and_its_job(memory_project):
    p = memory_project("""
        @app.task(memory="300MiB")
        def declared():
            with log.record_span("declared"):
                latch("go").wait()
    """)
    p.declared.enqueue_many([()] * 6)
    p.start_supervisor("--max-workers=6", "--max-memory=900MiB")
    wait_until(lambda: len(p.log.get_open_spans("declared")) == 2)
    wait_until(lambda: "memory" in get_pool_status(p.app).reason)
    assert_remains_true(lambda: len(list_worker_states(p.app)) == 2)


@on_sqlite
def test_a_manual_retry_resets_the_inferred_memory_requirement(memory_project):
    p = memory_project("""
        @app.task
        def export():
            if not latch("mended").is_open():
                ballast = allocate_memory(400)
                latch("never").wait()
    """)
    job = p.export.enqueue()
    p.start_supervisor("--workers=1", "--max-memory=300MiB")
    wait_until(lambda: "the most that a job can have" in job.why())
    p.latch("mended").open()
    job.cancel()
    job.retry()
    job.result(timeout=30)


@on_sqlite
def test_history_from_a_big_machine_keeps_a_task_off_a_small_worker(memory_project):
    p = memory_project(ALLOCATING_TASK)
    p.hog.enqueue_many([(160,)] * 2)
    p.drain_jobs("--workers=1")
    job = p.hog.enqueue(160)
    assert re.search(r"Left: .*needs 1[56]\d", p.drain_jobs("--max-worker-memory=150MiB").output)
    assert (job.status().state, p.log.count_entries("hog")) == ("waiting", 2)


def test_a_task_whose_job_was_killed_from_outside_is_known_to_be_heavy(memory_project):
    p = memory_project(ALLOCATING_TASK)
    p.hog.using(max_attempts=1).enqueue(150, "never")
    supervisor = p.start_supervisor("--once", "--workers=1")
    wait_until(lambda: any(worker.memory > 170 * MIB for worker in get_pool_status(p.app).workers))
    os.kill(get_pool_status(p.app).workers[0].pid, signal.SIGKILL)
    assert supervisor.wait() == 0
    assert get_memory_estimates(p.app)["hog"] > 100
