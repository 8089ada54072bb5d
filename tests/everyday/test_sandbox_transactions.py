"""In the sandbox, a write with `connection=` shares the outcome of the caller's transaction."""

import asyncio
import sqlite3
from contextlib import closing, suppress

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from support.connections import connect
from support.transactions import LIBRARIES, open_transaction


@pytest.fixture
def received():
    return []


@pytest.fixture
def record(app, received):
    return app.task(lambda value: received.append(value), name="record")


@LIBRARIES
def test_only_committed_jobs_run(library, url, box, record, received):
    async def run_scenario():
        async with open_transaction(library, url) as transaction:
            await transaction.enqueue(record, "rolled back", unique_key="k")
            await transaction.end_transaction("rollback")
            await transaction.enqueue(record, "committed", unique_key="k")
            await transaction.end_transaction("commit")
        with suppress(KeyError):
            async with open_transaction(library, url) as transaction:
                await transaction.enqueue(record, "closed")
                raise KeyError

    asyncio.run(run_scenario())
    box.drain()
    assert received == ["committed"]
    assert (record.app.counts()["waiting"], len(box.enqueued(record))) == (0, 1)


def test_rollback_removes_runs_messages_and_signals(url, app, box, received):
    @app.consumer("events", max_batch_timeout=0)
    def store(batch):
        received.extend(message.body for message in batch.messages)

    @app.workflow
    async def approval(wf):
        return await wf.wait_for("answer")

    run = approval.dispatch()
    with closing(connect(url)) as db:
        for end in ("rollback", "commit"):
            approval.using(connection=db).dispatch()
            app.queue("events").send(end, connection=db)
            run.signal("answer", end, connection=db)
            getattr(db, end)()
    box.drain()
    assert (received, run.result(0), len(app.runs())) == (["commit"], "commit", 2)


def test_savepoint_rollback_removes_only_its_own_job(url, box, record, received):
    with closing(connect(url, autocommit=True)) as db:
        db.execute("BEGIN")
        record.using(connection=db).enqueue("outer")
        db.execute("SAVEPOINT inner_work")
        record.using(connection=db).enqueue("inner")
        db.execute("ROLLBACK TO inner_work")
        box.drain()  # A test may keep its transaction open throughout.
    assert received == ["outer"]


def test_sqlalchemy_savepoint_rollback_removes_only_its_own_job(box, record, received):
    engine = create_engine("sqlite://")
    with Session(engine) as session, session.begin():
        record.using(connection=session).enqueue("outer")
        for end in ("rollback", "commit"):
            savepoint = session.begin_nested()
            record.using(connection=session).enqueue(end)
            getattr(savepoint, end)()
    engine.dispose()
    box.drain()
    assert received == ["outer", "commit"]


def test_rollback_after_a_drain_keeps_the_finished_job(box, record):
    with closing(sqlite3.connect(":memory:")) as db:
        job = record.using(connection=db).enqueue(1)
        box.drain()
        db.rollback()
        assert job.status().state == "succeeded"
