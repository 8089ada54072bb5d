"""Declarations whose values decide what runs: cron ranges, schedule arguments and methods."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from hashlib import blake2b
from json import dumps
from zoneinfo import ZoneInfo

import pytest

from headrace import App, InvalidValue, current_job
from headrace.testing import sandbox
from support import wait_until


@pytest.fixture
def app(sqlite_url):
    with closing(App(sqlite_url)) as app:
        yield app


@pytest.mark.parametrize(
    ("weekdays", "expected"),
    [
        ("SAT-SUN", [6, 7]),
        ("6-0", [6, 7]),
        ("tue,fri-sun", [2, 5, 6, 7]),
        ("MON-SUN/3", [1, 4, 7]),
        ("SUN-SUN", [7]),
        ("0-0", [7]),
    ],
)
def test_cron_weekday_range_may_end_on_sunday(app, weekdays, expected):
    fired = []

    @app.task
    def tick():
        fired.append(current_job().scheduled_for.isoweekday())

    app.schedule(tick, cron=f"0 9 * * {weekdays}")
    with sandbox(app, now=datetime(2027, 1, 3, 12, tzinfo=UTC)) as box:
        for _ in range(7):
            box.advance("1d")
            box.drain()
    assert fired == expected


def test_schedule_fires_once_per_tick_under_two_hash_seeds(project):
    tasks = project("""
        @app.task
        def tick(regions: set[str], weights: dict[str, int]):
            log.record_event("tick", of=current_job().scheduled_for.timestamp())

        regions = set("abcdefgh")
        args = (regions, dict.fromkeys(regions, 1))
        app.schedule(tick, every="100ms", args=args, overlap="allow")
    """)
    for seed in "12":
        tasks.start_supervisor("--workers=1", env={"PYTHONHASHSEED": seed})
    wait_until(lambda: len(tasks.app.overview().supervisors) == 2)
    count = tasks.log.count_entries("tick")
    wait_until(lambda: tasks.log.count_entries("tick") >= count + 4)
    ticks = [entry.of for entry in tasks.log.get_entries("tick")]
    assert len(ticks) == len(set(ticks))
    assert len(tasks.app.schedules()) == 1


@pytest.mark.parametrize("is_due", [True, False])
def test_schedule_takes_over_the_row_that_format_1_stored(app, sqlite_url, is_due):
    @app.task
    def tick(start: datetime, label: str): ...

    app.work(once=True)
    args = '{"start":"2027-01-01T00:00:00+09:00","label":"a"}'
    trigger = {"type": "Cron", "line": "0 0 1 1 *", "timezone": "UTC"}
    identity = dumps(["job:tick", trigger, args], separators=(",", ":"))
    row_id = blake2b(identity.encode(), digest_size=12).hexdigest()
    year = datetime.now(UTC).year + (not is_due)
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as connection, connection:
        connection.execute(
            "INSERT INTO headrace_schedules VALUES (?, 'job:tick', '', ?, 99999)",
            (row_id, datetime(year, 1, 1, tzinfo=UTC).timestamp()),
        )

    start = datetime(2027, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))
    app.schedule(tick, cron="0 0 1 1 *", args=(start, "a"))
    for _ in range(2):
        app.work(once=True)
    [schedule] = app.schedules()
    job_ids = [job.id for job in app.jobs()]
    assert (job_ids, schedule.last_id) == ((job_ids[:1], job_ids[0]) if is_due else ([], "99999"))


@pytest.mark.parametrize("kind", ["task", "workflow", "consumer"])
def test_method_is_refused_where_it_is_declared(app, kind):
    declare = app.consumer("mail") if kind == "consumer" else getattr(app, kind)
    with pytest.raises(InvalidValue, match="is a method of Mailer, .* `self`"):

        class Mailer:
            @declare
            async def send(self, value): ...


def test_static_and_bound_methods_are_tasks(app):
    class Calculator:
        @staticmethod
        @app.task
        def double(number):
            return 2 * number

        def negate(self, number):
            return -number

    negate = app.task(Calculator().negate)
    with sandbox(app) as box:
        jobs = [Calculator.double.enqueue(2), negate.enqueue(2)]
        box.drain()
        assert [job.result() for job in jobs] == [4, -2]
