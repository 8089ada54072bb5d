"""The batches that a consumer receives, and the disposition of each message."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import msgspec
import psycopg
import pytest

from headrace import App, Batch, Fail, InvalidValue, NotFound, Throttled
from support.connections import connect

NO_DELAYS = {"max_batch_timeout": 0, "retry_delay": 0}


@dataclass
class Click:
    id: int
    at: datetime | None = None


def get_bodies(messages):
    return [message.body for message in messages]


def declare_recorder(app, handle_batch=lambda batch: None, queue="events", **options):
    """Declare a consumer, and return the list that gets each batch's (body, attempts) pairs."""
    received = []

    @app.consumer(queue, **NO_DELAYS | options)
    def consume(batch):
        received.append([(message.body, message.attempts) for message in batch.messages])
        handle_batch(batch)

    return received


def sort_deliveries(received):
    return sorted(pair for batch in received for pair in batch)


def raise_error(batch):
    raise RuntimeError("downstream is down")


def test_messages_arrive_in_order_in_full_batches(app):
    received = declare_recorder(app, max_batch_size=30, max_concurrency=1)
    events = app.queue("events")
    events.send(0)
    events.send_batch(range(1, 250))
    assert events.status().backlog == 250
    app.work(once=True)
    assert [len(batch) for batch in received] == [30] * 8 + [10]
    assert [body for batch in received for body, _ in batch] == list(range(250))
    status = events.status()
    assert (status.backlog, status.backlog_bytes, status.oldest_age) == (0, 0, 0)


def test_bodies_are_decoded_by_the_annotation_of_an_async_consumer(app):
    received = []

    @app.consumer("events", **NO_DELAYS)
    async def consume(batch: Batch[Click]) -> None:
        received.extend(batch.messages)

    at = datetime(2030, 1, 2, tzinfo=UTC)
    ids = app.queue("events").send_batch([{"id": 2**53 + 1}, Click(2, at), {"id": 3, "at": at}])
    app.work(once=True)
    assert get_bodies(received) == [Click(2**53 + 1), Click(2, at), Click(3, at)]
    assert [message.id for message in received] == ids
    assert abs(datetime.now(UTC) - received[0].timestamp) < timedelta(minutes=1)


def test_a_body_that_does_not_decode_fails_alone(app):
    received = []

    @app.consumer("events", **NO_DELAYS)
    def consume(batch: Batch[Click]) -> None:
        received.extend(get_bodies(batch.messages))

    events = app.queue("events")
    events.send_batch([{"id": 1}, {"id": "two"}, {"id": 3}])
    app.work(once=True)
    assert received == [Click(1), Click(3)]
    (failed,) = events.peek(failed=True)
    assert failed.body == {"id": "two"}
    assert "$.id" in failed.error


def test_first_decision_wins_and_raising_retries_the_undecided(app):
    def handle_batch(batch):
        if batch.messages[0].attempts == 1:
            first, second, _ = batch.messages
            first.ack()
            first.retry()
            second.retry()
            second.ack()
            raise_error(batch)

    received = declare_recorder(app, handle_batch)
    app.queue("events").send_batch(["a", "b", "c"])
    app.work(once=True)
    assert sort_deliveries(received) == [("a", 1), ("b", 1), ("b", 2), ("c", 1), ("c", 2)]


def test_retry_all_skips_acknowledged_messages(app):
    def handle_batch(batch):
        batch.messages[0].ack()
        batch.retry_all()
        batch.ack_all()

    received = declare_recorder(app, handle_batch)
    app.queue("events").send_batch(["a", "b", "c"])
    app.work(once=True)
    assert received == [[("a", 1), ("b", 1), ("c", 1)], [("b", 2), ("c", 2)], [("c", 3)]]


def test_a_poison_message_goes_to_the_dead_letter_queue_alone(app):
    def handle_batch(batch):
        if 30 in get_bodies(batch.messages):
            raise_error(batch)

    received = declare_recorder(app, handle_batch, max_batch_size=100, dead_letter_queue="dead")
    events = app.queue("events")
    events.send_batch(range(100))
    ceiling = events.status().ceiling
    app.work(once=True)
    assert [len(batch) for batch in received if 30 in dict(batch)] == [100, 22, 5, 1]
    (dead,) = app.queue("dead").peek()
    assert (dead.body, dead.attempts, dead.error) == (30, 0, "RuntimeError: downstream is down")
    assert events.status().backlog == 0
    assert events.status().ceiling >= ceiling


def test_with_no_dead_letter_queue_a_message_is_kept_and_can_be_redriven(app):
    received = declare_recorder(app, raise_error, max_retries=1)
    events = app.queue("events")
    events.send("x")
    app.work(once=True)
    assert (events.status().backlog, events.status().failed) == (0, 1)
    assert events.redrive() == 1
    assert (events.status().backlog, events.status().failed) == (1, 0)
    app.work(once=True)
    assert received == [[("x", 1)], [("x", 2)]] * 2


def test_dead_letters_are_redriven_to_another_queue(app):
    declare_recorder(app, raise_error, max_retries=0, dead_letter_queue="dead")
    events, dead = app.queue("events"), app.queue("dead")
    ids = events.send_batch([1, 2, 3])
    app.work(once=True)
    with pytest.raises(NotFound, match='Did you mean "events"'):
        dead.redrive(to="evnets")
    assert dead.redrive(to="events") == 3
    assert [message.id for message in events.peek()] == ids
    assert (dead.status().backlog, dead.status().backlog_bytes) == (0, 0)


def test_a_dead_letter_queue_can_have_a_consumer(app):
    declare_recorder(app, raise_error, max_retries=0, dead_letter_queue="dead")
    received = declare_recorder(app, queue="dead")
    app.queue("events").send("x")
    app.work(once=True)
    assert received == [[("x", 1)]]


