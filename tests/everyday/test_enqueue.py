"""Enqueueing: stored rows, ids, round round_trips, durability and lost connections."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from headrace import App, DatabaseError, DatabaseUnavailable
from support import assert_remains_true
from support.connections import connect
from support.pgbouncer import pgbouncer
from support.proxy import Proxy


@pytest.fixture
def proxied_task(proxy):
    """A task behind the proxy, on a connection that has enqueued before."""
    app = App(proxy.url)
    task = app.task(lambda n: n, name="echo")
    task.enqueue(0)
    yield task
    app.close()


def list_stored_numbers(task):
    return [job.args["n"] for job in task.app.jobs()]


def test_every_enqueue_method_stores_the_same_job(url, app):
    app.queue("q", cost_budget=9)
    app.group("t:*", concurrency_limit=2)

    @app.task(queue="q", priority=3, concurrency_group="t:{text}", cost_units=4, timeout="1m")
    def echo(text: str) -> str:
        return text

    text = "ü'\\\"{,}"
    jobs = [echo.enqueue(text), echo.enqueue(text), asyncio.run(echo.aenqueue(text))]
    with closing(connect(url, autocommit=True)) as connection:
        jobs.append(echo.using(connection=connection).enqueue(text))
    jobs += echo.enqueue_many([(text,)] * 2) + echo.enqueue_many([(text,)] * 40)
    statuses = [status.__replace__(id="", enqueued_at=None) for status in app.jobs()]
    assert statuses == [statuses[0]] * len(jobs)
    assert app.counts()["waiting"] == len(jobs)
    app.work(once=True)
    assert [job.result() for job in jobs] == [text] * len(jobs)


def test_ids_increase_and_are_never_reused(app):
    task = app.task(lambda n: n, name="echo")
    ids = []
    for enqueue in [task.enqueue, task.enqueue, task.using(delay="1h").enqueue] * 2:
        ids += [int(enqueue(1).id), int(enqueue(2).id)]
        app.delete(task="echo")
    assert ids == sorted(set(ids))


def test_async_callers_on_several_loops_get_their_own_jobs(app):
    task = app.task(lambda n: n, name="echo")

    async def enqueue_concurrently(first):
        cancelled = asyncio.create_task(task.aenqueue(-1))
        jobs = asyncio.gather(*[task.aenqueue(n) for n in range(first, first + 50)])
        await asyncio.sleep(0)
        cancelled.cancel()
        return await jobs

    with ThreadPoolExecutor(3) as pool:
        batches = pool.map(lambda first: asyncio.run(enqueue_concurrently(first)), [0, 50, 100])
        jobs = [job for batch in batches for job in batch]
    by_id = {status.id: status.args["n"] for status in app.jobs(limit=200)}
    assert [by_id[job.id] for job in jobs] == list(range(150))


def test_enqueue_takes_one_round_trip_and_a_batch_two(proxied_task, monkeypatch):
    from headrace.database.postgres.connection import PostgresConnection

    round_trips, flush = [], PostgresConnection._flush
    monkeypatch.setattr(PostgresConnection, "_flush", lambda self: round_trips.append(flush(self)))
    proxied_task.enqueue(1)
    assert len(round_trips) == 1
    proxied_task.enqueue_many([(2,)] * 2500)
    assert len(round_trips) == 3
    # A free unique key adds one, and so does the name of an app that no supervisor has registered.
    proxied_task.using(unique_key="k").enqueue(3)
    assert (len(round_trips), proxied_task.app.counts()["waiting"]) == (7, 2503)


@pytest.mark.parametrize("key", [None, "k"])
def test_lost_commit_response_returns_the_stored_job(proxied_task, proxy, key):
    proxy.lose_next_commit_reply()
    job = proxied_task.using(unique_key=key).enqueue(1)
    assert (proxy.replies_lost, job.created, job.status().args) == (1, True, {"n": 1})
    assert list_stored_numbers(proxied_task) == [0, 1]


def test_commit_that_arrives_after_its_retry_is_rejected(postgres_url):
    with closing(App(postgres_url)) as app, connect(postgres_url) as db:
        app.counts()
        with closing(app.client.database.connect(5)) as delayed:
            delayed.begin("write")
            delayed.allocate_deferred_id()  # Buffered, like a request that is still in transit.
            with closing(app.client.database.connect(5)) as other:
                assert delayed._check_committed(other) is False
            with pytest.raises(DatabaseError, match="duplicate key"):
                delayed.commit()
        assert db.execute("SELECT allocated_id FROM headrace_commit_tokens").fetchall() == [(None,)]


def test_lost_commit_response_is_resolved_behind_a_pooler(postgres_url):
    with (
        pgbouncer(postgres_url) as pooled,
        Proxy(pooled) as proxy,
        closing(App(proxy.url, schema="billing")) as app,
    ):
        task = app.task(lambda n: n, name="echo")
        task.enqueue(0)
        proxy.lose_next_commit_reply()
        assert task.enqueue(1).status().args == {"n": 1}
        assert (proxy.replies_lost, list_stored_numbers(task)) == (1, [0, 1])


def test_acknowledged_and_expired_commit_tokens_are_deleted(postgres_url):
    with closing(App(postgres_url)) as app, connect(postgres_url, autocommit=True) as db:
        task = app.task(lambda n: n, name="echo")
        app.counts()
        db.execute("INSERT INTO headrace_commit_tokens VALUES (1, 1, 1, 0)")
        for n in range(300):
            task.enqueue(n)
        [(hour, row_count)] = db.execute("SELECT min(hour), count(*) FROM headrace_commit_tokens")
        assert hour > 1
        assert row_count < 300


def test_dropped_request_is_retried(proxied_task, proxy):
    proxied_task.app.client.timeout = 1
    proxied_task.app.close()
    proxied_task.enqueue(1)
    proxy.silence()
    proxied_task.enqueue(2)
    assert list_stored_numbers(proxied_task) == [0, 1, 2]


def test_connection_dropped_while_idle_is_not_reported_as_commit_in_doubt(postgres_url):
    with Proxy(postgres_url) as proxy:
        task = App(proxy.url).task(lambda n: n, name="echo")
        task.enqueue(0)
    with pytest.raises(DatabaseUnavailable, match="Cannot connect"):
        task.enqueue(1)


def test_enqueue_is_durable_when_synchronous_commit_defaults_to_off(postgres_url):
    app = App(f"{postgres_url}?options=-c%20synchronous_commit%3Doff")
    task = app.task(lambda n: n, name="echo")
    app.counts()
    with connect(postgres_url, autocommit=True) as db:
        db.execute("""
            CREATE TABLE seen (setting text);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO seen VALUES (current_setting('synchronous_commit')); RETURN NULL;
            END $$;
            CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON headrace_jobs INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION note()
        """)
        for n in range(3):
            task.enqueue(n)
        assert db.execute("SELECT setting FROM seen").fetchall() == [("on",)] * 3
    app.close()


def test_enqueue_that_times_out_on_a_lock_does_not_commit_later(postgres_url, proxied_task):
    proxied_task.app.client.timeout = 1
    proxied_task.app.close()
    proxied_task.enqueue(1)
    with connect(postgres_url) as db:
        db.execute("LOCK headrace_ready IN SHARE MODE")
        with pytest.raises(DatabaseUnavailable):
            proxied_task.enqueue(2)
    proxied_task.enqueue(3)
    assert_remains_true(lambda: list_stored_numbers(proxied_task) == [0, 1, 3], 0.2)


def test_ids_increase_across_apps_that_share_a_database(url, app):
    with closing(App(url)) as other:
        tasks = [producer.task(lambda n: n, name="echo") for producer in (app, other)]
        ids = [int(task.enqueue(0).id) for task in tasks * 5]
    assert ids == sorted(set(ids))


def test_running_producer_writes_nothing_after_a_newer_release_migrates(url, app):
    task = app.task(lambda n: n, name="echo")
    task.enqueue(0)
    with closing(connect(url, autocommit=True)) as db:
        db.execute("INSERT INTO headrace_schema VALUES (99)")
        for write in [
            lambda: task.enqueue(1),
            lambda: asyncio.run(task.aenqueue(1)),
            lambda: task.using(connection=db).enqueue(1),
            lambda: app.queue("events").send(1),
            lambda: app.pause("queue:default"),
        ]:
            with pytest.raises(DatabaseError, match="version 99 .* Upgrade Headrace"):
                write()
        db.execute("DELETE FROM headrace_schema WHERE version = 99")
    assert (list_stored_numbers(task), app.limits("queue:default").paused) == ([0], False)


def test_id_of_a_deleted_job_is_not_reused(app):
    task = app.task(lambda n: n, name="echo")
    ids = []
    for enqueue in (lambda: [task.enqueue(0)], lambda: task.enqueue_many([(1,), (2,)])) * 2:
        for job in enqueue():
            ids.append(int(job.id))
            job.delete()
    assert ids == sorted(set(ids))
