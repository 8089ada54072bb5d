"""The runaway agent and the tutorial, each run under the fake provider's command."""

import re
import subprocess
import sys
from pathlib import Path

from support.examples import BLOCK
from support.marks import on_sqlite
from support.waiting import WAIT_TIMEOUT

ROOT = Path(__file__).parents[2]
FAKE_PROVIDER = [sys.executable, "-m", "headrace.llm.fake_provider"]


def read_first_example(page):
    return BLOCK.search((ROOT / page).read_text())["shown"]


def run_with_fake_provider(tasks, *command):
    return subprocess.run(
        [*FAKE_PROVIDER, *command],
        cwd=tasks.directory,
        env=tasks.build_environment(),
        capture_output=True,
        text=True,
        timeout=WAIT_TIMEOUT,
    )


def parse_bill(result):
    return int(re.search(r"billed ([\d,]+) microdollars", result.stderr)[1].replace(",", ""))


@on_sqlite
def test_agent_of_the_readme_and_the_demo_stops_at_its_cap(project):
    example = ROOT / "examples/runaway_agent.py"
    assert read_first_example("README.md") == example.read_text()
    result = run_with_fake_provider(project(), sys.executable, example)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Stopped:")
    assert 18_000 <= parse_bill(result) <= 20_000
    assert "BudgetExceeded" in result.stderr and "Traceback" not in result.stderr


def test_tutorial_streams_for_one_tenant_and_refuses_the_other(project):
    source = read_first_example("docs/tutorial.md")
    assert len(source.splitlines()) < 60
    result = run_with_fake_provider(project(), sys.executable, "-c", source)
    assert result.returncode == 0, result.stderr
    draft, revision, acme_usage, refusal, globex_usage = result.stdout.splitlines()
    assert "What is a headrace?" in draft and "Make it shorter." in revision
    assert acme_usage.startswith(f"acme has used {parse_bill(result):,} of")
    assert refusal.startswith('Stopped: The group "tenant:globex"')
    assert globex_usage.startswith("globex has used 0 of")


@on_sqlite
def test_fake_provider_reports_the_exit_status_or_a_missing_program(project):
    tasks = project()
    assert run_with_fake_provider(tasks, sys.executable, "-c", "exit(3)").returncode == 3
    result = run_with_fake_provider(tasks, "./missing")
    assert result.returncode == 1 and "Cannot run './missing'" in result.stderr
