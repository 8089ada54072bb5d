from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from headrace import App
from support.programs import find_program
from support.waiting import WAIT_TIMEOUT
from support.web_server import ADMIN, serve_site

expect.set_options(timeout=WAIT_TIMEOUT * 1000)


@pytest.fixture
def sqlite_app(sqlite_url):
    """For what never reaches the database, and so is the same on both."""
    with closing(App(sqlite_url)) as app:
        yield app


@pytest.fixture
def sqlite_site(sqlite_app):
    with serve_site(sqlite_app) as site:
        yield site


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"))


@pytest.fixture
def page(browser, url):
    """Signed in to a server that declares no tasks. A script error or outside request fails."""
    app_without_tasks, errors = App(url), []
    with serve_site(app_without_tasks) as site, browser.new_context(base_url=site.url) as context:
        page = context.new_page()
        page.set_default_timeout(WAIT_TIMEOUT * 1000)
        page.on("pageerror", errors.append)
        page.on("console", lambda m: "Content Security" in m.text and errors.append(m.text))
        page.on("request", lambda r: r.url.startswith(site.url) or errors.append(r.url))
        page.on("dialog", lambda d: (d.type == "confirm" or errors.append(d), d.accept()))
        page.goto(f"/#token={ADMIN}")
        expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
        yield page
    app_without_tasks.close()
    assert errors == []
