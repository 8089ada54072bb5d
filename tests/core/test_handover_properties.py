"""Random cycles with successors, on two supervisors whose outcomes are recorded late."""

import random

import pytest

from headrace.domain.records import ExitReason
from headrace.engine.repositories.supervisors import SupervisorRegistry
from support.fake_supervisor import FakeAllocator, FakeSupervisor

BUDGET = 6


def list_successor_ids(app):
    def load_ids(tx):
        claims = SupervisorRegistry(tx).get_running_jobs()
        return {job_id for job_id, (_, claim) in claims.items() if claim.is_successor}

    return app.client.run_read(load_ids)


def finish_job(supervisor, job, successors):
    """End `job` as a pool does: start the first of `successors` that matches, or return them."""
    supervisor.finish_jobs([job.id])
    queue = [other for other in successors if other.spec.partition == job.spec.partition]
    if queue and queue[0].spec.cost == job.spec.cost:
        supervisor.attempts[-1][1].successor_id = queue[0].id
        successors.remove(queue[0])
        return [queue[0]]
    supervisor.finish_jobs([other.id for other in queue], ExitReason.UNSTARTED)
    successors[:] = [other for other in successors if other not in queue]
    return []


@pytest.mark.parametrize("seed", range(3))
def test_successors_exceed_no_limit_and_every_job_starts_once(app, monkeypatch, seed):
    monkeypatch.setattr(FakeAllocator, "accepts_successors", lambda self, partition: True)
    rng = random.Random(seed)
    app.group("api", cost_budget=BUDGET)

    @app.task(concurrency_group="api", cost_units=lambda cost: cost)
    def call(cost): ...

    def enqueue_calls(count, priority):
        calls = [{"cost": rng.choice([1, 1, 1, 1, 2])} for _ in range(count)]
        return {int(job.id) for job in call.using(priority=priority).enqueue_many(calls)}

    manifest = app.registry.build_manifest((), False)
    machines = [(FakeSupervisor(app.client, manifest), [], []) for _ in range(2)]
    waiting_ids, budget, handover_count = enqueue_calls(80, 0), BUDGET, 0

    def sum_running_cost():
        return sum(job.spec.cost["units"] for _, running, _ in machines for job in running)

    for step in range(2_000):
        supervisor, running, successors = rng.choice(machines)
        if step in (40, 80):
            budget = BUDGET // 2 if step == 40 else BUDGET
            app.set_limit("group:api", cost_budget=budget)
            waiting_ids |= enqueue_calls(2, 1)
        if running and rng.random() < 0.6:
            started = finish_job(supervisor, running.pop(rng.randrange(len(running))), successors)
            running += started
            handover_count += len(started)
        else:
            jobs, successor_ids = supervisor.run_cycle(4).jobs, list_successor_ids(app)
            started = [job for job in jobs if job.id not in successor_ids]
            running += started
            successors += [job for job in jobs if job.id in successor_ids]
            assert not jobs or sum_running_cost() <= budget
        assert sum_running_cost() <= BUDGET
        for job in started:
            waiting_ids.remove(job.id)
        if not waiting_ids:
            break
    assert not waiting_ids
    assert handover_count > 5
