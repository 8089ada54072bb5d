"""The commands that need only the database."""

import json
import os
import signal

import click
import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from headrace import Fail, State
from headrace.cli import main
from support import wait_until
from support.marks import on_postgres

ESCAPES = "\x1b[2J\x9b31m\u202e[bold]x[/bold] :smile:"


@pytest.fixture
def job_ids(app):
    """A job in each state that needs no worker to keep it there."""

    @app.task(max_attempts=2, retry_delay=0)
    def echo(value, error=None):
        if error:
            raise ValueError(error)
        return value

    jobs = {
        "succeeded": echo.enqueue([2**53 + 1, 10**30]),
        "failed": echo.enqueue(1, "Out of Cheese"),
        "cancelled": echo.enqueue(2),
        "waiting": echo.using(delay="1h").enqueue(3),
    }
    jobs["cancelled"].cancel()
    app.work(once=True)
    return {state: job.id for state, job in jobs.items()}


def test_status_shows_each_limits_use_and_who_waits_on_it(cli, provider_task, hold_running_jobs):
    jobs = provider_task.enqueue_many([("acme", 5)] * 2 + [("zeta", 4)] * 3)
    jobs[2].cancel()
    with hold_running_jobs(2):
        rows, report = cli.read_rows("status"), cli.read_json("status")
    [limit] = [limit for limit in report["limits"] if limit["waiting"]]
    used = limit["caps"][0]["used"]
    assert (limit["name"], limit["waiting"], used) == ("group:llm", 2, 9)
    assert any(row.startswith("providers 2 2 0 0 1 ") for row in rows)
    assert "group:llm cost_budget ━━━━━━━━━━━· 9 of 10 2 2" in rows
    assert any(row.startswith('2 providers group "llm": 9 of 10 cost units') for row in rows)
    assert any(f":{os.getpid()} live default, providers 2" in row for row in rows)


def test_status_of_an_idle_database_says_how_to_start(cli):
    cli("migrate")
    assert "There are no jobs." in cli("status")
    assert "headrace work" in cli("status")


def test_status_lists_workflows_and_consumers(cli, app):
    @app.workflow
    async def review(wf):
        await wf.wait_for("approved")

    review.dispatch()
    app.queue("events").send_batch([1, 2, 3])
    rows = cli.read_rows("status")
    assert (
        rows[rows.index("WORKFLOWS UNFINISHED SUCCEEDED FAILED CANCELLED") + 1] == "review 1 0 0 0"
    )
    assert any(row.startswith("CONSUMERS BACKLOG OLDEST AGE") for row in rows)
    assert any(row.startswith("events 3 ") for row in rows)


@pytest.mark.parametrize("flags", [(), ("--json",)], ids=["tables", "json"])
def test_watch_follows_changes_until_ctrl_c(project, flags):
    tasks = project("@app.task\ndef latecomer(): pass")
    tasks.app.counts()
    watcher = tasks.spawn_command("status", "--watch", "--every", "100ms", *flags)
    wait_until(lambda: watcher.output)
    tasks.latecomer.enqueue()
    wait_until(lambda: "latecomer" in watcher.output)
    watcher.signal(signal.SIGINT)
    assert watcher.wait() == 0
    if flags:
        assert json.loads(watcher.output.splitlines()[0])["queues"] == []


@on_postgres
def test_watch_survives_an_outage(project, postgres_server):
    tasks = project("@app.task\ndef latecomer(): pass")
    tasks.app.counts()
    watcher = tasks.spawn_command("status", "--watch", "--every", "100ms")
    wait_until(lambda: "There are no jobs" in watcher.output)
    name = conninfo_to_dict(tasks.url)["dbname"]
    with psycopg.connect(postgres_server, autocommit=True) as server:
        server.execute(f'ALTER DATABASE "{name}" ALLOW_CONNECTIONS false')
        server.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name]
        )
        wait_until(lambda: "Cannot connect" in watcher.output)
        server.execute(f'ALTER DATABASE "{name}" ALLOW_CONNECTIONS true')
    tasks.latecomer.enqueue()
    wait_until(lambda: "latecomer" in watcher.output)


