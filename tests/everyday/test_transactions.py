"""Writes inside the caller's transaction, through each library that may own it."""

import asyncio
import select
import sqlite3
from collections import Counter
from contextlib import closing
from functools import partial

import psycopg
import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from headrace import App, NotFound
from support.connections import connect
from support.inline_worker import run_inline_worker
from support.marks import on_postgres
from support.postgres import create_scratch_database
from support.transactions import LIBRARIES, build_sqlalchemy_url, open_transaction
from support.waiting import WAIT_TIMEOUT

SPECIAL_CHARACTERS = "100% of :name, $1, %s, 'quotes' and \\ \n ü"


@pytest.fixture
def echo(app):
    @app.task
    def echo(value):
        return value

    return echo


@LIBRARIES
def test_job_commits_and_rolls_back_with_the_transaction(library, url, project):
    tasks = project("""
        @app.task
        def echo(value):
            return value
    """)

    async def run_scenario():
        async with open_transaction(library, url) as transaction:
            # The first use of the app comes while the user already holds SQLite's write lock.
            await transaction.execute("CREATE TABLE orders (id int)")
            await transaction.execute("INSERT INTO orders VALUES (1)")
            await transaction.enqueue(tasks.echo, "dropped", unique_key="k")
            await transaction.end_transaction("rollback")
            assert tasks.app.jobs() == []

            tasks.start_supervisor("--workers=1")
            kept = await transaction.enqueue(tasks.echo, SPECIAL_CHARACTERS, unique_key="k")
            duplicate = await transaction.enqueue(tasks.echo, "duplicate", unique_key="k")
            late = await transaction.enqueue(tasks.echo, "late", delay="10ms")
            assert (kept.created, duplicate.created, duplicate.id) == (True, False, kept.id)
            with pytest.raises(NotFound):
                kept.status()
            await transaction.end_transaction("commit")
            return kept, late

    kept, late = asyncio.run(run_scenario())
    assert (kept.result(timeout=40), late.result(timeout=40)) == (SPECIAL_CHARACTERS, "late")
    assert len(tasks.app.jobs()) == 2


@LIBRARIES
def test_runs_messages_signals_and_events_commit_and_roll_back_with_the_transaction(
    library, url, app
):
    bodies, events = [], app.queue("events")

    @app.consumer("events", max_batch_timeout=0)
    async def store(batch):
        bodies.extend(message.body for message in batch.messages)

    @app.workflow
    async def approval(wf):
        return await wf.wait_for("answer")

    door = app.machine("door", initial="shut")
    door.state("shut", on={"push": "open"})
    door.state("open", final=True)
    run, machine = approval.dispatch(), door.dispatch({})

    async def run_scenario():
        async with open_transaction(library, url) as transaction:
            call, options = (
                partial(transaction.call_method, async_prefix="a"),
                {"connection": transaction.connection},
            )
            for end in ("rollback", "commit"):
                await call(approval.using(tags={"end": end}, **options), "dispatch")
                await call(events, "send", end, **options)
                await call(events, "send_batch", [end], **options)
                await call(run, "signal", "answer", end, **options)
                await call(machine, "send", "push", {"end": end}, **options)
                await transaction.end_transaction(end)

    asyncio.run(run_scenario())
    app.work(once=True)
    assert (run.result(0), machine.result(0)) == ("commit", {"end": "commit"})
    assert bodies == ["commit"] * 2
    assert [status.tags for status in app.runs() if status.tags] == [{"end": "commit"}]


@pytest.mark.parametrize("options", [{}, {"unique_key": "k"}, {"delay": "1s"}], ids=str)
def test_commit_notifies_the_supervisors(url, app, echo, options):
    app.counts()
    with (
        closing(app.client.database.open_listener("test")) as listener,
        closing(connect(url)) as db,
    ):
        echo.using(connection=db, **options).enqueue(1)
        db.commit()
        assert select.select([listener], [], [], WAIT_TIMEOUT)[0]
        assert listener.consume_notifications()


@LIBRARIES
def test_connection_to_another_database_is_refused(library, url, app, echo, tmp_path, request):
    async def run_scenario(other_url):
        other = App(other_url)
        other.counts()  # It has tables of the same names, so only its identity differs.
        async with open_transaction(library, other_url) as transaction:
            with pytest.raises(ValueError, match="another database"):
                await transaction.enqueue(echo, 1)
            await transaction.end_transaction("commit")
        assert app.jobs() == other.jobs() == []
        other.close()

    if url.startswith("sqlite"):
        asyncio.run(run_scenario(f"sqlite:///{tmp_path}/other.db"))
    else:
        with create_scratch_database(request.getfixturevalue("postgres_server")) as other_url:
            asyncio.run(run_scenario(other_url))


def test_connection_that_autocommits_commits_the_job_at_once(url, app, echo):
    with closing(connect(url, autocommit=True)) as connection:
        jobs = echo.using(connection=connection).enqueue_many([(1,), (2,)])
        with run_inline_worker(app):
            assert [job.result(timeout=40) for job in jobs] == [1, 2]


@on_postgres
def test_connection_that_autocommits_stores_all_of_a_call_or_none(url, app, echo):
    app.counts()
    with closing(connect(url, autocommit=True)) as connection:
        connection.execute("ALTER TABLE headrace_enqueue_log ADD CHECK (false)")
        for count in (1, 2):
            with pytest.raises(psycopg.errors.CheckViolation):
                echo.using(connection=connection).enqueue_many([(1,)] * count)
        assert connection.execute("SELECT count(*) FROM headrace_jobs").fetchall() == [(0,)]


