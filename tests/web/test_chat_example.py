"""The chat example in Chromium, with the real SDK and the fake provider."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from support import wait_until
from support.marks import on_sqlite
from support.programs import find_free_port
from support.waiting import WAIT_TIMEOUT

EXAMPLE = Path(__file__).parents[2] / "examples/chat"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def chat_url(project):
    p, port = project(), find_free_port()
    url = f"http://127.0.0.1:{port}"
    uvicorn = ["-m", "uvicorn", f"--app-dir={EXAMPLE}", f"--port={port}", "chat:api"]
    command = [sys.executable, "-m", "headrace.llm.fake_provider", sys.executable, *uvicorn]

    def is_server_ready():
        with suppress(httpx.ConnectError):
            return httpx.get(url, trust_env=False, timeout=WAIT_TIMEOUT).is_success

    with subprocess.Popen(command, cwd=p.directory, env=p.build_environment()) as server:
        try:
            wait_until(is_server_ready)
            yield url
        finally:
            server.terminate()


@on_sqlite
def test_chat_page_streams_tokens_as_text_and_obeys_stop_and_plans(chat_url, browser):
    with browser.new_page() as page:
        reply, notice = page.locator(".assistant").last, page.locator(".notice").last

        def send_message(text):
            page.get_by_label("Message").fill(text)
            page.get_by_role("button", name="Send").click()

        page.goto(chat_url)
        page.evaluate("""() => {
            window.replyTexts = new Set();
            const record = () => replyTexts.add(document.querySelector(".assistant")?.textContent);
            new MutationObserver(record).observe(document.body, {subtree: true, childList: true});
        }""")
        send_message(MARKUP)
        expect(reply).to_contain_text("every request.")
        assert reply.text_content().startswith(f'You said: "{MARKUP}"')
        assert page.locator("img").count() == 0
        assert page.evaluate("replyTexts.size") > 20  # One for each token.

        # The fake provider quotes these 100 words, so the reply takes 4 seconds.
        send_message("a " * 100)
        expect(reply).to_contain_text('You said: "a')
        page.get_by_role("button", name="Stop").click()
        expect(notice).to_have_text("Stopped.")
        expect(reply).not_to_contain_text("every request.")

        long_message = "b" * 3000  # Its reservation exceeds the free plan's quota.
        send_message(long_message)
        expect(notice).to_contain_text("quota")
        page.get_by_role("button", name="Use pro plan").click()
        expect(page.locator("#quota")).to_contain_text("of $5.0000")
        send_message(long_message)
        expect(reply).to_contain_text("every request.")
