"""Many supervisors share the admission lock: few wait for it, and none depends on another."""

import asyncio
from contextlib import closing, contextmanager, nullcontext
from unittest.mock import patch

import pytest

from headrace.domain.errors import DatabaseUnavailable
from headrace.domain.records import ExitReason, Spend
from headrace.engine.cycle import CycleRequest
from headrace.engine.repositories.global_state import query_global_state
from headrace.engine.repositories.manifests import load_manifest
from headrace.supervisor import spend_logs
from headrace.supervisor.database_client import DatabaseClient
from headrace.worker.spend_log import append_spend
from support import wait_until
from support.fake_supervisor import FakeAllocator, FakeSupervisor
from support.marks import on_postgres
from support.pgbouncer import pgbouncer

SOURCE = """
    @app.task
    async def work(name: str = "job", waits: bool = False) -> None:
        with log.record_span(name):
            await (latch("finish").await_open() if waits else asyncio.sleep(0))
"""


def load_state(app):
    return app.client.run_read(lambda tx: query_global_state(tx)())


def create_peers(app, count):
    manifest = app.registry.build_manifest()
    return {peer.id: peer for peer in [FakeSupervisor(app.client, manifest) for _ in range(count)]}


def start_among_peers(tasks, url):
    """Start a real supervisor, and return once it knows of its three peers, which never poll."""
    tasks.start_supervisor("--workers=1", env={"HEADRACE_URL": url})
    [digest] = wait_until(lambda: load_state(tasks.app).manifest_digests)
    manifest = tasks.app.client.run_read(load_manifest, digest)
    peers = [FakeSupervisor(tasks.app.client, manifest) for _ in range(3)]
    tasks.work.enqueue("first").result(timeout=30)
    return peers


@contextmanager
def hold_equivalence_lock(app):
    """Do as a peer that is waiting for the admission lock, and yield its connection."""
    [digest] = load_state(app).manifest_digests
    with closing(app.client.database.connect(100)) as connection:
        connection.begin("write")
        wait_until(lambda: connection.try_exclusive_lock(digest))
        yield connection


def test_number_of_recruits_doubles_until_the_backlog_is_claimed(app):
    task = app.task(lambda: None, name="task")
    peers = create_peers(app, 16)
    task.enqueue_many([()] * 15)
    recruit_ids, claim_counts = [min(peers)], []
    while sum(claim_counts) < 15:
        claim_counts.append(sum(len(peers[id].run_cycle(1).jobs) for id in recruit_ids))
        recruit_ids = load_state(app).recruit_ids
        assert not any(peers[id].held for id in recruit_ids) or sum(claim_counts) == 15
    assert claim_counts == [1, 2, 4, 8]


def test_recruits_that_never_respond_are_not_preferred_and_are_forgotten_once_reaped(app):
    task = app.task(lambda: None, name="task")
    peers = create_peers(app, 5)
    task.enqueue()
    full = peers.pop(min(peers))
    for _ in range(2):
        full.run_cycle(0)
    assert set(load_state(app).recruit_ids) == peers.keys()
    for peer in peers.values():
        peer.expire_lease()
    full.run_cycle(0)
    assert load_state(app).recruit_ids == []


def test_full_supervisors_do_not_keep_recruiting_each_other_for_a_job_that_needs_memory(app):
    app.task(lambda: None, name="task").enqueue()
    first, second = create_peers(app, 2).values()
    first.run_cycle(1)
    first.finish_jobs(first.held, ExitReason.INTERRUPTED)
    first.attempts[0][1].memory = 1 << 30  # As after a kill for lack of memory.
    first.run_cycle(0)
    assert first.notified_others
    second.run_cycle(0)
    assert not second.notified_others


def test_draining_supervisors_do_not_count_as_peers(app):
    """They claim nothing, so the others must respond to every enqueue, and poll as if alone."""
    app.task(lambda: None, name="task")
    remaining, *others = create_peers(app, 5).values()
    assert remaining.run_cycle(1).peer_count == 5
    for other in others:
        other.metadata.draining = True
        other.run_cycle(0, expected_claim_count=0)
    assert remaining.run_cycle(1).peer_count == 1


