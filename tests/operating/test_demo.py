"""`headrace demo`, checked against its mock provider's counts."""

import json
import re
import signal
from contextlib import closing

import httpx
import pytest

from headrace import App
from support import wait_until
from support.project import is_alive


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.fixture
def temp_directory(tmp_path):
    (directory := tmp_path / "scratch").mkdir()
    return directory


def test_provider_refuses_nothing_and_tenants_share_it_by_cost(project, temp_directory):
    tasks = project()
    before = set(tasks.directory.iterdir())
    result = tasks.run_command(
        "demo", "--duration=3s", "--json", env={"TMPDIR": str(temp_directory)}
    )
    assert result.returncode == 0, result.stderr
    stats = json.loads(result.stdout)
    assert stats["refused"] == 0
    tokens = [tenant["tokens"] for tenant in stats["tenants"].values()]
    assert len(tokens) == 3
    # They can differ by the requests that were in flight, and no more.
    assert max(tokens) - min(tokens) <= 12 * 700
    assert set(tasks.directory.iterdir()) == before
    assert list(temp_directory.iterdir()) == []


def test_provider_does_refuse_a_client_with_no_limits(project):
    result = project().run_command("demo", "--duration=3s", "--no-limits")
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"429 answers +(\d+)", result.stdout)[1]) > 0


def test_dashboard_shows_the_demo_until_it_is_stopped(project, temp_directory):
    demo = project().spawn_command(
        "demo", "--serve", "--port=0", env={"TMPDIR": str(temp_directory)}
    )
    site, token = wait_until(lambda: re.search(r"(http://\S+)/#token=(\S+)", demo.output)).groups()
    headers = {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=site, headers=headers, trust_env=False, timeout=30) as client:
        wait_until(lambda: client.get("/api/jobs?state=succeeded").text.count("complete"))
    [database] = temp_directory.glob("*/demo.db")
    with closing(App(f"sqlite:///{database}")) as app:
        wait_until(lambda: any("approved" in run.signals for run in app.runs()))
        wait_until(lambda: app.messages("clicks").status().acked)
    children = demo.list_descendants()
    demo.signal(signal.SIGTERM)
    assert demo.wait() == 0
    assert "What the provider counted" in demo.output
    wait_until(lambda: not any(is_alive(child.pid) for child in children))
    assert list(temp_directory.iterdir()) == []
