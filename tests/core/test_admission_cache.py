"""A cycle that plans from memory claims exactly what one that reads the database would claim."""

import random
import time
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch

import pytest

from headrace import App
from headrace.database.postgres.connection import NotifyThrottle, PostgresConnection
from headrace.database.transaction import is_announcement
from headrace.domain.records import ExitReason
from headrace.engine.cache import transaction
from headrace.engine.cache.clock import ClockEstimator
from headrace.engine.cycle import check_fencing
from headrace.serialization.rows import compute_partition_id
from support import wait_until
from support.fake_supervisor import FakeSupervisor, start_fake_supervisor
from support.postgres import execute


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def any_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(autouse=True)
def tolerate_slow_machine(monkeypatch):
    """Without this, a plan that is descheduled for `MAX_PLAN_AGE` would add round trips."""
    monkeypatch.setattr(transaction, "MAX_PLAN_AGE", 60)


@contextmanager
def spy_on_round_trips():
    flush = PostgresConnection._flush
    with patch.object(PostgresConnection, "_flush", autospec=True, side_effect=flush) as spy:
        yield spy


class Backlog:
    """60 jobs under a limit of 2, and a supervisor that has the next ones cached."""

    def __init__(self, url):
        self.app = App(url)
        self.app.group("api", concurrency_limit=2)
        self.task = self.app.task(lambda: None, name="call", concurrency_group="api")
        self.supervisor, self.peer = (
            FakeSupervisor(self.app.client, self.app.registry.build_manifest()) for _ in range(2)
        )
        self.waiting = self.task.enqueue_many([()] * 60)
        for _ in range(5):
            self.replace_jobs()
        if self.app.client.database.is_remote:
            with spy_on_round_trips() as spy:
                while spy.call_count != 1:
                    spy.reset_mock()
                    assert self.replace_jobs(), "no cycle took a single round trip"

    def replace_jobs(self):
        """Finish the running jobs in a cycle, and return the ids that it claims."""
        self.supervisor.finish_jobs(self.supervisor.held)
        ids = [str(job.id) for job in self.supervisor.run_cycle(8).jobs]
        self.waiting = [job for job in self.waiting if job.id not in ids]
        return ids

    def get_next_ids(self, count):
        return [job.id for job in self.waiting[:count]]

    def close(self):
        self.app.close()


@pytest.fixture
def backlog(any_url):
    with closing(Backlog(any_url)) as backlog:
        yield backlog


def test_cached_plan_meets_a_cancel(backlog):
    backlog.waiting.pop(0).cancel()
    expected = backlog.get_next_ids(2)
    assert backlog.replace_jobs() == expected


def test_cached_plan_meets_an_override(backlog):
    backlog.app.set_limit("group:api", concurrency_limit=1)
    expected = backlog.get_next_ids(1)
    assert backlog.replace_jobs() == expected


def test_cached_plan_meets_a_pause(backlog):
    backlog.app.pause("group:api")
    assert backlog.replace_jobs() == []
    backlog.app.resume("group:api")
    expected = backlog.get_next_ids(2)
    assert backlog.replace_jobs() == expected


def test_cached_plan_meets_a_job_of_higher_priority(backlog):
    urgent = backlog.task.using(priority=5).enqueue()
    expected = [urgent.id, *backlog.get_next_ids(1)]
    assert backlog.replace_jobs() == expected


def test_cached_plan_meets_the_claims_of_a_peer(backlog):
    supervisor = backlog.supervisor
    supervisor.finish_jobs(list(supervisor.held)[:1])
    supervisor.run_cycle(0)
    [taken] = backlog.peer.run_cycle(8).jobs
    assert str(taken.id) == backlog.waiting.pop(0).id
    expected = backlog.get_next_ids(1)
    assert backlog.replace_jobs() == expected


def test_change_between_planning_and_commit_aborts_the_plan(postgres_url):
    with closing(Backlog(postgres_url)) as backlog:
        supervisor, plans = backlog.supervisor, []
        supervisor.finish_jobs(supervisor.held)

        def check_fencing_and_pause(*args):
            if not plans:
                backlog.app.pause("group:api")
            return check_fencing(*args)

        with patch("headrace.engine.cycle.check_fencing", check_fencing_and_pause):
            backlog.app.client.run_transaction(
                "admission", lambda tx: plans.append(supervisor.plan_cycle(tx, 8))
            )
        assert [len(plan.jobs) for plan in plans] == [2, 0]
        assert backlog.app.jobs(state="running") == []
        assert len(backlog.app.jobs(state="waiting")) == len(backlog.waiting)


