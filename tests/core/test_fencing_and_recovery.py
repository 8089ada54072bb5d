"""A job holds its limits from before its code starts until after it has stopped, and no longer."""

import signal

import pytest

from headrace import Cancelled, JobFailed
from support import assert_remains_true, wait_until
from support.project import is_alive

# Short enough to wait out, and long enough for a supervisor on a busy machine to keep.
LEASE_SECONDS = 2

HOLDER_SOURCE = """
    @app.task(concurrency_limit=1)
    def hold():
        with log.hold_slots("slot"), log.record_span(attempt=current_job().attempt):
            if log.count_entries("job") == 1:
                log.record_event("child", child=subprocess.Popen(["sleep", "600"]).pid)
                latch("never").wait()
"""


def test_killed_supervisor_ends_its_workers_and_leaks_no_slot(project):
    tasks = project(HOLDER_SOURCE)
    first = tasks.start_supervisor(f"--lease={LEASE_SECONDS}")
    jobs = tasks.hold.enqueue_many([(), ()])
    [holder] = wait_until(lambda: tasks.log.get_entries("child"))
    first.kill()
    wait_until(lambda: not is_alive(holder.pid) and not is_alive(holder.child))
    tasks.start_supervisor(f"--lease={LEASE_SECONDS}")
    for job in jobs:
        job.result(timeout=30)
    status = jobs[0].status()
    assert (status.attempts, status.interruptions, tasks.log.count_entries("breach")) == (1, 1, 0)


def test_supervisor_that_reuses_a_dead_host_and_pid_recovers_its_jobs(project):
    tasks = project("""
        if "PRETEND_PID" in os.environ and "work" in sys.argv:
            os.getpid = lambda: 1

        @app.task(concurrency_limit=1)
        async def hold():
            log.record_event("start")
            if log.count_entries() == 1:
                await latch("never").await_open()
    """)
    job = tasks.hold.enqueue()
    first = tasks.start_supervisor(f"--lease={LEASE_SECONDS}", env={"PRETEND_PID": "1"})
    wait_until(tasks.log.count_entries)
    first.kill()
    tasks.start_supervisor(f"--lease={LEASE_SECONDS}", env={"PRETEND_PID": "1"})
    job.result(timeout=30)
    assert job.status().interruptions == 1


def test_at_most_once_job_fails_rather_than_start_twice(project):
    tasks = project(HOLDER_SOURCE)
    job = tasks.hold.using(max_attempts=1).enqueue()
    first = tasks.start_supervisor(f"--lease={LEASE_SECONDS}")
    wait_until(tasks.log.get_open_spans)
    first.kill()
    tasks.start_supervisor()
    with pytest.raises(JobFailed, match="WorkerLost"):
        job.result(timeout=30)
    assert tasks.log.count_entries("job") == 1


def test_job_that_blocks_its_loop_beyond_the_lease_runs_once(project):
    tasks = project("""
        @app.task(concurrency_limit=1)
        async def hog(seconds: int):
            with log.record_span():
                time.sleep(seconds)
    """)
    jobs = tasks.hog.enqueue_many([(3 * LEASE_SECONDS,), (0,)])
    supervisors = [
        tasks.start_supervisor(f"--lease={LEASE_SECONDS}", "--workers=1") for _ in range(3)
    ]
    for job in jobs:
        job.result(timeout=40)
    assert (tasks.log.count_entries(), tasks.log.get_peak_cost()) == (2, 1)
    lines = "".join(supervisor.output for supervisor in supervisors).splitlines()
    assert any("hog" in line and "block" in line for line in lines)


