"""Admission under random loads.

`PureDriver` gives every partition to the planner. `DatabaseDriver` runs real cycles, which do not
load blocked partitions, so it also shows that no wake-up is lost.
"""

from collections import defaultdict, deque
from itertools import count

import pytest

from headrace import App
from headrace.domain.limit_key import select_names
from headrace.domain.records import ExitReason, JobSpec, NewJob
from headrace.engine import enqueue, job_operations
from headrace.engine import limit_operations as limits
from headrace.engine.lock import run_locked
from headrace.engine.repositories.limits import LimitRepository
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.policy.admission.planner import Planner
from headrace.policy.admission.rechecks import RECHECK_INTERVAL
from headrace.policy.admission.wait_lists import (
    INITIAL_OFFSET,
    Candidate,
    HeadJob,
    WaitList,
    get_ready_key,
)
from headrace.policy.limits.rules import LimitRules
from headrace.policy.limits.state import Limit, LimitRecord
from headrace.serialization.rows import compute_partition_id
from support.fake_supervisor import FakeAllocator, FakeSupervisor
from support.reference_limits import find_short_period
from support.reference_model import MAX_WAIT_STEPS, ReferenceModel
from support.reference_permits import PermitModel


class PureDriver:
    def __init__(self, model):
        self.model, self.ids, self.rotation = model, count(1), []
        [self.machine] = model.machines
        self.records = defaultdict(LimitRecord)
        self.base_times, self.positions = defaultdict(dict), {}
        self.tenant_offsets = defaultdict(dict)

    def add_job(self, partition, cost):
        key = get_ready_key(partition)
        virtual_time = self.base_times[key].setdefault(partition.priority, 0) + INITIAL_OFFSET
        self.positions.setdefault(partition, (key, virtual_time))
        return next(self.ids)

    def admit_jobs(self, ended, retried):
        started, queues = (
            [],
            {partition: deque(jobs) for partition, jobs in self.model.waiting.items()},
        )
        for _ in range(50):
            if not self.run_planner(queues, started).released_limits:
                self.machine.held |= {job.id for job in started}
                return [
                    (job.partition, job.id, select_names(job.held_keys, "group")) for job in started
                ]
        raise AssertionError("the supervisor would spin")

    def run_planner(self, queues, started):
        model, limits = self.model, {}
        running = model.running + started
        for name in {name for partition in model.partitions for name in partition.limit_keys}:
            costs = [job.cost for job in running if name in job.held_keys]
            usage = {"jobs": len(costs), "units": sum(costs)}
            limits[name] = LimitRules([self.machine.manifest]).build_limit(
                name, self.records, usage, {}
            )
        plan = Planner(
            FakeAllocator(self.machine.slot_count - len(running)), self.rotation, model.now
        )
        candidates = []
        for partition, (key, virtual_time) in self.positions.items():
            plan.wait_lists[key] = WaitList(
                key,
                self.base_times[key],
                None,
                self.tenant_offsets[key],
                loaded=True,
                has_more=False,
            )
            offset = max(virtual_time - self.base_times[key][partition.priority], 0)
            candidate = Candidate(
                compute_partition_id(partition),
                partition,
                0,
                virtual_time,
                offset,
                key,
                key,
                has_more=False,
            )
            candidate.limits = sorted(
                (limits[name] for name in partition.limit_keys), key=Limit.get_sort_key
            )
            candidate.head_jobs.extend(
                HeadJob(job.id, 1, {"units": job.cost}) for job in queues[partition]
            )
            candidates.append(candidate)
        plan.add_candidates(candidates, plan.wait_lists.values())
        assert plan.admit_jobs() is None
        for key, wait_list in plan.wait_lists.items():
            wait_list.base_times = self.base_times[key]
        plan.scheduler.advance_virtual_times(plan.wait_lists, candidates)
        self.tenant_offsets = defaultdict(
            dict, {key: wait_list.tenant_offsets for key, wait_list in plan.wait_lists.items()}
        )
        self.positions = {
            candidate.partition: (candidate.wait_list_key, candidate.virtual_time)
            for candidate in candidates
            if not candidate.is_empty
        }
        for admission in plan.admissions:
            for _ in admission.ids:
                started.append(job := queues[admission.candidate.partition].popleft())
                job.held_keys = admission.partition.limit_keys
                for name in job.held_keys:
                    limits[name].record_usage(admission.cost | {"jobs": 1}, model.now)
        return plan

    def get_reservations(self):
        return self.model.get_reserved_jobs(self.records)


