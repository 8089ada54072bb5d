"""Run a mixed load on four supervisors while injecting faults, then check the invariants.

    python -m chaos.campaign --database postgres --jobs 200000 --faults 500 --seed 1

The seed fixes the load and the order of the faults. Their timing is the machine's.
"""

import argparse
import queue
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from chaos import faults
from chaos.rollouts import VERSIONS
from chaos.workloads import group_entries
from headrace import App, DatabaseUnavailable
from support.postgres import Postgres
from support.project import Projects
from support.proxy import Proxy

SOURCE = """
    from chaos import breakpoints, declare_workloads, sabotage

    if sys.argv[1:2] == ["work"]:
        breakpoints.install_breakpoint(log)
        if {sabotage!r}:
            getattr(sabotage, {sabotage!r})()
    load = declare_workloads(app, log, {version}, {patch_check})
    app.on_worker_start(lambda: latch(f"joined-{{os.getppid()}}").open())
"""
UNREACHABLE = re.compile(r"^Error: (Lost the connection|Cannot connect|.* refused|Another)", re.M)
MIN_FAULT_INTERVAL = 0.4  # Seconds.
ROUNDS_AHEAD = 20  # How far the producer may run ahead of the workers.
PROGRESS_TIMEOUT = 60  # Seconds in which nothing finishes.


class InvariantViolation(Exception):
    """An invariant is violated in a way that ends the campaign."""


