"""A cycle's work is independent of the database's size, and of stale planner statistics."""

import time
from contextlib import closing
from unittest.mock import patch

from headrace import App
from headrace.database.postgres.connection import PostgresConnection
from headrace.domain.records import State
from headrace.engine.repositories import jobs
from headrace.engine.repositories.limits import SCAN_BATCH_SIZE
from support import wait_until
from support.fake_supervisor import FakeSupervisor, start_fake_supervisor
from support.postgres import execute

ROWS_READ = """
SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname LIKE 'headrace%'
"""


def finish_and_claim(tx, supervisor, free_slots):
    supervisor.finish_jobs(supervisor.held, wall=1.0)
    return supervisor.run_cycle_in(tx, free_slots)


def drain_jobs(supervisor):
    while True:
        reply = supervisor.client.run_transaction(
            "admission", lambda tx: finish_and_claim(tx, supervisor, 2000)
        )
        if not reply.jobs and reply.wait_seconds > 0:
            return


def measure_work(tx, supervisor):
    """Return PostgreSQL's rows read, or SQLite's steps, to finish and claim five jobs."""
    if tx.database.uses_leases:
        before = tx.fetch_rows(ROWS_READ)[0][0]
        assert len(finish_and_claim(tx, supervisor, 5).jobs) == 5
        return tx.fetch_rows(ROWS_READ)[0][0] - before
    steps = []
    tx._raw.set_progress_handler(lambda: steps.append(1), 1)
    assert len(finish_and_claim(tx, supervisor, 5).jobs) == 5
    tx._raw.set_progress_handler(None, 0)
    return len(steps)


def freeze_statistics(url):
    """Analyze the empty tables, and keep autovacuum from updating their statistics."""
    for (table,) in execute(url, "SELECT tablename FROM pg_tables WHERE tablename ~ '^headrace'"):
        execute(url, f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
    execute(url, "ANALYZE")


def wait_for_older_transactions(url):
    """Dead rows are read while an older transaction on the server, or autovacuum, is open."""
    [(xid,)] = execute(url, "SELECT CAST(pg_current_xact_id() AS text)")
    passed = f"""
        SELECT pg_snapshot_xmin(pg_current_snapshot()) > '{xid}' AND NOT EXISTS (
            SELECT FROM pg_stat_activity WHERE datname = current_database()
            AND pid <> pg_backend_pid() AND backend_xmin IS NOT NULL)
    """
    wait_until(lambda: execute(url, passed) == [(True,)])


def measure_min_work(supervisor):
    """Return the minimum of four cycles, since the first scan of dead rows only marks them."""
    client, passes = supervisor.client, []
    for _ in range(4):
        if client.database.uses_leases:
            wait_for_older_transactions(client.database.url)
        passes.append(client.run_transaction("admission", lambda tx: measure_work(tx, supervisor)))
    return min(passes)


def test_backlog_history_and_blocked_tenants_add_no_work_to_a_cycle(app, url):
    app.group("tenant:*", concurrency_limit=50)
    app.group("quota", rate="1/day")

    @app.task(concurrency_group="tenant:{tenant}")
    async def serve(tenant: int): ...

    blocked = serve.using(concurrency_group=["tenant:{tenant}", "quota"], priority=10)
    supervisor = start_fake_supervisor(app)
    if url.startswith("postgresql"):
        freeze_statistics(url)
    serve.enqueue_many([(n % 10,) for n in range(100)])
    baseline = measure_min_work(supervisor)

    serve.enqueue_many([(0,)] * 3000)
    blocked.enqueue_many([(n,) for n in range(3000)])
    serve.using(delay="1h").enqueue_many([(1,)] * 3000)
    drain_jobs(supervisor)
    serve.enqueue_many([(n % 1500,) for n in range(6000)])
    assert measure_min_work(supervisor) < 2 * baseline


def test_listing_running_jobs_does_not_scan_finished_ones(postgres_url):
    with closing(App(postgres_url)) as app:
        task = app.task(lambda: None, name="task")
        supervisor = start_fake_supervisor(app)
        task.enqueue_many([()] * 3000)
        drain_jobs(supervisor)
        task.enqueue_many([()] * 5)
        supervisor.run_cycle(5)

        def count_rows_read(tx):
            before = tx.fetch_rows(ROWS_READ)[0][0]
            assert len(jobs.list_jobs(tx, jobs.JobFilter(state=State.RUNNING), 2, None, False)) == 2
            return tx.fetch_rows(ROWS_READ)[0][0] - before

        assert app.client.run_read(count_rows_read) < 300


def test_cycle_takes_a_fixed_number_of_round_trips(postgres_url):
    with closing(App(postgres_url)) as app:
        app.queue("calls", concurrency_limit=2)

        @app.task(queue="calls")
        async def call(): ...

        manifest = app.registry.build_manifest()
        peers = [FakeSupervisor(app.client, manifest) for _ in range(8)]

        def count_round_trips(supervisor, **fields):
            flush = PostgresConnection._flush
            with patch.object(
                PostgresConnection, "_flush", autospec=True, side_effect=flush
            ) as spy:
                supervisor.run_cycle(5, **fields)
            return spy.call_count

        for peer in peers:
            peer.run_cycle(5)
        call.enqueue_many([()] * 20)
        first = peers[0]
        first.run_cycle(5)
        first.cache.version = None
        first.finish_jobs(first.held)
        assert (count_round_trips(first), len(first.held)) == (2, 2)
        assert count_round_trips(first) == 2
        # In each second, exactly one peer runs maintenance.
        for second in range(len(peers)):
            with patch.object(PostgresConnection, "now", 4e9 + second):
                assert sum(count_round_trips(peer, run_maintenance=True) > 2 for peer in peers) == 1


def test_maintenance_hurries_only_through_limits_that_have_expired(sqlite_url):
    with closing(App(sqlite_url)) as app:
        app.group("tenant:*", rate="1/hour")
        task = app.task(lambda tenant: None, name="call", concurrency_group="tenant:{tenant}")
        supervisor = start_fake_supervisor(app)
        task.enqueue_many([(tenant,) for tenant in range(2 * SCAN_BATCH_SIZE + 1)])
        drain_jobs(supervisor)
        assert not supervisor.run_cycle(0, run_maintenance=True).has_more_maintenance
        app.client.database.clock = lambda: time.time() + 7200
        assert supervisor.run_cycle(0, run_maintenance=True).has_more_maintenance
        [(row_count,)] = app.client.run_read(
            lambda tx: tx.fetch_rows("SELECT count(*) FROM headrace_limits")
        )
        assert row_count == SCAN_BATCH_SIZE + 1
