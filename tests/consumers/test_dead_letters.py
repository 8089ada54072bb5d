"""Cycles of dead-letter queues, and redriving a dead-letter queue that several queues share."""

import pytest

from headrace import Fail, InvalidValue
from headrace.messaging.persistence import redrive

QUEUES = "/client/v4/accounts/any/queues"


def declare_failing_consumer(app, name, **options):
    @app.consumer(name, max_batch_timeout=0, **options)
    def reject_batch(batch):
        raise Fail("rejected")


def write_deploy_file(directory, **targets):
    table = '[[queues.consumers]]\nqueue = "{}"\ndead_letter_queue = "{}"\n'
    path = directory / "headrace.toml"
    path.write_text("".join(table.format(*item) for item in targets.items()))
    return str(path)


def list_bodies(app, name):
    return sorted(message.body for message in app.messages(name).peek())


def test_cycle_in_code_is_refused_and_declares_nothing(app):
    declare_failing_consumer(app, "a", dead_letter_queue="b")
    declare_failing_consumer(app, "b", dead_letter_queue="c")
    with pytest.raises(InvalidValue, match='"c" -> "a" -> "b" -> "c"'):
        declare_failing_consumer(app, "c", dead_letter_queue="a")
    assert app.messages("c").status().consumer is None


def test_cycle_in_a_deploy_file_is_refused_and_a_reversal_is_not(app, cli, tmp_path):
    cli("migrate")
    cli("deploy", write_deploy_file(tmp_path, a="b"))
    for flags in ([], ["--dry-run"]):
        path = write_deploy_file(tmp_path, a="b", b="a")
        assert "cycle" in cli("deploy", path, *flags, status=1)
    assert app.messages("b").status().dead_letter_queue is None
    cli("deploy", write_deploy_file(tmp_path, b="a"))
    assert [app.messages(name).status().dead_letter_queue for name in "ab"] == [None, "a"]


def test_cycle_over_http_is_refused(app, site):
    declare_failing_consumer(app, "a", dead_letter_queue="b")
    response = site.client.post(f"{QUEUES}/b/consumers", json={"dead_letter_queue": "a"})
    assert (response.status_code, "cycle" in response.text) == (400, True)
    assert site.get(f"{QUEUES}/b/consumers")["result"] == []


def test_cycle_of_an_override_and_later_code_keeps_messages_as_failed(app, cli, tmp_path):
    cli("migrate")
    cli("deploy", write_deploy_file(tmp_path, a="b"))
    declare_failing_consumer(app, "a")
    declare_failing_consumer(app, "b", dead_letter_queue="a")
    app.messages("a").send(1)
    app.work(once=True)
    assert (app.messages("a").status().failed, app.messages("b").status().sent) == (1, 0)


@pytest.fixture
def shared_queue(app, monkeypatch):
    """The dead-letter queue of "a" and "b", with two messages from each and one sent to it."""
    monkeypatch.setattr(redrive, "RANGES_PER_TRANSACTION", 1)
    for name in "ab":
        declare_failing_consumer(app, name, dead_letter_queue="dead")
    for body in ("a1", "b1", "a2", "b2"):
        app.messages(body[0]).send(body)
        app.work(once=True)
    app.messages("dead").send("direct")
    return app.messages("dead")


def test_redrive_to_one_source_leaves_the_dead_letters_of_others(app, shared_queue):
    assert [message.source_queue for message in shared_queue.peek()] == [*"abab", None]
    assert (shared_queue.redrive(to="b"), shared_queue.redrive(to="b")) == (3, 0)
    assert list_bodies(app, "b") == ["b1", "b2", "direct"]
    assert list_bodies(app, "dead") == ["a1", "a2"]
    assert {message.source_queue for message in app.messages("b").peek()} == {None}


def test_redrive_to_source_returns_each_dead_letter(app, cli, site, shared_queue):
    assert "not both" in cli("messages", "redrive", "dead", "--to=a", "--to-source", status=2)
    assert cli.read_json("messages", "redrive", "dead", "--to-source") == {"redriven": 4}
    assert site.post("/api/messages/redrive", queue="dead", to_source=True) == {"count": 0}
    bodies = [list_bodies(app, name) for name in ("a", "b", "dead")]
    assert bodies == [["a1", "a2"], ["b1", "b2"], ["direct"]]


def test_redrive_to_an_unrelated_queue_moves_every_message(app, shared_queue):
    assert shared_queue.redrive(to=app.queue("repairs")) == 5


def test_source_survives_a_second_dead_letter_queue(app):
    for name, target in [("a", "dead"), ("b", "dead"), ("dead", "archive")]:
        declare_failing_consumer(app, name, dead_letter_queue=target)
    for name in "ab":
        app.messages(name).send(name)
    app.work(once=True)
    archive = app.messages("archive")
    assert (archive.redrive(to="a"), archive.redrive(to="dead")) == (1, 1)
    assert (list_bodies(app, "a"), list_bodies(app, "dead")) == (["a"], ["b"])