@on_postgres
def test_connection_of_another_vendor_or_an_unsupported_type_is_refused(url, echo):
    with closing(sqlite3.connect(":memory:")) as connection:
        with pytest.raises(ValueError, match="another database"):
            echo.using(connection=connection).enqueue(1)
        with pytest.raises(ValueError, match="not sqlite3.Cursor"):
            echo.using(connection=connection.cursor()).enqueue(1)


@on_postgres
def test_async_connection_requires_the_async_method(url, echo):
    async def run_scenario():
        async with open_transaction("async-psycopg", url) as transaction:
            with pytest.raises(ValueError, match="aenqueue"):
                echo.using(connection=transaction.connection).enqueue(1)

    asyncio.run(run_scenario())


@on_postgres
def test_psycopg_in_pipeline_mode_is_supported(url, app, echo):
    async def run_scenario():
        async with await psycopg.AsyncConnection.connect(url) as db, db.pipeline():
            await echo.using(connection=db).aenqueue_many([(2,), (3,)])

    with psycopg.connect(url) as db, db.pipeline():
        echo.using(connection=db).enqueue(1)
    asyncio.run(run_scenario())
    assert app.counts()["waiting"] == 3


@on_postgres
def test_transaction_keeps_its_own_settings(url, echo):
    settings = "SELECT name, setting FROM pg_settings ORDER BY name"
    with psycopg.connect(url) as connection:
        before = connection.execute(settings).fetchall()
        echo.using(connection=connection, unique_key="k").enqueue(1)
        assert connection.execute(settings).fetchall() == before


@on_postgres
def test_cancelled_enqueue_releases_the_connection(url, app, echo):
    async def run_scenario(holder):
        async with open_transaction("async-psycopg", url) as transaction:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.3):
                    await transaction.enqueue(echo, "waits for the key", unique_key="k")
            await transaction.end_transaction("rollback")
            holder.rollback()
            await transaction.enqueue(echo, "next")
            await transaction.end_transaction("commit")

    with psycopg.connect(url) as holder:
        echo.using(connection=holder, unique_key="k").enqueue("holds the key")
        asyncio.run(run_scenario(holder))
    assert [job.args for job in app.jobs()] == [{"value": "next"}]


@on_postgres
def test_open_transaction_never_stalls_a_supervisor(url, app, echo):
    with run_inline_worker(app), psycopg.connect(url) as connection:
        echo.using(unique_key="used before").enqueue(0).result(timeout=40)
        running = echo.using(unique_key="unfinished", delay="300ms").enqueue(1)
        transactional_echo = echo.using(connection=connection)
        held = [
            transactional_echo.using(unique_key=key).enqueue(2)
            for key in ("used before", "unfinished", "new")
        ]
        held.append(transactional_echo.enqueue(2))

        assert running.result(timeout=40) == 1
        assert [echo.enqueue(n).result(timeout=40) for n in range(3)] == [0, 1, 2]
        connection.commit()
        assert all(job.result(timeout=40) for job in held)


@pytest.mark.parametrize("level", ["SERIALIZABLE", "AUTOCOMMIT"])
def test_sqlalchemy_connections_are_supported_like_sessions(url, app, echo, level):
    on_sqlite = url.startswith("sqlite")
    engine = create_engine(build_sqlalchemy_url(url, "pysqlite" if on_sqlite else "psycopg"))
    with engine.connect().execution_options(isolation_level=level) as connection:
        for end in ("rollback", "commit"):
            echo.using(connection=connection).enqueue_many([(end,)] * 40)
            getattr(connection, end)()
    engine.dispose()

    async def run_scenario():
        engine = create_async_engine(
            build_sqlalchemy_url(url, "aiosqlite" if on_sqlite else "asyncpg")
        )
        async with engine.execution_options(isolation_level=level).connect() as connection:
            for end in ("rollback", "commit"):
                await echo.using(connection=connection).aenqueue_many([(end,)] * 40)
                await getattr(connection, end)()
        await engine.dispose()

    asyncio.run(run_scenario())
    expected = ["rollback", "commit"] if level == "AUTOCOMMIT" else ["commit"]
    assert Counter(job.args["value"] for job in app.jobs(limit=200)) == dict.fromkeys(expected, 80)


def test_savepoint_rollback_removes_the_job_and_its_key(url, app, echo):
    app.counts()
    with closing(connect(url, autocommit=True)) as db:
        unique = echo.using(connection=db, unique_key="k")
        db.execute("BEGIN")
        db.execute("SAVEPOINT caller")
        unique.enqueue("dropped")
        db.execute("ROLLBACK TO caller")
        assert unique.enqueue("kept").created
        db.execute("COMMIT")
    assert [job.args["value"] for job in app.jobs()] == ["kept"]


def test_id_of_a_rolled_back_job_is_not_reused(url, app, echo):
    app.counts()
    with closing(connect(url)) as db, closing(App(url)) as other:
        dropped = []
        for _ in range(2):
            dropped.append(echo.using(connection=db).enqueue("dropped"))
            db.rollback()
        kept = other.task(lambda: None, name="kept").enqueue()
    assert int(dropped[0].id) < int(dropped[1].id) < int(kept.id)
    with pytest.raises(NotFound):
        dropped[0].cancel()
