"""The dashboard in Chromium, beside real workers."""

import re

from playwright.sync_api import expect

from support import assert_remains_true, wait_until
from support.browser import click_element
from support.inline_worker import run_inline_worker
from support.marks import on_postgres, on_sqlite
from support.waiting import WAIT_TIMEOUT
from support.web_server import ADMIN

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>\"'"
TASKS = """
app.group("model", cost_budget=2)
app.group("tenant:*", concurrency_limit=1)

@app.task(concurrency_group="model", cost_units=2)
async def think(number):
    with log.record_span(f"think {number}"):
        await latch("thought").await_open()

@app.task(concurrency_group="tenant:{tenant}")
async def fail_until_fixed(tenant, text):
    if not latch("fixed").is_open():
        raise Fail(text)
    return text
"""


@on_postgres
def test_an_operator_finds_the_bottleneck_and_raises_its_budget(project, page):
    tasks = project(TASKS)
    tasks.start_supervisor("--workers=1")
    jobs = tasks.think.enqueue_many([(n,) for n in range(5)])
    expect(page.locator("#waits")).to_contain_text("2 of 2 cost units in use")  # With no reload.

    expect(page.locator("#bottleneck")).to_contain_text("group model holds back 4 jobs")
    click_element(page, "Change this limit", "link")
    expect(page.locator("#shares tbody")).to_have_text("think 1 job · 2 units 4")
    expect(page.locator("#running tbody tr")).to_have_count(1)
    expect(page.locator("#waiting tbody tr")).to_have_count(4)

    budget = page.get_by_label("cost_budget")
    budget.fill("lots")
    budget.press("Enter")
    expect(page.locator("#toast")).to_contain_text("must be a whole number")
    budget.fill("6")
    with page.expect_response(re.compile(r"/limit\?")):
        budget.blur()  # A refresh must keep what was typed.
    budget.press("Enter")
    expect(page.locator("#use")).to_contain_text("6 of 6 cost units")
    wait_until(lambda: len(tasks.log.get_open_spans()) == 3)
    assert_remains_true(lambda: len(tasks.log.get_open_spans()) == 3)

    click_element(page, "Remove")
    expect(page.locator("#use")).to_contain_text("6 of 2 cost units")
    expect(budget).to_have_value("")
    click_element(page, "Pause")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    page.mouse.down(click_count=2)  # The second half of a double click lands on "Resume".
    page.mouse.up(click_count=2)
    assert_remains_true(lambda: tasks.app.limits("group:model").paused)
    tasks.latch("thought").open()
    click_element(page, "Resume")
    jobs[-1].result(WAIT_TIMEOUT)


