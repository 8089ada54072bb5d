"""Waiting jobs follow the queue, groups and cost that their task declares now."""

import json
import random
import subprocess
import sys

import pytest
from msgspec.structs import replace

from headrace import BudgetExceeded, Workflow
from headrace.engine import redeclaration
from headrace.tasks.submit import submit_jobs
from headrace.testing import sandbox


@pytest.fixture
def declare_version(create_app):
    """Return the task `sync` of a new version of the app, which declares `groups` and `queues`."""

    def declare_version(groups=(), queues=(), **options):
        app = create_app()
        for name, limit in dict(groups).items():
            app.group(name, concurrency_limit=limit)
        for name, limit in dict(queues).items():
            app.queue(name, concurrency_limit=limit)

        @app.task(**options)
        def sync(account: int, size: int = 3) -> None: ...

        return sync

    return declare_version


def enqueue_accounts(task, count):
    return task.enqueue_many([(account,) for account in range(count)])


def get_limits(job):
    status = job.status()
    return status.queue, status.groups, status.cost


def test_backlog_obeys_a_new_group_in_real_workers(project):
    source = """
        @app.task({})
        async def sync(account: int) -> int:
            global active_count
            active_count += 1
            await asyncio.sleep(0.005)
            peak, active_count = active_count, active_count - 1
            return peak

        active_count = 0
    """
    jobs = enqueue_accounts(project(source.format("")).sync, 50)
    project(source.format('concurrency_group="crm", concurrency_limit=1')).drain_jobs("--workers=1")

    assert [job.result(timeout=1) for job in jobs] == [1] * 50


def test_backlog_is_updated_in_batches_and_none_starts_under_the_old_limits(
    declare_version, start_supervisor, monkeypatch
):
    monkeypatch.setattr(redeclaration, "MAX_BATCH_JOBS", 5)
    jobs = enqueue_accounts(declare_version(), 40)
    new = declare_version(concurrency_group="crm", concurrency_limit=1)
    free_job = new.app.task(name="free")(lambda: None).enqueue()
    supervisor = start_supervisor(new.app)

    assert 0 < len(new.app.jobs(group="crm")) <= 6
    assert {str(job.id) for job in supervisor.claim_jobs()} == {jobs[0].id, free_job.id}
    assert "supervisors are updating its waiting jobs" in jobs[-1].why()
    assert supervisor.claim_jobs() == []
    assert len(new.app.jobs(group="crm")) == 40
    assert 'group "crm": 1 of 1 slots in use' in jobs[-1].why()


@pytest.mark.parametrize(("kind", "option"), [("groups", "concurrency_group"), ("queues", "queue")])
def test_backlog_follows_a_rename(declare_version, start_supervisor, kind, option):
    old = declare_version(**{kind: {"before": 9}, option: "before"})
    start_supervisor(old.app).stop()
    jobs = enqueue_accounts(old, 3)
    new = declare_version(**{kind: {"after": 2}, option: "after"})

    assert len(start_supervisor(new.app).claim_jobs()) == 2
    expected = ("after", ()) if option == "queue" else ("default", ("after",))
    assert [get_limits(job)[:2] for job in jobs] == [expected] * 3
    assert new.app.counts(queue=expected[0])["waiting"] == new.app.counts()["waiting"] == 1


def test_templates_and_cost_functions_are_applied_to_stored_arguments(
    declare_version, start_supervisor
):
    jobs = enqueue_accounts(declare_version(), 3)
    new = declare_version(
        {"tenant:*": 1},
        concurrency_group="tenant:{account}",
        cost_units=lambda account, size: account + size,
    )

    assert len(start_supervisor(new.app).claim_jobs()) == 3
    assert [get_limits(job) for job in jobs] == [
        ("default", (f"tenant:{account}",), {"units": account + 3}) for account in range(3)
    ]


