"""A run's page, and the operator's actions that it shares with the CLI and the JSON API."""

import re
from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest
from click.testing import CliRunner

from headrace import Fail, Transition, current_job
from headrace.app import run_operations
from headrace.cli import main
from support.inline_worker import run_inline_worker
from support.marks import on_sqlite


@dataclass
class Edit:
    title: str
    pages: list[int]
    tone: Literal["plain", "formal"] | None = None


class Score(pydantic.BaseModel):
    points: float


@pytest.fixture
def run_command(url):
    return lambda *args: CliRunner().invoke(main, [*args, "--url", url])


def get_section(site, run, id):
    """Return the HTML of the card `id` on the page of `run`."""
    html = site.client.get(f"/runs/{run.id}").text
    return re.search(rf'id="{id}".*?</section>', html, re.DOTALL)[0]


@pytest.mark.parametrize(
    ("annotation", "invalid_values", "valid_value"),
    [
        (int | None, [True, 1.5, "1"], None),
        (
            dict[str, list[Score]],
            [[], {"a": [{}]}, {"a": [{"points": "x"}]}],
            {"a": [{"points": 1}]},
        ),
        (
            Edit,
            [{"pages": []}, {"title": "a", "pages": ["1"]}, {"title": "a", "pages": [], "tone": 1}],
            {"title": "a", "pages": [1], "tone": "plain"},
        ),
    ],
)
@on_sqlite
def test_value_is_checked_against_the_waits_type(
    app, site, annotation, invalid_values, valid_value
):
    @app.workflow
    async def review(wf):
        await wf.wait_for("answer", type=annotation)

    run = review.dispatch()
    app.work(once=True)
    path = f"/api/run/{run.id}/signal"
    for value in invalid_values:
        assert site.client.post(path, json={"name": "answer", "value": value}).status_code == 400
    assert site.post(path, name="answer", value=valid_value)["warning"] is None
    app.work(once=True)
    assert run.status().state == "succeeded"


def test_command_answers_one_wait_and_reports_unread_signals(app, site, run_command):
    @app.workflow
    async def review(wf):
        return [await wf.wait_for("approved") for _ in range(2)]

    run = review.dispatch()
    app.work(once=True)
    assert 'Did you mean "approved"?' in run_command("signal", run.id, "aproved").stderr
    assert re.search(r"unread signals +1", run_command("show", run.id).stdout)
    exit_codes = [run_command("signal", run.id, "approved", "--call=1").exit_code for _ in range(2)]
    assert exit_codes == [0, 1]
    for _ in range(2):
        form = {"name": "early", "value": "1", "last_call": 1}
        site.client.post(f"/runs/{run.id}/signal", data=form)
    assert re.findall(r"(\w+) &times; (\d)", get_section(site, run, "facts")) == [
        ("aproved", "1"),
        ("early", "1"),
    ]


def test_rejected_event_is_an_error_with_its_reason(app, site, run_command, monkeypatch):
    order = app.machine("order", initial="open")
    order.state(
        "open", on={"pay": Transition("paid", lambda data: data.get("cents"))}, defer="ship"
    )
    order.state("paid", on={"ship": "done"}).state("done", final=True)
    run = order.dispatch({})
    path = f"/api/run/{run.id}/signal"
    monkeypatch.setattr(run_operations, "EVENT_TIMEOUT", 0)
    assert "not applied it yet" in site.post(path, name="refund")["warning"]

    monkeypatch.setattr(run_operations, "EVENT_TIMEOUT", 20)
    with run_inline_worker(app):
        response = site.client.post(path, json={"name": "pay"})
        assert (response.status_code, "guard refuses" in response.text) == (409, True)
        result = run_command("signal", run.id, "pya")
        assert (result.exit_code, 'It takes "pay".' in result.stderr) == (1, True)
        timeline = get_section(site, run, "timeline")
        assert (timeline.count(">refused<"), timeline.count(">succeeded<")) == (3, 0)
        assert site.client.post(path, json={"name": "ship", "call": 1}).status_code == 409
        assert "defers it" in site.post(path, name="ship")["warning"]
        assert site.post(path, name="pay", value={"cents": 5})["warning"] is None
        assert run.result(10) == {"cents": 5}


