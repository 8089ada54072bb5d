"""Consumers under real supervisors."""

import os
import signal
import time
from statistics import median

from support import assert_remains_true, wait_until

SLEEPING_CONSUMER = """
    @app.consumer("events", max_batch_size=1)
    async def consume(batch):
        with log.record_span("batch"):
            await asyncio.sleep(0.1)

    events = app.queue("events")
"""


def count_open_spans(spans, timestamp):
    return sum(span.start <= timestamp < span.end for span in spans)


def sample_concurrency(log, start, end):
    spans = log.get_entries("batch")
    return [count_open_spans(spans, start + (end - start) * n / 50) for n in range(50)]


def test_batches_keep_their_size_and_only_the_retried_message_is_dead_lettered(project):
    tasks = project("""
        @app.consumer("events", max_batch_size=10, max_batch_timeout=1, retry_delay=0,
                      dead_letter_queue="dead")
        async def consume(batch):
            log.record_event("batch", bodies=[message.body for message in batch.messages])
            for message in batch.messages:
                if message.body == 7:
                    message.retry()
    """)
    tasks.start_supervisor()
    sent_at = time.monotonic()
    tasks.app.queue("events").send_batch(range(153))
    dead = wait_until(tasks.app.queue("dead").peek)
    assert [message.body for message in dead] == [7]
    batches = tasks.log.get_entries("batch")
    assert max(len(batch.bodies) for batch in batches) == 10
    assert sorted(n for batch in batches for n in batch.bodies) == sorted([*range(153), 7, 7, 7])
    (tail,) = [batch for batch in batches if 152 in batch.bodies]
    assert tail.start - sent_at >= 0.95


def test_a_worker_killed_mid_batch_loses_no_message(project):
    tasks = project("""
        @app.consumer("events", max_batch_size=5, max_retries=0)
        def consume(batch):
            log.record_event("start")
            latch("go").wait()
            for message in batch.messages:
                log.record_event("done", body=message.body, attempts=message.attempts)
    """)
    events = tasks.app.queue("events")
    events.send_batch(range(5))
    supervisor = tasks.start_supervisor("--workers=1", "--lease=2s")
    os.kill(wait_until(lambda: tasks.log.get_entries("start"))[0].pid, signal.SIGKILL)
    wait_until(lambda: tasks.log.count_entries("start") == 2)
    supervisor.kill()
    tasks.latch("go").open()
    tasks.start_supervisor("--workers=1", "--lease=2s")
    wait_until(lambda: events.status().backlog == 0)
    assert {entry.body for entry in tasks.log.get_entries("done", attempts=1)} == set(range(5))


