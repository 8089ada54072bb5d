"""Charges and acknowledgements count exactly once, whichever process dies after them."""

import signal
from collections import Counter
from pathlib import Path

import psutil
import pytest

from headrace import BudgetExceeded
from support import assert_remains_true, wait_until
from support.project import Projects

SOURCE = """
    import ctypes

    app.group("provider", cost_rate="100000/day")
    events = app.queue("events")

    @app.task(concurrency_group="provider", cost_units=5)
    def call_provider(amount: int = 400, exits: bool = False) -> None:
        log.record_event("call")
        if latch("charged").is_open():
            return
        # It keeps the GIL from the charge on, so that the worker cannot report it.
        sys.setswitchinterval(60)
        path = str(latch("charged").path).encode()
        current_job().charge(amount)
        ctypes.PyDLL(None).creat(path, 0o600)
        if exits:
            os.kill(os.getpid(), signal.SIGKILL)
        ctypes.PyDLL(None).sleep(60)

    @app.workflow(max_cost_units=300)
    async def spend_budget(wf, amount: int = 400, exits: bool = False) -> None:
        await wf.step(call_provider, amount, exits)

    @app.consumer("events", max_batch_size=4, max_batch_timeout=0.05, retry_delay=0)
    def consume_events(batch):
        for message in batch.messages:
            if message.body == 3 and not latch("acked").is_open():
                latch("acked").open()
                time.sleep(60)
            log.record_event("consumed", body=message.body)
            message.ack()
"""
FLAGS = ("--lease=2", "--workers=2")


