"""The campaign's load. Each workload declares its tasks, submits work, and checks the outcome.

A checker reads what the code itself logged, and the results that a user would get. It trusts none
of Headrace's own counts. Limits in flight are checked with file locks: see `JobLog.hold_slots`.
"""

import asyncio
import itertools
import os
import secrets
import time
from collections import defaultdict
from contextlib import contextmanager

from chaos.overrides import find_in_flight_violations, find_rate_violations
from headrace import HeadraceError, Throttled, current_job

LEASE = 3
BUDGET, TENANT_LIMIT, TENANTS, SERIAL_LIMIT = 40, 6, 8, 2
RATE, RATE_WINDOW = 60, 2
SAMPLE = 10  # Of the jobs that ran once and returned, one in this many has its result read.


class Workload:
    share = 0.0  # How much of it there is for each job of a campaign.
    groups = ()  # Each group that it uses, with the number and the cost of the jobs that fill it.

    def __init__(self, app, log):
        self.app, self.log = app, log
        self.numbers = itertools.count()
        self.acknowledged = {}

    def submit_work(self, rng, count):
        """Submit this many jobs, runs or messages, and note what was acknowledged."""

    def is_busy(self):
        """Whether it has unfinished work that `app.counts` does not show."""
        return False

    def find_leaks(self):
        """Once all is done, yield a description of each limit that is not wholly free again."""
        return ()

    @contextmanager
    def record_execution(self, name, token, **fields):
        """Log an execution, and that it returned. A span also ends by an error or a cancel."""
        self.log.record_event(name, token=token, **fields)
        yield
        self.log.record_event("returned", token=token)

    def find_violations(self, entries):
        """Yield a description of each violation. `entries` is the log, by name."""
        raise NotImplementedError


def group_entries(entries, field):
    groups = defaultdict(list)
    for entry in entries:
        groups[getattr(entry, field)].append(entry)
    return groups


def get_returned_tokens(entries):
    """The tokens of the executions that ran to their end."""
    return {entry.token for entry in entries["returned"]}


class Jobs(Workload):
    """One task, whose every acknowledged job has to run to its end."""

    def submit_work(self, rng, count):
        calls = [(next(self.numbers), *self.generate_arguments(rng)) for _ in range(count)]
        single = calls.pop()
        self.acknowledged[single[0]] = self.task.enqueue(*single)
        for call, job in zip(calls, self.task.enqueue_many(calls), strict=True):
            self.acknowledged[call[0]] = job

    def generate_arguments(self, rng):
        return ()

    def create_execution(self, n, **fields):
        """Log one execution. Its token, which is also its result, tells it from any other."""
        token = secrets.token_hex(8)
        job = current_job()
        fields |= {"n": n, "id": job.id, "claimed_at": job.claimed_at}
        return token, self.record_execution(self.task.name, token, **fields)

    def find_violations(self, entries):
        executions, returned_tokens = (
            group_entries(entries[self.task.name], "n"),
            get_returned_tokens(entries),
        )
        for n, spans in executions.items():
            if len({span.id for span in spans}) > 1:
                yield f"duplicated: {self.task.name}({n}) was enqueued more than once"
        for n, job in self.acknowledged.items():
            yield from self.find_job_violations(job, executions[n], returned_tokens)

    def find_job_violations(self, job, spans, returned_tokens):
        if not spans or spans[-1].token not in returned_tokens:
            yield f"lost: job {job.id} of {self.task.name} never ran to its end"
        elif len(spans) > 1 or spans[0].n % SAMPLE == 0:
            try:
                if job.result(timeout=30) != spans[-1].token:
                    yield f"unfenced: job {job.id} kept the result of a replaced execution"
            except (HeadraceError, TimeoutError) as error:
                yield f"lost: job {job.id} of {self.task.name} ended with {error!r}"


class Unlimited(Jobs):
    """No limit, so they are prefetched."""

    share = 0.676

    def __init__(self, app, log):
        super().__init__(app, log)

        @app.task
        async def free(n: int) -> str:
            token, span = self.create_execution(n)
            with span:
                return token

        self.task = free