def test_what_using_set_is_kept(declare_version, start_supervisor):
    names = {"groups": {"a": 9, "b": 9, "c": 9}, "queues": {"x": 9, "y": 9}}
    old = declare_version(**names, concurrency_group="a", cost_units=2)
    start_supervisor(old.app).stop()
    options = [{"queue": "x"}, {"concurrency_group": "c"}, {"cost_units": 7}]
    jobs = [old.using(**option).using(priority=1).enqueue(1) for option in options]
    start_supervisor(declare_version(**names, queue="y", concurrency_group="b", cost_units=1).app)

    assert [get_limits(job) for job in jobs] == [
        ("x", ("b",), {"units": 1}),
        ("y", ("c",), {"units": 1}),
        ("y", ("b",), {"units": 7}),
    ]


@pytest.mark.parametrize("old_limit,new_limit", [(1, 3), (3, 1)])
@pytest.mark.parametrize("survivor", [0, 1], ids=["rollback", "rollout"])
@pytest.mark.parametrize(("kind", "option"), [("groups", "concurrency_group"), ("queues", "queue")])
def test_overlapping_versions_obey_both_limits_until_one_stops(
    declare_version, start_supervisor, kind, option, old_limit, new_limit, survivor
):
    limits = {"old": old_limit, "new": new_limit}
    tasks = [
        declare_version(**{kind: {name: limit}, option: name}) for name, limit in limits.items()
    ]
    supervisors = [start_supervisor(task.app) for task in tasks]
    for task in tasks:
        enqueue_accounts(task, 5)

    assert sum(len(supervisor.claim_jobs()) for supervisor in supervisors * 2) == 1
    supervisors[1 - survivor].stop()
    supervisors[survivor].finish_jobs(supervisors[survivor].held)
    assert len(supervisors[survivor].claim_jobs()) == (old_limit, new_limit)[survivor]


def test_name_that_no_supervisor_has_declared_waits_for_its_code(declare_version, start_supervisor):
    old_supervisor = start_supervisor(declare_version().app)
    new = declare_version({"crm": 1}, concurrency_group="crm")
    jobs = enqueue_accounts(new, 2)

    assert old_supervisor.claim_jobs() == []
    assert jobs[0].why() == 'no supervisor declares the group "crm"'
    assert len(start_supervisor(new.app).claim_jobs()) == 1


def test_blocked_delayed_and_retried_jobs_follow_too(declare_version, start_supervisor):
    old = declare_version({"crm": 1}, concurrency_group="crm")
    old_supervisor = start_supervisor(old.app)
    old.app.pause("group:crm")
    pinned = old.using(concurrency_group="crm").enqueue(0)
    blocked, cancelled = enqueue_accounts(old, 2)
    cancelled.cancel()
    assert old_supervisor.claim_jobs() == []
    old_supervisor.stop()
    delayed = old.using(delay="1ms").enqueue(0)
    new_supervisor = start_supervisor(declare_version({"crm": 1}).app)
    cancelled.retry()

    claimed_ids = {str(job.id) for job in new_supervisor.claim_jobs() + new_supervisor.claim_jobs()}
    assert claimed_ids == {blocked.id, delayed.id, cancelled.id}
    assert pinned.why() == 'group "crm" is paused'


def test_job_of_format_1_keeps_declared_names_and_gains_groups(declare_version, start_supervisor):
    old = declare_version({"kept": 9, "gone": 9}, {"slow": 9, "gone": 9}, cost_units=4)
    jobs = []
    for options in ({"queue": "slow", "concurrency_group": ["kept", "gone"]}, {"queue": "gone"}):
        job = old.using(**options).prepare_job([1], {})
        job.spec = replace(job.spec, call_options=()).replace_code(app="", declarations=())
        [(job_id, _)] = submit_jobs(old.app, [job])
        jobs.append(old.app.job(str(job_id)))
    new = declare_version({"kept": 9, "crm": 1}, {"slow": 9}, concurrency_group="crm")

    assert len(start_supervisor(new.app).claim_jobs()) == 1
    assert [get_limits(job) for job in jobs] == [
        ("slow", ("kept", "crm"), {"units": 4}),
        ("default", ("crm",), {"units": 4}),
    ]


