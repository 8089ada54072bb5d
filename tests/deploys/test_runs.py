"""Runs under overlapping versions of an app, and `headrace check`."""

import json
import signal

import pytest

from headrace import App, DatabaseError
from support import wait_until

TEMPLATE = """
    PATCH_NAME = "plan-first"

    @app.task
    def occupy_worker():
        latch("occupied").open()
        latch("release").wait()

    @app.task
    async def plan(topic: str) -> str:
        return topic + " planned"

    @app.workflow
    async def review(wf, topic: str{parameter}) -> str:
        print("A body may print.")
        {change}
        await wf.wait_for("reviewed")
        await wf.wait_for("approved")
        return topic
"""
STEP = "topic = await wf.step(plan, topic)"
OLD = TEMPLATE.format(change="", parameter="")
PATCHED = TEMPLATE.format(change=f"if wf.patched(PATCH_NAME): {STEP}", parameter="")
UNPATCHED = TEMPLATE.format(change=STEP, parameter="")
NEW_PARAMETER = TEMPLATE.format(change="", parameter=', language: str = "en"')


def start_review(version):
    run = version.review.dispatch("solar")
    version.app.work(once=True)
    return run


def send_signals(run):
    run.signal("reviewed")
    run.signal("approved")


@pytest.mark.parametrize("source", [PATCHED, UNPATCHED], ids=["patched", "unpatched"])
def test_run_waits_for_the_busy_version_that_can_continue_it(project, source):
    old, new = project(OLD), project(source)
    run = start_review(new)
    new.occupy_worker.enqueue()
    new.start_supervisor("--workers=1")
    project.latch("occupied").wait()
    send_signals(run)
    old_run = old.review.dispatch("wind")
    old.start_supervisor("--workers=1")
    wait_until(lambda: old_run.status().signals)
    assert run.status().finished_at is None

    project.latch("release").open()
    assert run.result(timeout=20) == "solar planned"


def test_run_prefers_a_version_with_its_patches_and_else_takes_any(create_app, start_supervisor):
    old, new = create_app(), create_app()

    @old.workflow(name="review")
    async def old_review(wf):
        await wf.wait_for("go")

    @new.workflow
    async def review(wf):
        wf.patched("rename")
        await wf.wait_for("go")

    run = review.dispatch()
    new.work(once=True)
    old.registry.runnables["run:review"].list_capabilities = list  # Both are in this module.
    old_supervisor, new_supervisor = start_supervisor(old), start_supervisor(new)
    run.signal("go")
    assert old_supervisor.claim_jobs() == []
    new_supervisor.stop()
    assert [str(job.id) for job in old_supervisor.claim_jobs()] == [run.id]


@pytest.mark.parametrize(
    ("source", "arguments", "name"),
    [(PATCHED, [], '"plan-first"'), (NEW_PARAMETER, ["de"], '"language"')],
    ids=["patch", "parameter"],
)
def test_run_waits_for_a_deploy_that_has_its_patch_or_parameter(project, source, arguments, name):
    old, new = project(OLD), project(source)
    run = new.review.dispatch("solar", *arguments)
    new.app.work(once=True)
    old.start_supervisor("--workers=1")
    run.signal("reviewed")
    wait_until(lambda: "waits up to" in run.why())
    assert name in run.why()

    run.signal("approved")
    new.start_supervisor("--workers=1")
    assert run.result(timeout=20).startswith("solar")


def test_supervisor_that_rejects_a_run_while_it_shuts_down_exits_cleanly(project):
    block = 'latch("replaying").open(); latch("release").wait()'
    old, new = project(TEMPLATE.format(change=block, parameter="")), project(PATCHED)
    run = start_review(new)
    supervisor = old.start_supervisor("--workers=1")
    send_signals(run)
    project.latch("replaying").wait()
    supervisor.signal(signal.SIGTERM)
    wait_until(lambda: "Shutting down" in supervisor.output)
    project.latch("release").open()
    assert supervisor.wait() == 0, supervisor.output

    new.start_supervisor("--workers=1")
    assert run.result(timeout=20) == "solar planned"


