"""Event orders that real supervisors reach only by chance, run one admission cycle at a time."""

from itertools import groupby

import pytest

from headrace import JobFailed
from headrace.domain.records import ExitReason
from headrace.engine import job_operations, placement
from headrace.engine.lock import run_locked
from headrace.policy.limits.manifest import AppManifest
from support.fake_supervisor import FakeSupervisor


@pytest.fixture
def create_supervisor(app):
    def create_supervisor(*tasks):
        manifest = app.registry.build_manifest()
        served = [f"job:{task}" for task in tasks] or manifest.runnable_keys
        return FakeSupervisor(
            app.client, AppManifest(manifest.limits, manifest.queues, served, 1e9)
        )

    return create_supervisor


def claim_until_idle(supervisor, free_slots):
    """Run cycles until `supervisor` is idle, and return the task names of the claimed jobs."""
    tasks = []
    for _ in range(10):
        reply = supervisor.run_cycle(free_slots - len(tasks))
        tasks += [job.spec.partition.task for job in reply.jobs]
        if reply.wait_seconds > 0:
            return tasks
    raise AssertionError("the supervisor would spin")


@pytest.fixture
def slot_tasks(app):
    """Two tasks that share a concurrency limit of 1, and one with no limit."""
    app.group("slot", concurrency_limit=1)

    def call(): ...

    names = {"here": ["slot"], "there": ["slot"], "free": []}
    return [app.task(name=name, concurrency_group=groups)(call) for name, groups in names.items()]


@pytest.mark.parametrize("claimed_recently", [True, False])
def test_slot_is_reserved_for_a_full_supervisor_only_if_it_claimed_recently(
    clock, slot_tasks, create_supervisor, monkeypatch, claimed_recently
):
    local_task, remote_task, unlimited_task = slot_tasks
    monkeypatch.setattr(placement, "TURNOVER", 3600 if claimed_recently else -1)
    local, remote = create_supervisor("here"), create_supervisor("there", "free")
    local_task.enqueue()
    assert claim_until_idle(local, 5) == ["here"]
    remote_task.enqueue()
    assert claim_until_idle(remote, 1) == []
    local_task.enqueue_many([()] * 5)
    unlimited_task.enqueue_many([()] * 5)
    assert claim_until_idle(remote, 1) == ["free"]
    local.finish_jobs(local.held)
    assert claim_until_idle(local, 5) == []
    assert claim_until_idle(remote, 0) == []
    clock.now += 0.6
    if claimed_recently:
        assert claim_until_idle(local, 5) == []
        remote.finish_jobs(remote.held)
        assert "there" in claim_until_idle(remote, 2)
    else:
        assert claim_until_idle(local, 5) == ["here"]


@pytest.mark.parametrize("group", ["shared", "tenant:a"])
def test_no_capacity_is_reserved_for_a_task_that_a_deploy_removed(
    app, clock, create_supervisor, group
):
    app.group("shared", cost_budget=10)
    app.group("tenant:*", cost_budget=10)

    @app.task(concurrency_group=group)
    def light(): ...

    @app.task(concurrency_group=group, cost_units=10)
    def retired(): ...

    old, new = create_supervisor(), create_supervisor("light")
    light.enqueue()
    assert claim_until_idle(new, 5) == ["light"]
    heavy = retired.enqueue()
    assert claim_until_idle(old, 5) == []
    light.enqueue_many([()] * 3)
    assert claim_until_idle(new, 5) == []
    clock.now += 0.6
    assert claim_until_idle(new, 5) == []
    old.run_cycle(0, deregister=True)
    assert claim_until_idle(new, 5) == ["light"] * 3
    assert 'knows the task "retired"' in heavy.why()


@pytest.mark.parametrize("deadline_suspended", [True, False])
@pytest.mark.parametrize("lost", [True, False])
def test_job_requeued_after_its_deadline_does_not_start_again(
    clock, slot_tasks, create_supervisor, lost, deadline_suspended
):
    first, second = create_supervisor(), create_supervisor()
    job = slot_tasks[0].using(deadline="1s").enqueue()
    assert claim_until_idle(first, 1) == ["here"]
    clock.now += 1
    if deadline_suspended:
        claim_until_idle(first, 0)
    if lost:
        first.expire_lease()
    else:
        first.finish_jobs(first.held, ExitReason.INTERRUPTED)
    assert claim_until_idle(second if lost else first, 1) == []
    with pytest.raises(JobFailed, match="DeadlineExceeded"):
        job.result(timeout=0)


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_bulk_action_skips_jobs_whose_state_changed_after_selection(
    app, slot_tasks, create_supervisor, monkeypatch, action
):
    supervisor = create_supervisor()
    done, running, _ = slot_tasks[2].enqueue_many([()] * 3)

    def run_locked_after_claim(*args):
        claim_until_idle(supervisor, 2)
        supervisor.finish_jobs([int(done.id)])
        claim_until_idle(supervisor, 0)
        return run_locked(*args)

    monkeypatch.setattr(job_operations, "run_locked", run_locked_after_claim)
    assert getattr(app, action)(state="waiting") == 1
    assert (done.status().state, running.status().state) == ("succeeded", "running")
    assert supervisor.run_cycle(0).stopping_ids == []


def test_quantum_exceeds_one_only_for_many_short_jobs(app, create_supervisor):
    app.group("tenant:*", concurrency_limit=1000)

    @app.task(concurrency_group="tenant:{tenant}")
    def serve(tenant: str): ...

    def measure_quantum(ended, wall):
        supervisor.finish_jobs(list(supervisor.held)[:ended], wall=wall)
        tenants = [job.spec.partition.groups for job in supervisor.run_cycle(64).jobs]
        assert len(tenants) == 64
        assert 24 <= tenants.count(("tenant:a",)) <= 40
        return max(len(list(run)) for _, run in groupby(tenants))

    serve.enqueue_many([("a",)] * 600 + [("b",)] * 600)
    supervisor = create_supervisor()
    claim_until_idle(supervisor, 800)
    assert measure_quantum(ended=30, wall=0.001) <= 2
    assert measure_quantum(ended=300, wall=0.1) <= 2
    assert 8 <= measure_quantum(ended=300, wall=0.001) <= 16
    assert measure_quantum(ended=0, wall=0) <= 2


def test_largest_costs_do_not_overflow_virtual_time(app, create_supervisor):
    @app.task(cost_units=2**53)
    def weigh(): ...

    weigh.enqueue_many([()] * 1500)
    assert len(claim_until_idle(create_supervisor(), 1400)) == 1400