def test_retry_refuses_a_budget_that_is_still_too_low(app, site, run_command):
    write = app.task(name="write", cost_units={"tokens": 5})(lambda: None)

    @app.workflow(max_cost_units={"tokens": 8})
    async def draft(wf):
        for _ in range(3):
            await wf.step(write)

    run = draft.dispatch()
    app.work(once=True)
    assert "<code>max_cost_units</code> refused" in get_section(site, run, "budgets")
    result = run_command("retry", run.id, "--max-cost-units", "tokens=9")
    assert (result.exit_code, "at least 10 tokens" in result.stderr) == (1, True)
    assert run.status().budget["limits"]["max_cost_units"] == {"tokens": 8}

    path = f"/api/run/{run.id}/retry"
    assert "will fail again" in site.post(path)["warning"]
    app.work(once=True)
    assert site.post(path, max_cost_units={"tokens": 10})["warning"] is None
    app.work(once=True)
    site.client.post(f"/runs/{run.id}/retry", data={"max_cost_units": "none"})
    app.work(once=True)
    assert (run.status().state, run.status().budget["limits"]["max_cost_units"]) == (
        "succeeded",
        None,
    )


def test_budget_is_raised_on_a_parent_that_succeeded(app, site):
    write = app.task(name="write", cost_units=5)(lambda: None)

    @app.workflow
    async def draft(wf):
        await wf.step(write)

    @app.workflow(max_cost_units=4)
    async def launch(wf):
        await wf.start(draft)

    parent = launch.dispatch()
    app.work(once=True)
    [child] = app.runs(parent_id=parent.id)
    assert (parent.status().state, child.state) == ("succeeded", "failed")
    assert "Raise that budget on run" in site.client.get(f"/runs/{child.id}").text
    assert "refused a call that needs 5" in get_section(site, parent, "budgets")
    assert 'name="max_cost_units"' in get_section(site, parent, "retry")
    site.client.post(f"/runs/{parent.id}/retry", data={"max_cost_units": "5"})
    app.work(once=True)
    assert app.run(child.id).status().state == "succeeded"


def test_page_links_to_the_failed_item_and_child_and_shows_the_traceback(app, site):
    @app.task
    async def fetch(index):
        if index == 69:
            raise Fail("Item 69 is malformed.")

    @app.workflow
    async def check(wf, index):
        return 1 / (index - 54)

    @app.workflow
    async def crawl(wf):
        for index in range(56):
            await wf.start(check, index)
        await wf.for_each(fetch, range(80), on_error="collect")

    run = crawl.dispatch()
    fetch.enqueue(69)
    app.work(once=True)
    [job] = site.get("/api/jobs", run_id=run.id, state="failed")
    [child] = site.get("/api/runs", parent_id=run.id, state="failed")
    jobs_card, runs_card = (get_section(site, run, id) for id in ("child-jobs", "child-runs"))
    assert re.findall(r">(\d+ \w+)</a>", jobs_card) == ["1 failed", "79 succeeded"]
    assert re.findall(r">(\d+ \w+)</a>", runs_card) == ["1 failed", "55 succeeded"]
    assert f'href="/jobs/{job["id"]}"' in jobs_card
    assert f'href="/runs/{child["id"]}"' in runs_card
    assert "return 1 / (index - 54)" in get_section(site, app.run(child["id"]), "traceback")


def test_page_shows_events_progress_holds_cleanups_and_step_costs(app, site):
    app.group("browser", concurrency_limit=1)
    close_session = app.task(name="close_session")(lambda: None)

    @app.task(retry_delay=0, cost_units={"tokens": 100})
    async def answer(word):
        job = current_job()
        job.charge(tokens=7)
        for delta in ("<b>", word if job.attempt > 1 else "discarded"):
            job.publish_event({"delta": delta})
        if job.attempt == 1:
            raise OSError

    @app.workflow
    async def chat(wf):
        wf.set_metadata({"topic": "mills"})
        wf.publish_event({"status": "thinking"})
        async with wf.hold_limits("browser"):
            wf.add_cleanup(close_session)
            await wf.for_each(answer, ["Water", "Wheel"])
            await wf.wait_for("done")

    run = chat.dispatch()
    app.work(once=True)
    events = re.findall(r"<pre[^>]*>(.*?)</pre>", get_section(site, run, "events"))
    assert sorted(events) == [
        "&lt;b&gt;Water",
        "&lt;b&gt;Wheel",
        "{&#34;status&#34;: &#34;thinking&#34;}",
    ]
    facts = get_section(site, run, "facts")
    for text in ("<b>2</b> of 2 items", "browser", "1 pending", "28 tokens"):
        assert text in facts
    assert "28 tokens" in get_section(site, run, "timeline")
    assert "mills" in site.client.get(f"/runs/{run.id}").text
