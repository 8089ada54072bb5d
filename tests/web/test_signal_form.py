"""The form that sends a signal, in Chromium."""

from playwright.sync_api import expect

from support import wait_until
from support.browser import click_element
from support.inline_worker import run_inline_worker
from support.marks import on_sqlite


@on_sqlite
def test_on_a_phone_the_form_comes_first_and_no_duration_is_clipped(app, page):
    echo = app.task(name="echo")(lambda text: text)

    @app.workflow
    async def review(wf):
        await wf.step(echo, "word " * 50)
        await wf.wait_for("approved")

    run = review.dispatch()
    with run_inline_worker(app):
        wait_until(lambda: run.status().signals)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"/runs/{run.id}")
    expect(page.get_by_role("button", name="Send signal")).to_be_in_viewport()
    assert page.locator("#timeline .scroll").evaluate("e => e.scrollWidth <= e.clientWidth")


@on_sqlite
def test_a_rejected_event_is_corrected_on_a_frozen_page(app, page):
    order = app.machine("order", initial="pending")
    order.state("pending", on={"pay": "paid"})
    order.state("paid", final=True)
    run = order.dispatch({})
    with run_inline_worker(app):
        wait_until(lambda: run.status().signals)
        page.goto(f"/runs/{run.id}")
        click_element(page, "Live")
        page.get_by_label("Name").fill("ship")
        click_element(page, "Send event")
        expect(page.locator("#toast")).to_contain_text('does not take "ship"')
        expect(page.locator("#timeline")).to_contain_text("ship")
        page.get_by_label("Name").fill("pay ")
        click_element(page, "Send event")
        expect(page.locator("#current")).to_have_text("in paid")


@on_sqlite
def test_form_sends_the_typed_value_to_the_displayed_wait_once(app, page):
    @app.workflow
    async def review(wf):
        return [await wf.wait_for("approved", type=bool) for _ in range(2)]

    def send_signal(value, name="approved"):
        page.get_by_label("Name").fill(name)
        page.get_by_label("Value").fill(value)
        click_element(page, "Send signal")

    run = review.dispatch()
    with run_inline_worker(app):
        wait_until(lambda: run.status().signals)
        page.goto(f"/runs/{run.id}")
        expect(page.locator("#signal button")).to_have_count(1)
        send_signal("true", "aproved")
        expect(page.locator("#toast .warn")).to_contain_text('Did you mean "approved"?')
        expect(page.locator("#facts")).to_contain_text("aproved")
        send_signal('"no"')
        expect(page.locator("#toast .bad")).to_contain_text("must be a JSON boolean")

        page.route(f"**/runs/{run.id}", lambda route: route.abort())  # The page stays as it is.
        send_signal("false")
        wait_until(lambda: len(run.history()) == 2)
        expect(page.locator("#toast .good")).to_be_visible()
        send_signal("false")
        expect(page.locator("#toast .bad")).to_contain_text("answered already")
        page.unroute_all()
        expect(page.get_by_label("Value")).to_have_value("")  # The next wait resets the form.
        send_signal("true")
        assert run.result(10) == [False, True]
