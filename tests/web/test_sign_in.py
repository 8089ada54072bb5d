"""The printed sign-in link, in Chromium."""

from playwright.sync_api import expect

from support.browser import click_element
from support.marks import on_sqlite
from support.web_server import ADMIN


@on_sqlite
def test_token_leaves_the_address_and_signs_in_from_any_page(page):
    heading, token_field = page.get_by_role("heading", level=1), page.get_by_label("Token")
    # The first link changes only the fragment, and the second loads a page.
    for path, title in (("/", "Overview"), ("/jobs", "Jobs")):
        page.goto(f"{path}#token={ADMIN}")
        page.wait_for_url(lambda url: "token" not in url)
        click_element(page, "Sign out")
        expect(token_field).to_be_visible()

        page.goto(f"{path}#token={ADMIN}")
        expect(heading).to_have_text(title)
        assert "token" not in page.url

    click_element(page, "Sign out")
    expect(token_field).to_be_visible()
    assert page.goto("/sign-in").ok
    token_field.fill(ADMIN)
    click_element(page, "Sign in")
    expect(heading).to_have_text("Overview")