def test_jobs_lists_the_newest_first_and_pages(cli, job_ids):
    ids = list(job_ids.values())
    assert [job["id"] for job in cli.read_json("jobs")] == ids[::-1]
    page = cli.read_json("jobs", "--oldest-first", "--limit", "2", "--after", ids[0])
    assert [job["id"] for job in page] == ids[1:3]
    header, row = cli.read_rows("jobs", "--error", "cheese", "--since", "1h", "--task", "echo")
    assert header == "ID STATE TASK QUEUE ATTEMPTS ENQUEUED ERROR"
    assert row.startswith(f"{job_ids['failed']} failed echo default 2/2 ")
    assert row.endswith("ValueError: Out of Cheese")
    assert cli("jobs", "--since", "2999-01-01T00:00Z") == "No job matches.\n"
    assert cli.read_json("jobs", "--group", "nobody") == []


def test_show_has_arguments_results_and_every_traceback(cli, job_ids):
    numbers = [2**53 + 1, 10**30]
    output = cli.read_json("show", job_ids["succeeded"])
    assert (output["args"], output["result"], output["why"]) == ({"value": numbers}, numbers, None)
    assert f"result {numbers}" in cli.read_rows("show", job_ids["succeeded"])
    failed = cli("show", job_ids["failed"])
    assert failed.count("raise ValueError(error)") == 2
    assert "Error 2\nTraceback" in failed
    assert any(
        row.startswith("why delayed until") for row in cli.read_rows("show", job_ids["waiting"])
    )


def test_show_truncates_a_long_value_except_in_json(cli, app):
    job = app.task(lambda text: None, name="long").enqueue("x" * 100_000)
    assert len(cli("show", job.id)) < 3_000
    assert len(cli.read_json("show", job.id)["args"]["text"]) == 100_000


def test_why_matches_job_why(cli, provider_task, hold_running_jobs):
    last = provider_task.enqueue_many([("acme",)] * 3)[-1]
    with hold_running_jobs(2):
        assert cli("why", last.id) == last.why() + "\n"
        assert cli.read_json("why", last.id) == {
            "id": last.id,
            "state": "waiting",
            "why": last.why(),
        }


def test_terminal_escapes_in_user_text_are_neutralized(cli, app):
    app.group("tenant:*", concurrency_limit=1)

    @app.task(concurrency_group="tenant:{tenant}")
    def fail(tenant, text):
        raise Fail(text)

    job = fail.enqueue("[red]\u202e", ESCAPES)
    app.work(once=True)
    app.pause("group:tenant:[red]\u202e")
    for command in (["jobs"], ["show", job.id], ["why", job.id], ["status"], ["limit"]):
        for output in (cli(*command), cli(*command, "--json")):
            assert not set(output) & set("\x1b\x9b\u202e")
            assert "[bold]x[/bold] :smile:" in output or "tenant:[red]" in output
    assert cli.read_json("show", job.id)["args"]["text"] == ESCAPES


def test_retry_cancel_and_delete_take_ids(cli, app, job_ids):
    failed, cancelled = job_ids["failed"], job_ids["cancelled"]
    assert cli("retry", failed, cancelled, "--dry-run") == "Would retry 2 jobs.\n"
    assert app.counts()[State.WAITING] == 1
    assert cli("retry", failed, cancelled, failed) == "Retried 2 jobs.\n"
    assert cli("cancel", failed) == "Cancelled 1 job.\n"
    assert cli.read_json("delete", cancelled) == {"count": 1, "dry_run": False}
    assert [job.state for job in app.jobs()] == ["succeeded", "cancelled", "waiting"]


def test_retry_cancel_and_delete_take_filters(cli, app, job_ids):
    assert cli("retry", "--task", "echo") == "Retried 1 job.\n"
    assert cli.read_json("cancel", "--queue", "default", "--dry-run") == {
        "count": 2,
        "dry_run": True,
    }
    assert cli("cancel", "--state", "waiting") == "Cancelled 2 jobs.\n"
    assert cli("delete", "--state", "cancelled") == "Deleted 3 jobs.\n"
    assert [job.id for job in app.jobs()] == [job_ids["succeeded"]]


def test_one_wrong_id_changes_nothing(cli, app, job_ids):
    before = app.counts()
    assert "999" in cli("delete", job_ids["failed"], "999", status=1)
    assert "is succeeded" in cli("retry", job_ids["failed"], job_ids["succeeded"], status=1)
    assert "is failed" in cli("cancel", job_ids["waiting"], job_ids["failed"], status=1)
    assert app.counts() == before


