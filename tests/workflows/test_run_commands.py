"""Runs on the command line, which has none of their code."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.waiting import WAIT_TIMEOUT

ROOT = Path(__file__).parents[2]


@pytest.fixture
def research(app):
    @app.task(cost_units={"units": 5, "tokens": 100})
    def ask(word):
        return word

    @app.workflow
    async def specialist(wf):
        return await wf.step(ask, "[bold]\x1b[2J")

    @app.workflow(max_cost_units=20)
    async def research(wf, topic):
        await wf.call(specialist)
        await wf.for_each(ask, [1, 2])
        return await wf.wait_for("approved")

    return research


def test_runs_are_listed_shown_and_signalled(app, cli, research):
    run = research.using(tags={"tenant": "a=b"}).dispatch(2**53 + 1)
    app.work(once=True)
    [listed] = cli.read_json("runs", "--tag", "tenant=a=b", "--state", "waiting")
    assert (listed["id"], listed["budget"]) == (run.id, run.status().budget)
    assert cli.read_rows("runs", "--workflow", "research")[1].endswith('the signal "approved"')
    assert cli("runs", "--workflow", "none") == "No run matches.\n"
    assert cli("why", run.id) == 'it waits for the signal "approved"\n'

    shown = cli("show", run.id)
    assert "━━━━━━━━━━━━━━━·····  15 of 20" in shown
    assert "9007199254740993" in shown
    assert "\x1b" not in shown
    call, child, step, fan_out, wait = shown.splitlines()[-5:]
    assert call.startswith("├── call specialist (run ")
    assert child.startswith("│   └── specialist (run ")
    assert step.startswith("│       └── step ask (job ") and "[bold]" in step
    assert fan_out.startswith("├── for_each ask (2 jobs) succeeded")
    assert wait == "└── wait_for approved waiting"

    assert "JSON" in cli("signal", run.id, "approved", "NaN", status=2)
    sent = cli.read_json("signal", run.id, "approved", str(-(10**30)), "--event-id", "1")
    assert sent["id"] == run.id
    app.work(once=True)
    assert run.result(timeout=0) == cli.read_json("show", run.id)["result"] == -(10**30)
    assert "has succeeded" in cli("signal", run.id, "approved", status=1)


def test_runs_are_cancelled_retried_and_deleted(app, cli, research):
    runs = [research.using(max_cost_units={"tokens": 150}).dispatch(n) for n in range(3)]
    assert cli("cancel", runs[0].id) == "Cancelled 1 run.\n"
    app.work(once=True)
    shown = cli("show", runs[1].id)
    assert "100 of 150 tokens" in shown
    assert "would pass the max_cost_units" in shown
    assert cli("retry", "--workflow", "research", "--dry-run") == "Would retry 2 runs.\n"
    cli("retry", "--workflow", "research", "--max-cost-units", "tokens=300")
    assert "tokens" in cli("retry", runs[0].id, "--max-cost-units", "15", status=2)
    cli("retry", runs[0].id, "--max-cost-units", "tokens=300", "--max-state-bytes", "1kB")
    app.work(once=True)
    assert [run.status().signals for run in runs] == [["approved"]] * 3
    assert cli("delete", "--workflow", "research") == "Deleted 3 runs.\n"
    assert app.runs() == app.jobs() == []


def test_machine_is_shown_and_accepts_events(app, cli):
    door = app.machine("door", initial="shut")
    door.state("shut", on={"open": "ajar"}).state("ajar")
    machine_run = door.dispatch()
    assert "must be a dict" in cli("signal", machine_run.id, "open", "3", status=2)
    cli("signal", machine_run.id, "open", '{"by": "cat"}')
    app.work(once=True)
    rows = cli.read_rows("show", machine_run.id)
    assert {"current ajar", 'data {"by": "cat"}', "└── transition open from shut to ajar"} <= {
        *rows
    }


def test_invalid_commands_change_nothing(app, cli, research):
    run = research.using(max_cost_units=0).dispatch("solar")
    job = app.task(lambda: 1 / 0, name="broken", max_attempts=1).enqueue()
    app.work(once=True)
    assert "NAME=VALUE" in cli("runs", "--tag", "acme", status=2)
    assert "not JSON" in cli("signal", run.id, "approved", "yes", status=2)
    assert "not of a run" in cli("signal", job.id, "approved", status=1)
    assert "Only runs" in cli("retry", job.id, "--max-cost-units", "5", status=2)
    assert "max_cost_units" in cli("retry", run.id, "--max-cost-units", "lots", status=2)
    assert "--state" in cli("retry", "--workflow", "research", "--queue", "default", status=2)
    assert run.status().state == job.status().state == "failed"


def test_research_agent_example_runs(tmp_path):
    command = [sys.executable, ROOT / "examples/research_agent.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=WAIT_TIMEOUT)
    assert output.count("- notes on solar") == 5
    assert "Stopped: " in output
    assert "'cost_units': 27" in output


def test_show_has_the_progress_of_a_new_fan_out_and_the_numbers_for_a_retry(app, cli):
    app.queue("unserved")
    echo = app.task(lambda value: value, name="echo")

    @app.workflow
    async def flow(wf):
        await wf.for_each(echo, [1, 2])
        await wf.for_each(echo.using(queue="unserved"), [1, 2, 3])

    run = flow.dispatch()
    app.work(once=True, queue="default")
    assert run.status().progress == (0, 3)
    run.cancel()
    assert "for_each echo (3 jobs) (call 2) cancelled" in cli("show", run.id)