def test_job_whose_new_limits_cannot_be_computed_never_starts(declare_version, start_supervisor):
    job = declare_version().enqueue(0)
    new = declare_version(cost_units=lambda account: 10 // account)
    supervisor = start_supervisor(new.app)

    assert supervisor.claim_jobs() == []
    assert "waits up to" in job.why()
    assert "ZeroDivisionError" in job.why()
    supervisor.stop()
    new.app.work(once=True)
    assert (job.status().state, job.status().attempts) == ("failed", 1)
    assert "ZeroDivisionError" in job.status().error


@pytest.mark.parametrize(("new_cost", "spent"), [(1, 1), (5, 5), (6, 0)])
def test_waiting_step_pays_for_its_new_cost(create_app, new_cost, spent):
    def declare_workflow(cost):
        app = create_app()
        app.queue("steps")

        @app.task(queue="steps", cost_units=cost)
        def draft() -> str:
            return "drafted"

        @app.workflow(max_cost_units=5)
        async def write(wf: Workflow) -> str:
            try:
                return await wf.step(draft)
            except BudgetExceeded:
                return "refused"

        return write

    old = declare_workflow(2)
    run = old.dispatch()
    old.app.work(once=True, queue=["default"])
    declare_workflow(new_cost).app.work(once=True)

    assert run.result(timeout=1) == ("drafted" if spent else "refused")
    assert run.status().budget["usage"]["cost_units"] == spent


def test_suspended_run_follows_a_renamed_queue(create_app):
    def declare_workflow(queue):
        app = create_app()
        app.queue(queue)

        @app.workflow(queue=queue)
        async def review(wf: Workflow) -> str:
            await wf.wait_for("first")
            return await wf.wait_for("second")

        return review

    old, new = declare_workflow("before"), declare_workflow("after")
    run = old.dispatch()
    old.app.work(once=True)
    for name in ("first", "second"):
        run.signal(name, name)
        new.app.work(once=True)

    assert run.result(timeout=1) == "second"


def test_sandbox_applies_the_declaration_to_another_versions_job(declare_version):
    old, new = declare_version(), declare_version(concurrency_limit=1)
    with sandbox(new.app) as box:
        submit_jobs(new.app, [old.prepare_job([1], {})])
        box.drain()
        assert [(job.state, job.groups) for job in box.enqueued(new)] == [
            ("succeeded", ("task:sync",))
        ]


def test_declaration_digest_follows_a_cost_function_but_not_the_hash_seed():
    def compute_digest(price, hash_seed):
        source = f"""if True:
            from headrace import App
            PRICES = {{"small": 1, "large": {price}}}
            def get_price(model):
                return PRICES[model] if model in {{"small", "large", "other"}} else 0
            def ask(model: str): ...
            task = App().task(cost_units=lambda model: get_price(model))(ask)
            print(task.runner.declaration.digest)
        """
        environment = {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", source], env=environment)

    assert compute_digest(5, "1") == compute_digest(5, "2") != compute_digest(6, "1")


@pytest.mark.parametrize("seed", range(3))
def test_jobs_obey_every_live_version_through_random_rollouts(
    declare_version, start_supervisor, seed
):
    rng, names = random.Random(seed), ["a", "b", "c"]
    tasks = [
        declare_version(
            {name: 3, f"{name}:*": 2},
            {name: 4},
            queue=name,
            concurrency_group=[name, name + ":{account}"],
            cost_units=index + 1,
        )
        for index, name in enumerate(names)
    ]
    for task in tasks:
        start_supervisor(task.app).stop()
    supervisors, job_count = {}, 0
    for _ in range(60):
        index = rng.randrange(3)
        if rng.random() < 0.3:
            job_count += len(enqueue_accounts(tasks[index], 3))
        elif index not in supervisors:
            supervisors[index] = start_supervisor(tasks[index].app)
        elif rng.random() < 0.25:
            supervisors.pop(index).stop()
        else:
            supervisors[index].finish_jobs(supervisors[index].held)
            for job in supervisors[index].run_cycle(9).jobs:
                account = json.loads(job.args)["account"]
                assert job.spec.cost == {"units": max(supervisors) + 1}
                assert set(job.spec.partition.limit_keys) == {
                    key
                    for name in (names[live] for live in supervisors)
                    for key in (f"queue:{name}", f"group:{name}", f"group:{name}:{account}")
                }
    for supervisor in supervisors.values():
        supervisor.stop()
    tasks[0].app.work(once=True)

    counts = tasks[0].app.counts()
    assert (counts["succeeded"], counts["waiting"]) == (job_count, 0)
