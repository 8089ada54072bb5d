"""Work goes to code that can run it, and apps that share a database leave each other alone."""

import logging
import subprocess
import sys

import pytest

from headrace import App, InvalidValue
from headrace.domain.failure import Failure, mark_incompatible
from headrace.domain.records import ExitReason, Outcome
from headrace.policy.admission import routing
from headrace.tasks.submit import submit_jobs
from support import wait_until

OLD_SOURCE = """
    @app.task(max_attempts=1)
    def greet(name: str) -> str:
        return name
"""
NEW_SOURCE = """
    @app.task(max_attempts=1)
    def greet(name: str, language: str = "en") -> str:
        return f"{name} {language}"
"""


def declare_cleanup(app, **options):
    @app.task(**options)
    def cleanup() -> str:
        return app.name

    return cleanup


def reject_jobs(supervisor):
    failure = Failure.from_exception(mark_incompatible(InvalidValue("It needs other code.")))
    for job in supervisor.held.values():
        supervisor.attempts.append((job, Outcome(job.id, ExitReason.RAISED, failure=failure)))
    supervisor.held = {}


@pytest.mark.parametrize("is_rollback", [False, True], ids=["rollout", "rollback"])
def test_job_waits_without_an_attempt_for_code_that_accepts_its_arguments(project, is_rollback):
    old, new = (
        project(OLD_SOURCE),
        project(NEW_SOURCE.replace(' = "en"', ' = "en"' * (not is_rollback))),
    )
    running, producer = (new, old) if is_rollback else (old, new)
    job = producer.greet.enqueue("Ada") if is_rollback else producer.greet.enqueue("Ada", "de")
    running.start_supervisor("--workers=1")
    wait_until(lambda: "waits up to" in job.why())

    assert '"language"' in job.why()
    assert (job.status().attempts, job.status().errors) == (0, [])
    other_job = (
        running.greet.enqueue("Bob") if not is_rollback else running.greet.enqueue("Bob", "")
    )
    assert other_job.result(timeout=20).startswith("Bob")
    producer.start_supervisor("--workers=1")
    assert job.result(timeout=20) == ("Ada" if is_rollback else "Ada de")
    assert job.status().attempts == 1


def test_once_fails_a_job_that_no_live_code_accepts(project):
    job = project(NEW_SOURCE).greet.enqueue("Ada", "de")
    project(OLD_SOURCE).drain_jobs()

    assert job.status().state == "failed"
    assert 'has no parameter "language"' in job.status().error


def test_rejected_job_fails_after_its_wait_and_a_retry_waits_again(
    create_app, start_supervisor, monkeypatch
):
    job = (task := declare_cleanup(create_app())).enqueue()
    supervisor = start_supervisor(task.app)
    monkeypatch.setattr(routing, "MAX_CODE_WAIT", 0)
    assert supervisor.claim_jobs()
    reject_jobs(supervisor)
    assert supervisor.claim_jobs() == []
    assert (job.status().state, job.status().attempts) == ("failed", 1)

    monkeypatch.undo()
    job.retry()
    assert supervisor.claim_jobs()
    reject_jobs(supervisor)
    assert supervisor.claim_jobs() == []
    assert job.why().endswith("for a deploy, and then fails: It needs other code.")


def test_rejected_job_is_claimed_again_after_an_hour(start_supervisor, sqlite_url):
    task = declare_cleanup(app := App(sqlite_url))
    app.client.database.clock = lambda: now
    now = 1_800_000_000.0
    job, supervisor = task.enqueue(), start_supervisor(app)
    supervisor.claim_jobs()
    reject_jobs(supervisor)
    supervisor.claim_jobs()
    now += 3_599
    assert supervisor.claim_jobs() == []
    now += 1
    assert supervisor.claim_jobs()
    reject_jobs(supervisor)
    supervisor.claim_jobs()
    assert job.status().state == "failed"
    app.close()


def test_job_prefers_a_supervisor_with_its_capabilities_only_while_one_is_live(
    create_app, start_supervisor
):
    plain, capable = declare_cleanup(create_app()), declare_cleanup(create_app())
    capable.runner.list_capabilities = lambda: ["patch:a"]
    job = plain.prepare_job([], {})
    job.spec = job.spec.replace_code(preferences=("patch:a",))
    submit_jobs(plain.app, [job, job])
    plain_supervisor, capable_supervisor = (
        start_supervisor(plain.app),
        start_supervisor(capable.app),
    )

    assert plain_supervisor.claim_jobs() == []
    assert len(capable_supervisor.claim_jobs(1)) == 1
    capable_supervisor.stop()
    assert len(plain_supervisor.claim_jobs()) == 1


def test_apps_with_one_task_name_claim_only_their_own_jobs(create_app, start_supervisor):
    tasks = [declare_cleanup(create_app("shop")), declare_cleanup(create_app("blog"), cost_units=2)]
    supervisors = [start_supervisor(task.app) for task in tasks]
    jobs = [task.enqueue_many([()] * 5) for task in tasks]

    for supervisor, expected in zip(supervisors, jobs, strict=True):
        assert [str(job.id) for job in supervisor.claim_jobs()] == [job.id for job in expected]


