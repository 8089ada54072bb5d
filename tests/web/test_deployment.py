"""The dashboard over time, and behind a proxy that ends TLS."""

import asyncio
import ssl
import threading
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import trustme
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from headrace.usage import series
from headrace.web import auth
from headrace.web.tokens import SESSION_SECONDS
from support.browser import click_element
from support.web_server import ADMIN, serve_site


async def copy_stream(reader, writer):
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
    finally:
        writer.close()


async def forward_connection(port, reader, writer):
    upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
    copies = copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer)
    await asyncio.gather(*copies, return_exceptions=True)


@contextmanager
def serve_tls_proxy(upstream_url):
    """Yield the URL of a loopback proxy that ends TLS, and adds no X-Forwarded header."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    handler = partial(forward_connection, httpx.URL(upstream_url).port)
    started, proxy = threading.Event(), SimpleNamespace()

    async def run_proxy():
        server = await asyncio.start_server(handler, "127.0.0.1", 0, ssl=context)
        proxy.port, proxy.loop = server.sockets[0].getsockname()[1], asyncio.get_running_loop()
        proxy.stopped = asyncio.Event()
        started.set()
        await proxy.stopped.wait()
        server.close()
        server.abort_clients()

    thread = threading.Thread(target=asyncio.run, args=[run_proxy()], daemon=True)
    thread.start()
    started.wait()
    try:
        yield f"https://127.0.0.1:{proxy.port}"
    finally:
        proxy.loop.call_soon_threadsafe(proxy.stopped.set)
        thread.join()


def test_dashboard_works_behind_tls_proxy_under_path_prefix(sqlite_app, browser):
    job = sqlite_app.task(name="export")(lambda: None).enqueue()
    with (
        serve_site(sqlite_app, lambda site: Starlette(routes=[Mount("/ops/jobs", site)])) as site,
        serve_tls_proxy(site.url) as origin,
        browser.new_context(ignore_https_errors=True) as context,
    ):
        root, page, responses = f"{origin}/ops/jobs", context.new_page(), []
        page.on("response", lambda response: responses.append((response.url, response.status)))
        page.goto(f"{root}/#token={ADMIN}")
        expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
        [cookie] = context.cookies()
        assert (cookie["secure"], cookie["httpOnly"], cookie["path"]) == (True, True, "/ops/jobs")

        click_element(page, "Jobs", "link")
        click_element(page, job.id, "link")
        click_element(page, "Cancel")
        expect(page.locator("main .state")).to_have_text("cancelled")
        click_element(page, "Sign out")
        expect(page.get_by_label("Token")).to_be_visible()
        assert context.cookies() == []
    assert [url for url, status in responses if not url.startswith(root) or status > 401] == []


@pytest.mark.parametrize(("margin", "status"), [(-60, 200), (60, 401)])
def test_server_rejects_a_session_cookie_after_its_expiry(sqlite_site, monkeypatch, margin, status):
    with httpx.Client(base_url=sqlite_site.url, trust_env=False, verify=False) as client:
        client.post("/sign-in", data={"token": ADMIN})
        later = time.time() + SESSION_SECONDS + margin
        monkeypatch.setattr(auth, "time", SimpleNamespace(time=lambda: later))
        page = client.get("/jobs?state=failed")
        refresh = client.get("/jobs", headers={"HX-Request": "true"})
        assert (page.status_code, client.get("/api/jobs").status_code) == (status, status)
    is_expired = status == 401
    assert ('name="next_path" value="/jobs?state=failed"' in page.text) == is_expired
    assert ("HX-Refresh" in refresh.headers) == is_expired


def test_usage_older_than_a_day_is_reported_after_rollup(app, site):
    now = int(time.time())
    rows = [
        ("task", at, "default", task, task, "units", 1, 0, 1.0, 0.5, 0.0, 2.0, 0.0, at, 0)
        for task, days in (("aged_3_days", 3), ("aged_20_days", 20), ("aged_60_days", 60))
        for at in range(now - days * 86_400, now - days * 86_400 + 100)
    ]
    app.client.run_write(lambda tx: tx.execute(series.UPSERT_SUMS, span=1, r=rows))
    for _ in series.RETENTION_BY_SPAN:
        app.client.run_write(series.roll_up_rows)

    tasks = ["aged_3_days", "aged_20_days", "aged_60_days"]
    for count, since in enumerate(["24h", "7d", "30d", "all"]):
        page = site.client.get("/usage", params={"by": "task", "since": since}).text
        assert [task for task in tasks if task in page] == tasks[:count]
    points = site.get("/api/usage/series", since="30d", step="1d")
    assert sum(point["invocations"] for point in points) == 200
