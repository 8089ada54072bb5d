"""PostgreSQL server and network faults. No job is lost, duplicated or left unclaimed."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, nullcontext
from urllib.parse import urlsplit

import psycopg
import pytest

from headrace import App, DatabaseError, DatabaseUnavailable
from headrace.engine.lock import run_locked
from support import assert_remains_true, wait_until
from support.pgbouncer import pgbouncer
from support.postgres import Postgres, create_scratch_database, execute
from support.project import Projects

TASKS = """
    app.group("pool", concurrency_limit=2)
    app.group("api", rate="3/5min")

    @app.task(concurrency_group="pool")
    async def echo(n: int, wait: str = "") -> int:
        with log.hold_slots("pool", 2), log.record_span(n=n):
            await (latch(wait).await_open() if wait else asyncio.sleep(0.002))
        return n
"""


@pytest.fixture
def url(postgres_url):
    return postgres_url


def wait_for_results(jobs):
    return [job.result(timeout=40) for job in jobs]


def select_backend_pids(url, condition):
    where = f"datname = current_database() AND pid <> pg_backend_pid() AND {condition}"
    return execute(url, f"SELECT pid FROM pg_stat_activity WHERE {where}")


def test_result_that_finished_during_a_crash_and_a_failover_is_kept(tmp_path):
    with Postgres() as server, Projects(tmp_path, server.url) as project:
        tasks = project(TASKS)
        supervisor = tasks.start_supervisor()
        job = tasks.echo.enqueue(1, wait="go")
        wait_until(tasks.log.get_open_spans)
        server.crash()
        tasks.latch("go").open()
        wait_until(lambda: not tasks.log.get_open_spans())
        server.start(standby=True)
        with pytest.raises(DatabaseUnavailable, match="read-only"):
            tasks.echo.enqueue(0)
        with pytest.raises(DatabaseUnavailable, match="read-only"):  # libpq skips every host.
            App(server.url.replace("@", f"@127.0.0.1:{server.port},")).counts()
        assert_remains_true(lambda: supervisor.alive, 1.5)
        server.promote()
        assert wait_for_results([job, tasks.echo.enqueue(2)]) == [1, 2]
        assert (tasks.log.count_entries(n=1), supervisor.alive) == (1, True)
        wait_until(lambda: select_backend_pids(server.url, "query ILIKE 'LISTEN%'"))


def test_supervisor_stores_no_result_on_a_replica_that_lacks_its_job(tmp_path):
    with Postgres() as server, Projects(tmp_path, server.url) as project:
        tasks = project(TASKS)
        supervisor = tasks.start_supervisor("--lease=1h")
        wait_for_results([tasks.echo.enqueue(0)])
        server.crash()
        subprocess.run(["cp", "-a", "data", "replica"], cwd=server.directory, check=True)
        server.start()
        lost_job = tasks.echo.enqueue(1, wait="go")
        wait_until(tasks.log.get_open_spans)
        server.crash()
        shutil.rmtree(server.directory / "data")
        (server.directory / "replica").rename(server.directory / "data")
        tasks.latch("go").open()
        wait_until(lambda: not tasks.log.get_open_spans())
        supervisor.signal(signal.SIGSTOP)
        server.start()
        same_id_job = tasks.echo.enqueue(2)
        supervisor.signal(signal.SIGCONT)
        assert (same_id_job.id, wait_for_results([same_id_job])) == (lost_job.id, [2])


def test_supervisor_replaces_a_connection_that_stopped_responding(project, proxy):
    tasks = project(TASKS)
    supervisor = tasks.start_supervisor("--lease=3s", env={"HEADRACE_URL": proxy.url})
    jobs = tasks.echo.enqueue_many([(n,) for n in range(200)])
    wait_until(lambda: tasks.log.count_entries() > 20)
    proxy.silence()
    assert wait_for_results(jobs) == list(range(200))
    assert (tasks.log.count_entries("breach"), supervisor.alive) == (0, True)


def test_supervisor_disconnected_past_its_lease_stops_its_jobs_before_another_starts_them(
    project, proxy
):
    tasks = project(TASKS)
    disconnected = tasks.start_supervisor("--lease=2s", env={"HEADRACE_URL": proxy.url})
    jobs = tasks.echo.enqueue_many([(0, "go"), (1, "go")])
    wait_until(lambda: tasks.log.count_entries() == 2)
    tasks.start_supervisor("--lease=2s")
    proxy.stall()
    wait_until(lambda: tasks.log.count_entries("job") == 4)
    proxy.resume()
    tasks.latch("go").open()
    assert wait_for_results(jobs) == [0, 1]
    assert (tasks.log.count_entries("breach"), disconnected.alive) == (0, True)


def test_lost_commit_response_never_enqueues_twice(project, proxy, monkeypatch):
    monkeypatch.setenv("HEADRACE_URL", proxy.url)
    tasks = project(TASKS)
    tasks.echo.enqueue(0)
    for n, enqueue in enumerate([tasks.echo.enqueue, lambda n: tasks.echo.enqueue_many([(n,)])], 1):
        proxy.lose_next_commit_reply()
        enqueue(n)
        assert proxy.replies_lost == n
    assert sorted(status.args["n"] for status in tasks.app.jobs()) == [0, 1, 2]


def test_commit_that_never_reaches_the_server_is_known_to_have_failed(project, proxy, monkeypatch):
    monkeypatch.setenv("HEADRACE_URL", proxy.url)
    tasks = project(TASKS)
    tasks.app.counts()
    tasks.app.close()
    proxy.lose_next_commit()
    with pytest.raises(DatabaseUnavailable, match="Nothing was written"):
        tasks.echo.enqueue(0)
    tasks.echo.enqueue(1)
    assert proxy.commits_lost == 1
    assert [status.args["n"] for status in tasks.app.jobs()] == [1]


def test_lost_commit_responses_to_a_supervisor_orphan_and_repeat_no_job(project, proxy):
    tasks = project(TASKS)
    # With a lease this long, recovery cannot come from reaping.
    tasks.start_supervisor("--lease=1h", env={"HEADRACE_URL": proxy.url})
    jobs = [tasks.echo.enqueue(0)]
    wait_for_results(jobs)
    for lost in range(1, 6):
        jobs += tasks.echo.enqueue_many([(len(jobs) + n,) for n in range(20)])
        proxy.lose_next_commit_reply()
        jobs.append(tasks.echo.enqueue(len(jobs)))
        wait_until(lambda lost=lost: proxy.replies_lost == lost)
    assert wait_for_results(jobs) == list(range(len(jobs)))
    assert (tasks.log.count_entries("job"), tasks.log.count_entries("breach")) == (len(jobs), 0)


def test_connections_left_on_a_read_only_server_are_replaced(project, url, postgres_server):
    tasks = project(TASKS)
    supervisor = tasks.start_supervisor()
    wait_for_results([tasks.echo.enqueue(0)])
    # A session keeps the setting that it began with, as one keeps a demoted primary.
    database = f"ALTER DATABASE {urlsplit(url).path[1:]}"
    execute(postgres_server, f"{database} SET default_transaction_read_only = on")
    for (pid,) in select_backend_pids(url, "true"):
        execute(postgres_server, f"SELECT pg_terminate_backend({pid})")
    with pytest.raises(DatabaseUnavailable, match="read-only"):
        tasks.echo.enqueue(1)
    tasks.app.counts()
    execute(postgres_server, f"{database} RESET default_transaction_read_only")
    assert (wait_for_results([tasks.echo.enqueue(2)]), supervisor.alive) == ([2], True)


@pytest.mark.parametrize("proxy_factory", [nullcontext, pgbouncer])
def test_commits_are_durable_and_plans_pinned_whatever_the_defaults(url, proxy_factory):
    database = f"ALTER DATABASE {urlsplit(url).path[1:]}"
    execute(url, f"{database} SET synchronous_commit = off")
    execute(url, f"{database} SET default_transaction_isolation = serializable")
    names = ["synchronous_commit", "transaction_isolation", "enable_seqscan"]
    show = f"SELECT {', '.join(f"current_setting('{name}')" for name in names)}"
    with proxy_factory(url) as address, closing(App(address)) as app:
        assert app.client.run_write(lambda tx: tx.fetch_rows(show)) == [
            ("on", "read committed", "off")
        ]
        # Other clients of the pooler see unchanged settings.
        assert {execute(address, show)[0] for _ in range(8)} == {("off", "serializable", "on")}


def test_each_schema_has_its_own_jobs_and_its_own_admission_lock(app, url):
    execute(url, "CREATE SCHEMA billing")
    app.task(name="bill")(lambda: None).enqueue()
    with closing(App(f"{url}?options=-csearch_path%3Dbilling")) as other:
        assert other.counts()["waiting"] == 0
        # With a shared lock, the inner call would wait and then terminate the outer one.
        run_locked(
            app.client,
            lambda transaction: (
                transaction.now,
                other.pause("queue:default"),
                transaction.tx.allocate_ids(1),
            ),
        )
    assert not app.limits("queue:default").paused


def test_work_in_one_schema_notifies_no_supervisor_of_another(app, url):
    execute(url, "CREATE SCHEMA billing")
    with closing(App(f"{url}?options=-csearch_path%3Dbilling")) as other:
        app.counts(), other.counts()
        app_listener, other_listener = (
            owner.client.database.open_listener("me") for owner in (app, other)
        )
        with closing(app_listener), closing(other_listener), psycopg.connect(url) as connection:
            bill = app.task(name="bill")(lambda: None)
            bill.enqueue()
            wait_until(app_listener.consume_notifications)
            bill.using(connection=connection).enqueue()
            connection.commit()
            wait_until(app_listener.consume_notifications)
            assert_remains_true(lambda: not other_listener.consume_notifications(), 0.2)


def test_database_in_another_encoding_is_refused_before_it_holds_any_job(postgres_server):
    options = "TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'"
    with (
        create_scratch_database(postgres_server, options) as url,
        pytest.raises(DatabaseError, match="UTF8, but .* LATIN1"),
    ):
        App(url).counts()


def test_pgbouncer_in_transaction_mode_changes_no_result(project, url, monkeypatch):
    with pgbouncer(url) as pooled:
        monkeypatch.setenv("HEADRACE_URL", pooled)
        tasks = project(TASKS)
        supervisors = [
            tasks.start_supervisor("--workers=1", env={"HEADRACE_URL": pooled}) for _ in range(3)
        ]
        jobs = [tasks.echo.enqueue(n) for n in range(100)]
        assert wait_for_results(jobs) == list(range(100))
        assert [supervisor.stop() for supervisor in supervisors] == [0] * 3
    assert (tasks.log.count_entries("job"), tasks.log.count_entries("breach")) == (100, 0)
    assert not any("WARNING" in supervisor.output for supervisor in supervisors)


def test_jobs_run_despite_an_old_snapshot_and_a_late_commit_is_not_missed(project, url):
    tasks = project("""
        @app.task
        async def nothing(): ...
    """)
    tasks.app.counts()
    with psycopg.connect(url) as old:
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        late = tasks.nothing.using(connection=old).enqueue()
        tasks.nothing.enqueue_many([()] * 200_000)
        tasks.start_supervisor("--workers=1")
        tasks.nothing.enqueue().result(timeout=100)
    late.result(timeout=30)
    wait_until(lambda: tasks.app.counts()["succeeded"] == 200_002)


def test_supervisor_frozen_inside_a_transaction_blocks_others_only_briefly(project, url):
    tasks = project(TASKS)
    jobs = tasks.echo.enqueue_many([(n,) for n in range(5000)])
    frozen = tasks.start_supervisor("--lease=2s")

    def try_freeze_holding_lock():
        frozen.signal(signal.SIGSTOP)
        holding = "pid IN (SELECT pid FROM pg_locks WHERE objsubid = 2 AND granted)"
        if select_backend_pids(url, f"wait_event = 'ClientRead' AND {holding}"):
            return True
        frozen.signal(signal.SIGCONT)

    wait_until(tasks.log.count_entries)
    wait_until(try_freeze_holding_lock)
    tasks.start_supervisor("--lease=2s")
    assert tasks.echo.using(priority=1).enqueue(len(jobs)).result(timeout=40) == len(jobs)
    assert tasks.log.count_entries("breach") == 0


def test_admission_lock_holder_that_stalls_inside_a_pipeline_is_terminated(app):
    app.counts()
    with closing(app.client.database.connect(100)) as stalled:
        stalled.begin("admission")
        assert stalled.now
        stalled.execute("SELECT 1")
        stalled.pgconn.send_flush_request()
        stalled.pgconn.flush()
        app.pause("queue:default")
        with pytest.raises(DatabaseUnavailable):
            stalled.fetch_rows("SELECT 1")


def test_supervisor_disconnected_during_a_lease_renewal_is_reaped(project, proxy):
    tasks = project(TASKS)
    disconnected = tasks.start_supervisor("--lease=2s", env={"HEADRACE_URL": proxy.url})
    job = tasks.echo.enqueue(0, wait="go")
    wait_until(tasks.log.get_open_spans)
    renewing = "state = 'idle in transaction' AND query LIKE 'UPDATE headrace_leases%'"
    proxy.silence_after(b"UPDATE 1")
    wait_until(lambda: select_backend_pids(tasks.url, renewing))
    disconnected.signal(signal.SIGSTOP)
    tasks.start_supervisor()
    wait_until(lambda: tasks.log.count_entries("job") > 1)
    tasks.latch("go").open()
    assert wait_for_results([job]) == [0]


SKEWED_CLOCK = """
import datetime, os, time