@on_sqlite
def test_failed_jobs_show_markup_as_text_and_are_retried_singly_and_in_bulk(project, page):
    tasks = project(TASKS)
    tasks.start_supervisor("--workers=1")
    jobs = tasks.fail_until_fixed.enqueue_many([(MARKUP, MARKUP)] * 4)
    wait_until(lambda: tasks.app.counts()["failed"] == 4)

    page.goto(f"/jobs/{jobs[0].id}")
    expect(page.locator("#errors summary")).to_contain_text(MARKUP)
    expect(page.locator("#errors pre")).to_contain_text("raise Fail(text)")
    expect(page.locator("section", has_text="Arguments")).to_contain_text(MARKUP[:-2])
    page.get_by_role("link", name=f"group tenant:{MARKUP}").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"group tenant:{MARKUP}")
    click_element(page, "Pause")
    expect(page.locator("#toast")).to_contain_text(MARKUP)
    for path in ("/", "/limits", "/usage?by=group", "/jobs"):
        page.goto(path)
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("main script, main img")).to_have_count(0)
    tasks.app.resume(f"group:tenant:{MARKUP}")

    tasks.latch("fixed").open()
    page.get_by_placeholder("Job or run id").fill(f" {jobs[0].id} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text(f"job {jobs[0].id}")
    click_element(page, "Retry")
    expect(page.locator("main .state")).to_have_text("succeeded")

    page.goto("/jobs?state=failed")
    page.get_by_label(f"Select job {jobs[1].id}").check()
    expect(page.locator("#live")).to_have_text("Held")
    click_element(page, "Retry selected")
    wait_until(lambda: jobs[1].status().state == "succeeded")

    click_element(page, "Delete…")
    click_element(page, "Not now")
    expect(page.locator("#toast")).to_be_empty()
    click_element(page, "Retry…")
    expect(page.locator("#toast")).to_contain_text('Retry 2 jobs with state "failed"?')
    assert tasks.app.counts()["failed"] == 2
    click_element(page, "Retry")
    expect(page.get_by_text("No job matches")).to_be_visible()
    assert [job.result(WAIT_TIMEOUT) for job in jobs] == [MARKUP] * 4


@on_sqlite
def test_a_consumers_concurrency_is_changed_and_its_dead_letters_are_redriven(project, page):
    tasks = project("""
        events = app.queue("events")

        @app.consumer("events", max_batch_size=1, max_concurrency=1, max_retries=0,
                      dead_letter_queue="dead")
        async def store(batch):
            with log.record_span("batch"):
                await latch("stored").await_open()
            if isinstance(body := batch.messages[0].body, str) and not latch("fixed").is_open():
                raise ValueError(body)
    """)
    tasks.start_supervisor("--workers=1")
    tasks.events.send_batch([*range(8), MARKUP])
    wait_until(lambda: tasks.log.get_open_spans())

    click_element(page, "Queues", "link")
    page.locator("#consumers").get_by_role("link", name="events").click()
    click_element(page, "Settings", "link")
    expect(page.locator("#reason")).to_contain_text("max_concurrency")
    expect(page.locator(".plot canvas")).to_have_count(3)
    page.get_by_role("spinbutton").fill("3")
    click_element(page, "Save")
    expect(page.locator("#reason")).to_contain_text("Why concurrency is 3")
    wait_until(lambda: len(tasks.log.get_open_spans()) == 3)
    assert tasks.log.get_peak_cost() == 3

    page.get_by_label("Automatic (recommended)").check()
    click_element(page, "Save")
    wait_until(lambda: len(tasks.log.get_open_spans()) == 9)
    assert tasks.events.status().max_concurrency is None

    tasks.latch("stored").open()
    click_element(page, "Messages", "link")
    expect(page.locator("#dead-letters")).to_contain_text(f"ValueError: {MARKUP}")
    tasks.latch("fixed").open()
    click_element(page, "Redrive")
    wait_until(lambda: tasks.events.status().acked == 9)
    expect(page.locator("#dead-letters")).to_contain_text("No message has run out")


@on_postgres
def test_a_run_is_approved_and_then_retried_with_a_raised_budget(project, page):
    tasks = project("""
        @app.task(cost_units=5)
        async def write(text):
            log.record_event("write")
            return text

        @app.workflow
        async def publish(wf, text):
            return await wf.step(write, text)

        @app.workflow(max_cost_units=8)
        async def review(wf, text):
            draft = await wf.step(write, text)
            if await wf.wait_for("approved"):
                return await wf.call(publish, draft)

        order = app.machine("order", initial="pending")
        order.state("pending", on={"pay": "paid"})
        order.state("paid", on={"ship": "done"})
        order.state("done", final=True)
    """)
    tasks.start_supervisor("--workers=1")
    run, order = tasks.review.using(tags={"by": MARKUP}).dispatch(MARKUP), tasks.order.dispatch({})

    click_element(page, "Runs", "link")
    click_element(page, f"by={MARKUP}", "link")
    expect(page.locator("tbody tr")).to_have_count(1)
    click_element(page, run.id, "link")
    expect(page.locator("#budgets")).to_contain_text("5 of 8 cost units")
    expect(page.get_by_label("Name")).to_have_value("approved")
    page.get_by_label("Value").fill("true")
    click_element(page, "Send signal")
    expect(page.locator("#budgets .note")).to_have_text(
        "max_cost_units refused a call that needs 5."
    )

    page.get_by_label("max_cost_units").fill("9")
    click_element(page, "Retry")
    expect(page.locator("#toast .bad")).to_contain_text("at least 10 units, and 9 is too low")

    page.get_by_label("max_cost_units").fill("10")
    click_element(page, "Retry")
    expect(page.locator("main .state").first).to_have_text("succeeded")
    expect(page.locator("#timeline").get_by_role("link", name="publish")).to_be_visible()
    assert (run.result(), tasks.log.count_entries("write")) == (MARKUP, 2)

    page.goto(f"/runs/{order.id}")
    expect(page.get_by_label("Name")).to_have_value("pay")
    click_element(page, "Send event")
    expect(page.locator("#current")).to_have_text("in paid")
    page.get_by_label("Name").fill("ship")
    page.get_by_label("Value").fill(f'{{"tracking": {10**30 + 1}}}')
    click_element(page, "Send event")
    assert order.result(WAIT_TIMEOUT) == {"tracking": 10**30 + 1}


@on_sqlite
def test_dashboard_supports_keyboard_narrow_viewport_and_dark_mode(app, page):
    app.group("tenant:*", cost_rate={"tokens": "90000000/day"})
    name = "a-long-name-" * 12

    @app.task(concurrency_group="tenant:{tenant}", cost_units={"tokens": 9})
    def sync(tenant): ...

    @app.workflow
    async def flow(wf):
        await wf.step(sync, name)
        await wf.wait_for(name)

    app.consumer("events")(lambda batch: None)
    app.queue("events").send(name, delay="1h")
    job, run = sync.enqueue(name), flow.dispatch()
    with run_inline_worker(app):
        wait_until(lambda: run.status().signals and app.counts()["succeeded"] == 2)

    page.goto("/limits")
    page.keyboard.press("/")
    page.keyboard.type("long-NAME\n")
    page.wait_for_url(re.compile("search="))
    link = page.get_by_role("link", name=name)
    for _ in range(20):
        page.keyboard.press("Tab")
        if link.evaluate("link => link === document.activeElement"):
            break
    with page.expect_response(re.compile("search=")):
        pass
    expect(link).to_be_focused()  # A refresh leaves the focus where it was.
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile(r"/limit\?"))

    page.set_viewport_size({"width": 360, "height": 740})
    paths = f"""{page.url} / /limits /queues /queue?name=events /queue/settings?name=events /jobs
        /jobs/{job.id} /runs /runs/{run.id} /workers /usage?by=group"""
    for path in paths.split():
        assert page.goto(path).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path

    expect(page.locator("html")).to_have_css("background-color", "rgb(244, 246, 248)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_css("background-color", "rgb(13, 18, 24)")


@on_sqlite
def test_offline_page_shows_stale_warning_and_recovers(page):
    warning = page.get_by_text("this page is out of date")
    page.context.set_offline(True)
    expect(warning).to_be_visible()
    page.context.set_offline(False)
    expect(warning).to_be_hidden()
    click_element(page, "Sign out")
    page.get_by_label("Token").fill(ADMIN)
    click_element(page, "Sign in")
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
    page.context.clear_cookies()  # As when the session ends under an open page.
    expect(page.get_by_label("Token")).to_be_visible()
