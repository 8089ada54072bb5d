"""A value arrives as it was sent, or is refused: as an argument, a result, a signal or a body."""

from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, make_dataclass
from datetime import datetime, timedelta, tzinfo
from http import HTTPStatus
from random import Random
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy
import pydantic
import pytest

from headrace import App, Batch, InvalidValue
from headrace.testing import sandbox
from support.value_generator import Created, Deleted, Plan, ValueGenerator, describe_value

BERLIN = ZoneInfo("Europe/Berlin")


class UserUpdate(pydantic.BaseModel):
    name: str | None = None
    email: str | None = None


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Session(pydantic.BaseModel):
    _user_id: int = 0


class Size(NamedTuple):
    width: int


class SeasonalZone(tzinfo):
    def utcoffset(self, value):
        return value and timedelta(hours=1 + (3 < value.month < 11))

    def dst(self, value):
        return None


@dataclass
class Card:
    number: str


@dataclass
class Transfer:
    iban: str


@pytest.fixture
def app():
    return App("sqlite:///never-opened.db")


def declare_receivers(app, annotation):
    """Return a function that sends a value in every way, and the list of what arrives."""
    received = []

    @app.task
    def echo(value: annotation) -> annotation:
        received.append(value)
        return value

    @app.workflow
    async def relay(wf) -> annotation:
        return await wf.step(echo, await wf.wait_for("value", type=annotation))

    @app.consumer("values", max_batch_size=1)
    def consume(batch: Batch[annotation]):
        received.extend(message.body for message in batch.messages)

    def deliver_value(box, value):
        received.clear()
        job, run = echo.enqueue(value), relay.dispatch()
        run.signal("value", value)
        app.queue("values").send(value)
        box.drain()
        assert len(received) == 3
        return [*received, job.result(), run.result()]

    return deliver_value


def assert_delivered(app, annotation, values):
    deliver_value = declare_receivers(app, annotation)
    with sandbox(app) as box:
        for value in values:
            for received in deliver_value(box, value):
                assert describe_value(received) == describe_value(value)


@pytest.mark.parametrize("seed", [*range(40), 74, 467])
def test_random_value_arrives_as_it_was_sent(app, seed):
    annotation, create_value = ValueGenerator(Random(seed)).generate_type(depth=seed % 5)
    holder = make_dataclass("Holder", [("content", annotation)])
    assert_delivered(app, holder, [holder(create_value()) for _ in range(2)])


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        (UserUpdate, [UserUpdate(name="Ada"), UserUpdate(email=None), UserUpdate()]),
        (datetime, [datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=zone) for zone in (BERLIN, None)]),
        (Card | Transfer, [Card("4242"), Transfer("DE89")]),
        (Created | Deleted, [Deleted(1), Created(1)]),
        (int, [numpy.int64(6)]),
        (Any, [numpy.int64(6), {"mean": numpy.float32(0.1), "ok": numpy.True_}]),
        (Any, [Counter("aab"), [OrderedDict(b=1, a=2), defaultdict(list, a=[1])]]),
        (Any, [{"$headrace": {"dict_class": "Counter"}, "value": {}}]),
    ],
    ids=["unset", "zone", "union", "same fields", "numpy", "untyped numpy", "dicts", "marker"],
)
def test_value_arrives_as_it_was_sent(app, annotation, values):
    assert_delivered(app, annotation, values)


def test_patched_values_survive_the_database_and_a_worker(project):
    tasks = project("""
        from datetime import datetime, timedelta

        import numpy
        import pydantic

        class Meeting(pydantic.BaseModel):
            start: datetime
            room: str | None = None

        @app.task
        def postpone(meeting: Meeting) -> tuple[datetime, list[str], int]:
            names = list(meeting.model_dump(exclude_unset=True))
            return meeting.start + timedelta(weeks=1), names, numpy.int64(6)
    """)
    start = datetime(2027, 3, 25, 9, tzinfo=BERLIN)
    job = tasks.postpone.enqueue(tasks.Meeting(start=start))
    tasks.start_supervisor()
    assert repr(job.result(timeout=30)) == repr((start + timedelta(weeks=1), ["start"], 6))
    assert job.status().args == {"meeting": {"start": "2027-03-25T09:00:00+01:00", "room": None}}


def test_values_pass_between_the_stages_of_a_pipeline_unchanged(app):
    class State(pydantic.BaseModel):
        start: datetime
        updates: list[UserUpdate]
        copies: list[UserUpdate] = []
        note: str | None = None

    start, updates = datetime(2027, 3, 25, 9, tzinfo=BERLIN), [UserUpdate(name="Ada")]
    received = []

    @app.task
    def create_state(state: dict) -> State:
        return State(start=start, updates=updates)

    @app.task
    def copy_update(update: UserUpdate) -> UserUpdate:
        return update

    @app.task
    def receive_state(*states: State):
        received.extend(states)

    pipeline = app.pipeline("copy").then(create_state)
    pipeline.for_each("updates", copy_update, "copies").then(receive_state)
    with sandbox(app) as box:
        pipeline.dispatch()
        box.drain()
    expected = State(start=start, updates=updates, copies=updates)
    assert describe_value(received) == describe_value([expected])


def create_session():
    session = Session()
    session._user_id = 7
    return session


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (Any, Plan.FREE, "change type from Plan to str"),
        (dict[str, Any], {"status": HTTPStatus.OK}, "change type from HTTPStatus to int"),
        (dict, {Plan.FREE: 1}, "change type from Plan to str"),
        (list, [Size(1)], "change type from Size to list"),
        (Any, defaultdict(lambda: 1), "change type from defaultdict to dict"),
        (datetime, datetime(2027, 1, 1, tzinfo=SeasonalZone()), "time zone .* Use a zoneinfo"),
        (Session, create_session(), "private attribute _user_id would be reset"),
        (Any, numpy.timedelta64(1, "ns"), "no form for a value of type timedelta64"),
        (Any, numpy.array([1]), "no form for a value of type ndarray"),
        (Any, numpy.float32("nan"), "would arrive changed"),
    ],
    ids=range(10),
)
def test_value_that_cannot_arrive_unchanged_is_refused(app, annotation, value, cause):
    @app.task
    def receive(value: annotation): ...

    with sandbox(app), pytest.raises(InvalidValue, match=cause):
        receive.enqueue(value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (pydantic.SecretStr, pydantic.SecretStr("hunter2")),
        (pydantic.SecretStr, "hunter2"),
        (pydantic.Secret[int], pydantic.Secret[int](2)),
        (Any, [pydantic.SecretBytes(b"hunter2")]),
        (Login, Login(password="hunter2")),
    ],
    ids=range(5),
)
def test_secret_is_refused_because_it_would_be_stored_as_plain_text(app, annotation, value):
    @app.task
    def receive(value: annotation): ...

    with sandbox(app), pytest.raises(InvalidValue, match="database as plain text") as raised:
        receive.enqueue(value)
    assert "hunter2" not in str(raised.value)


def test_receiver_without_an_annotation_gets_the_json_form(app):
    received = []

    @app.workflow
    async def wait_for_update(wf):
        return await wf.wait_for("update")

    @app.consumer("updates", max_batch_size=1)
    def consume(batch):
        received.extend(message.body for message in batch.messages)

    with sandbox(app) as box:
        run = wait_for_update.dispatch()
        run.signal("update", UserUpdate(name="Ada"))
        app.queue("updates").send(UserUpdate(name="Ada"))
        [peeked] = app.queue("updates").peek()
        box.drain()
        assert [run.result(), peeked.body, *received] == [{"name": "Ada", "email": None}] * 3
