"""The JSON API matches the methods of `App`."""

import asyncio
import re
import threading
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from headrace import App, Fail
from support import assert_remains_true, wait_until
from support.inline_worker import run_inline_worker
from support.web_server import serve_site


@pytest.fixture
def site(app, url):
    """A server whose app declares no tasks, as with `headrace serve`."""
    app_without_tasks = App(url)
    with serve_site(app_without_tasks) as site:
        yield site
    app_without_tasks.close()


def test_jobs_are_paginated_and_changed_in_bulk(app, site):
    @app.task
    def fetch(number: int): ...

    ids = [job.id for job in fetch.enqueue_many([(n,) for n in range(5)])]
    first_page = site.get("/api/jobs", task="fetch", since="1h", limit=3)
    second_page = site.get("/api/jobs", since="2020-01-01T00:00:00Z", after=first_page[-1]["id"])
    assert [job["id"] for job in first_page + second_page] == ids[::-1]
    assert "no worker serves" in site.get(f"/api/job/{ids[0]}")["why"]

    assert site.post(f"/api/job/{ids[0]}/cancel") == {"count": 1}
    assert site.post(f"/api/job/{ids[0]}/cancel") == {"count": 0}
    assert site.post("/api/jobs/cancel", task="fetch", dry_run=True)["count"] == 4
    assert app.counts()["cancelled"] == 1
    assert site.post("/api/jobs/cancel", task="fetch") == {"count": 4}
    assert site.post("/api/jobs/retry", state="cancelled") == {"count": 5}
    assert site.post(f"/api/job/{ids[1]}/delete") == {"count": 1}
    assert app.counts()["waiting"] == 4
    assert site.client.get(f"/api/job/{ids[1]}").status_code == 404
    assert site.client.post(f"/api/job/{ids[2]}/retry").status_code == 409


@pytest.mark.parametrize(
    ("query", "body"),
    [
        ("", {}),
        ("", {"task": ""}),
        ("", {"state": "waiting", "tsak": "other"}),
        ("?dry_run=true", {"state": "waiting"}),
    ],
)
def test_invalid_bulk_request_deletes_nothing(sqlite_app, sqlite_site, query, body):
    sqlite_app.task(name="noop")(lambda: None).enqueue()
    assert sqlite_site.client.post(f"/api/jobs/delete{query}", json=body).status_code == 400
    assert sqlite_app.counts()["waiting"] == 1


def test_large_numbers_stay_exact_in_json_and_on_pages(app, site):
    @app.task
    def echo(value):
        return value

    @app.task
    def broken():
        raise Fail("no luck")

    numbers = [2**53 + 1, 10**30]
    job, failed = echo.enqueue(numbers), broken.enqueue()
    app.work(once=True)

    detail = site.get(f"/api/job/{job.id}")
    assert detail["result"] == detail["status"]["args"]["value"] == numbers
    for number in numbers:
        assert site.client.get(f"/jobs/{job.id}").text.count(str(number)) == 2
        assert str(number) in site.client.get("/jobs").text
    [status] = site.get("/api/jobs", error="NO LUCK")
    assert (status["id"], status["errors"][0]["message"]) == (failed.id, "no luck")


def test_limits_are_found_overridden_and_paused(app, site):
    app.group("tenant:*", cost_budget=6)
    name = "group:tenant:a/b?c"

    @app.task(concurrency_group="tenant:{tenant}")
    def sync(tenant: str): ...

    with run_inline_worker(app):
        assert site.post("/api/limit/pause", name=name)["paused"]
        job = sync.enqueue("a/b?c")
        wait_until(lambda: site.get("/api/limit", name=name)["waiters"] == [job.id])
        assert [limit["name"] for limit in site.get("/api/limits", search="A/B")] == [name]

        limit = site.post("/api/limit/set", name=name, cost_budget=9, rate=["5/s", "90/min"])
        assert limit["declared"] == {"cost_budget": 6}
        assert limit["override"] == {"cost_budget": 9, "rate": ["5/s", "90/min"]}
        assert site.post("/api/limit/set", name=name, rate=None)["override"] == {"cost_budget": 9}

        response = site.client.post("/api/limit/pause", json={"name": "group:tenat"})
        assert response.status_code == 404
        site.post("/api/limit/resume", name=name)
        job.result(30)


@pytest.mark.parametrize(
    ("setting", "text", "value"),
    [
        ("cost_budget", " 30 ", 30),
        ("cost_budget", "Unlimited", "unlimited"),
        ("rate", "10/s,500/min", ["10/s", "500/min"]),
        ("rate", "90,000/min", "90000/min"),
        ("cost_rate", "cents=5/day, tokens=9/min", {"cents": "5/day", "tokens": "9/min"}),
    ],
)
def test_limit_form_parses_each_value_format(sqlite_app, sqlite_site, setting, text, value):
    form = {"name": "group:model", "setting": setting}
    sqlite_site.client.post("/limit/set", data=form | {"value": text}).raise_for_status()
    assert sqlite_app.limits("group:model").override == {setting: value}
    sqlite_site.client.post("/limit/set", data=form).raise_for_status()
    assert sqlite_app.limits("group:model").override == {}


