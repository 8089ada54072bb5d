"""Each message is in exactly one state, and the queue's counters agree with the messages."""

import random
from contextlib import closing

import psycopg
import pytest

from headrace import App, Fail, Throttled
from headrace.messaging.persistence import ranges
from headrace.messaging.queue import read_queues
from support import wait_until
from support.inline_worker import run_inline_worker


def count_remaining_rows(app):
    tables = ("payload_chunks", "message_ranges", "send_log", "jobs", "ready")
    sql = "SELECT " + " + ".join(f"(SELECT count(*) FROM headrace_{name})" for name in tables)
    return app.client.run_read(lambda tx: tx.fetch_rows(sql))[0][0]


def get_min_enqueued_at(app):
    return read_queues(app, lambda queues: queues["events"].min_enqueued_at) / 1e6


def test_no_message_is_lost_or_acknowledged_twice_under_random_decisions(app, caplog):
    caplog.set_level("ERROR", "headrace")
    rng, acked = random.Random(7), []

    @app.consumer("events", max_batch_size=37, max_batch_timeout=0, max_retries=2, retry_delay=0)
    async def consume(batch):
        undecided = []
        for message in batch.messages:
            match rng.choice(["ack", "retry", None, None]):
                case "ack":
                    message.ack()
                    acked.append(message.body)
                case "retry":
                    message.retry()
                case None:
                    undecided.append(message.body)
        if error := rng.choice([RuntimeError(), Fail(), Throttled(0), *[None] * 9]):
            raise error
        acked.extend(undecided)

    events, sent = app.queue("events"), 0
    with run_inline_worker(app):
        for _ in range(30):
            size = rng.choice([1, 1, 5, 100, 250])
            events.send_batch(range(sent, sent := sent + size))
            if rng.random() < 0.2:
                events.redrive()
        wait_until(lambda: events.status().backlog == 0)
    failed, status = [message.body for message in events.peek(10_000)], events.status()
    assert sorted(acked + failed) == list(range(sent))
    assert (status.acked, status.failed, status.backlog_bytes) == (len(acked), len(failed), 0)
    assert events.purge() == len(failed) > 0
    assert count_remaining_rows(app) == 0


@pytest.mark.parametrize("behavior", ["returns", "raises"])
def test_a_purge_also_deletes_the_running_batch(app, behavior):
    purge_counts, events = [], app.queue("events")

    @app.consumer(events, max_batch_size=1, max_concurrency=3, retry_delay=0)
    def consume(batch):
        purge_counts.append(events.purge())
        assert behavior == "returns"

    events.send_batch(range(10))
    app.work(once=True)
    assert purge_counts == [10]
    assert count_remaining_rows(app) == 0


def test_ranges_read_per_batch_do_not_grow_with_the_backlog(app, monkeypatch):
    decoded, decode_range = [], ranges._decode_range
    monkeypatch.setattr(
        ranges, "_decode_range", lambda body: decoded.append(1) or decode_range(body)
    )
    app.consumer("events", max_batch_size=100, max_concurrency=4)(lambda batch: None)
    events = app.queue("events")
    events.send_batch(range(20_000), delay="1h")
    events.send_batch(range(20_000))
    app.work(once=True)
    assert events.status().acked == 20_000
    assert len(decoded) < 200 * 10


def test_oldest_message_scan_skips_delivered_rows_and_finds_a_late_commit(postgres_url):
    with closing(App(postgres_url)) as app, psycopg.connect(postgres_url) as open_connection:
        events = app.queue("events")
        app.consumer(events, max_batch_timeout=0)(lambda batch: None)
        events.status()
        events.send("late", connection=open_connection)
        events.send("delivered")
        sent_at = events.peek()[0].timestamp.timestamp()
        with run_inline_worker(app):
            wait_until(lambda: events.status().acked and get_min_enqueued_at(app) > sent_at + 1e-3)
        open_connection.commit()
        assert events.status().oldest_age > 0


def test_large_bodies_close_a_batch_early(app):
    sizes = []
    app.consumer("events", max_concurrency=1)(lambda batch: sizes.append(len(batch.messages)))
    app.queue("events").send_batch(["x" * 11 * 2**20] * 3)
    app.work(once=True)
    assert sizes == [2, 1]


def test_expired_messages_reach_the_dead_letter_queue_while_its_consumer_is_down(app, url):
    app.consumer("events", dead_letter_queue="dead")(lambda batch: None)
    app.work(once=True)
    with (
        closing(App(url)) as producer,
        run_inline_worker(producer.queue("events", retention="1ms").app),
    ):
        producer.queue("events").send("x")
        assert wait_until(app.queue("dead").peek)[0].body == "x"