@pytest.fixture
def tasks(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return project(SOURCE)


@pytest.fixture
def postgres_project(postgres_url, tmp_path):
    with Projects(tmp_path, postgres_url) as projects:
        yield projects(SOURCE)


def start_on_host(tasks, host):
    """Start a supervisor that shares spend logs only with the others on `host`."""
    (tasks.directory / host).mkdir(exist_ok=True)
    return tasks.start_supervisor(*FLAGS, env={"TMPDIR": str(tasks.directory / host)})


def kill_all_processes(supervisor):
    """Kill the watchdog too, as when a container is killed."""
    supervisor.freeze()
    for process in supervisor.list_descendants():
        process.kill()
    supervisor.kill()


def get_totals(tasks, run):
    """Return the units that the run's budget, the rate window and usage have counted."""
    usage = tasks.app.usage().get("call_provider")
    return (
        run.status().budget["usage"]["cost_units"],
        tasks.app.limits("group:provider").caps[0].used,
        usage.cost["units"] if usage else 0,
    )


def list_logs(directory):
    return list(Path(directory).glob("**/headrace-spend-*/*/*"))


def count_deliveries(tasks):
    return Counter(entry.body for entry in tasks.log.get_entries("consumed"))


@pytest.mark.parametrize("victim", ["worker", "supervisor", "container"])
def test_charge_counts_when_its_process_is_killed(tasks, victim):
    supervisor = tasks.start_supervisor(*FLAGS)
    run = tasks.spend_budget.dispatch(exits=victim == "worker")
    tasks.latch("charged").wait()
    if victim != "worker":
        supervisor.kill() if victim == "supervisor" else kill_all_processes(supervisor)
        tasks.start_supervisor(*FLAGS)
    with pytest.raises(BudgetExceeded):
        run.result(timeout=30)
    wait_until(lambda: not list_logs(tasks.directory))
    assert (tasks.log.count_entries("call"), get_totals(tasks, run)) == (1, (400, 400, 400))


@pytest.mark.parametrize("victim", ["worker", "container"])
def test_acknowledgement_stands_when_its_process_is_killed(tasks, victim):
    tasks.events.send_batch(range(4))
    supervisor = tasks.start_supervisor(*FLAGS)
    tasks.latch("acked").wait()
    if victim == "worker":
        psutil.Process(tasks.log.get_entries("consumed")[0].pid).kill()
    else:
        kill_all_processes(supervisor)
        tasks.start_supervisor(*FLAGS)
    wait_until(lambda: tasks.events.status().backlog == 0)
    assert count_deliveries(tasks) == dict.fromkeys(range(4), 1)


def test_watchdog_records_charges_before_another_host_retries_the_job(postgres_project):
    tasks = postgres_project
    supervisor = start_on_host(tasks, "first")
    run = tasks.spend_budget.dispatch()
    tasks.latch("charged").wait()
    supervisor.kill()
    wait_until(lambda: get_totals(tasks, run)[0] == 400)
    start_on_host(tasks, "second")
    with pytest.raises(BudgetExceeded):
        run.result(timeout=30)
    assert (tasks.log.count_entries("call"), get_totals(tasks, run)) == (1, (400, 400, 400))


def test_lost_host_costs_the_reservation_and_adds_the_rest_once_on_return(postgres_project):
    tasks = postgres_project
    supervisor = start_on_host(tasks, "first")
    run = tasks.spend_budget.dispatch(amount=100)
    tasks.latch("charged").wait()
    tasks.events.send_batch(range(4))
    tasks.latch("acked").wait()
    kill_all_processes(supervisor)
    tasks.app.pause("queue:events")
    start_on_host(tasks, "second")
    run.result(timeout=30)
    # The lost attempt's reservation and the next attempt, unless the charge was reported in time.
    assert get_totals(tasks, run) in [(10, 10, 10), (105, 105, 105)]
    assert (tasks.app.usage()["call_provider"].invocations, tasks.events.status().backlog) == (2, 4)

    logs = {path: path.read_bytes() for path in list_logs(tasks.directory / "first")}
    start_on_host(tasks, "first")
    wait_until(lambda: not list_logs(tasks.directory / "first"))
    assert (get_totals(tasks, run), tasks.events.status().backlog) == ((105, 105, 105), 1)

    # As if that supervisor had died after recording the logs, and before deleting them.
    for path, content in logs.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    wait_until(lambda: not list_logs(tasks.directory / "first"))
    assert (get_totals(tasks, run), tasks.events.status().backlog) == ((105, 105, 105), 1)


def test_attempt_on_a_lost_host_costs_the_greater_of_its_charge_and_its_reservation(project):
    tasks = project("""
        @app.task(cost_units={"cents": 5, "tokens": 50}, max_attempts=1)
        async def call_provider() -> None:
            current_job().charge(cents=30, tokens=2)
            await latch("never").await_open()

        @app.workflow(max_cost_units={"cents": 100})
        async def spend_budget(wf) -> None:
            await wf.step(call_provider)
    """)
    supervisor = start_on_host(tasks, "first")
    run = tasks.spend_budget.dispatch()
    wait_until(lambda: run.status().budget["usage"]["cost_units"] == {"cents": 30})
    kill_all_processes(supervisor)
    for path in list_logs(tasks.directory):
        path.unlink()
    start_on_host(tasks, "second")
    wait_until(lambda: run.status().state == "failed")
    usage = tasks.app.usage()["call_provider"]
    assert (usage.invocations, usage.cost) == (1, {"units": 1, "cents": 30, "tokens": 50})
    assert run.status().budget["usage"]["cost_units"] == {"cents": 30}


def test_charge_counts_once_when_a_frozen_supervisor_resumes(tasks):
    supervisor = tasks.start_supervisor(*FLAGS)
    run = tasks.spend_budget.dispatch(amount=100)
    tasks.latch("charged").wait()
    # Frozen while it held SQLite's write lock, it would block every other writer.
    tasks.app.client.run_transaction("admission", lambda _: supervisor.freeze())
    tasks.start_supervisor(*FLAGS)
    run.result(timeout=30)
    supervisor.signal(signal.SIGCONT)
    wait_until(lambda: not list_logs(tasks.directory))
    assert get_totals(tasks, run) == (105, 105, 105)


def test_only_a_job_that_charges_has_a_log_and_it_is_deleted_once_stored(project, tmp_path):
    tasks = project("""
        @app.task
        async def work(amount: int | None) -> None:
            current_job().charge(amount)
            log.record_event("started")
            await latch("finish").await_open()
    """)
    tasks.start_supervisor(env={"TMPDIR": str(tmp_path)})
    _, charging = tasks.work.enqueue(None), tasks.work.enqueue(7)
    wait_until(lambda: tasks.log.count_entries("started") == 2)
    assert [path.name.partition("-")[0] for path in list_logs(tmp_path)] == [charging.id]
    assert_remains_true(lambda: list_logs(tmp_path), 1.2)
    tasks.latch("finish").open()
    wait_until(lambda: not list_logs(tmp_path))
    assert tasks.app.usage()["work"].cost == {"units": 8}


def test_jobs_run_with_no_usable_log_directory(postgres_project, tmp_path):
    tasks = postgres_project
    (tmp_path / "host").mkdir()
    (tmp_path / "host" / f"headrace-spend-{psutil.Process().uids().real}").symlink_to(tmp_path)
    supervisor = start_on_host(tasks, "host")
    tasks.latch("acked").open()
    tasks.events.send_batch(range(4))
    wait_until(lambda: tasks.events.status().backlog == 0)
    assert supervisor.output.count("Cannot write a spend log") == 1
