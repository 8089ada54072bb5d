"""Bad input is rejected as early as possible, by an error that names the cause."""

import math
import sqlite3
from contextlib import closing
from datetime import datetime

import pytest

from headrace import App, HeadraceError
from support.programs import find_free_port


@pytest.fixture
def url(sqlite_url):
    """None of these errors depends on the kind of database."""
    return sqlite_url


@pytest.fixture
def greet(app):
    @app.task
    def greet(name: str, times: int = 1): ...

    yield greet
    assert app.jobs() == [], "a rejected call wrote something"


def test_values_of_the_wrong_type_are_named(app, greet):
    with expect_rejection("name of a queue"):
        app.demand(5)
    with expect_rejection("kwargs must be a dict"):
        app.schedule(greet, every="1h", kwargs=3)


def expect_rejection(match):
    return pytest.raises(
        (ValueError, TypeError), match=match, check=lambda e: isinstance(e, HeadraceError)
    )


@pytest.mark.parametrize(
    ("args", "kwargs", "expected_text"),
    [((), {}, "name"), (("a",), {"tiems": 2}, "tiems"), (("a", "twice"), {}, "times")],
)
def test_wrong_arguments_name_the_parameter(greet, args, kwargs, expected_text):
    with expect_rejection(expected_text):
        greet.enqueue(*args, **kwargs)


def test_one_bad_call_rejects_the_whole_bulk(greet):
    with expect_rejection("times"):
        greet.enqueue_many([("a",), ("b", "twice"), ("c",)])


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"max_atempts": 3}, "max_attempts"),
        ({"priority": 101}, "priority"),
        ({"priority": 1.5}, "priority"),
        ({"max_attempts": 0}, "max_attempts"),
        ({"timeout": "soon"}, "soon"),
        ({"timeout": -1}, "timeout"),
        ({"cost_units": -1}, "cost"),
        ({"concurrency_group": "tenant:{tennant}"}, "tennant"),
        ({"concurrency_group": ["a", "b"], "concurrency_limit": 1}, "concurrency_limit"),
        ({"concurrency_group": [f"g{n}" for n in range(17)]}, "16"),
        ({"name": "n" * 256}, "255"),
        ({"retry_on": "ValueError"}, "retry_on"),
    ],
)
def test_bad_option_is_rejected_as_the_task_is_declared(app, options, expected_text):
    with expect_rejection(expected_text):

        @app.task(**options)
        def task(tenant: str): ...


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"dealy": 3}, "delay"),
        ({"run_at": datetime(2030, 1, 1)}, "run_at"),
        ({"delay": math.nan}, "delay"),
        ({"delay": 1e300}, "delay"),
        ({"max_attempts": 10**30}, "max_attempts"),
        ({"cost_units": 10**30}, "cost"),
    ],
)
def test_bad_option_of_one_call_is_rejected(greet, options, expected_text):
    with expect_rejection(expected_text):
        greet.using(**options).enqueue("a")


@pytest.mark.parametrize(
    ("limits", "expected_text"),
    [
        ({"concurency_limit": 3}, "concurrency_limit"),
        ({"concurrency_limit": -1}, "concurrency_limit"),
        ({"cost_budget": 2.5}, "cost_budget"),
        ({"rate": "fast"}, "fast"),
        ({"rate": "10/fortnight"}, "fortnight"),
    ],
)
def test_bad_limit_is_rejected_as_it_is_declared(app, limits, expected_text):
    with expect_rejection(expected_text):
        app.group("openai", **limits)


def test_typo_never_means_unlimited(app, greet):
    app.queue("providers", concurrency_limit=1)
    app.group("openai", cost_rate={"tokens": "100/min"})
    with expect_rejection('"opnai".*"openai"'):
        greet.using(concurrency_group="opnai").enqueue("a")
    with expect_rejection('"provders".*"providers"'):
        greet.using(queue="provders").enqueue("a")
    with expect_rejection("tokens"):
        greet.using(concurrency_group="openai", cost_units={"tokns": 5}).enqueue("a")
    # A job may omit "tokens", which its permits declare, but no meter of the app's own.
    app.group("ocr", cost_rate={"pages": "100/min"})
    with expect_rejection("pages"):
        greet.using(concurrency_group="ocr").enqueue("a")


def test_declarations_that_disagree_are_an_error(app, greet):
    app.queue("mail", concurrency_limit=2)
    app.queue("mail", concurrency_limit=2)
    app.queue("mail")
    with expect_rejection("mail"):
        app.queue("mail", concurrency_limit=3)
    with expect_rejection("greet"):

        @app.task(name="greet")
        def duplicate(): ...


@pytest.mark.parametrize("limit", [{"cost_budget": 8}, {"cost_rate": "8/min"}])
def test_job_that_could_never_start_is_rejected(app, greet, limit):
    app.queue("exports", **limit)
    with expect_rejection('30.*"exports".*8'):
        greet.using(queue="exports", cost_units=30).enqueue("a")


@pytest.mark.parametrize(
    "cost", [lambda n: -1, lambda n: 0.5, lambda n: math.nan, lambda n: "3", lambda n: 1 // n]
)
def test_bad_computed_cost_is_rejected_at_enqueue(app, cost):
    @app.task(cost_units=cost)
    def weigh(n: int): ...

    with expect_rejection("cost"):
        weigh.enqueue(0)
    assert app.jobs() == []


def test_values_past_the_stated_limits_are_rejected(app, greet):
    app.group("tenant:*", concurrency_limit=1)

    @app.task
    def accept_any(value): ...

    deep = []
    for _ in range(100_000):
        deep = [deep]
    with expect_rejection("16 ?MiB"):
        greet.enqueue("x" * (16 * 2**20 + 1))
    with expect_rejection("200"):
        accept_any.enqueue(deep)
    with expect_rejection("255"):
        greet.using(concurrency_group="tenant:{name}").enqueue("x" * 300)


@pytest.mark.parametrize("bad", ["mysql://host/db", "headrace.db", "sqlite:/one-slash.db"])
def test_bad_url_says_what_is_expected(bad):
    with expect_rejection("sqlite:///"):
        App(bad).counts()


def test_database_that_is_down_is_named_without_its_password():
    port = find_free_port()
    with pytest.raises(HeadraceError, match=str(port)) as caught:
        App(f"postgresql://user:hunter2@127.0.0.1:{port}/jobs").counts()
    assert "hunter2" not in str(caught.value)


def test_unusable_file_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, and not to be overwritten " * 20)
    for name in ["notes.txt", "missing/jobs.db"]:
        with pytest.raises(HeadraceError, match=name):
            App(f"sqlite:///{tmp_path / name}").counts()


def test_app_touches_no_database_until_it_is_used(app, tmp_path):
    app.queue("mail", concurrency_limit=1)

    @app.task(queue="mail")
    def send(): ...

    assert list(tmp_path.iterdir()) == []


def test_without_migrate_an_empty_database_is_left_empty(url, tmp_path):
    with pytest.raises(HeadraceError, match="headrace migrate"):
        App(url, migrate=False).counts()
    with closing(sqlite3.connect(tmp_path / "headrace.db")) as database:
        assert database.execute("SELECT name FROM sqlite_schema").fetchall() == []
