"""Bulk retries and deletes change only what they count, and report what they skip."""

import asyncio
from contextlib import suppress
from threading import Event

import pytest

from headrace import Fail, InvalidState, JobFailed, RunFailed, current_job
from support import wait_until
from support.waiting import WAIT_TIMEOUT


def apply_operation(operation, **filters):
    """Return the count and the skip reasons by id, after checking that a dry run agrees."""
    predicted, skipped = {}, {}
    predicted_count = operation(dry_run=True, on_skip=predicted.__setitem__, **filters)
    count = operation(on_skip=skipped.__setitem__, **filters)
    assert (predicted_count, predicted) == (count, skipped)
    return count, skipped


@pytest.fixture
def render_runs(app):
    """Two runs whose steps wait in a paused queue, beside one job of the same task."""
    app.queue("renders")

    @app.task(queue="renders")
    def render(index):
        return index

    @app.workflow
    async def render_page(wf, index):
        return await wf.step(render, index)

    app.pause("queue:renders")
    runs = [render_page.dispatch(index) for index in range(2)]
    app.work(once=True)
    render.enqueue(100)
    return runs


@pytest.fixture
def reject(app):
    @app.task(cost_units=5)
    def reject():
        raise Fail("rejected")

    return reject


def test_delete_skips_the_steps_of_unfinished_runs(app, render_runs):
    count, skipped = apply_operation(app.delete, task="render")
    assert (type(count), count, list(skipped)) == (int, 1, [job.id for job in app.jobs()])
    with pytest.raises(InvalidState):
        app.job(min(skipped)).delete()
    app.resume("queue:renders")
    app.work(once=True)
    assert [run.result(timeout=0) for run in render_runs] == [0, 1]
    assert apply_operation(app.delete, task="render") == (2, {})


def test_every_interface_reports_skipped_jobs(app, cli, site, caplog, render_runs):
    *step_ids, job_id = [job.id for job in app.jobs()]
    reason = "part of a run that has not succeeded; delete that run instead"
    expected = {"count": 1, "skipped": [{"reason": reason, "count": 2, "ids": step_ids}]}
    counted = site.post("/api/jobs/delete", task="render", dry_run=True)
    assert counted.pop("selection")
    assert counted == expected
    assert cli.read_json("delete", "--task=render", "--dry-run") == expected | {"dry_run": True}
    assert (
        "Would skip 2 jobs"
        in site.client.post("/jobs/matching/delete", data={"task": "render"}).text
    )
    assert "Nothing was changed" in cli("delete", job_id, step_ids[0], status=1)
    assert cli("delete", "--task=render") == f"Deleted 1 job.\nSkipped 2 jobs: {reason}.\n"
    assert app.delete(task="render") == 0
    assert caplog.messages == [f"app.delete(): Skipped 2 jobs: {reason}."]


def test_error_filter_matches_only_jobs_whose_last_attempt_failed(app, work):
    finish = Event()

    @app.task
    async def export(outcome):
        if outcome == "failed" or current_job().attempt == 1:
            raise Fail("bucket unavailable")
        if outcome == "running":
            await asyncio.to_thread(finish.wait, WAIT_TIMEOUT)

    states = ["succeeded", "running", "failed"]
    jobs = export.enqueue_many([(state,) for state in states])
    work()
    wait_until(lambda: app.counts()["failed"] == 3)
    app.retry(state="failed")
    wait_until(lambda: [job.status().state for job in jobs] == states)
    assert [job.id for job in app.jobs(error="bucket")] == [jobs[2].id]
    assert app.jobs(error="bucket", state="succeeded") == []
    assert (app.cancel(error="bucket"), app.delete(error="bucket")) == (0, 1)
    finish.set()
    wait_until(lambda: [job.state for job in app.jobs()] == ["succeeded"] * 2)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("run_state", "reason"),
    [
        ("succeeded", "has succeeded"),
        ("cancelled", "cancelled"),
        ("waiting", "moved past"),
        ("failed", "moved past"),
    ],
)
def test_retry_skips_a_step_whose_failure_was_handled(app, cli, reject, run_state, reason, nested):
    @app.workflow
    async def child(wf):
        await wf.step(reject)

    @app.workflow
    async def handle_failure(wf):
        with suppress(JobFailed, RunFailed):
            await (wf.call(child) if nested else wf.step(reject))
        if run_state != "succeeded":
            await wf.wait_for("approved")
            raise Fail("not approved")

    run = handle_failure.dispatch()
    app.work(once=True)
    if run_state == "cancelled":
        run.cancel()
    elif run_state == "failed":
        run.signal("approved")
    app.work(once=True)
    count, skipped = apply_operation(app.retry, state="failed")
    assert (count, [reason in text for text in skipped.values()]) == (0, [True])
    assert ("Skipped 1 run" in cli("retry", "--workflow=child")) == nested
    app.work(once=True)
    assert (run.status().state, app.usage()["reject"].cost["units"]) == (run_state, 5)


def test_retry_reports_a_step_that_its_budget_refuses(app, reject):
    @app.workflow(max_cost_units=7)
    async def call_once(wf):
        await wf.step(reject)

    call_once.dispatch()
    app.work(once=True)
    count, skipped = apply_operation(app.retry, state="failed")
    assert (count, ["budget" in reason for reason in skipped.values()]) == (0, [True])


def test_retry_includes_jobs_that_a_succeeded_run_enqueued(app, reject):
    @app.task
    def enqueue_job():
        reject.enqueue()

    @app.workflow
    async def start_job(wf):
        await wf.step(enqueue_job)

    run = start_job.dispatch()
    app.work(once=True)
    assert run.status().state == "succeeded"
    assert apply_operation(app.retry, state="failed") == (1, {})


def test_workflow_filter_skips_children_unless_their_ancestor_is_included(app, cli):
    @app.workflow
    async def recurse(wf, depth):
        await (wf.call(recurse, depth - 1) if depth else wf.wait_for("approved"))

    @app.workflow
    async def parent(wf):
        await wf.call(recurse, 0)

    root, other = recurse.dispatch(2), parent.dispatch()
    app.work(once=True)
    root.cancel()
    other.cancel()
    for command in (["retry", "--state=cancelled"], ["delete"]):
        result = cli.read_json(*command, "--workflow=recurse")
        assert (result["count"], result["skipped"][0]["count"]) == (3, 1)
        app.work(once=True)
    assert [run.state for run in app.runs()] == ["cancelled"] * 2


@pytest.mark.parametrize("by_id", [True, False])
def test_retry_command_raises_the_budget_of_a_succeeded_parent(app, cli, site, by_id):
    @app.task(cost_units=5)
    def call_provider(): ...

    @app.workflow
    async def child(wf):
        for _ in range(3):
            await wf.step(call_provider)

    @app.workflow(max_cost_units=10)
    async def parent(wf):
        return (await wf.start(child)).id

    run = parent.dispatch()
    app.work(once=True)
    started = app.run(run.result(timeout=0))
    assert started.status().state == "failed"
    assert "is succeeded" in cli("retry", run.id, status=1)
    assert 'id="retry"' in site.client.get(f"/runs/{run.id}").text
    selection = [run.id] if by_id else ["--workflow=parent", "--state=succeeded"]
    assert cli("retry", *selection, "--max-cost-units=100") == "Retried 1 run.\n"
    app.work(once=True)
    assert started.status().state == "succeeded"
    assert "is succeeded" in cli("retry", run.id, "--max-cost-units=200", status=1)
    assert 'id="retry"' not in site.client.get(f"/runs/{run.id}").text
