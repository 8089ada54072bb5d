"""The forms of limits and tenants in Chromium, with a network that fails."""

import re

import pytest
from playwright.sync_api import expect

from support import wait_until
from support.browser import click_element
from support.inline_worker import run_inline_worker
from support.marks import on_sqlite
from support.waiting import WAIT_TIMEOUT

pytestmark = on_sqlite

ACME = "group:tenant:acme"


@pytest.fixture
def tenant_page(app, page):
    app.group("tenant:*", quota={"cents": "100/month"})
    app.define_plan("pro", quota={"cents": "5000/month"})

    @app.task(concurrency_group="tenant:{tenant}", cost_units={"cents": 40})
    async def ask(tenant: str) -> None: ...

    job = ask.enqueue("acme")
    with run_inline_worker(app):
        job.result(WAIT_TIMEOUT)
    page.goto(f"/limit?name={ACME}")
    return page


def refresh_page(page):
    with page.expect_response(re.compile(r"/limit\?")):
        page.evaluate("htmx.trigger('#main', 'refresh')")


def test_a_plan_is_changed_and_credit_is_added_once_when_a_response_is_lost(app, tenant_page):
    page, toast = tenant_page, tenant_page.locator("#toast")
    page.get_by_label("New plan").select_option("pro")
    page.get_by_label("New plan").blur()
    refresh_page(page)
    click_element(page, "Change plan")
    expect(page.locator("#quotas")).to_contain_text("40 of 5,000 a month used")
    expect(page.get_by_label("New plan")).to_have_value("pro")

    page.route("**/limit/credit", lambda route: (route.fetch(), route.abort()), times=1)
    amount = page.get_by_label("Amount of credit")
    amount.fill("250")
    amount.press("Enter")
    expect(toast).to_contain_text("That failed")
    refresh_page(page)
    expect(page.locator("#credit")).to_have_text("250 cents")
    amount.press("Enter")
    expect(toast).to_contain_text("Nothing more was added")
    assert app.get_quota(ACME)["cents"].credit == 250

    expect(amount).to_have_value("")
    amount.fill("250")
    amount.press("Enter")
    expect(page.locator("#credit")).to_have_text("500 cents")


def test_another_amount_is_added_after_a_response_is_lost(app, tenant_page):
    page, amount = tenant_page, tenant_page.get_by_label("Amount of credit")
    page.route("**/limit/credit", lambda route: (route.fetch(), route.abort()), times=1)
    for text, outcome in (("250", "That failed"), ("50", "Added 50 cents")):
        amount.fill(text)
        amount.press("Enter")
        expect(page.locator("#toast")).to_contain_text(outcome)
    assert app.get_quota(ACME)["cents"].credit == 300


def test_many_meters_do_not_squeeze_the_names_on_the_usage_page(app, page):
    app.group("tenant:*")
    cost = {f"a_meter_with_a_long_name_{n}": 1 for n in range(6)}
    ask = app.task(name="ask", concurrency_group="tenant:acme", cost_units=cost)(lambda: None)
    with run_inline_worker(app):
        ask.enqueue().result(WAIT_TIMEOUT)
    page.goto("/usage?by=group")
    assert (
        page.get_by_role("link", name="tenant:acme").evaluate("e => e.getClientRects().length") == 1
    )


def test_a_save_that_does_not_reach_the_server_says_that_it_failed(app, tenant_page):
    page, toast = tenant_page, tenant_page.locator("#toast")
    field = page.get_by_label("concurrency_limit")
    field.fill("3")
    field.press("Enter")
    expect(page.get_by_role("button", name="Remove")).to_be_visible()
    page.context.set_offline(True)
    field.fill("9")
    field.press("Enter")
    expect(toast).to_have_text(re.compile("^That failed: the server did not answer"))
    page.context.set_offline(False)
    page.route("**/limit/set", lambda route: route.fulfill(status=502, body="<h1>Proxy</h1>"))
    field.press("Enter")
    expect(toast).to_have_text("That failed with HTTP status 502.")
    assert app.limits(ACME).override == {"concurrency_limit": 3}


def test_automatic_is_saved_despite_a_stale_number_and_leaves_no_override(app, page):
    app.consumer("events")(lambda batch: None)
    with run_inline_worker(app):
        wait_until(lambda: app.overview().supervisors)
    app.set_limit("queue:events", max_concurrency=3)
    page.goto("/queue/settings?name=events")
    expect(page.locator("#concurrency")).to_contain_text("overridden")
    page.get_by_role("spinbutton").fill("999")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#toast .bad")).to_contain_text("250")
    page.get_by_label("Automatic (recommended)").check()
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#concurrency")).not_to_contain_text("overridden")
    assert app.limits("queue:events").override == {}


def test_the_search_of_usage_leads_to_the_tenant(tenant_page):
    page = tenant_page
    page.goto("/usage?by=group")
    page.get_by_label("Search by name").fill("ACM ")
    page.get_by_label("Sort by").select_option(label="Most cents")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("[aria-sort]")).to_contain_text("cents")
    page.get_by_role("link", name="tenant:acme").click()
    expect(page.locator("#spend tbody")).to_contain_text("40")
