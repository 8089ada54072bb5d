"""The machines of a campaign, and the faults that are injected.

A fault is a generator: it starts the fault, yields its duration in seconds, and then ends it.
One that has no target returns without yielding, and is not counted.
"""

import signal
import sqlite3
import tempfile
import time
from contextlib import closing, suppress

import psutil

from chaos.breakpoints import stop_lock_holder
from chaos.cancellations import Cancellations
from chaos.charges import ChargingRuns
from chaos.overrides import pause_limit, reset_override, resume_limit, set_override
from chaos.rollouts import VERSIONS
from chaos.workloads import BUDGET, LEASE, RATE, RATE_WINDOW, TENANT_LIMIT, TENANTS, Rated


class Machine:
    """A supervisor with its own proxy and TMPDIR, restarted as an init system would."""

    def __init__(self, projects, proxy, version):
        self.projects, self.proxy, self.version = projects, proxy, version
        self.temporary_directory = tempfile.mkdtemp(prefix="host-", dir=self.project.directory)
        self.start()

    @property
    def project(self):
        return self.projects[self.version]

    def start(self):
        self.supervisor = self.project.start_supervisor(
            *(f"--lease={LEASE}", "--grace=1s", "--max-workers=2"),
            env={
                "HEADRACE_URL": self.proxy.url if self.proxy else self.project.url,
                "TMPDIR": self.temporary_directory,
            },
        )

    def list_workers(self):
        return [child for child in self.supervisor.list_descendants() if _is_worker(child)]


def _is_worker(process):
    with suppress(psutil.Error):
        return "watchdog" not in " ".join(process.cmdline())


def _draw_duration(rng):
    return rng.uniform(0.1, 2 * LEASE)


# Faults of one machine


def kill_worker(rng, machine):
    if workers := machine.list_workers():
        with suppress(psutil.NoSuchProcess):
            rng.choice(workers).kill()
            yield 0


def freeze_worker(rng, machine):
    if workers := machine.list_workers():
        with suppress(psutil.NoSuchProcess):
            worker = rng.choice(workers)
            worker.suspend()
            yield rng.uniform(0.1, 1.5)
            worker.resume()


def kill_supervisor(rng, machine):
    machine.supervisor.kill()
    yield rng.uniform(0, 0.5)
    machine.start()


def stop_supervisor(rng, machine):
    machine.supervisor.signal(signal.SIGTERM)
    yield 2
    machine.supervisor.kill()
    machine.start()


def deploy_version(rng, machine):
    """Roll one machine forward or back."""
    machine.version = rng.choice([version for version in VERSIONS if version != machine.version])
    yield from stop_supervisor(rng, machine)


def freeze_supervisor(rng, machine):
    machine.supervisor.signal(signal.SIGSTOP)
    yield _draw_duration(rng)
    machine.supervisor.signal(signal.SIGCONT)


def freeze_supervisor_of_a_long_job(rng, machine):
    """Freeze it until another supervisor restarts the job while it would still be running."""
    log = machine.project.log
    starts = [log.latch(f"lingering-in-{worker.pid}").path for worker in machine.list_workers()]
    if any(path.exists() and time.time() - path.stat().st_mtime < 1 for path in starts):
        machine.supervisor.signal(signal.SIGSTOP)
        yield 2 * LEASE
        machine.supervisor.signal(signal.SIGCONT)


def cut_connections(rng, machine):
    machine.proxy.cut()
    yield 0


def silence_connections(rng, machine):
    machine.proxy.silence()
    yield 0


def stall_connections(rng, machine):
    machine.proxy.stall()
    yield _draw_duration(rng)
    machine.proxy.resume()


def lose_commit_reply(rng, machine):
    machine.proxy.lose_next_commit_reply()
    yield 0


# Faults of shared resources


def kill_lock_holder(rng, campaign):
    if machine := stop_lock_holder(campaign.project.log, campaign.machines):
        machine.supervisor.kill()
        machine.start()
        yield 0


def freeze_lock_holder(rng, campaign):
    """It may resume and commit, or find that it has been disconnected or reaped."""
    if machine := stop_lock_holder(campaign.project.log, campaign.machines):
        supervisor = machine.supervisor
        yield _draw_duration(rng)
        supervisor.signal(signal.SIGCONT)


