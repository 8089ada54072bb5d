"""The official SDK, pointed at our server on loopback."""

import json
import re
import time
from base64 import b64decode
from pathlib import Path
from types import SimpleNamespace

import cloudflare
import pytest

from headrace import InvalidValue
from headrace.web import asgi
from support import wait_until
from support.marks import on_sqlite
from support.web_server import ADMIN, READ, SEND, serve_site

ACCOUNT = {"account_id": "any"}
QUEUES = "/client/v4/accounts/any/queues"


@pytest.fixture
def connect_client(site):
    with cloudflare.DefaultHttpxClient(trust_env=False, verify=False) as http:
        yield (
            lambda token: (
                cloudflare.Cloudflare(
                    api_token=token, base_url=f"{site.url}/client/v4", http_client=http
                ).queues
            )
        )


@pytest.fixture
def queues(connect_client):
    return connect_client(ADMIN)


def create_bound_queue(queues, name):
    """Create a queue, and return the SDK's methods bound to its id."""
    queue_id = queues.create(queue_name=name, **ACCOUNT).queue_id

    def bind_method(method):
        return lambda **params: method(queue_id, **ACCOUNT, **params)

    messages = queues.messages
    return SimpleNamespace(
        id=queue_id,
        push=bind_method(messages.push),
        bulk_push=bind_method(messages.bulk_push),
        pull=bind_method(messages.pull),
        ack=bind_method(messages.ack),
        peek=bind_method(messages.peek),
        purge=bind_method(messages.purge),
        edit=bind_method(queues.edit),
        update=bind_method(queues.update),
        metrics=bind_method(queues.get_metrics),
        add_consumer=bind_method(queues.consumers.create),
    )


@pytest.fixture
def events(queues):
    return create_bound_queue(queues, "events")


def decode_body(message):
    if message.metadata["CF-Content-Type"] == "text":
        return message.body
    return json.loads(b64decode(message.body))


def build_lease_entries(messages, **fields):
    return [{"lease_id": message.lease_id, **fields} for message in messages]


def test_queues_are_created_listed_changed_and_deleted(queues, events, site):
    for name in ("a/b", "<script>"):
        queues.create(queue_name=name, **ACCOUNT)
    listed = queues.list(per_page=2, **ACCOUNT)
    assert [queue.queue_name for queue in listed] == ["<script>", "a/b", "events"]
    assert [queue["queue_id"] for queue in site.get(QUEUES, name="events")["result"]] == [events.id]
    filtered = site.get(QUEUES, name=["events", "a/b", "missing"])["result"]
    assert [queue["queue_name"] for queue in filtered] == ["a/b", "events"]
    with pytest.raises(cloudflare.ConflictError):
        queues.create(queue_name="events", **ACCOUNT)

    events.edit(settings={"message_retention_period": 3600.0})
    settings = events.edit(settings={"delivery_paused": True}).settings
    assert (settings.message_retention_period, settings.delivery_paused) == (3600, True)
    events.update(settings={"delivery_delay": 5})
    assert queues.get(events.id, **ACCOUNT).settings.model_dump() == {
        "delivery_delay": 5,
        "delivery_paused": False,
        "message_retention_period": None,
    }

    events.push(body=1)
    assert queues.delete(events.id, **ACCOUNT).success
    with pytest.raises(cloudflare.NotFoundError) as raised:
        queues.get(events.id, **ACCOUNT)
    assert raised.value.errors[0].code == 10104
    assert create_bound_queue(queues, "events").metrics().backlog_count == 0