@on_postgres
def test_poll_that_fails_after_taking_outcomes_does_not_yield_when_retried(app):
    job = app.task(lambda: None, name="task").enqueue()
    owner, *_ = create_peers(app, 4).values()
    equivalence_key = owner.run_cycle(1, run_maintenance=True).equivalence_key
    owner.finish_jobs(owner.held)  # As if the job ended while the poll waited for the lock.
    request = CycleRequest(owner.serial + 1, owner.metadata, 8, late_attempts=owner.attempts)

    with (
        closing(app.client.database.connect(100)) as peer,
        closing(DatabaseClient(app.client, owner.manifest)) as client,
    ):

        def fail_cycle(_):
            """The peer gets the equivalence lock as soon as the failed cycle releases it."""
            peer.begin("write")
            sql = "SELECT pg_advisory_xact_lock(hashtext(current_schema() || :name))"
            peer.execute(sql, name=equivalence_key)
            peer.send_statements()
            raise DatabaseUnavailable("The connection was lost.")

        failing = FakeAllocator(1)
        failing.deduct_peer_memory = fail_cycle
        create_allocator = iter([failing, FakeAllocator(1)]).__next__
        asyncio.run(
            client.run_admission_cycle(owner.id, request, create_allocator, equivalence_key, True)
        )
    assert job.status().state == "succeeded"


@on_postgres
def test_cancellation_notifies_only_the_supervisor_of_the_job(app):
    task = app.task(lambda: None, name="task")
    owner, other = create_peers(app, 2).values()
    job = task.enqueue()
    owner.run_cycle(1)
    database = app.client.database
    with (
        closing(database.open_listener(owner.id)) as owner_listener,
        closing(database.open_listener(other.id)) as other_listener,
    ):
        job.cancel()
        wait_until(owner_listener.consume_notifications)
        # Notifications arrive in order, so this one is the first that `other` gets.
        app.client.run_write(lambda tx: tx.notify_supervisors("sender"))
        assert wait_until(other_listener.consume_notifications) == {b"sender"}


@on_postgres
@pytest.mark.parametrize("connect", [nullcontext, pgbouncer], ids=["direct", "pgbouncer"])
def test_supervisor_that_yields_to_a_peer_still_stops_and_claims_jobs(project, url, connect):
    tasks = project(SOURCE)
    with connect(url) as supervisor_url:
        peers = start_among_peers(tasks, supervisor_url)
        running = tasks.work.enqueue("running", waits=True)
        wait_until(lambda: tasks.log.count_entries("running"))

        def run_peer_cycles():
            """They are full, and their maintenance shows that the lock is not stalled."""
            for peer in peers:
                peer.run_cycle(0, run_maintenance=True)

        with hold_equivalence_lock(tasks.app):
            running.cancel()
            wait_until(lambda: run_peer_cycles() or not tasks.log.get_open_spans("running"))
            wait_until(lambda: running.status().state == "cancelled")
            tasks.work.enqueue("recruited")
            wait_until(lambda: run_peer_cycles() or tasks.log.count_entries("recruited"))


@on_postgres
@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_supervisor_that_yields_to_a_lost_lock_holder_takes_over(project, url, fault):
    tasks = project(SOURCE)
    start_among_peers(tasks, url)
    with hold_equivalence_lock(tasks.app) as holder:
        holder.acquire_admission_lock()
        assert holder.now
        holder.execute("SELECT 1")
        holder.send_statements()  # Inside a pipeline, the server has no idle timeout.
        job = tasks.work.enqueue()
        if fault == "killed":
            holder.close()
        job.result(timeout=30)


@on_postgres
def test_lost_commit_responses_in_a_peer_group_repeat_no_job(project, proxy):
    tasks = project(SOURCE)
    start_among_peers(tasks, proxy.url)
    for lost_count in range(1, 4):
        proxy.lose_next_commit_reply()
        tasks.work.enqueue().result(timeout=30)
        assert proxy.replies_lost == lost_count
    assert tasks.log.count_entries("job") == 3


def test_spend_logs_of_another_database_take_no_admission_lock(app, tmp_path):
    (directory := tmp_path / "foreign").mkdir()
    append_spend(str(directory), Spend(1, 1.0, {"units": 5}))
    with patch.object(spend_logs, "run_locked") as run_locked:
        assert not spend_logs.record_directory(app.client, directory)
    run_locked.assert_not_called()