class DatabaseDriver:
    def __init__(self, model, client):
        self.model, self.client = model, client
        client.database.clock = lambda: model.now
        self.supervisors = [
            (machine, FakeSupervisor(client, machine.manifest)) for machine in model.machines
        ]

    def add_job(self, partition, cost):
        return self.client.run_write(
            enqueue.insert_jobs, [NewJob(JobSpec(partition, {"units": cost}), "{}")]
        )[0]

    def cancel(self, id):
        run_locked(self.client, job_operations.cancel_jobs, [id])

    def pause(self, name, paused):
        run_locked(self.client, limits.set_paused, name, paused)

    def override(self, name, settings):
        run_locked(self.client, limits.set_overrides, name, settings)

    def admit_jobs(self, ended, retried):
        """Run cycles until no supervisor has more to do, and return the started jobs."""
        started = []
        for _, supervisor in self.supervisors:
            supervisor.finish_jobs([job.id for job in ended if job not in retried])
            supervisor.finish_jobs([job.id for job in retried], ExitReason.INTERRUPTED)
            if retried:
                supervisor.run_cycle(0, expected_claim_count=0)
        for _ in range(50):
            busy = False
            for machine, supervisor in self.model.rng.sample(
                self.supervisors, len(self.supervisors)
            ):
                reply = supervisor.run_cycle(
                    machine.slot_count - len(supervisor.held), expected_claim_count=2
                )
                machine.held = set(supervisor.held)
                started += [(job.spec.partition, job.id, job.groups) for job in reply.jobs]
                busy |= (
                    reply.wait_seconds <= 0
                    or bool(reply.rate_limited_ids)
                    or supervisor.notified_others
                )
            if not busy:
                return started
        raise AssertionError("the supervisors would spin")

    def get_reservations(self):
        def load_records(tx):
            repository = LimitRepository(SupervisorRegistry(tx))
            repository.load_records(
                name for partition in self.model.partitions for name in partition.limit_keys
            )
            return repository.records

        # If a reservation's job has just started, the next recheck makes a new reservation.
        sql = "SELECT name FROM headrace_wait_lists WHERE reason = 'full' AND recheck_at <= :soon"
        soon = self.client.run_read(lambda tx: tx.fetch_rows(sql, soon=tx.now + RECHECK_INTERVAL))
        return {name: [] for (name,) in soon} | self.model.get_reserved_jobs(
            self.client.run_read(load_records)
        )


@pytest.mark.parametrize("seeds", [range(10, 20), range(30, 40)], ids=str)
def test_planner_exceeds_no_limit_leaves_no_capacity_idle_and_starves_no_job(seeds):
    for seed in seeds:
        model = ReferenceModel(seed)
        assert model.run_simulation(PureDriver(model), MAX_WAIT_STEPS + 50) < MAX_WAIT_STEPS, (
            f"starved, seed {seed}"
        )


@pytest.mark.parametrize(
    ("seed", "fleet", "has_operator"),
    [(100, 0, 0), (101, 0, 1), (102, 0, 1), (7, 1, 0), (14, 1, 0), (117, 1, 0), (105, 1, 1)],
)
def test_blocked_partitions_in_the_database_lose_no_wakeup(seed, fleet, has_operator, sqlite_url):
    model, app = ReferenceModel(seed, fleet, has_operator), App(sqlite_url)
    assert (
        model.run_simulation(DatabaseDriver(model, app.client), MAX_WAIT_STEPS + 50)
        < MAX_WAIT_STEPS
    )
    app.close()


def test_planner_keeps_its_properties_with_any_of():
    for seed in range(200, 210):
        model = ReferenceModel(seed, has_any_of=True)
        longest_wait = model.run_simulation(PureDriver(model), MAX_WAIT_STEPS + 50)
        assert longest_wait < MAX_WAIT_STEPS, f"starved, seed {seed}"


@pytest.mark.parametrize(("seed", "fleet", "has_operator"), [(300, 0, 0), (322, 0, 1), (302, 1, 1)])
def test_a_release_of_any_member_wakes_an_any_of(seed, fleet, has_operator, sqlite_url):
    model, app = ReferenceModel(seed, fleet, has_operator, has_any_of=True), App(sqlite_url)
    longest_wait = model.run_simulation(DatabaseDriver(model, app.client), MAX_WAIT_STEPS + 50)
    app.close()
    assert longest_wait < MAX_WAIT_STEPS


@pytest.mark.parametrize(
    ("seed", "fleet", "has_operator", "has_any_of"),
    [(400, 0, 0, 0), (401, 0, 1, 0), (404, 1, 1, 0), (405, 1, 1, 1)],
)
def test_admission_keeps_its_properties_under_quotas(
    seed, fleet, has_operator, has_any_of, sqlite_url, monkeypatch
):
    monkeypatch.setattr("headrace.policy.limits.quota.find_period", find_short_period)
    model = ReferenceModel(seed, fleet, has_operator, has_any_of=has_any_of, has_quotas=True)
    app = App(sqlite_url)
    longest_wait = model.run_simulation(DatabaseDriver(model, app.client), MAX_WAIT_STEPS + 50)
    app.close()
    assert longest_wait < MAX_WAIT_STEPS


@pytest.mark.parametrize("seed", range(6))
def test_permits_exceed_no_limit_leave_no_capacity_idle_and_leak_nothing(seed, sqlite_url):
    model = PermitModel(seed, App(sqlite_url))
    model.run_simulation(40)
    model.app.close()
    assert len(model.granted) > 30