def test_pause_holds_a_queue_until_resume(cli, app, provider_task, latch):
    latch.open()
    job = provider_task.enqueue("acme")
    assert cli("pause", "queue:providers") == 'Paused the queue "providers".\n'
    app.work(once=True)
    assert cli("why", job.id) == 'queue "providers" is paused\n'
    assert cli.read_json("resume", "queue:providers")["paused"] is False
    app.work(once=True)
    assert job.status().state is State.SUCCEEDED
    cli("pause", "group:tenant:*")
    assert "still paused" in cli("resume", "group:tenant:acme")
    assert 'Did you mean "queue:providers"?' in cli("pause", "queue:provders", status=1)


def test_limit_changes_what_runs(cli, app, provider_task, hold_running_jobs):
    jobs = provider_task.enqueue_many([("acme",)] * 5)
    with hold_running_jobs(2):
        cli("limit", "group:tenant:acme", "--concurrency-limit", "4")
        wait_until(lambda: app.counts()[State.RUNNING] == 4)
        rows = cli.read_rows("limit", "group:tenant:acme")
        listed = cli.read_rows("limit", "--search", "ACM")
    assert f"running 4 (jobs {', '.join(job.id for job in jobs[:4])})" in rows
    assert f"waiting 1 (job {jobs[4].id})" in rows
    assert "concurrency_limit 2 4 ━━━━━━━━━━━━ 4 of 4" in rows
    assert listed[1:] == ["group:tenant:acme concurrency_limit ━━━━━━━━━━━━ 4 of 4 4 1 overridden"]


def test_limit_reads_every_kind_of_value(cli):
    def set_override(*flags):
        return cli.read_json("limit", "queue:q", *flags)["override"]

    cli("migrate")
    assert set_override("--rate", "10/s", "--rate", "500/min", "--cost-budget", "30") == {
        "rate": ["10/s", "500/min"],
        "cost_budget": 30,
    }
    meters = ["--cost-rate", "tokens=900/min", "--cost-rate", "5/day"]
    assert set_override("--rate", "declared", "--cost-budget", "unlimited", *meters) == {
        "cost_budget": "unlimited",
        "cost_rate": {"tokens": "900/min", "units": "5/day"},
    }
    assert any("tokens=900/min, units=5/day" in row for row in cli.read_rows("limit", "queue:q"))
    assert set_override("--reset", "--max-concurrency", "auto") == {"max_concurrency": "auto"}
    assert set_override("--reset") == set_override("--reset") == {}


def test_usage_errors_exit_with_2_and_name_the_cause(cli):
    cli("migrate")
    for arguments, cause in {
        "retry": "either ids, or filters",
        "delete 1 --task x": "either ids, or filters",
        "jobs --state done": "succeeded",
        "jobs --since yesterday": "must be a duration",
        "jobs --limit 0": "from 1 to",
        "pause providers": '"queue:providers"',
        "limit --rate 1/s": "Name the limit",
        "limit group:a --rate fast": "rate",
        "limit group:a --cost-budget -3": "from 1 to",
        "limit group:a --cost-budget 1.5": "whole number",
        "limit group:a --max-concurrency 3": "no option",
        "status --watch --every soon": "soon",
        "statsu": "status",
    }.items():
        assert cause in cli(*arguments.split(), status=2), arguments
    assert cli.read_json("limit") == []


def test_only_migrate_creates_tables(cli):
    assert "headrace migrate" in cli("status", status=1)
    assert cli("migrate").startswith("Created the tables")
    assert "up to date" in cli("migrate")
    assert cli.read_json("jobs") == []
    assert "No job" in cli("show", "x'; --", status=1)


@pytest.mark.parametrize("url", [None])
def test_wrong_directory_or_url_creates_no_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no database at" in cli("status", status=1)
    assert "typo.db" in cli("jobs", "--url", "sqlite:///typo.db", status=1)
    assert "must look like" in cli("jobs", "--url", "jobs.db", status=1)
    assert list(tmp_path.iterdir()) == []
    cli("migrate")
    assert str(tmp_path / "headrace.db") in cli("status")


@pytest.mark.parametrize("url", [None])
def test_every_command_and_flag_has_help(cli):
    def check_help(command, path):
        assert command.help, path
        assert all(p.help for p in command.params if isinstance(p, click.Option)), path
        assert cli(*path, "--help").startswith("Usage: headrace")
        if isinstance(command, click.Group):
            for name in command.list_commands(None):
                check_help(command.get_command(None, name), [*path, name])

    check_help(main, [])
    assert "..." not in cli("--help").partition("Commands:")[2]