class Campaign:
    def __init__(self, database, directory, *, jobs, faults, seed, only=None, sabotage=None):
        self.database, self.directory = database, Path(directory)
        self.jobs, self.rounds, self.seed = jobs, faults, seed
        self.only, self.sabotage = only, sabotage
        self.fault_counts = Counter()
        self._active_faults = {}  # The end time and generator of the fault on each target.
        self._operations = queue.Queue()
        self._abandoned = False

    def run(self):
        """Return a description of each violated invariant."""
        with ExitStack() as stack:
            self._set_up(stack)
            try:
                with ThreadPoolExecutor(1) as pool:
                    self._inject_faults_while_producing(pool)
                self._deploy_latest_version()
                self._check_health(self.machines)
                self._wait_until(self._is_done, self.machines)
                violations = [leak for workload in self.load for leak in workload.find_leaks()]
                self._check_health(self.machines)
            except InvariantViolation as violation:
                return [str(violation)]
            for machine in self.machines:
                machine.supervisor.stop()
            entries = group_entries(self.project.log.get_entries(), "name")
            return violations + [
                item for workload in self.load for item in workload.find_violations(entries)
            ]

    def submit_operation(self, operation):
        """Have the producer call `operation(app)`, since the database may keep it waiting."""
        self._operations.put(operation)

    def get_workload(self, kind):
        return next(workload for workload in self.load if isinstance(workload, kind))

    def _set_up(self, stack):
        if self.database == "postgres":
            self.server = stack.enter_context(Postgres())
            url = direct = self.server.url
            self.producer_proxy, *proxies = (stack.enter_context(Proxy(url)) for _ in range(5))
            url = self.producer_proxy.url
        else:
            url, proxies = f"sqlite:///{self.directory / 'headrace.db'}", [None] * 4
            direct = url
        # A separate connection, so that only the producer's writes lose their replies.
        self.observer = stack.enter_context(closing(App(direct)))
        projects = stack.enter_context(Projects(self.directory, url))
        versions = {v: projects(self._build_source(v)) for v in VERSIONS}
        self.project = versions[VERSIONS[0]]
        self.app, self.load = self.project.app, self.project.load
        self.app.counts()
        self.machines = [
            faults.Machine(versions, proxy, version)
            for proxy, version in zip(proxies, (1, 1, 2, 3), strict=True)
        ]

    def _build_source(self, version):
        patch_check = 'lambda wf: wf.patched("audit")' if version > 1 else None
        return SOURCE.format(sabotage=self.sabotage, version=version, patch_check=patch_check)

    def _inject_faults_while_producing(self, pool):
        """One round of work for each fault, so that neither runs out before the other."""
        rounds, faults_done = threading.Semaphore(0), threading.Event()
        self._submitted_rounds = 0
        producing = pool.submit(self._produce_load, rounds, faults_done)
        plan = self._generate_faults()
        try:
            while (
                self.fault_counts.total() < self.rounds or self._active_faults
            ) and not producing.done():
                self._end_faults()
                if self.sabotage:  # Or its crashes would leave one supervisor, with none to race.
                    self._check_health(self.machines)
                max_faults = min(self.rounds, self._submitted_rounds + 5)
                if self.fault_counts.total() < max_faults and self._inject_fault(*next(plan)):
                    rounds.release()
                    time.sleep(MIN_FAULT_INTERVAL)
                time.sleep(0.02)
        except BaseException:
            self._abandoned = True
            raise
        finally:
            self._end_faults(all_faults=True)
            faults_done.set()
        producing.result()

    def _deploy_latest_version(self):
        """Work that uses a new parameter or a patch waits until some machine has that code."""
        if all(machine.version != VERSIONS[-1] for machine in self.machines):
            machine = self.machines[0]
            machine.supervisor.stop()
            machine.version = VERSIONS[-1]
            machine.start()

    def _generate_faults(self):
        """Each kind of fault first, so that even a short campaign has them all. Then by weight."""
        rng = random.Random(self.seed)
        shared = faults.SHARED_FAULTS[self.database]
        weights = self.only or faults.MACHINE_FAULTS[self.database] | shared
        by_weight = partial(rng.choices, list(weights), list(weights.values()))
        while True:
            unseen = [fault for fault in weights if not self.fault_counts[fault.__name__]]
            [fault] = rng.choices(unseen) if unseen and not self.only else by_weight()
            target = self if fault in shared else rng.choice(self.machines)
            yield fault, target, random.Random(rng.random())

    def _inject_fault(self, fault, target, rng):
        key = fault if target is self else target
        while key in self._active_faults:
            time.sleep(0.02)
            self._end_faults()
        self._check_health([] if target is self else [target])
        injection = fault(rng, target)
        if (seconds := next(injection, None)) is None:
            return False
        self._active_faults[key] = time.monotonic() + seconds, injection
        self.fault_counts[fault.__name__] += 1
        return True

    def _end_faults(self, all_faults=False):
        for key, (ends, injection) in list(self._active_faults.items()):
            if all_faults or ends <= time.monotonic():
                del self._active_faults[key]
                next(injection, None)

    def _check_health(self, machines=()):
        log = self.project.log
        if log.latch("breach").is_open():
            raise InvariantViolation(f"limit passed: {log.get_entries('breach')[0].limit}")
        for machine in machines:
            supervisor = machine.supervisor
            if supervisor.alive:
                continue
            # One that cannot reach its database as it starts may give up. One that is sabotaged
            # may crash, but it is the invariant checker that has to notice.
            joined = log.latch(f"joined-{supervisor.pid}").is_open()
            gave_up = not joined and UNREACHABLE.search(supervisor.output)
            # Its watchdog kills one that is frozen while it holds SQLite's write lock.
            if not (self.sabotage or gave_up or "it was frozen" in supervisor.output):
                raise InvariantViolation(f"exited: a supervisor said\n{supervisor.output[-3000:]}")
            machine.start()

    def _produce_load(self, rounds, faults_done):
        rng = random.Random(self.seed)
        while (
            self._submitted_rounds < self.rounds
            or not faults_done.is_set()
            or not self._operations.empty()
        ):
            if self._abandoned:
                return
            while not self._operations.empty():
                self._retry_operation(self._operations.get())
            if self._submitted_rounds < self.rounds and rounds.acquire(timeout=0.05):
                self._submitted_rounds += 1
                for workload in self.load:
                    self._submit_round(rng, workload)
                self._wait_until(
                    lambda unfinished_count: (
                        unfinished_count * self.rounds <= ROUNDS_AHEAD * self.jobs
                    )
                )
            time.sleep(0.01)

    def _submit_round(self, rng, workload):
        due = round(self.jobs * workload.share * self._submitted_rounds / self.rounds)
        while (missing := due - len(workload.acknowledged)) > 0:
            # What was not acknowledged may or may not exist. New work replaces it.
            self._retry_operation(lambda _, missing=missing: workload.submit_work(rng, missing))

    def _retry_operation(self, operation):
        deadline = time.monotonic() + PROGRESS_TIMEOUT
        while time.monotonic() < deadline:
            with suppress(DatabaseUnavailable):
                return operation(self.app)
            time.sleep(0.1)
        return operation(self.app)

    def _is_done(self, unfinished_count):
        return not unfinished_count and not any(workload.is_busy() for workload in self.load)

    def _wait_until(self, condition, machines=()):
        """Wait for `condition(unfinished jobs)`, for as long as jobs keep finishing."""
        min_unfinished, since = float("inf"), time.monotonic()
        while not self._abandoned:
            self._check_health(machines)
            counts = self._retry_operation(lambda _: self.observer.counts())
            if condition(unfinished_count := counts["waiting"] + counts["running"]):
                return
            if unfinished_count < min_unfinished:
                min_unfinished, since = unfinished_count, time.monotonic()
            elif time.monotonic() - since > PROGRESS_TIMEOUT:
                reasons = [self.app.job(s.id).why() for s in self.app.jobs(state="waiting")[:3]]
                raise InvariantViolation(
                    f"stuck: nothing has finished for {PROGRESS_TIMEOUT} s: {counts} {reasons}"
                )
            time.sleep(0.2)

    def format_summary(self):
        work = ", ".join(
            f"{len(w.acknowledged):,} {type(w).__name__}" for w in self.load if w.acknowledged
        )
        fault_counts = ", ".join(
            f"{count} {name}" for name, count in self.fault_counts.most_common()
        )
        return f"  acknowledged: {work}\n  {self.fault_counts.total()} faults: {fault_counts}"


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--database", choices=["sqlite", "postgres"], help="default: both")
    parser.add_argument("--jobs", type=int, default=200_000)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    options = vars(parser.parse_args())
    selected_database = options.pop("database")
    failed = False
    for database in [selected_database] if selected_database else ["sqlite", "postgres"]:
        directory, began = tempfile.mkdtemp(prefix="headrace-chaos-"), time.monotonic()
        print(
            f"{database}, seed {options['seed']}. Logs stay in {directory} if it fails.", flush=True
        )
        campaign = Campaign(database, directory, **options)
        violations = campaign.run()
        print(campaign.format_summary(), *violations[:20], sep="\n  ")
        print(f"  {len(violations)} violations in {time.monotonic() - began:.0f} s")
        if violations:
            failed = True
        else:
            shutil.rmtree(directory)
    sys.exit(failed)


if __name__ == "__main__":
    main()