def test_slot_is_released_once_and_only_after_the_code_has_stopped(project):
    tasks = project("""
        @app.task(concurrency_limit=1, max_attempts=1)
        async def linger(name: str):
            with log.record_span(name):
                try:
                    await asyncio.sleep(0.05 if name == "after" else 600)
                finally:
                    await asyncio.sleep(0.2)
    """)
    cancelled = tasks.linger.enqueue("cancelled")
    timed_out = tasks.linger.using(timeout="300ms").enqueue("timed out")
    deleted = tasks.linger.enqueue("deleted")
    tasks.start_supervisor()
    wait_until(lambda: tasks.log.get_open_spans("cancelled"))
    cancelled.cancel()
    wait_until(lambda: tasks.log.get_open_spans("deleted"))
    after = tasks.linger.enqueue_many([("after",)] * 3)
    assert tasks.app.delete(state="running") == 1
    for job in after:
        job.result(timeout=30)
    assert (tasks.log.count_entries(), tasks.log.get_peak_cost()) == (6, 1)
    with pytest.raises(Cancelled):
        cancelled.result()
    with pytest.raises(JobFailed, match="Timeout"):
        timed_out.result()
    assert deleted.id not in [status.id for status in tasks.app.jobs()]


@pytest.mark.parametrize(
    "block",
    [
        "time.sleep(600)",
        "import ctypes; signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals());"
        " ctypes.PyDLL(None).sleep(600)",
    ],
    ids=["python", "c"],
)
def test_timed_out_code_is_stopped_before_its_retry_starts(project, block):
    tasks = project(f"""
        @app.task(timeout="1s", max_attempts=2, retry_delay=0)
        def stuck() -> int:
            with log.hold_slots("job"):
                log.record_event("start")
                if current_job().attempt == 1:
                    {block}
                return current_job().attempt
    """)
    job = tasks.stuck.enqueue()
    tasks.start_supervisor("--workers=2")
    assert job.result(timeout=40) == 2
    assert "Timeout" in str(job.status().errors[0])
    assert (tasks.log.count_entries("start"), tasks.log.count_entries("breach")) == (2, 0)


def test_frozen_supervisor_loses_its_jobs_and_is_fenced_when_resumed(project):
    tasks = project("""
        app.group("slot", concurrency_limit=1)
        app.group("meter", cost_rate="1000/h")

        @app.task(concurrency_group="slot")
        async def hold():
            with log.hold_slots("slot"):
                log.record_event("hold", machine=os.environ["MACHINE"])
                await latch("finish").await_open()

        @app.task(concurrency_group="meter")
        async def answer() -> str:
            machine = os.environ["MACHINE"]
            log.record_event("answer", machine=machine)
            await latch(machine).await_open()
            current_job().charge(100 if machine == "frozen" else 1)
            return machine
    """)
    frozen = tasks.start_supervisor(
        f"--lease={LEASE_SECONDS}", "--workers=1", env={"MACHINE": "frozen"}
    )
    hold, answer = tasks.hold.enqueue(), tasks.answer.enqueue()
    wait_until(lambda: tasks.log.count_entries() == 2)
    # Frozen while it held SQLite's write lock, it would block every other writer until resumed.
    tasks.app.client.run_transaction("admission", lambda _: frozen.freeze())
    tasks.latch("frozen").open()
    tasks.start_supervisor(f"--lease={LEASE_SECONDS}", "--workers=1", env={"MACHINE": "other"})
    wait_until(lambda: tasks.log.count_entries(machine="other") == 2)

    competing_job = tasks.hold.enqueue()
    frozen.signal(signal.SIGCONT)
    assert_remains_true(
        lambda: answer.status().state == "running" and tasks.log.count_entries("hold") == 2, 1.5
    )
    tasks.latch("other").open()
    tasks.latch("finish").open()
    assert answer.result(timeout=30) == "other"
    for job in [hold, competing_job, tasks.answer.enqueue()]:
        job.result(timeout=30)
    assert tasks.log.count_entries("breach") == 0
    assert frozen.alive


def test_supervisor_that_lost_its_lease_rejoins(project):
    tasks = project(HOLDER_SOURCE)
    supervisor = tasks.start_supervisor(f"--lease={LEASE_SECONDS}")
    job = tasks.hold.enqueue()
    [holder] = wait_until(lambda: tasks.log.get_entries("child"))
    supervisor.signal(signal.SIGSTOP)
    wait_until(lambda: not is_alive(holder.pid) and not is_alive(holder.child))
    supervisor.signal(signal.SIGCONT)
    job.result(timeout=30)
    assert job.status().attempts == 1