def test_without_the_version_check_a_paused_job_starts(any_url, monkeypatch):
    monkeypatch.setattr(transaction, "create_state_version", lambda: 1)
    with closing(Backlog(any_url)) as backlog:
        backlog.app.pause("group:api")
        assert len(backlog.replace_jobs()) == 2


@pytest.mark.parametrize("error_seconds", [-120, 120])
def test_plan_with_a_wrong_time_is_aborted(postgres_url, error_seconds):
    with closing(Backlog(postgres_url)) as backlog:
        with patch.object(ClockEstimator, "estimate_time", lambda _: time.time() + error_seconds):
            backlog.replace_jobs()
        claim_times = [job.claimed_at for job in backlog.supervisor.held.values()]
        assert claim_times == [pytest.approx(time.time(), abs=50)] * 2


def test_lost_reply_of_a_cached_cycle_claims_its_jobs_once(proxy):
    with closing(Backlog(proxy.url)) as backlog:
        expected = backlog.get_next_ids(4)
        proxy.lose_next_commit_reply()
        assert backlog.replace_jobs() + backlog.replace_jobs() == expected
        assert proxy.replies_lost == 1
        assert sorted(job.id for job in backlog.app.jobs(state="running")) == expected[2:]


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_lost_lock_holder_leaves_no_trace_of_its_plan(postgres_url, fault):
    with closing(Backlog(postgres_url)) as backlog, ExitStack() as stack:
        supervisor, database = backlog.supervisor, backlog.app.client.database
        finished, expected = dict(supervisor.held), backlog.get_next_ids(2)
        supervisor.finish_jobs(finished)
        holder = stack.enter_context(closing(database.connect(30)))
        holder.begin("admission")
        assert len(supervisor.plan_cycle(holder, 8).jobs) == 2
        [(pid,)] = holder.fetch_rows("SELECT pg_backend_pid()")  # It has sent all but COMMIT.
        if fault == "killed":
            execute(postgres_url, f"SELECT pg_terminate_backend({pid})")
        assert backlog.peer.run_cycle(8).jobs == []  # The finished jobs still hold the limit.
        assert backlog.replace_jobs() == expected


class IdleSupervisor(FakeSupervisor):
    """It has run one job of `task`, and receives notifications as a real supervisor does."""

    def __init__(self, app):
        self.task = app.task(lambda number: None, name="call")
        super().__init__(app.client, app.registry.build_manifest())
        self.task.enqueue(0)
        for _ in range(6):
            self.finish_jobs(self.held)
            self.run_cycle(8)

    def enqueue_and_notify(self, task, number):
        with closing(self.client.database.open_listener(self.id)) as listener:
            time.sleep(NotifyThrottle.INTERVAL)
            job = task.enqueue(number)
            self.cache.notifications.extend(wait_until(listener.consume_notifications))
        return job

    def claim_args(self):
        return [job.args for job in self.run_cycle(8).jobs]


@pytest.fixture
def idle_supervisor(proxy):
    with closing(App(proxy.url)) as app:
        yield IdleSupervisor(app)


def test_notification_is_skipped_only_after_a_plain_one(idle_supervisor):
    frozen_time = time.monotonic() + 1
    database = idle_supervisor.client.database
    with (
        closing(database.open_listener(idle_supervisor.id)) as listener,
        patch("headrace.database.postgres.connection.time") as clock,
    ):
        clock.monotonic.return_value = frozen_time
        for number, expected in enumerate([True, False]):
            idle_supervisor.task.enqueue(number)
            [payload] = wait_until(listener.consume_notifications)
            assert is_announcement(payload) is expected
        idle_supervisor.task.enqueue(2)
        idle_supervisor.client.run_write(lambda tx: tx.notify_supervisors("marker"))
        assert wait_until(listener.consume_notifications) == {b"marker"}