def test_fail_skips_the_retries(app):
    def handle_batch(batch):
        batch.messages[0].ack()
        raise Fail("never")

    received = declare_recorder(app, handle_batch)
    events = app.queue("events")
    events.send_batch([1, 2])
    app.work(once=True)
    assert len(received) == 1
    assert get_bodies(events.peek(failed=True)) == [2]


def test_throttled_uses_no_delivery(app):
    def handle_batch(batch):
        if len(received) == 1:
            batch.messages[0].ack()
            raise Throttled(retry_after=0)

    received = declare_recorder(app, handle_batch, max_retries=0)
    app.queue("events").send_batch([1, 2])
    app.work(once=True)
    assert received == [[(1, 1), (2, 1)], [(2, 1)]]


def test_explicit_retries_are_not_failures(app):
    declare_recorder(app, lambda batch: batch.retry_all(), max_batch_size=1)
    events = app.queue("events")
    events.send_batch(range(20))
    ceiling = events.status().ceiling
    app.work(once=True)
    status = events.status()
    assert (status.failed, status.errors) == (20, 0)
    assert status.ceiling >= ceiling
    assert sum(usage.failures for usage in app.usage().values()) == 0


def test_invocations_count_as_usage_and_not_as_jobs(app):
    declare_recorder(app, cost_units=3)
    app.queue("events").send_batch(range(25))
    app.work(once=True)
    usage = app.usage(by="queue")["events"]
    assert (usage.invocations, usage.cost["units"]) == (3, 9)
    assert not any(app.counts().values())
    assert not list(app.jobs())


def test_peek_and_purge(app):
    events = app.queue("events")
    events.send_batch(range(300))
    events.send("later", delay="1h")
    assert get_bodies(events.peek(limit=3)) == [0, 1, 2]
    assert events.peek(limit=1000)[-1].state == "delayed"
    assert events.purge() == 301
    assert (events.peek(), events.status().backlog) == ([], 0)


def test_a_batch_with_one_bad_body_sends_nothing(app):
    events = app.queue("events")
    with pytest.raises(InvalidValue, match="Message 1"):
        events.send_batch([1, float("nan")])
    with pytest.raises(InvalidValue, match="send_batch"):
        events.send_batch({"id": 1})
    assert events.status().backlog == 0


def test_control_characters_corrupt_neither_a_body_nor_adjacent_bodies(app):
    class Forwarded(msgspec.Struct):
        payload: msgspec.Raw

    received, text = declare_recorder(app), 'a\0b\n\r\u2028\\n\\u0000"'
    app.queue("events").send_batch([Forwarded(msgspec.Raw(b"[\r\n\t1\n]")), text, "last"])
    app.work(once=True)
    assert received == [[({"payload": [1]}, 1), (text, 1), ("last", 1)]]


def test_messages_are_sent_inside_the_callers_transaction(app, url):
    events = app.queue("events")
    events.send("first")
    connection = connect(url)
    events.send_batch(["dropped"], connection=connection)
    connection.rollback()
    events.send("kept", connection=connection)
    connection.commit()
    connection.close()
    assert get_bodies(events.peek()) == ["first", "kept"]


def test_an_open_transaction_blocks_no_delivery_and_is_delivered_after_commit(postgres_url):
    app = App(postgres_url)
    received = declare_recorder(app)
    events = app.queue("events")
    with psycopg.connect(postgres_url) as connection:
        events.send("late", connection=connection)
        events.send("early")
        app.work(once=True)
    app.work(once=True)
    app.close()
    assert received == [[("early", 1)], [("late", 1)]]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"max_batch_size": 0}, "max_batch_size.* from 1 to 10,000"),
        ({"max_concurrency": 251}, "max_concurrency.* from 1 to 250"),
        ({"max_retries": -1}, "max_retries"),
        ({"max_batch_timeout": "soon"}, "max_batch_timeout"),
        ({"dead_letter_queue": "events"}, "itself"),
        ({"batch_size": 5}, 'Did you mean "max_batch_size"'),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InvalidValue, match=message):
        declare_recorder(App(), **options)


def test_a_queue_has_one_consumer():
    app = App()
    declare_recorder(app)
    with pytest.raises(InvalidValue, match="already has the consumer"):
        declare_recorder(app)


def test_concurrent_async_sends_each_get_their_own_ids(app):
    async def send_all():
        queues = [app.queue("a"), app.queue("b")]
        sends = [queues[n // 7 % 2].asend(n, delay=0 if n % 3 else 60) for n in range(100)]
        return await asyncio.gather(*sends)

    ids = asyncio.run(send_all())
    messages = app.queue("a").peek(100) + app.queue("b").peek(100)
    assert {message.id: message.body for message in messages} == dict(
        zip(ids, range(100), strict=True)
    )
    assert sum(message.state == "delayed" for message in messages) == 34


def test_decisions_apply_when_middleware_swallows_the_error(app):
    @app.middleware
    def swallow(job):
        with suppress(RuntimeError):
            yield

    def handle_batch(batch):
        batch.messages[0].retry("1h")
        raise_error(batch)

    declare_recorder(app, handle_batch)
    events = app.queue("events")
    events.send_batch([1, 2])
    app.work(once=True)
    assert get_bodies(events.peek()) == [1]


def test_demand_counts_the_batches_that_could_start(app):
    declare_recorder(app, max_concurrency=3)
    events = app.queue("events")
    events.send_batch(range(20))
    assert app.demand().demand == 2
    events.send_batch(range(200))
    assert app.demand().demand == 3
    assert "no supervisor" in events.status().reason
    app.pause("queue:events")
    assert app.demand().demand == 0