skew, real = int(os.environ["SKEW"]), time.time
time.time = lambda: real() + skew
time.time_ns = lambda: int(time.time() * 1e9)

class Skewed(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls.__base__.fromtimestamp(time.time(), tz)

import msgspec, psycopg  # These look the real class up by name.
datetime.datetime = Skewed
"""


def test_skewed_clocks_steal_no_lease_start_nothing_early_and_gain_no_rate(project, tmp_path):
    tasks = project(TASKS)
    (tmp_path / "sitecustomize.py").write_text(SKEWED_CLOCK)
    path = os.pathsep.join([str(tmp_path), tasks.build_environment()["PYTHONPATH"]])
    behind, ahead = ({"PYTHONPATH": path, "SKEW": skew} for skew in ["-600", "600"])

    tasks.start_supervisor(env=behind)
    held = tasks.echo.enqueue(0, wait="go")
    wait_for_results(tasks.echo.using(concurrency_group="api").enqueue_many([(1,)] * 6)[:3])
    code = f"from {tasks.module.__name__} import echo; echo.using(delay='5m').enqueue(2)"
    subprocess.run([sys.executable, "-c", code], env=tasks.build_environment(behind), check=True)

    supervisor = tasks.start_supervisor(env=ahead)
    wait_until(lambda: len(supervisor.list_descendants()) > 1)
    assert_remains_true(lambda: tasks.log.count_entries("job") == 4, 2)
    tasks.latch("go").open()
    assert (held.result(timeout=30), held.status().interruptions) == (0, 0)


def test_database_settings_truncate_no_float_and_abort_no_transaction(url):
    alter = f"ALTER DATABASE {urlsplit(url).path[1:]} SET"
    if execute(url, "SELECT 1 FROM pg_settings WHERE name = 'transaction_timeout'"):
        execute(url, f"{alter} transaction_timeout = '500ms'")
    execute(url, f"{alter} extra_float_digits = 0")
    sql = "SELECT CAST(1800000000.000001 AS float8) FROM pg_sleep(0.6)"
    with closing(App(url)) as app:
        assert app.client.run_read(lambda tx: tx.fetch_rows(sql)) == [(1800000000.000001,)]
        app.client.vacuum_tables()  # A supervisor would hide its failure.