def test_a_blocked_backlog_adds_no_demand(app, site):
    app.queue("reports", concurrency_limit=3)
    app.work(once=True)
    app.task(name="report", queue="reports")(lambda: None).enqueue_many([()] * 500)
    app.task(name="mail")(lambda: None).enqueue_many([()] * 7)

    assert site.get("/api/demand")["demand"] == 10
    assert site.get("/api/demand", queue="reports")["demand"] == 3
    assert site.get("/api/demand", queue=["reports", "default"])["demand"] == 10


def test_sent_messages_arrive_exactly_and_under_the_consumers_limits(app, site):
    app.group("warehouse", concurrency_limit=1)
    bodies, received = [2**53 + 1, 10**30, {"text": "a\0b"}], []

    @app.consumer("events", concurrency_group="warehouse", max_batch_timeout=0)
    async def store(batch):
        received.extend(message.body for message in batch.messages)

    app.work(once=True)
    app.pause("group:warehouse")
    ids = site.post("/api/messages", queue="events", bodies=bodies)["ids"]
    peeked = site.get("/api/messages", queue="events")
    assert [(item["id"], item["body"]) for item in peeked] == list(zip(ids, bodies, strict=True))
    assert str(10**30) in site.client.get("/queue?name=events").text

    with run_inline_worker(app):
        wait_until(lambda: "warehouse" in site.get("/api/queue", name="events")["reason"])
        assert_remains_true(lambda: not received)
        site.post("/api/limit/resume", name="group:warehouse")
        wait_until(lambda: received == bodies)


@pytest.mark.parametrize(
    ("queue", "body", "status"),
    [
        ("evnets", "1", 404),
        ("events", "NaN", 400),
        ("events", "1e999", 400),
        ("events", "[" * 300 + "]" * 300, 400),
        ("events", "[" * 500_000, 400),
        ("events", f'"{"x" * 2**24}"', 400),
    ],
    ids=lambda value: str(value)[:6],
)
def test_one_invalid_message_rejects_the_batch(sqlite_app, sqlite_site, queue, body, status):
    events = sqlite_app.queue("events")
    request = f'{{"queue": "{queue}", "bodies": [1, {body}]}}'
    assert sqlite_site.client.post("/api/messages", content=request).status_code == status
    assert events.status().backlog == 0


def test_metrics_match_job_state_and_have_no_tenant_labels(app, site):
    app.group("model", concurrency_limit=2)
    app.group("tenant:*", concurrency_limit=1)
    app.queue('odd "queue"\\').send_batch([1, 2, 3])
    done = threading.Event()

    @app.task(concurrency_group=["model", "tenant:{tenant}"])
    async def ask(tenant: str):
        while not done.is_set():
            await asyncio.sleep(0.02)

    def scrape_metrics():
        text = site.client.get("/metrics").raise_for_status().text
        assert "tenant" not in text
        families = text_string_to_metric_families(text)
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    ask.enqueue_many([(str(n),) for n in range(30)])
    with run_inline_worker(app):
        try:
            wait_until(lambda: scrape_metrics()["headrace_jobs", "default", "running"] == 2)
            metrics = scrape_metrics()
        finally:
            done.set()
        wait_until(lambda: scrape_metrics().get(("headrace_attempts_total", "ask")) == 30)

    assert metrics["headrace_jobs", "default", "waiting"] == 28
    assert metrics["headrace_limit_used", "group:model", "jobs", "0", "concurrency_limit"] == 2
    assert metrics["headrace_message_backlog", 'odd "queue"\\'] == 3
    assert metrics["headrace_supervisors", "live"] == 1
    assert metrics["headrace_demand",] == 2


def test_a_run_is_found_signalled_retried_and_deleted(app, site):
    @app.workflow(max_transitions=1)
    async def collect(wf):
        return [await wf.wait_for("part"), await wf.wait_for("part")]

    run, other = collect.using(tags={"tenant": "a=b"}).dispatch(), collect.dispatch()
    path = f"/api/run/{run.id}"
    assert [item["id"] for item in site.get("/api/runs", tag="tenant=a=b")] == [run.id]
    for value, event_id in [(10**30, "first"), (0, "first"), (None, "second")]:
        site.post(f"{path}/signal", name="part", value=value, event_id=event_id)
    app.work(once=True)
    assert "max_transitions" in site.get(path)["tree"]["status"]["error"]

    site.post(f"{path}/retry", max_transitions=2)
    app.work(once=True)
    assert site.get(path)["tree"]["result"] == [10**30, None]
    assert site.get(f"{path}/history", limit=1)[0]["value"] == 10**30
    assert site.client.post(f"{path}/signal", json={"name": "part"}).status_code == 409
    assert (
        'headrace_runs{state="succeeded",workflow="collect"} 1' in site.client.get("/metrics").text
    )

    assert site.post(f"/api/run/{other.id}/cancel") == {"count": 1}
    site.post(f"{path}/delete")
    assert [(item["id"], item["state"]) for item in site.get("/api/runs")] == [
        (other.id, "cancelled")
    ]


def test_docs_list_every_route_and_metric(sqlite_site):
    manual = (Path(__file__).parents[2] / "docs/reference/http.md").read_text()
    paths = sqlite_site.get("/api/openapi.json")["paths"]
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert set(re.findall(r"\| `((?:GET|POST) \S+)`", manual)) == routes
    metrics = re.findall(r"# TYPE (\w+)", sqlite_site.client.get("/metrics").text)
    assert set(re.findall(r"`(headrace_\w+)`", manual)) == set(metrics)