def test_pushed_messages_are_pulled_once_and_acknowledged(events):
    started_ms = time.time() * 1000
    assert events.push(body={"n": 2**53 + 1}).metadata.metrics.backlog_count == 1
    batch = [{"body": "a\0\n", "content_type": "text"}, {"body": [10**30]}]
    events.bulk_push(messages=[*batch, {"body": 0, "delay_seconds": 3600}])
    metrics = events.metrics()
    assert metrics.backlog_count == 4 and metrics.backlog_bytes > 50
    assert abs(metrics.oldest_message_timestamp_ms - started_ms) < 60_000

    pulled = events.pull(batch_size=10.0)
    assert list(map(decode_body, pulled.messages)) == [{"n": 2**53 + 1}, "a\0\n", [10**30]]
    assert (pulled.message_backlog_count, pulled.messages[0].attempts) == (4, 1)
    assert events.pull().messages == []

    result = events.ack(
        acks=build_lease_entries(pulled.messages[:2]),
        retries=build_lease_entries(pulled.messages[2:]),
    )
    assert (result.ack_count, result.retry_count, result.warnings) == (2, 1, {})
    (redelivered,) = events.pull().messages
    assert (redelivered.id, redelivered.attempts) == (pulled.messages[2].id, 2)
    result = events.ack(acks=[*build_lease_entries(pulled.messages[:1]), {"lease_id": "nonsense"}])
    assert (result.ack_count, len(result.warnings)) == (0, 2)
    events.ack(retries=build_lease_entries([redelivered], delay_seconds=3600))
    assert (events.pull().messages, events.metrics().backlog_count) == ([], 2)


def test_a_pull_takes_five_by_default_from_the_front(events):
    events.bulk_push(messages=[{"body": n} for n in range(250)])
    assert list(map(decode_body, events.pull().messages)) == [0, 1, 2, 3, 4]
    assert list(map(decode_body, events.pull(batch_size=200).messages)) == list(range(5, 205))


def test_a_lease_ends_and_a_late_ack_counts_but_a_late_retry_does_not(events):
    events.push(body="x")
    first = events.pull(visibility_timeout_ms=1).messages
    second = wait_until(lambda: events.pull().messages)
    assert second[0].attempts == 2
    assert events.ack(retries=build_lease_entries(first)).retry_count == 0
    assert events.pull().messages == []
    assert events.ack(acks=build_lease_entries(first)).ack_count == 1
    assert events.metrics().backlog_count == 0


def test_pulled_messages_obey_pauses_retries_and_dead_lettering(app, events):
    events.add_consumer(type="http_pull", dead_letter_queue="dead", settings={"max_retries": 1})
    events.push(body="x")
    app.pause("queue:events")
    with pytest.raises(cloudflare.ConflictError) as raised:
        events.pull()
    assert raised.value.errors[0].code == 10252
    assert raised.value.response.headers["x-should-retry"] == "false"
    app.resume("queue:events")
    for _ in range(2):
        assert events.ack(retries=build_lease_entries(events.pull().messages)).retry_count == 1
    assert events.pull().messages == []
    assert [message.body for message in app.messages("dead").peek()] == ["x"]


def test_a_delivery_delay_applies_to_messages_without_their_own_delay(app, events):
    events.edit(settings={"delivery_delay": 3600})
    events.push(body="held")
    events.bulk_push(messages=[{"body": "now"}], delay_seconds=0)
    app.queue("events").send("held too")
    app.queue("events").send("at once", delay=0)
    assert list(map(decode_body, events.pull().messages)) == ["now", "at once"]


def test_consumers_are_created_read_replaced_and_deleted(queues, events):
    path_params = {"queue_id": events.id, **ACCOUNT}
    settings = {"batch_size": 50.0, "max_wait_time_ms": 1500, "max_concurrency": 3}
    created = events.add_consumer(type="worker", script_name="store", settings=settings)
    assert created.settings.model_dump() == settings | {"max_retries": 3, "retry_delay": None}
    assert (created.script_name, created.script) == ("store", "store")
    assert queues.consumers.get(created.consumer_id, **path_params) == created
    assert list(queues.consumers.list(events.id, **ACCOUNT)) == [created]
    assert queues.get(events.id, **ACCOUNT).consumers == [created]
    with pytest.raises(cloudflare.ConflictError):
        events.add_consumer(type="http_pull")

    settings = {"visibility_timeout_ms": 5000}
    changed = queues.consumers.update(
        created.consumer_id, type="http_pull", settings=settings, **path_params
    )
    assert (changed.settings.visibility_timeout_ms, changed.settings.batch_size) == (5000, 5)
    assert queues.consumers.delete(created.consumer_id, **path_params).success
    with pytest.raises(cloudflare.NotFoundError):
        queues.consumers.get(created.consumer_id, **path_params)