def test_job_of_a_name_that_no_supervisor_has_registered_runs_on_any_app(create_app):
    job = declare_cleanup(create_app("script")).enqueue()
    declare_cleanup(create_app("shop")).app.work(once=True)

    assert job.result(timeout=1) == "shop"


def test_work_of_a_renamed_app_is_named_with_the_remedy(create_app, start_supervisor, caplog):
    old, new = declare_cleanup(create_app("shop")), declare_cleanup(create_app("store"))
    old_supervisor, job = start_supervisor(old.app), old.enqueue()
    assert [problem.cause for problem in new.app.check_compatibility()] == ["renamed app"]
    old_supervisor.stop()
    with caplog.at_level(logging.WARNING, "headrace"):
        new.app.work(once=True)
    start_supervisor(new.app)

    [problem] = new.app.check_compatibility()
    for text in (job.why(), caplog.text, problem.reason):
        assert 'run a supervisor with App(name="shop")' in text
    assert job.status().state == "waiting"


def test_each_app_keeps_its_finished_jobs_for_its_own_time(create_app):
    shop = declare_cleanup(create_app("shop"))
    blog = declare_cleanup(create_app("blog", keep_finished=0))
    jobs = [shop.enqueue()]
    shop.app.work(once=True)
    blog.enqueue()
    blog.app.work(once=True)
    blog.app.work(once=True)

    assert [status.id for status in shop.app.jobs()] == [job.id for job in jobs]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["shop/tasks.py"], "tasks"),
        (["-m", "shop.tasks"], "shop"),
        (["-c", "import shop.tasks"], "shop"),
    ],
)
def test_default_name_is_the_top_level_package_or_the_scripts_stem(tmp_path, command, expected):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "tasks.py").write_text("from headrace import App\nprint(App().name)")

    output = subprocess.check_output([sys.executable, *command], cwd=tmp_path, text=True)
    assert output.strip() == expected


def test_invalid_name_is_refused():
    with pytest.raises(InvalidValue, match="The name of an app"):
        App(name="")


def test_check_lists_removed_tasks_changed_signatures_and_undeclared_names(create_app):
    old, new = create_app(), create_app()
    old.group("crm", concurrency_limit=1)
    old.task(name="removed")(lambda: None).enqueue_many([()] * 2)
    old.task(name="changed")(lambda user: None).enqueue(1)
    unchanged = old.task(name="unchanged")(lambda: None)
    unchanged.enqueue()
    unchanged.using(concurrency_group="crm").enqueue()
    new.task(name="changed")(lambda account: None)
    new.task(name="unchanged", cost_units=2)(lambda: None)

    assert old.check_compatibility() == []
    assert [(p.task, p.cause, p.count) for p in new.check_compatibility()] == [
        ("removed", "removed", 2),
        ("changed", "arguments", 1),
        ("unchanged", "undeclared", 1),
    ]


def test_rejected_job_moves_to_the_queue_of_the_code_that_accepts_it(project):
    job = project(NEW_SOURCE).greet.enqueue("Ada", "de")
    project(OLD_SOURCE).start_supervisor("--workers=1")
    wait_until(lambda: "waits up to" in job.why())
    renamed_source = NEW_SOURCE.replace(
        "@app.task(", 'app.queue("new")\n    @app.task(queue="new", '
    )
    project(renamed_source).start_supervisor("--workers=1")
    assert job.result(timeout=20) == "Ada de"


def test_check_lists_the_tenants_whose_plan_the_new_code_lacks(create_app, start_supervisor):
    old, new, other = create_app(), create_app(), create_app("billing")
    for app in (old, new):
        app.group("tenant:*", concurrency_limit=1)
        app.define_plan("free", concurrency_limit=2)
    old.define_plan("pro", concurrency_limit=20)
    old.define_plan("unassigned", concurrency_limit=5)
    other.define_plan("partner", concurrency_limit=50)
    start_supervisor(old)
    start_supervisor(other)
    for tenant, plan in {"a": "pro", "b": "free", "c": "pro", "d": "partner"}.items():
        old.set_plan(f"group:tenant:{tenant}", plan)
    old.set_limit("group:tenant:e", weight=2)

    assert old.check_compatibility() == []
    [problem] = new.check_compatibility()
    assert (problem.kind, problem.task, problem.cause) == ("plan", "pro", "removed")
    assert (problem.count, problem.ids) == (2, ["group:tenant:a", "group:tenant:c"])
    for key in problem.ids:
        old.set_plan(key, "free")
    assert new.check_compatibility() == []


def test_check_lists_the_messages_whose_consumer_the_new_code_lacks(create_app, start_supervisor):
    old, new, other = create_app(), create_app(), create_app("billing")
    consumed = {old: ["removed", "empty", "kept", "moved"], new: ["kept"], other: ["moved"]}
    for app, names in consumed.items():
        for name in names:
            app.consumer(name)(lambda batch: None)
    old.queue("pulled")
    start_supervisor(old)
    start_supervisor(other)
    names = ("removed", "kept", "moved", "pulled")
    ids = {name: old.queue(name).send_batch(range(12)) for name in names}

    assert old.check_compatibility() == []
    [problem] = new.check_compatibility()
    assert (problem.kind, problem.task, problem.cause) == ("message", "removed", "removed")
    assert (problem.count, problem.ids) == (12, ids["removed"][:10])
