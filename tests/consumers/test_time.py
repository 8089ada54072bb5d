"""Delays, timeouts and retention, on the sandbox's clock."""

from datetime import date

import pytest

from headrace import App, Batch, InvalidValue


@pytest.fixture
def app():
    return App()


def count_batches_after(box, received, *waits):
    """Advance the clock by each of `waits`, and return the cumulative batch counts."""
    counts = []
    for wait in waits:
        box.advance(wait)
        box.drain()
        counts.append(len(received))
    return counts


def test_a_batch_starts_when_it_is_full_or_its_oldest_message_has_waited(app, box):
    received = []
    app.consumer("events", max_batch_size=3, max_batch_timeout=5)(
        lambda b: received.append(b.messages)
    )
    events = app.queue("events")
    events.send(1)
    box.advance(4)
    events.send(2)
    assert count_batches_after(box, received, 0, 0.9, 0.1) == [0, 0, 1]
    events.send_batch([3, 4, 5, 6])
    assert count_batches_after(box, received, 0, 5) == [2, 3]
    assert list(map(len, received)) == [2, 3, 1]


def test_a_delayed_message_waits_and_blocks_no_other(app, box):
    received = []
    app.consumer("events", max_batch_size=1)(lambda batch: received.append(batch.messages[0].body))
    events = app.queue("events")
    events.send("later", delay="1h")
    box.drain()
    events.send("now")
    assert count_batches_after(box, received, 0, "59m", "1m") == [1, 1, 2]
    assert received == ["now", "later"]


@pytest.mark.parametrize(
    "option, requested_delay, waits",
    [
        (None, None, [1.4, 0.6, 6.9, 3.1]),
        ("30s", None, [29, 1, 29, 1]),
        (lambda delivery: 100 * delivery, None, [99, 1, 199, 1]),
        ("30s", "1h", [3599, 1, 3599, 1]),
    ],
)
def test_a_retry_waits_for_its_delay(app, box, option, requested_delay, waits):
    received = []

    @app.consumer("events", max_batch_size=1, retry_delay=option)
    def consume(batch):
        received.append(batch)
        batch.retry_all(delay=requested_delay)

    app.queue("events").send(1)
    assert count_batches_after(box, received, 0, *waits) == [1, 1, 2, 2, 3]


def test_the_ceiling_resets_after_an_idle_period(app, box):
    events = app.queue("events")
    app.consumer(events, max_batch_size=1, max_retries=0)(lambda batch: 1 / 0)
    events.send_batch(range(3))
    box.drain()
    box.advance(59)
    assert events.status().ceiling < 4
    box.advance(2)
    assert events.status().ceiling == 4


def test_by_default_nothing_expires(app, box):
    events = app.queue("events")
    events.send(1)
    box.advance("3650d")
    box.drain()
    assert (events.status().backlog, events.status().warning) == (1, None)


@pytest.mark.parametrize("dead_letter_queue", [None, "dead"])
def test_messages_past_retention_are_counted_and_never_delivered(app, box, dead_letter_queue):
    received = []
    events = app.queue("events", retention="4d")
    app.consumer(events, dead_letter_queue=dead_letter_queue)(lambda b: received.extend(b.messages))
    events.send_batch(range(250))
    box.advance("3d")
    events.send("young")
    box.advance("1d")
    box.drain()
    assert [message.body for message in received] == ["young"]
    assert (events.status().expired, events.status().backlog) == (250, 0)
    dead = app.queue("dead").peek(1000)
    assert len(dead) == (250 if dead_letter_queue else 0)
    assert all("expired after 4d" in message.error for message in dead)


def test_retried_message_is_still_the_oldest_and_expires(app, box):
    events = app.queue("events", retention="1h")

    @app.consumer(events, max_batch_size=1)
    def consume(batch):
        if batch.messages[0].body == "stuck":
            batch.retry_all(delay="1d")

    events.send("stuck")
    for minutes in (20, 40):
        events.send("fine")
        box.drain()
        box.advance("20m")
        assert events.status().oldest_age == minutes * 60
    box.advance("20m")
    box.drain()
    assert (events.status().expired, events.status().backlog) == (1, 0)


def test_the_status_warns_before_a_backlog_reaches_retention(app, box):
    app.consumer(events := app.queue("events", retention="1h"))(lambda batch: None)
    events.send_batch(range(100))
    box.drain()
    assert events.status().warning is None
    app.pause("queue:events")
    for _ in range(10):
        events.send_batch(range(100))
        box.advance("1m")
        box.drain()
    assert "will start to expire in about 50m" in events.status().warning
    assert events.status().oldest_age == 600
    assert events.series("5m")[-1].backlog == 1000
    app.resume("queue:events")
    box.drain()
    assert events.status().warning is None


def test_a_queue_has_one_retention(app):
    app.queue("events", retention="1d")
    app.queue("events", retention="24h")
    app.queue("events")
    with pytest.raises(InvalidValue, match="declared twice"):
        app.queue("events", retention="2d")


def test_a_workflows_body_may_not_send_since_each_replay_would_send_again(app, box):
    events = app.queue("events")

    @app.workflow
    async def announce(wf):
        events.send("hello")

    run = announce.dispatch()
    box.drain()
    assert "uses the queue directly" in run.status().error
    assert events.status().backlog == 0


def test_bodies_are_decoded_by_an_annotation_that_is_an_alias(app, box):
    type Days = Batch[date]
    received = []

    @app.consumer("events", max_batch_timeout=0)
    def consume(batch: Days):
        received.extend(message.body for message in batch.messages)

    app.queue("events").send("2027-01-05")
    box.drain()
    assert received == [date(2027, 1, 5)]
