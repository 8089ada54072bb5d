"""The memory rules, on a simulated machine."""

from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.domain.records import ExitReason, JobSpec, Outcome, Partition, StoredJob
from headrace.policy.resources.footprint import Footprint, JobType
from headrace.policy.resources.headroom import MIB, Headroom
from headrace.policy.resources.history import EXCLUSION_TTL, MAX_SAMPLES, OUTLIER_WINDOW, History
from headrace.policy.resources.memory import MemoryAdmission
from headrace.policy.resources.pool_size import (
    PoolBounds,
    PoolState,
    WorkerDemand,
    decide_scaling,
    select_workers_to_reclaim,
)
from headrace.policy.resources.pressure import (
    VictimCandidate,
    choose_victim,
    escalate_requirement,
    infer_requirements,
)
from headrace.policy.retries import decide_transition

NEW_WORKER_BYTES = 30 * MIB


@dataclass
class Machine:
    """Workers of one slot under a cap that leaves `free` MiB for jobs."""

    free: int
    count: int = 8
    now: float = 0

    def __post_init__(self):
        self.workers = [Footprint(NEW_WORKER_BYTES, NEW_WORKER_BYTES) for _ in range(self.count)]
        self.history = {}
        self.memory = MemoryAdmission(
            self.history, min_workers=self.count, new_worker_bytes=NEW_WORKER_BYTES
        )
        self.take_readings()

    def take_readings(self, elapsed=0):
        self.now += elapsed
        used = sum(worker.size for worker in self.workers)
        cap = Headroom("--max-memory", self.free * MIB + self.count * NEW_WORKER_BYTES, used)
        self.memory.apply_readings([cap], self.workers, 0, self.now)

    def try_start_job(self, job_type):
        """Start one job if it may, and return its worker."""
        worker = next((w for w in self.workers if not w.usage), None)
        if not self.memory.count_admissible(job_type):
            self.memory.defer_job(job_type)
        elif worker:
            self.memory.start_jobs(job_type, 1)
            worker.add_jobs(job_type, 1, slot_count=1)
            return worker
        return None

    def grow_worker(self, worker, mib):
        worker.record_size(
            NEW_WORKER_BYTES + mib * MIB, NEW_WORKER_BYTES + mib * MIB, self.memory.estimate_bytes
        )
        self.take_readings()

    def finish_job(self, worker):
        (job_type,) = worker.usage
        worker.record_size(NEW_WORKER_BYTES, NEW_WORKER_BYTES, self.memory.estimate_bytes)
        worker.remove_jobs(job_type, 1)
        self.memory.end_jobs(job_type, 1)
        self.take_readings()


def make_job_type(mib):
    return JobType(f"needs_{mib}", mib * MIB)


def test_the_same_headroom_is_not_allocated_twice():
    machine = Machine(free=500)
    assert machine.try_start_job(make_job_type(400))
    assert not machine.try_start_job(make_job_type(400))
    machine.take_readings()  # the readings show 500 free
    assert not machine.try_start_job(make_job_type(400))


def test_growth_that_shows_is_not_counted_twice():
    machine = Machine(free=900)
    machine.grow_worker(machine.try_start_job(make_job_type(400)), 380)
    assert machine.memory.count_admissible(make_job_type(400)) == 1


def test_a_new_task_starts_alone_and_does_not_block_others():
    machine = Machine(free=700)
    assert machine.try_start_job(JobType("new"))
    assert not machine.try_start_job(JobType("new"))
    assert "new" in machine.memory.defer_job(JobType("new"))
    assert machine.try_start_job(make_job_type(10))
    assert machine.try_start_job(JobType("also new"))


def test_a_new_task_that_stays_small_leaves_slow_start_within_a_second():
    machine = Machine(free=200)
    machine.try_start_job(JobType("new"))
    machine.take_readings(elapsed=0.7)
    assert machine.memory.count_admissible(JobType("new")) >= 99


def test_a_new_task_that_grows_is_estimated_from_its_running_jobs():
    machine = Machine(free=700)
    worker = machine.try_start_job(JobType("new"))
    for mib in range(30, 301, 30):
        machine.now += 0.1
        machine.grow_worker(worker, mib)
        assert machine.memory.count_admissible(JobType("new")) == 0
    machine.take_readings(elapsed=5)
    assert machine.memory.count_admissible(JobType("new")) == 1


def test_an_outlier_bigger_than_the_machine_does_not_exclude_its_task():
    machine = Machine(free=500)
    machine.history["once huge"] = History(peaks=(MIB, 9000 * MIB))
    assert machine.memory.count_admissible(JobType("once huge")) == 1


def test_a_job_too_big_for_the_machine_gets_no_reservation_and_is_explained():
    machine = Machine(free=500)
    assert not machine.try_start_job(make_job_type(600))
    reason = machine.memory.defer_job(make_job_type(600))
    assert "600MiB" in reason
    assert "500MiB" in reason
    assert machine.memory.count_admissible(make_job_type(100)) == 5