def test_a_python_consumer_gets_pushes_under_its_limits_and_takes_settings(app, queues):
    received = []
    app.group("warehouse", rate="100/s")

    @app.consumer("clicks", concurrency_group="warehouse", max_concurrency=9)
    def store(batch):
        received.append([message.body for message in batch.messages])

    (queue,) = queues.list(**ACCOUNT)
    (consumer,) = queue.consumers
    assert (consumer.script_name, consumer.settings.max_concurrency) == ("store", 9)
    queues.consumers.update(
        consumer.consumer_id,
        queue_id=queue.queue_id,
        type="worker",
        script_name="store",
        settings={"batch_size": 2, "max_concurrency": 1},
        **ACCOUNT,
    )
    messages = [{"body": {"id": 1}}, {"body": "two", "content_type": "text"}, {"body": 3}]
    queues.messages.bulk_push(queue.queue_id, messages=messages, **ACCOUNT)
    app.pause("group:warehouse")
    app.work(once=True)
    assert received == []
    app.resume("group:warehouse")
    app.work(once=True)
    assert received == [[{"id": 1}, "two"], [3]]
    assert app.queue("clicks").status().max_concurrency == 1
    with pytest.raises(cloudflare.ConflictError):
        queues.delete(queue.queue_id, **ACCOUNT)


def test_a_purge_must_be_confirmed_and_is_reported(queues, events):
    events.bulk_push(messages=[{"body": n} for n in range(10)])
    pulled = events.pull().messages
    with pytest.raises(cloudflare.BadRequestError):
        queues.purge.start(events.id, **ACCOUNT)
    assert queues.purge.status(events.id, **ACCOUNT).started_at is None
    purged = queues.purge.start(events.id, delete_messages_permanently=True, **ACCOUNT)
    assert purged.queue_name == "events"
    assert queues.purge.status(events.id, **ACCOUNT).completed == "true"
    assert events.ack(retries=build_lease_entries(pulled)).retry_count == 0
    assert events.metrics().backlog_count == 0


def test_peek_leases_nothing_and_purge_deletes_only_its_refs(app, queues, events):
    events.bulk_push(messages=[{"body": n} for n in range(4)])
    peeked = events.peek(batch_size=3).messages
    assert [(decode_body(message), message.attempts) for message in peeked] == [
        (0, 0),
        (1, 0),
        (2, 0),
    ]
    refs = [{"ref": peeked[1].ref}]
    assert list(create_bound_queue(queues, "other").purge(refs=refs).warnings) == [peeked[1].ref]
    result = events.purge(refs=[*refs, {"ref": "nonsense"}])
    assert (len(result.errors), result.warnings) == (1, {})
    pulled = events.pull().messages
    assert [(decode_body(message), message.attempts) for message in pulled] == [
        (0, 1),
        (2, 1),
        (3, 1),
    ]
    status = app.messages("events").status()
    assert (status.backlog, status.acked, events.peek().messages) == (3, 0, [])


def test_plain_encoding_returns_json_text(app):
    app.queue("events").send({"id": "é"})
    with serve_site(app, lambda _: asgi(app, token=ADMIN, json_body_encoding="plain")) as site:
        for call in ("peek", "pull"):
            [message] = site.post(f"{QUEUES}/events/messages/{call}")["result"]["messages"]
            assert json.loads(message["body"]) == {"id": "é"}
    with pytest.raises(InvalidValue, match="json_body_encoding"):
        asgi(app, token=ADMIN, json_body_encoding="text")


def test_queues_that_a_deploy_file_names_exist(cli, queues, tmp_path):
    path = tmp_path / "wrangler.json"
    consumers = [{"queue": "events", "dead_letter_queue": "dead"}, {"queue": "plain"}]
    path.write_text(json.dumps({"name": "shop", "queues": {"consumers": consumers}}))
    cli("migrate")
    cli("deploy", str(path), "--dry-run")
    assert list(queues.list(**ACCOUNT)) == []
    cli("deploy", str(path))
    listed = list(queues.list(**ACCOUNT))
    assert [queue.queue_name for queue in listed] == ["dead", "events", "plain"]
    for queue in listed:
        assert queues.messages.pull(queue.queue_id, **ACCOUNT).messages == []