def test_speculation_resumes_in_a_steady_stream_of_announced_jobs(idle_supervisor):
    idle_supervisor.cache.unchanged_cycles = 0  # As after two aborted cycles.
    idle_supervisor.cache.required_unchanged_cycles = 8
    round_trip_counts = []
    for number in range(6):
        idle_supervisor.enqueue_and_notify(idle_supervisor.task, number)
        with spy_on_round_trips() as spy:
            assert idle_supervisor.claim_args() == [f'{{"number":{number}}}']
        round_trip_counts.append(spy.call_count)
        idle_supervisor.finish_jobs(idle_supervisor.held)
        idle_supervisor.run_cycle(8)
    assert round_trip_counts[0] > round_trip_counts[-1] == 1


def test_announced_job_is_claimed_in_one_round_trip(idle_supervisor):
    job = idle_supervisor.enqueue_and_notify(idle_supervisor.task.using(max_attempts=7), 4242424242)
    assert b"4242424242" not in idle_supervisor.cache.notifications[0]
    with spy_on_round_trips() as spy:
        assert idle_supervisor.claim_args() == ['{"number":4242424242}']
    assert spy.call_count == 1
    claimed = idle_supervisor.held[int(job.id)]
    assert claimed.spec.max_attempts == 7
    assert claimed.enqueued_at == pytest.approx(job.status().enqueued_at.timestamp(), abs=1e-5)


def test_announced_job_keeps_its_arguments_if_the_reply_is_lost(idle_supervisor, proxy):
    idle_supervisor.enqueue_and_notify(idle_supervisor.task, 1)
    proxy.lose_next_commit_reply()
    assert idle_supervisor.claim_args() == ['{"number":1}']
    assert proxy.replies_lost == 1


def test_announced_job_that_was_cancelled_is_not_claimed(idle_supervisor):
    idle_supervisor.enqueue_and_notify(idle_supervisor.task, 1).cancel()
    assert idle_supervisor.claim_args() == []


def test_announced_job_does_not_hide_an_unannounced_one(idle_supervisor):
    idle_supervisor.enqueue_and_notify(idle_supervisor.task, 1)
    idle_supervisor.task.using(priority=5).enqueue(2)
    assert idle_supervisor.claim_args() == ['{"number":2}', '{"number":1}']


@pytest.mark.parametrize("payload", [b"", b"\xff", b"999,%d,{}", b"-1,%d,{}", b"1e99,%d,[]"])
def test_false_announcement_claims_nothing(idle_supervisor, payload):
    partition_id = compute_partition_id(idle_supervisor.task.prepare_job((1,), {}).spec.partition)
    idle_supervisor.cache.notifications.append(payload.replace(b"%d", b"%d" % partition_id))
    assert idle_supervisor.claim_args() == []


def run_random_operations(url, seed, uses_cache):
    """Return the arguments of the jobs that each cycle claims."""
    rng, claims = random.Random(seed), []
    with closing(App(url)) as app:
        app.group("api", concurrency_limit=4)
        app.group("tenant:*", concurrency_limit=2)
        task = app.task(
            lambda number, tenant: None, name="call", concurrency_group=["api", "tenant:{tenant}"]
        )
        supervisors = [start_fake_supervisor(app) for _ in range(2)]
        jobs = task.enqueue_many([(number, number % 3) for number in range(90)])
        for _ in range(120):
            match rng.randrange(40):
                case 0:
                    options = {"priority": rng.randrange(2)}
                    jobs.append(task.using(**options).enqueue(len(jobs), rng.randrange(3)))
                case 1:
                    rng.choice(jobs).cancel()
                case 2:
                    app.set_limit("group:api", concurrency_limit=rng.randint(1, 5))
            supervisor = supervisors[rng.random() < 0.1]
            exit_reason = ExitReason.INTERRUPTED if rng.random() < 0.1 else ExitReason.RETURNED
            supervisor.finish_jobs(list(supervisor.held)[: rng.randint(1, 2)], exit_reason)
            supervisor.cache.required_unchanged_cycles = 0
            if not uses_cache:
                supervisor.cache.version = None
            claims.append([job.args for job in supervisor.run_cycle(3).jobs])
    return claims


@pytest.mark.parametrize("seed", range(2))
def test_cached_and_uncached_cycles_claim_the_same_jobs(any_url, seed, tmp_path):
    expected = run_random_operations(f"sqlite:///{tmp_path}/uncached.db", seed, uses_cache=False)
    assert sum(map(len, expected)) > 50
    assert run_random_operations(any_url, seed, uses_cache=True) == expected
