"""What jobs used, by task, queue and group."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner

from headrace import App, Fail, InvalidValue, Throttled, current_job
from headrace.cli import main
from headrace.usage import series
from support import wait_until
from support.inline_worker import run_inline_worker


def get_counts(rows):
    return {name: (used.invocations, used.failures, used.cost) for name, used in rows.items()}


def test_usage_counts_every_attempt_by_task_queue_and_group(app):
    app.queue("paid")
    app.group("api")
    app.group("tenant:*")
    throttled = []

    @app.task(queue="paid", concurrency_group=["api", "tenant:{who}"], cost_units={"tokens": 10})
    def ask(who, tokens=None):
        if tokens:
            current_job().charge(tokens=tokens)
        if not throttled:
            throttled.append(who)
            raise Throttled(0)

    @app.task(retry_delay=0, cost_units=2)
    async def flaky():
        if current_job().attempt < 3:
            raise OSError
        raise Fail("no")

    ask.enqueue_many([("a",), ("a", 3), ("b",)])
    flaky.enqueue()
    flaky.using(delay="1h").enqueue().cancel()
    app.work(once=True)

    asked = (4, 0, {"tokens": 23, "units": 3})
    assert get_counts(app.usage()) == {"ask": asked, "flaky": (3, 3, {"units": 6})}
    assert get_counts(app.usage("queue")) == {"paid": asked, "default": (3, 3, {"units": 6})}
    by_group = {name: used.cost["tokens"] for name, used in app.usage("group").items()}
    assert by_group == {"api": 23, "tenant:a": 13, "tenant:b": 10}
    unposted = app.usage("group")
    assert app.usage("group", limit=2) == {name: unposted[name] for name in ("api", "tenant:a")}
    app.client.run_write(series.flush_inbox)
    assert get_counts(app.usage("group")) == get_counts(unposted)
    assert list(app.usage("group", limit=2)) == ["api", "tenant:a"]


def test_usage_outlives_pruning_and_since_leaves_out_what_came_before(url):
    app = App(url, keep_finished=0)
    nap = app.task(lambda: time.sleep(0.02), name="nap")
    with run_inline_worker(app):
        nap.enqueue()
        wait_until(lambda: app.usage() and not app.jobs())
        between = datetime.now(UTC)
        assert app.usage(since=between) == {}
    used = app.usage(since="1h")["nap"]
    assert used.invocations == 1
    assert used.wait_seconds > 0
    assert used.cpu_seconds < 0.02 <= used.wall_seconds
    app.close()


def test_huge_charges_do_not_overflow_the_usage_totals(app):
    spend = app.task(lambda: current_job().charge(2**53), name="spend")
    spend.enqueue_many([()] * 1100)
    app.work(once=True)
    assert app.usage()["spend"].cost == {"units": 1100 * 2**53}


def test_old_usage_takes_few_rows_and_keeps_its_totals(app):
    now = int(time.time())
    moments = [now - age - n for age in (600, 4 * 3600, 2 * 86400, 60 * 86400) for n in range(600)]
    rows = [
        ("task", at, "default", "old", "old", "units", 1, 0, 1.0, 0.5, 0.0, 2.0, 0.0, at, 0)
        for at in moments
    ]
    app.client.run_write(lambda tx: tx.execute(series.UPSERT_SUMS, span=1, r=rows))
    before = app.usage()

    def count_rows():
        return app.client.run_read(lambda tx: tx.fetch_rows("SELECT count(*) FROM headrace_usage"))[
            0
        ][0]

    for _ in range(5):
        app.client.run_write(series.roll_up_rows)
    assert count_rows() < 80
    assert app.usage() == before
    assert [app.usage(since=age)["old"].invocations for age in ("1h", "1d", "9d")] == [
        600,
        1200,
        1800,
    ]
    assert sum(point.invocations for point in app.usage_series("1d", "1h")) == 1200


def test_a_series_has_a_point_for_every_step(app):
    app.queue("other")
    noop = app.task(lambda: None, name="noop")
    noop.enqueue_many([()] * 3)
    noop.using(queue="other").enqueue()
    app.work(once=True)
    points = app.usage_series("10m")
    assert [point.at - points[0].at for point in points] == [
        timedelta(minutes=n) for n in range(11)
    ]
    assert sum(point.invocations for point in points) == 4
    assert sum(point.invocations for point in app.usage_series(queue="other")) == 1
    assert sum(point.invocations for point in app.usage_series(task="unknown")) == 0


def test_a_series_shows_the_unfinished_jobs(app, monkeypatch):
    monkeypatch.setattr("headrace.usage.hooks.SAMPLE_INTERVAL", 0)
    app.task(lambda: None, name="noop").using(delay="1h").enqueue_many([()] * 7)
    with run_inline_worker(app):
        wait_until(lambda: max(point.backlog for point in app.usage_series()) == 7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda app: app.usage("tenant"), '"task", "queue" or "group"'),
        (lambda app: app.usage(since=datetime(2026, 1, 1)), "since"),
        (lambda app: app.usage_series("365d", "1s"), "31,536,000 points; the maximum is 10,000"),
        (lambda app: app.usage_series(step=0), "whole number"),
    ],
)
def test_an_invalid_query_is_rejected(sqlite_url, call, message):
    with pytest.raises(InvalidValue, match=message):
        call(App(sqlite_url))


def test_the_command_reports_usage(app, url):
    app.task(lambda: None, name="[red]a").enqueue_many([()] * 4)
    app.task(lambda: None, name="b").enqueue()
    app.work(once=True)

    def run(*flags):
        return CliRunner().invoke(main, ["usage", "--url", url, *flags])

    lines = run("--price-per-million=250000").output.splitlines()
    assert [(line.split()[0], line.split()[-1]) for line in lines[1:]] == [
        ("[red]a", "1.000000"),
        ("b", "0.250000"),
        ("(total)", "1.250000"),
    ]
    shown = json.loads(run("--price-per-million=1e6", "--price-per-cpu-second=2", "--json").output)
    assert shown["b"]["bill"] == pytest.approx(1 + 2 * shown["b"]["cpu_seconds"], abs=1e-5)
    assert [run("--price-per-million", bad).exit_code for bad in ("-1", "nan", "$")] == [2, 2, 2]
