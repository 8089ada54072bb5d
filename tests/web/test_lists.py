"""Filters, paging and bulk actions of the lists of jobs, runs and messages."""

from playwright.sync_api import expect

from support import wait_until
from support.browser import click_element
from support.inline_worker import run_inline_worker
from support.marks import on_sqlite


def test_filters_accept_pasted_whitespace_and_displayed_times(app, site):
    @app.task(concurrency_group="tenant:{tenant}")
    def export(tenant): ...

    @app.workflow
    async def review(wf): ...

    app.group("tenant:*", concurrency_limit=1)
    plain, padded = export.enqueue("acme"), export.enqueue("acme ")
    run = review.using(tags={"by": "ada"}).dispatch()

    def list_job_ids(**filters):
        response = site.client.get("/jobs", params=filters)
        assert response.status_code == 200
        return [job.id for job in (plain, padded) if f'id="job-{job.id}"' in response.text]

    assert list_job_ids(task="export ", queue=" default", since="1h ") == [plain.id, padded.id]
    assert list_job_ids(group=" tenant:acme ") == [plain.id]
    assert list_job_ids(group="tenant:acme ") == [padded.id]
    assert list_job_ids(since="2020-01-01 09:00:00 UTC") == [plain.id, padded.id]
    assert site.get("/api/jobs", since="2999-01-01 09:00:00 UTC") == []
    runs = site.client.get("/runs", params={"workflow": "review ", "tag": "by=ada "})
    assert f'id="run-{run.id}"' in runs.text


def test_message_pages_cover_each_message_once(app, site):
    queue = app.queue("events")
    for start in range(0, 21, 7):
        queue.send_batch(range(start, start + 7))
    queue.send(21, delay="1h")
    bodies = [
        message["body"]
        for offset in range(0, 30, 5)
        for message in site.get("/api/messages", queue="events", limit=5, offset=offset)
    ]
    assert bodies == list(range(22))


@on_sqlite
def test_dead_letter_queue_is_paged_and_redriven_to_its_sources(app, page):
    def reject_batch(batch):
        raise ValueError("Malformed")

    for name, count in (("orders", 40), ("emails", 17)):
        options = {"max_retries": 0, "max_batch_timeout": 0, "dead_letter_queue": "dead"}
        app.consumer(name, **options)(reject_batch)
        app.queue(name).send_batch(range(count))
    with run_inline_worker(app):
        wait_until(lambda: app.queue("dead").status().backlog == 57)

    page.goto("/queue?name=orders")
    click_element(page, "Show all dead letters", "link")
    expect(page.locator("#backlog tbody tr")).to_have_count(50)
    click_element(page, "Next page", "link")
    expect(page.locator("#backlog tbody tr")).to_have_count(7)
    expect(page.locator("#backlog tbody tr").last).to_contain_text("ValueError: Malformed")
    expect(page.locator("#backlog tbody tr").last).to_contain_text("from ")
    click_element(page, "Redrive")
    expect(page.locator("#toast")).to_contain_text("Sent 57 messages back")
    assert [app.queue(name).status().backlog for name in ("orders", "emails")] == [40, 17]


@on_sqlite
def test_confirmed_bulk_action_changes_only_the_counted_jobs(app, page):
    export = app.task(name="export")(lambda: None)
    older, *counted = export.enqueue_many([()] * 4)
    for job in counted:
        job.cancel()
    page.goto("/jobs?state=cancelled&task=export")
    click_element(page, "Delete…")
    question = 'Delete 3 jobs with state "cancelled", task "export"?'
    expect(page.locator("#toast")).to_contain_text(question)

    newer = export.enqueue_many([()] * 200)
    assert app.cancel(task="export") == 201
    click_element(page, "Delete")
    expect(page.locator("#toast")).to_contain_text("Deleted 3 jobs.")
    assert [job.id for job in app.jobs(limit=300)] == [job.id for job in (older, *newer)]


def test_selection_limits_a_bulk_action_to_counted_jobs_that_still_match(app, site):
    export = app.task(name="export")(lambda: None)
    first, _ = export.enqueue_many([()] * 2)
    selection = site.post("/api/jobs/delete", state="waiting", dry_run=True)["selection"]
    first.cancel()
    later = export.enqueue()
    for invalid in ("", "text", selection[:8]):
        body = {"state": "waiting", "selection": invalid}
        assert site.client.post("/api/jobs/delete", json=body).status_code == 400
    assert site.post("/api/jobs/delete", state="waiting", selection=selection) == {"count": 1}
    assert [job.id for job in app.jobs()] == [first.id, later.id]
