"""Page content that can be checked without a browser."""

import html
import os
import re

from headrace import Fail
from headrace.engine.repositories import listing
from headrace.web import pages
from headrace.workflows.persistence import run_listing
from support import wait_until
from support.inline_worker import run_inline_worker
from support.web_server import SEND, build_auth_header


def extract_link(page, text):
    return html.unescape(re.search(rf'href="([^"]*)">{text}', page)[1])


def extract_job_ids(page):
    return re.findall(r'<tr id="job-(\d+)"', page)


def test_every_page_shows_a_hint_for_an_empty_database(site):
    hints = {
        "/": "No supervisor is running",
        "/limits": "app.group(",
        "/queues": "@app.consumer",
        "/jobs": "enqueue()",
        "/runs": "dispatch()",
        "/workers": "headrace work",
        "/usage": "Nothing ran",
    }
    required = {"/find", "/limit", "/queue", "/queue/settings", "/jobs/{id}", "/runs/{id}"}
    assert {item.path for item in pages.ENDPOINTS if item.method == "GET"} == {*hints, *required}
    for path, hint in hints.items():
        assert hint in site.client.get(path).raise_for_status().text


def test_paging_shows_each_job_once_and_keeps_the_filter(app, site):
    app.task(name="other")(lambda: None).enqueue()
    jobs = app.task(name="a&b")(lambda: None).enqueue_many([()] * 70)
    first = site.client.get("/jobs", params={"task": "a&b"}).text
    second = site.client.get(extract_link(first, "Next page")).text
    assert extract_job_ids(first) + extract_job_ids(second) == [job.id for job in reversed(jobs)]
    assert "Next page" not in second


def test_bounded_job_search_links_to_a_full_scan(app, site, monkeypatch):
    monkeypatch.setattr(listing, "SCAN_DEPTHS", (2, 5))
    old = app.task(name="rare")(lambda: None).enqueue()
    common = app.task(name="common")(lambda: None)
    common.enqueue_many([()] * 4)
    page = site.client.get("/jobs?task=rare").text
    assert extract_job_ids(page) == [old.id] and "Search all" not in page

    common.enqueue()
    page = site.client.get("/jobs?task=rare").text
    assert extract_job_ids(page) == [] and "This searched 5 jobs" in page
    assert extract_job_ids(site.client.get(extract_link(page, "Search all jobs")).text) == [old.id]


def test_run_search_is_bounded_unless_it_uses_an_index(app, site, monkeypatch):
    async def body(wf): ...

    def fetch_run_ids(path):
        return re.findall(r'<tr id="run-(\d+)"', site.client.get(path).text)

    monkeypatch.setattr(run_listing, "DEPTHS", (1, 3))
    old = app.workflow(name="rare")(body).using(tags={"by": "me"}).dispatch()
    common = app.workflow(name="common")(body)
    newer = [common.dispatch().id for _ in range(3)]
    page = site.client.get("/runs?workflow=rare").text
    assert "No recent run matches" in page and "This searched 3 runs" in page
    assert (
        fetch_run_ids(extract_link(page, "Search all runs"))
        == fetch_run_ids("/runs?tag=by=me")
        == [old.id]
    )
    assert fetch_run_ids("/runs?state=waiting") == newer[::-1]
    assert fetch_run_ids("/runs") == [*newer[::-1], old.id]


def test_invalid_filter_stays_in_its_form(sqlite_site):
    for path, message in [("/jobs?since=oops", "must be a duration"), ("/runs?tag=oops", "A tag")]:
        response = sqlite_site.client.get(path)
        assert response.status_code == 400
        assert message in response.text and 'value="oops"' in response.text


def test_bottleneck_is_the_cause_that_blocks_most_jobs(app, site):
    def fetch_headline():
        match = re.search(r'<p class="lead">(.*?)</p>', site.client.get("/").text, re.DOTALL)
        return match and " ".join(re.sub(r"<.*?>", "", match[1]).split())

    app.group("api", concurrency_limit=1)
    app.pause("group:api")
    app.queue("elsewhere")
    assert fetch_headline() is None
    app.task(name="held", concurrency_group="api")(lambda: None).enqueue_many([()] * 2)
    with run_inline_worker(app, queue="default"):
        wait_until(lambda: fetch_headline() == "group api holds back 2 jobs")
        app.task(name="free", queue="elsewhere")(lambda: None).enqueue_many([()] * 3)
        assert fetch_headline() == "free has 3 jobs waiting for a worker"
    app.cancel(task="free")
    assert fetch_headline() == "default has 2 jobs waiting for a worker"


def test_no_link_is_broken_while_jobs_runs_and_batches_wait(app, site):
    async def flow(wf): ...

    for name in ("jobs", "runs", "events"):
        app.queue(name)
        app.pause(f"queue:{name}")
    app.task(name="job", queue="jobs")(lambda: None).enqueue()
    app.workflow(queue="runs")(flow).dispatch()
    app.consumer("events")(lambda batch: None)
    app.messages("events").send_batch(range(100))
    with run_inline_worker(app):
        wait_until(lambda: len(app.overview().waits) == 3)
    visited, pending = set(), {"/"}
    while pending:
        visited.add(path := pending.pop())
        page = site.client.get(path).raise_for_status().text
        pending |= {
            html.unescape(item) for item in re.findall(r'<a[^>]* href="(/[^"]*)', page)
        } - visited
    assert "/queue?name=events" in visited


def test_database_name_is_hidden_from_the_send_token(sqlite_app, sqlite_site):
    name = sqlite_app.client.database.name
    assert name in sqlite_site.client.get("/jobs").text
    assert name not in sqlite_site.client.get("/jobs", headers=build_auth_header(SEND)).text


def test_large_arguments_do_not_make_large_pages(app, site):
    job = app.task(name="big")(lambda text: None).enqueue("x" * 2_000_000)
    assert app.glance().found[0].args == "…"
    page = site.client.get(f"/jobs/{job.id}").text
    assert len(page) < 40_000 and "in all)" in page


def test_the_pages_of_a_working_system_show_its_pool_history_and_usage(app, site):
    @app.task(cost_units={"tokens": 1200})
    async def ask(should_fail):
        if should_fail:
            raise Fail("no")

    ask.using(delay="1h").enqueue_many([(False,)] * 3)
    ask.enqueue_many([(False,), (True,), (True,)])
    with run_inline_worker(app):
        wait_until(lambda: app.counts()["succeeded"] + app.counts()["failed"] == 3)
        wait_until(lambda: ">ask<" in site.client.get("/workers").text)
        assert f"pid {os.getpid()}" in site.client.get("/workers").text
    assert "3,600 tokens" in site.client.get("/usage").text
    for since in ("15m", "1h", "6h", "24h"):
        for path in ("/?", "/queue?name=default&"):
            page = site.client.get(f"{path}since={since}").raise_for_status().text
            assert page.count("data-points") == 4
            assert "<b>3</b> <small>unfinished jobs" in page
            assert "<b>3</b> <small>attempts a minute" in page
            assert f"<b>2</b> <small>in the last {since}" in page


def test_resuming_a_tenant_says_when_its_pattern_keeps_it_paused(app, site):
    app.group("tenant:*")
    app.pause("group:tenant:*")
    response = site.client.post("/limit/resume", data={"name": "group:tenant:acme"})
    assert "still paused" in response.text
