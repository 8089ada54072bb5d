"""Random jobs that take permits on three supervisors, checked against an independent model."""

import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from headrace.domain.permits import PermitReport, PermitRequest
from headrace.domain.records import ExitReason, JobSpec, NewJob, Partition
from headrace.engine import enqueue
from support.fake_supervisor import FakeSupervisor

WINDOW_SECONDS = 4
GROUPS = "abc"  # A job asks only for its own group and later ones, so no cycle can form.
TENANTS = [f"tenant:{index}" for index in range(3)]
MAX_DRAIN_STEPS = 400


@dataclass(eq=False)
class Call:
    id: int
    job: RunningJob
    entries: tuple  # Of each, it needs one group.
    cost: dict
    groups: tuple = ()
    actual: dict | None = None  # What the provider bills. Set when it is granted.
    granted_at: float = 0.0
    counted_at: float = float("inf")  # When its job's own groups began to count `actual`.


@dataclass(eq=False)
class RunningJob:
    id: int
    groups: tuple
    supervisor: FakeSupervisor
    remaining_count: int  # Calls that it has yet to request.
    calls: list = field(default_factory=list)
    charged: Counter = field(default_factory=Counter)


class PermitModel:
    def __init__(self, seed, app):
        rng = self.rng = random.Random(seed)
        self.app, self.now, self.ids = app, 1e9, count(1)
        app.client.database.clock = lambda: self.now
        self.slots = {group: rng.randint(1, 4) for group in GROUPS}
        self.rates = {group: rng.randint(4, 12) for group in GROUPS if rng.random() < 0.5}
        self.token_rates = {
            g: rng.randint(10, 40) for g in (*GROUPS, *TENANTS) if rng.random() < 0.4
        }
        self.quotas = {tenant: rng.choice([40, 10_000]) for tenant in TENANTS}
        for group in (*GROUPS, *TENANTS):
            settings = {
                "concurrency_limit": self.slots.get(group),
                "rate": (rate := self.rates.get(group)) and f"{rate}/{WINDOW_SECONDS}s",
                "cost_rate": (tokens := self.token_rates.get(group))
                and {"tokens": f"{tokens}/{WINDOW_SECONDS}s"},
                "quota": (cents := self.quotas.get(group)) and {"cents": f"{cents}/month"},
            }
            app.group(group, **{name: value for name, value in settings.items() if value})
        app.task(name="agent")(lambda: None)
        self.manifest = app.registry.build_local_manifest()
        self.reports = {FakeSupervisor(app.client, self.manifest): [] for _ in range(3)}
        self.jobs, self.queued_count = {}, 0
        self.starts, self.granted = [], []  # (time, groups) of jobs and calls; every granted call.
        self.spent = Counter()  # Cents by tenant, with the reservation of each call that was lost.
        self.refusal_count = 0

    def run_simulation(self, step_count):
        for step in range(step_count + MAX_DRAIN_STEPS):
            if step < step_count:
                self.enqueue_jobs()
                self.inject_faults()
            elif not self.jobs and not self.queued_count:
                return self.check_totals()
            for job in list(self.jobs.values()):
                self.advance_job(job)
            self.run_cycles()
            self.check_limits()
            self.check_nothing_is_idle()
            self.now += 1
        raise AssertionError("the jobs never finished")

    def enqueue_jobs(self):
        while self.queued_count < 3:
            groups = (self.rng.choice(TENANTS), *self.rng.sample(GROUPS, self.rng.randint(0, 1)))
            partition = Partition("agent", groups=groups, at_most_once=True)
            job = NewJob(JobSpec(partition, {"units": 1}, max_attempts=1), "{}")
            self.app.client.run_write(enqueue.insert_jobs, [job])
            self.queued_count += 1

    def inject_faults(self):
        if self.rng.random() < 0.04:
            lost = self.rng.choice(list(self.reports))
            lost.expire_lease()
            del self.reports[lost]
            self.reports[FakeSupervisor(self.app.client, self.manifest)] = []
            for job in [job for job in self.jobs.values() if job.supervisor is lost]:
                self.remove_job(job)
        for job in [job for job in self.jobs.values() if self.rng.random() < 0.02]:
            self.end_job(job, ExitReason.CRASHED)

    def advance_job(self, job):
        rng = self.rng
        for call in [call for call in job.calls if rng.random() < (0.5 if call.actual else 0.02)]:
            self.release_call(call)
        while job.remaining_count and len(job.calls) < 3 and rng.random() < 0.7:
            job.remaining_count -= 1
            allowed = GROUPS[GROUPS.index(job.groups[1]) :] if job.groups[1:] else GROUPS
            names = rng.sample(allowed, rng.randint(0, min(len(allowed), 2)))
            entries = (tuple(names),) if names and rng.random() < 0.4 else tuple(zip(names))
            cost = {"tokens": rng.randint(1, 10), "cents": rng.randint(1, 6)}
            job.calls.append(call := Call(next(self.ids), job, entries, cost))
            self.report(call, request=PermitRequest(entries, cost))
        if not job.calls and not job.remaining_count:
            self.end_job(job, ExitReason.RETURNED)

    def report(self, call, **fields):
        job = call.job
        report = PermitReport(call.id, job.id, None, dict(job.charged), **fields)
        self.reports[job.supervisor].append(report)

    def release_call(self, call):
        call.job.calls.remove(call)
        if call.actual:
            call.job.charged.update(call.actual)
            self.spent[call.job.groups[0]] += call.actual["cents"]
            call.counted_at = self.now
        self.report(call, charged=call.actual, is_released=True)

    def end_job(self, job, exit_reason):
        job.supervisor.finish_jobs([job.id], exit_reason)
        job.supervisor.attempts[-1][1].charged = dict(job.charged) or None
        self.remove_job(job)

    def remove_job(self, job):
        del self.jobs[job.id]
        for call in job.calls:
            if call.actual:
                call.actual, call.counted_at = call.cost, self.now
                self.spent[job.groups[0]] += call.cost["cents"]
        job.calls = []

    def run_cycles(self):
        """After the reports, a supervisor runs a cycle only if it was notified or has a timer."""
        due = {s for s, reports in self.reports.items() if reports or s.attempts or not s.held}
        due.add(self.rng.choice(list(self.reports)))
        for _ in range(200):
            if not due:
                return
            supervisor = self.rng.choice([s for s in self.reports if s in due])
            reports, self.reports[supervisor] = self.reports[supervisor], []
            reply = supervisor.run_cycle(4 - len(supervisor.held), permit_reports=reports)
            self.start_jobs(supervisor, reply.jobs)
            self.apply_decisions(supervisor, reply.permit_decisions)
            if not (reply.wait_seconds <= 0 or reply.rate_limited_ids or self.reports[supervisor]):
                due.remove(supervisor)
            if supervisor.notified_others:
                due |= self.reports.keys() - {supervisor}
        raise AssertionError("the supervisors would spin")

    def start_jobs(self, supervisor, jobs):
        for job in jobs:
            self.jobs[job.id] = RunningJob(job.id, job.groups, supervisor, self.rng.randint(0, 6))
            self.starts.append((self.now, job.groups))
        self.queued_count = self.app.counts()["waiting"]

    def apply_decisions(self, supervisor, decisions):
        waiting = {call.id: call for call in self.list_calls() if not call.actual}
        for decision in decisions:
            if (call := waiting.get(decision.permit_id)) is None:
                continue
            assert call.job.supervisor is supervisor
            if decision.refusal:
                tenant = call.job.groups[0]
                assert self.spent[tenant] + call.cost["cents"] > self.quotas[tenant], (
                    "refused early"
                )
                self.refusal_count += 1
                self.release_call(call)
                continue
            assert [len({*entry} & {*decision.groups}) for entry in call.entries] == [1] * len(
                decision.groups
            )
            call.groups, call.granted_at = decision.groups, self.now
            call.actual = {
                meter: self.rng.randint(0, reserved) for meter, reserved in call.cost.items()
            }
            self.granted.append(call)
            self.starts.append((self.now, call.groups))
            self.report(call, charged={})

    def list_calls(self):
        return [call for job in self.jobs.values() for call in job.calls]

    def count_slots(self, group, added=None):
        """A job's own slot serves one of its calls."""
        return sum(
            max(group in job.groups, sum(c is added or group in c.groups for c in job.calls))
            for job in self.jobs.values()
        )

    def count_starts(self, group):
        return sum(group in groups for at, groups in self.starts if at > self.now - WINDOW_SECONDS)

    def count_tokens(self, group):
        """An open call counts its reservation. Its job's groups count it until it is charged."""
        total = 0
        for call in self.granted:
            tokens = (call.cost if call in call.job.calls else call.actual)["tokens"]
            at = call.counted_at if group in call.job.groups else call.granted_at
            if (
                group in call.groups or group in call.job.groups
            ) and at > self.now - WINDOW_SECONDS:
                total += tokens
        return total

    def count_cents(self, tenant):
        open_calls = [c for c in self.list_calls() if c.actual and tenant in c.job.groups]
        return self.spent[tenant] + sum(call.cost["cents"] for call in open_calls)

    def check_limits(self):
        for limits, get_usage in [
            (self.slots, self.count_slots),
            (self.rates, self.count_starts),
            (self.token_rates, self.count_tokens),
            (self.quotas, self.count_cents),
        ]:
            for group, amount in limits.items():
                assert get_usage(group) <= amount, f"{get_usage.__name__} of {group} was exceeded"

    def lacks_tokens(self, call, group):
        return self.count_tokens(group) + call.cost["tokens"] > self.token_rates.get(group, 1e9)

    def is_full(self, call, group):
        return (
            self.count_slots(group, call) > self.slots[group]
            or self.count_starts(group) >= self.rates.get(group, 1e9)
            or self.lacks_tokens(call, group)
        )

    def is_blocked(self, call):
        tenant = call.job.groups[0]
        return (
            self.count_cents(tenant) + call.cost["cents"] > self.quotas[tenant]
            or any(self.lacks_tokens(call, group) for group in call.job.groups)
            or any(all(self.is_full(call, group) for group in entry) for entry in call.entries)
        )

    def check_nothing_is_idle(self):
        """A call that fits waits only behind one of its job, or one that lacks its rate or slot."""
        waiting = [call for call in self.list_calls() if not call.actual]
        for call in waiting:
            groups = {*call.job.groups, *[group for entry in call.entries for group in entry]}
            assert self.is_blocked(call) or any(
                (other.job is call.job and other.entries == call.entries and other.id < call.id)
                or any(self.lacks_tokens(other, group) for group in groups & {*other.job.groups})
                or any(self.is_full(other, g) for entry in other.entries for g in groups & {*entry})
                for other in waiting
                if other is not call
            ), f"{call.entries} could have been granted at {self.now}"

    def check_totals(self):
        for group in (*GROUPS, *TENANTS):
            assert not any(self.app.limits(f"group:{group}").in_use.values()), f"{group} leaked"
        for tenant in TENANTS:
            quota = self.app.get_quota(f"group:{tenant}")["cents"]
            assert (quota.used, quota.reserved) == (self.spent[tenant], 0)