def lose_cycle_reply(rng, campaign):
    """The next commit of a supervisor that has stopped before one is that of its cycle."""
    if machine := stop_lock_holder(campaign.project.log, campaign.machines):
        machine.proxy.lose_next_commit_reply()
        machine.supervisor.signal(signal.SIGCONT)
        yield 0


def lose_producers_commit_reply(rng, campaign):
    campaign.producer_proxy.lose_next_commit_reply()
    yield 0


def crash_postgres(rng, campaign):
    campaign.server.crash()
    yield rng.uniform(0, LEASE)
    campaign.server.start()


def hold_write_lock(rng, campaign):
    path = campaign.project.url.removeprefix("sqlite:///")
    with closing(sqlite3.connect(path, timeout=0.5)) as db, suppress(sqlite3.OperationalError):
        db.execute("BEGIN IMMEDIATE")
        yield _draw_duration(rng)


def lower_limit(rng, campaign):
    """Never above the declared value, which is what the jobs' file locks allow."""
    name, limit, value = rng.choice(
        [
            ("group:budget", "cost_budget", rng.randint(3, BUDGET)),
            (
                f"group:tenant:{rng.randrange(TENANTS)}",
                "concurrency_limit",
                rng.randint(1, TENANT_LIMIT),
            ),
        ]
    )
    yield from _override_limit(campaign, name, limit, value, rng.uniform(0.1, 2))


def pause_group(rng, campaign):
    log, name = campaign.project.log, f"group:tenant:{rng.randrange(TENANTS)}"
    campaign.submit_operation(lambda app: pause_limit(app, log, name))
    yield rng.uniform(0.1, 2)
    campaign.submit_operation(lambda app: resume_limit(app, log, name))


def cancel_jobs(rng, campaign):
    campaign.submit_operation(lambda _: campaign.get_workload(Cancellations).cancel_backlog(rng))
    yield 0


def change_rate_period(rng, campaign):
    """Use the rate up, and then lengthen its period. The starts so far must still count."""
    campaign.submit_operation(lambda _: campaign.get_workload(Rated).submit_work(rng, RATE + 10))
    campaign.submit_operation(lambda _: time.sleep(RATE_WINDOW / 4))
    rate = f"{RATE}/{RATE_WINDOW * rng.randint(2, 5)}s"
    yield from _override_limit(campaign, "group:rated", "rate", rate, 1.75 * RATE_WINDOW)


def _override_limit(campaign, name, setting, value, seconds):
    log = campaign.project.log
    campaign.submit_operation(lambda app: set_override(app, log, name, setting, value))
    yield seconds
    campaign.submit_operation(lambda app: reset_override(app, log, name, setting))


def kill_worker_after_charge(rng, campaign):
    """Start a run with a step that kills its worker before the worker can report its charge."""
    workload, kill_position = campaign.get_workload(ChargingRuns), rng.randrange(2)
    campaign.submit_operation(lambda _: workload.submit_work(rng, 1, kill_position))
    yield 0


# Each fault's weight. Those that stop every machine are rare, or little would get done.
PROCESS_FAULTS = {
    kill_worker: 4,
    freeze_worker: 3,
    kill_supervisor: 2,
    stop_supervisor: 1,
    deploy_version: 3,
    freeze_supervisor: 2,
}
NETWORK_FAULTS = {
    cut_connections: 2,
    silence_connections: 1,
    stall_connections: 1,
    lose_commit_reply: 3,
}
MACHINE_FAULTS = {"sqlite": PROCESS_FAULTS, "postgres": PROCESS_FAULTS | NETWORK_FAULTS}
COMMON_FAULTS = {
    lower_limit: 2,
    pause_group: 2,
    cancel_jobs: 2,
    change_rate_period: 1,
    kill_worker_after_charge: 2,
    kill_lock_holder: 1,
    freeze_lock_holder: 0.5,
}
SHARED_FAULTS = {
    "sqlite": COMMON_FAULTS | {hold_write_lock: 0.7},
    "postgres": COMMON_FAULTS
    | {crash_postgres: 0.7, lose_cycle_reply: 2, lose_producers_commit_reply: 2},
}