class MixedCost(Jobs):
    """Mixed costs under a shared budget and a tenant's limit. Some are slow, fail or throttle."""

    share = 0.25
    groups = (("budget", 1, BUDGET), *((f"tenant:{t}", TENANT_LIMIT, 1) for t in range(TENANTS)))

    def __init__(self, app, log):
        super().__init__(app, log)
        app.group("budget", cost_budget=BUDGET)
        app.group("tenant:*", concurrency_limit=TENANT_LIMIT)

        @app.task(
            concurrency_group=["tenant:{tenant}", "budget"],
            cost_units=lambda cost: cost,
            retry_delay="50ms",
        )
        async def mixed_cost(n: int, tenant: int, cost: int, seconds: float) -> str:
            token, span = self.create_execution(n, tenant=tenant, cost=cost)
            with (
                log.hold_slots("budget", BUDGET, cost),
                log.hold_slots(f"tenant-{tenant}", TENANT_LIMIT),
                span,
            ):
                await asyncio.sleep(seconds)
                if n % 50 == 0 and current_job().attempt == 1:
                    raise ConnectionError("the first attempt fails")
                if token.startswith("00"):
                    raise Throttled("20ms")
                return token

        self.task = mixed_cost

    def generate_arguments(self, rng):
        return rng.randrange(TENANTS), rng.choice([1, 1, 1, 2, 3]), rng.expovariate(200)

    def find_violations(self, entries):
        yield from super().find_violations(entries)
        yield from find_in_flight_violations(
            entries,
            entries["mixed_cost"],
            lambda job: {"group:budget": job.cost, f"group:tenant:{job.tenant}": 1},
        )


class Blocking(Jobs):
    """`def` jobs, few and slow enough that a fault usually finds one running."""

    share = 0.002
    groups = (("serial", SERIAL_LIMIT, 1),)

    def __init__(self, app, log):
        super().__init__(app, log)

        @app.task(concurrency_group="serial", concurrency_limit=SERIAL_LIMIT)
        def blocking(n: int, seconds: float) -> str:
            token, span = self.create_execution(n)
            with log.hold_slots("serial", SERIAL_LIMIT), span:
                time.sleep(seconds)
                return token

        self.task = blocking

    def generate_arguments(self, rng):
        return (rng.uniform(0.1, 1),)


class LongRunning(Jobs):
    """Jobs that outlast a lease, so a supervisor that loses its own has some to stop."""

    share = 0.002

    def __init__(self, app, log):
        super().__init__(app, log)

        @app.task
        async def lingering(n: int) -> str:
            token, span = self.create_execution(n)
            with log.hold_slots(f"lingering-{n}"), span:
                if not self.mark_started(n):
                    log.latch(f"lingering-in-{os.getpid()}").open()
                    await asyncio.sleep(6)
                return token

        self.task = lingering

    def mark_started(self, n):
        """Only the first execution is slow, or frequent faults could keep one from ever ending."""
        latch = self.log.latch(f"lingering-{n}")
        before = latch.is_open()
        latch.open()
        return before


class AtMostOnce(Jobs):
    share = 0.05

    def __init__(self, app, log):
        super().__init__(app, log)

        @app.task(max_attempts=1)
        async def once(n: int) -> str:
            token, span = self.create_execution(n)
            with span:
                await asyncio.sleep(0.05)
                return token

        self.task = once

    def find_job_violations(self, job, spans, returned_tokens):
        if len(spans) > 1:
            yield f"repeated: at-most-once job {job.id} started {len(spans)} times"
        elif any(
            super().find_job_violations(job, spans, returned_tokens)
        ) and "WorkerLost" not in str(job.status().error):
            yield f"lost: at-most-once job {job.id} neither ran nor failed with WorkerLost"


class Rated(Jobs):
    share = 0.015
    groups = (("rated", RATE, 1),)

    def __init__(self, app, log):
        super().__init__(app, log)
        app.group("rated", rate=f"{RATE}/{RATE_WINDOW}s")

        @app.task(concurrency_group="rated")
        async def rated(n: int) -> str:
            token, span = self.create_execution(n)
            with span:
                return token

        self.task = rated

    def find_violations(self, entries):
        yield from super().find_violations(entries)
        # A job logs its start a moment after the start itself, hence the slightly short window.
        starts = [entry.start for entry in entries["rated"]]
        for first, extra in zip(starts, starts[RATE:], strict=False):
            if extra - first < RATE_WINDOW * 0.9:
                yield f"limit passed: {RATE + 1} rated jobs started in {extra - first:.2f} s"
        yield from find_rate_violations(entries, entries["rated"], "group:rated", RATE_WINDOW)


class LeakProbes(Workload):
    """Jobs that wait for each other. Only a limit with nothing in use can start them all."""

    result_timeout = 30

    def __init__(self, app, log, groups):
        super().__init__(app, log)
        self.groups = groups

        @app.task
        async def await_barrier(group: str, count: int) -> None:
            arrival = log.latch(f"met-{group}-{current_job().id}")
            arrival.open()
            while len(list(arrival.path.parent.glob(f"*-met-{group}-*"))) < count:
                await asyncio.sleep(0.1)

        self.await_barrier = await_barrier

    def find_leaks(self):
        for group, count, cost in self.groups:
            await_barrier = self.await_barrier.using(concurrency_group=group, cost_units=cost)
            jobs = await_barrier.enqueue_many([(group, count)] * count)
            try:
                for job in jobs:
                    job.result(timeout=self.result_timeout)
            except TimeoutError as error:
                yield f"leaked: {group} cannot start the jobs that fill it. {error}"
                for job in jobs:
                    job.cancel()

    def find_violations(self, entries):
        return ()