def test_small_jobs_backfill_memory_that_the_large_one_will_not_need():
    machine = Machine(free=1000)
    machine.try_start_job(make_job_type(600))
    assert not machine.try_start_job(make_job_type(700))
    assert machine.memory.count_admissible(make_job_type(100)) == 3


def test_a_reservation_expires_when_its_job_is_no_longer_requested():
    machine = Machine(free=1000)
    machine.try_start_job(make_job_type(100))
    machine.try_start_job(make_job_type(950))
    assert machine.memory.count_admissible(make_job_type(100)) == 0
    machine.take_readings(elapsed=10)
    assert machine.memory.count_admissible(make_job_type(100)) == 9


@given(
    heavy=st.integers(601, 1000),
    stream=st.lists(st.integers(100, 600), min_size=1, max_size=4),
    random=st.randoms(use_true_random=False),
)
def test_reservations_never_pass_the_cap_and_a_heavy_job_is_not_starved(heavy, stream, random):
    machine = Machine(free=1000, count=11)
    running = []

    def try_start_job(mib):
        if worker := machine.try_start_job(make_job_type(mib)):
            running.append((worker, mib))
            machine.grow_worker(worker, random.randint(0, mib * 9 // 10))
        assert sum(mib for _, mib in running) <= 1000
        return worker

    for mib in stream * 8:
        try_start_job(mib)
    # Each of the other kinds may hold the reservation once, for one round of the workers.
    for _ in range(11 * (len(stream) + 1) + 1):
        for mib in stream * 2:
            try_start_job(mib)
        if try_start_job(heavy):
            return
        machine.finish_job(running.pop(0)[0])
    pytest.fail("the heavy job never started")


def test_memory_leaked_by_an_earlier_job_is_not_charged_to_the_next():
    worker = Footprint(NEW_WORKER_BYTES, NEW_WORKER_BYTES)
    peaks = []
    for task, size in (("heavy", 330 * MIB), ("light", 331 * MIB)):
        worker.add_jobs(JobType(task), 1, slot_count=1)
        worker.record_size(size, size, lambda job_type: None)
        peaks.append(worker.remove_jobs(JobType(task), 1))
    assert peaks == [300 * MIB, MIB]


def test_a_shared_worker_charges_growth_to_the_jobs_that_history_does_not_explain():
    estimate = {JobType("light"): MIB}.get
    worker = Footprint(NEW_WORKER_BYTES, NEW_WORKER_BYTES)
    worker.add_jobs(JobType("light"), 50, slot_count=100)
    worker.add_jobs(JobType("new"), 2, slot_count=100)
    worker.record_size(NEW_WORKER_BYTES, NEW_WORKER_BYTES + 450 * MIB, estimate)
    assert (worker.remove_jobs(JobType("light"), 50), worker.remove_jobs(JobType("new"), 2)) == (
        MIB,
        200 * MIB,
    )


def test_a_worker_that_is_never_idle_keeps_measuring_its_jobs():
    job_type, worker = JobType("steady"), Footprint(NEW_WORKER_BYTES, NEW_WORKER_BYTES)
    worker.add_jobs(job_type, 9, slot_count=100)
    for _ in range(200):
        worker.add_jobs(job_type, 1, slot_count=100)
        worker.record_size(
            NEW_WORKER_BYTES + 90 * MIB, NEW_WORKER_BYTES + 100 * MIB, lambda job_type: None
        )
        assert worker.remove_jobs(job_type, 1) == 10 * MIB


def test_one_outlier_expires_early_but_a_repeated_one_is_not():
    light = History(peaks=(1,) * OUTLIER_WINDOW)
    heavy = History(peaks=(900,))
    assert light.append_samples(heavy).high_peak == 900
    assert heavy.append_samples(light).high_peak == 1
    assert heavy.append_samples(light).append_samples(heavy).append_samples(light).high_peak == 900
    assert (
        heavy.append_samples(heavy).append_samples(History(peaks=(1,) * MAX_SAMPLES)).high_peak == 1
    )


def test_time_is_estimated_from_slow_runs_not_the_mean():
    history = History(wall=(1, 1, 1, 1, 30) * 6)
    assert not history.finishes_within(20)
    assert history.finishes_within(40)


def test_the_worker_that_outgrows_its_reservation_is_interrupted():
    within_reservation = VictimCandidate(
        "within_reservation", 900 * MIB, 200 * MIB, 1000 * MIB, repeatable=True
    )
    not_growing = VictimCandidate("not_growing", 900 * MIB, 0, 0, repeatable=True)
    over_reservation = VictimCandidate(
        "over_reservation", 100 * MIB, 50 * MIB, 10 * MIB, repeatable=True
    )
    assert choose_victim([within_reservation, not_growing, over_reservation]) == "over_reservation"
    assert choose_victim([not_growing]) is None


@given(observed=st.integers(16, 4000), max_job_bytes=st.integers(50, 4000))
def test_a_job_is_excluded_only_after_it_had_the_machine_to_itself(observed, max_job_bytes):
    need = escalate_requirement(observed * MIB, max_job_bytes * MIB)
    assert need >= (observed - 1) * MIB
    assert (need > max_job_bytes * MIB) == (observed > max_job_bytes * 0.9)


@pytest.mark.parametrize(
    ("size", "idle", "demand", "available", "change"),
    [
        (0, [], 0, 0, 2),
        (2, [], 9, 1000, 4),
        (2, [], 1, 1000, 1),
        (2, [], 9, 250, 2),
        (2, [], 9, 99, 0),
        (6, [], 9, 1000, 0),
        (6, [], 0, 1000, 0),
        (6, [31, 29], 0, 1000, -1),
        (3, [99, 99, 99], 0, 1000, -1),
    ],
)
def test_a_pool_follows_the_waiting_work_within_its_bounds(size, idle, demand, available, change):
    pool = PoolState(size, idle, available_bytes=available, new_worker_bytes=100)
    assert decide_scaling(PoolBounds(2, 6, 30), pool, WorkerDemand(demand)).change == change


@pytest.mark.parametrize(
    ("size", "starting_count", "demand", "reason"),
    [
        (3, 1, WorkerDemand(1), "growing, because jobs wait for a worker"),
        (6, 0, WorkerDemand(1), "at the maximum, and jobs wait for a worker"),
        (3, 0, WorkerDemand(0, blocked_on_memory=True), "jobs wait for memory, not for a worker"),
        (3, 0, WorkerDemand(0, blocked_on_workers=True), "its jobs are so brief"),
        (2, 0, WorkerDemand(0), "at the minimum"),
        (3, 0, WorkerDemand(0), "all are busy"),
    ],
)
def test_a_pool_that_keeps_its_size_gives_the_reason(size, starting_count, demand, reason):
    pool = PoolState(size, [], 1000, 100, starting_count)
    decision = decide_scaling(PoolBounds(2, 6, 30), pool, demand)
    assert decision.change == 0
    assert decision.reason.startswith(reason)


def test_a_task_that_is_excluded_is_tried_again_later():
    machine = Machine(free=500)
    history = History(peaks=(900 * MIB,) * 2, completed_peaks=(900 * MIB,) * 2, updated_at=0)
    for now, allowed in [(1, 0), (EXCLUSION_TTL + 1, 1)]:
        machine.history["big"] = history.expire_exclusions(now)
        assert machine.memory.count_admissible(JobType("big")) == allowed


@pytest.mark.parametrize(
    ("jobs", "slot_count", "excluded"), [(1, 1, [True]), (2, 9, [False]), (2, 1, [True])]
)
def test_only_a_job_that_ran_alone_can_be_excluded(jobs, slot_count, excluded):
    worker = Footprint(NEW_WORKER_BYTES, NEW_WORKER_BYTES)
    worker.add_jobs(JobType("new"), jobs, slot_count)
    worker.record_size(2000 * MIB, 2000 * MIB, lambda job_type: None)
    needs = infer_requirements(worker, lambda job_type: None, max_job_bytes=500 * MIB)
    assert [need > 500 * MIB for need in needs.values()] == excluded


def test_a_job_that_is_stopped_for_memory_twice_gets_a_worker_to_itself():
    job = StoredJob(1, JobSpec(Partition("page"), {}), "", 0, 0, 0, 0, None, None, None, 0.0, None)
    for need, is_isolated in [(20 * MIB, False), (10 * MIB, True)]:
        decide_transition(job, Outcome(1, ExitReason.INTERRUPTED, memory=need), None, 0)
        assert (job.spec.partition.memory, job.spec.partition.isolated, job.attempts) == (
            20 * MIB,
            is_isolated,
            0,
        )


@pytest.mark.parametrize(
    ("surplus", "shortfall", "retired"),
    [(0, 0, ""), (0, 70, "a"), (0, 71, ""), (1, 100, "a"), (9, 130, "ab"), (9, 131, "")],
)
def test_idle_workers_are_retired_only_where_that_admits_a_job(surplus, shortfall, retired):
    assert (
        "".join(select_workers_to_reclaim({"a": 100, "b": 30, "c": 30}, 30, surplus, shortfall))
        == retired
    )


def test_reservation_of_a_job_that_keeps_being_killed_for_memory_keeps_growing():
    job = StoredJob(1, JobSpec(Partition("page"), {}), "", 0, 0, 0, 0, None, None, None, 0.0, None)
    reservations = []
    for _ in range(4):
        decide_transition(job, Outcome(1, ExitReason.INTERRUPTED, memory=640 * MIB), None, 0)
        reservations.append(job.spec.partition.memory // MIB)
    assert reservations == [640, 640, 800, 1000]