def test_a_message_that_kills_its_worker_fails_alone(project):
    tasks = project("""
        @app.consumer("events", max_batch_size=4, max_retries=1, retry_delay=0)
        def consume(batch):
            if any(message.body == 2 for message in batch.messages):
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    events = tasks.app.queue("events")
    events.send_batch(range(4))
    tasks.drain_jobs("--workers=1")
    (failed,) = events.peek(failed=True)
    assert (failed.body, events.status().backlog) == (2, 0)
    assert "SIGKILL" in failed.error


def test_a_timeout_retries_what_was_not_acknowledged(project):
    tasks = project("""
        @app.consumer("events", max_batch_size=2, max_retries=0, timeout=0.2)
        async def consume(batch):
            batch.messages[0].ack()
            await asyncio.sleep(60)
    """)
    events = tasks.app.queue("events")
    events.send_batch([1, 2])
    tasks.drain_jobs()
    assert [message.body for message in events.peek(failed=True)] == [2]


def test_concurrency_converges_to_the_arrival_rate(project):
    tasks = project("""
        @app.consumer("events", max_batch_size=10, max_batch_timeout=0.5)
        async def consume(batch):
            with log.record_span("batch"):
                await asyncio.sleep(0.5)
    """)
    events = tasks.app.queue("events")
    tasks.start_supervisor()
    events.send("warm-up")
    wait_until(lambda: events.status().backlog == 0)
    start, sent = time.monotonic(), 0
    while sent < 400:
        time.sleep(0.02)
        sent += len(events.send_batch(range(int((time.monotonic() - start) * 100) - sent)))
    assert events.status().backlog < 150
    assert median(sample_concurrency(tasks.log, start + 2, start + 4)) in (5, 6)


def test_a_backlog_reaches_a_hundred_invocations_before_any_ends(project):
    tasks = project("""
        @app.consumer("events")
        async def consume(batch):
            log.record_event("start")
            await asyncio.sleep(60)
    """)
    tasks.app.queue("events").send_batch(range(2000))
    tasks.start_supervisor()
    wait_until(lambda: tasks.log.count_entries("start") >= 100)


def test_the_pool_grows_with_a_def_consumer(project):
    tasks = project("""
        @app.consumer("events")
        def consume(batch):
            log.record_event("start")
            latch("go").wait()
    """)
    events = tasks.app.queue("events")
    events.send_batch(range(100))
    tasks.start_supervisor("--max-workers=2")
    wait_until(lambda: len({entry.pid for entry in tasks.log.get_entries("start")}) == 2)
    wait_until(lambda: "worker" in events.status().reason)


def test_concurrency_converges_to_the_downstream_capacity_and_recovers_from_an_outage(project):
    tasks = project("""
        calls = 0

        @app.consumer("events", max_batch_size=1, retry_delay="1h")
        async def consume(batch):
            global calls
            if calls >= 10 or (latch("down").is_open() and not latch("up").is_open()):
                log.record_event("refused")
                raise ConnectionError
            calls += 1
            with log.record_span("batch"):
                await asyncio.sleep(0.2)
            calls -= 1
    """)
    events = tasks.app.queue("events")
    events.send_batch(range(5000))
    tasks.start_supervisor("--workers=1")
    wait_until(lambda: tasks.log.count_entries("batch") >= 200)
    assert tasks.log.get_peak_cost("batch") == 10
    assert 5 <= events.status().ceiling <= 13
    assert tasks.log.count_entries("refused") <= tasks.log.count_entries("batch") / 4

    tasks.latch("down").open()
    wait_until(lambda: events.status().ceiling == 1)
    wait_until(lambda: "failing" in events.status().reason)
    tasks.latch("up").open()
    wait_until(lambda: len(tasks.log.get_open_spans("batch")) >= 8)


def test_group_limit_blocks_invocations_and_is_the_status_reason(project):
    tasks = project("""
        app.group("warehouse", cost_budget=4)

        @app.consumer("events", concurrency_group="warehouse", cost_units=2)
        async def consume(batch):
            with log.record_span("batch"):
                await latch("go").await_open()
    """)
    events = tasks.app.queue("events")
    events.send_batch(range(100))
    tasks.start_supervisor()
    wait_until(lambda: tasks.log.count_entries("batch") == 2)
    wait_until(lambda: 'group "warehouse"' in events.status().reason)
    tasks.latch("go").open()
    wait_until(lambda: events.status().backlog == 0)
    assert tasks.log.get_peak_cost("batch") == 2
    assert "keeping up" in events.status().reason


def test_a_paused_queue_delivers_nothing_until_it_is_resumed(project):
    tasks = project(SLEEPING_CONSUMER)
    tasks.app.pause("queue:events")
    tasks.events.send(1)
    tasks.drain_jobs()
    assert "paused" in tasks.events.status().reason
    assert tasks.log.count_entries() == 0
    tasks.app.resume("queue:events")
    tasks.drain_jobs()
    assert tasks.log.count_entries() == 1


def test_a_deployed_maximum_holds_across_supervisors_until_it_is_removed(project):
    tasks = project(SLEEPING_CONSUMER)
    file = tasks.directory / "headrace.toml"
    tasks.events.send_batch(range(20_000))
    for _ in range(3):
        tasks.start_supervisor("--workers=1")
    wait_until(lambda: len({span.pid for span in tasks.log.get_entries()}) > 1)

    file.write_text('[[queues.consumers]]\nqueue = "events"\nmax_concurrency = 1\n')
    assert tasks.run_command("deploy").returncode == 0
    wait_until(lambda: tasks.events.status().concurrency <= 1)
    since = time.monotonic()
    assert_remains_true(lambda: "max_concurrency" in tasks.events.status().reason, 1)
    assert max(sample_concurrency(tasks.log, since, time.monotonic())) == 1

    file.write_text('[[queues.consumers]]\nqueue = "events"\n')
    assert tasks.run_command("deploy").returncode == 0
    assert tasks.events.status().max_concurrency is None
    wait_until(lambda: len(tasks.log.get_open_spans()) > 4)


def test_an_invocation_too_big_for_the_memory_waits_and_memory_is_the_status_reason(project):
    tasks = project("""
        @app.consumer("events", max_batch_size=1, memory="2GB")
        def consume(batch):
            log.record_event("start")
    """)
    events = tasks.app.queue("events")
    events.send(1)
    tasks.start_supervisor("--max-memory=500MB")
    wait_until(lambda: "out of workers or memory" in (r := events.status().reason) and "2GB" in r)
    assert tasks.log.count_entries() == 0


def test_a_message_that_exceeds_the_memory_limit_fails_alone(project):
    tasks = project("""
        @app.consumer("events", max_batch_size=2, max_retries=1, retry_delay=0)
        def consume(batch):
            if any(message.body == "hog" for message in batch.messages):
                allocation = b"x" * 300 * 2**20
                time.sleep(60)
    """)
    events = tasks.app.queue("events")
    events.send_batch(["hog", "a"])
    tasks.start_supervisor("--workers=1", "--max-memory=250MiB")
    (failed,) = wait_until(lambda: events.peek(failed=True))
    assert failed.body == "hog" and "memory" in failed.error
    events.send_batch(["b", "c"])
    wait_until(lambda: events.status().acked == 3)