def test_each_token_is_limited_to_its_access_level(connect_client, events):
    connect_client(SEND).messages.push(events.id, body=1, **ACCOUNT)
    assert connect_client(READ).get_metrics(events.id, **ACCOUNT).backlog_count == 1
    [peeked] = connect_client(READ).messages.peek(events.id, **ACCOUNT).messages
    with pytest.raises(cloudflare.PermissionDeniedError):
        connect_client(SEND).messages.peek(events.id, **ACCOUNT)
    for token in (SEND, READ):
        with pytest.raises(cloudflare.PermissionDeniedError):
            connect_client(token).messages.purge(events.id, refs=[{"ref": peeked.ref}], **ACCOUNT)
        with pytest.raises(cloudflare.PermissionDeniedError):
            connect_client(token).messages.pull(events.id, **ACCOUNT)
    with pytest.raises(cloudflare.AuthenticationError) as raised:
        connect_client("wrong").list(**ACCOUNT)
    assert raised.value.errors[0].code == 10106


def test_bad_requests_get_their_codes_and_store_nothing(site, events):
    oversized_batch = json.dumps({"messages": [{"body": 1}] * 10_001})
    for path, content, status, code in [
        ("events/messages", "{", 400, 10208),
        ("events/messages", b'{"body": "\xff"}', 400, 10208),
        ("events/messages", '{"body": NaN}', 400, 10208),
        ("events/messages", '{"body": 1e999}', 400, 10207),
        ("events/messages", '{"body": "\\ud800"}', 400, 10208),
        ("events/messages", "{}", 400, 10207),
        ("events/messages", '{"body": 1, "content_type": "text"}', 400, 10207),
        ("events/messages", '{"body": 1, "delay_seconds": -1}', 400, 10207),
        ("events/messages", '{"body": ' + "[" * 201 + "]" * 201 + "}", 400, 10207),
        ("events/messages", '{"body": ' + "[" * 500_000, 400, 10208),
        ("events/messages", '{"body": "' + "x" * 2**24 + '"}', 413, 10204),
        ("events/messages/batch", '{"messages": [{"body": 1}, {}]}', 400, 10207),
        ("events/messages/batch", oversized_batch, 413, 10206),
        ("events/messages/pull", '{"batch_size": 2.5}', 400, 10207),
        ("events/consumers", '{"settings": {"max_concurrency": 251}}', 400, 10207),
        ("events/consumers", '{"dead_letter_queue": "events"}', 400, 10207),
        ("evnets/messages", '{"body": 1}', 404, 10104),
        ("%00/messages", '{"body": 1}', 404, 10104),
        ("events/nowhere", "{}", 404, 7003),
    ]:
        response = site.client.post(f"{QUEUES}/{path}", content=content)
        reply = response.json()
        assert (response.status_code, reply["errors"][0]["code"]) == (status, code), content[:60]
        assert reply["success"] is False
    assert site.client.get(QUEUES, params={"page": "0"}).status_code == 400
    assert events.metrics().backlog_count == 0


def test_unknown_queue_error_reveals_no_queue_name_to_a_send_token(connect_client, events):
    with pytest.raises(cloudflare.NotFoundError) as raised:
        connect_client(SEND).messages.push("evnets", body=1, **ACCOUNT)
    assert raised.value.errors[0].message == 'There is no queue "evnets".'


@on_sqlite
def test_example_in_the_manual_runs(app, site, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/reference/cloudflare-api.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.setenv("HEADRACE_TOKEN", ADMIN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = {}
    exec(example.replace("http://127.0.0.1:8470", site.url), names)
    names["client"].close()
    assert capsys.readouterr().out.endswith("{'id': 7}\n")
    assert app.messages("orders").status().acked == 1