def test_rollback_does_not_take_the_result_of_a_call_that_a_patch_inserted(project):
    wait = 'await wf.wait_for("outlined")'
    outline = f'if wf.patched(PATCH_NAME): await wf.step(plan, "outline"); {wait}'
    old = project(TEMPLATE.format(change=f"{STEP}; {wait}", parameter=""))
    new = project(TEMPLATE.format(change=f"{outline}\n        {STEP}", parameter=""))
    run = start_review(new)
    run.signal("outlined")
    send_signals(run)
    old.start_supervisor("--workers=1")
    wait_until(lambda: "waits up to" in run.why() or run.status().finished_at)
    new.start_supervisor("--workers=1")
    assert run.result(timeout=20) == "solar planned"


def test_run_continues_at_once_when_its_patch_has_been_removed(project):
    run = start_review(project(PATCHED))
    send_signals(run)
    project(UNPATCHED).start_supervisor("--workers=1")
    assert run.result(timeout=20) == "solar planned"


def test_divergence_without_a_patch_fails_at_once(project):
    run = start_review(project(OLD))
    project(UNPATCHED).start_supervisor("--workers=1")
    run.signal("reviewed")
    wait_until(lambda: run.status().state == "failed")
    assert "BodyChanged" in run.status().error


def test_once_fails_a_run_whose_patch_it_lacks(project):
    run = start_review(project(PATCHED))
    run.signal("reviewed")
    project(OLD).drain_jobs()
    assert run.status().error.startswith(
        'BodyChanged: This code lacks the run\'s patch "plan-first"'
    )


def dump_tables(app):
    tables = ["jobs", "runs", "journal", "ready", "enqueue_log", "supervisors", "declared_names"]
    return app.client.run_read(
        lambda tx: [tx.fetch_rows(f"SELECT * FROM headrace_{table}") for table in tables]
    )


def test_check_command_reports_a_changed_body_and_passes_a_patched_one(project):
    old = project(OLD)
    run = start_review(old)
    old.review.dispatch("not started")
    tables = dump_tables(old.app)

    patched, unpatched = project(PATCHED), project(UNPATCHED)
    passed = patched.run_command("check", patched.target, "--json")
    assert (passed.returncode, json.loads(passed.stdout)) == (
        0,
        {"compatible": True, "problems": []},
    )
    failed = unpatched.run_command("check", unpatched.target, "--json")
    [problem] = json.loads(failed.stdout)["problems"]
    assert failed.returncode == 1
    assert (problem["task"], problem["cause"], problem["ids"]) == ("review", "replay", [run.id])
    assert 'found step "plan"' in problem["reason"]
    text = unpatched.run_command("check", unpatched.target).stdout
    assert text.startswith(f'1 run of "review" ({run.id}): BodyChanged')
    assert dump_tables(old.app) == tables


def test_check_finds_each_way_to_break_a_run(create_app, start_supervisor):
    old, new, other = create_app(), create_app(), create_app("blog")
    names = ["removed", "renamed_parameter", "raises", "enqueues", "spins", "fails_later"]

    async def wait(wf, topic):
        await wf.wait_for("go")

    runs = {name: old.workflow(wait, name=name).dispatch("solar") for name in names}
    old.machine("order", initial="open").state("open", on={"pay": "open"}).dispatch()
    other.workflow(wait, name="raises").dispatch("another app's")
    old.work(once=True)
    start_supervisor(other)
    runs["fails_later"].signal("go")
    send_email = new.task(name="send_email")(lambda: None)
    new.machine("order", initial="new").state("new", on={"pay": "new"})

    @new.workflow
    async def renamed_parameter(wf, subject): ...

    @new.workflow
    async def raises(wf, topic):
        raise KeyError("setting")

    @new.workflow
    async def enqueues(wf, topic):
        send_email.enqueue()

    @new.workflow(stall_timeout=0.2)
    async def spins(wf, topic):
        while True:
            pass

    @new.workflow
    async def fails_later(wf, topic):
        await wf.wait_for("go")
        raise ValueError

    problems = {problem.task: problem for problem in new.check_compatibility()}
    expected_reasons = {
        "removed": "does not declare",
        "renamed_parameter": 'no parameter "topic"',
        "raises": "KeyError",
        "enqueues": "InvalidState",
        "spins": "BodyBlocked",
        "order": 'the state "open"',
    }
    assert problems.keys() == expected_reasons.keys()
    for name, reason in expected_reasons.items():
        assert (problems[name].count, reason in problems[name].reason) == (1, True), problems[name]
    assert old.check_compatibility() == []
    assert new.jobs() == []


def test_check_does_not_create_the_tables(url):
    app = App(url)
    for _ in range(2):
        with pytest.raises(DatabaseError, match="lacks the current tables"):
            app.check_compatibility()
    app.close()
