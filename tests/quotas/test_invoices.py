"""Usage reports that are cut at a quota's periods, and priced."""

import csv
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import pairwise

import pytest

from headrace import InvalidValue, current_job
from support.fake_supervisor import start_fake_supervisor
from support.manual_clock import use_manual_clock

ACME = "group:tenant:acme"


@pytest.fixture
def billed_app(app):
    """`app` after three tenants and one job with no tenant have used it."""
    app.group("tenant:*", quota={"cents": "500/month"})
    app.group("Tenant:*")
    app.group("provider")

    @app.task(concurrency_group=["tenant:{name}", "provider"], cost_units={"cents": 10})
    def ask(name: str, cents: int | None) -> None:
        if cents is not None:
            current_job().charge(cents=cents)

    @app.task(concurrency_group="{prefix}:{name}", cost_units={"cents": 1})
    def store(prefix: str, name: str) -> None: ...

    ask.enqueue_many([("acme", 7), ("acme", None), ("globex", 250)])
    store.enqueue_many([("tenant", "acme"), ("Tenant", "other")])
    app.work(once=True)
    return app


def test_usage_by_several_dimensions_separates_estimates_from_charges(billed_app):
    for _ in range(2):  # From the inbox, and then from the series.
        totals = billed_app.usage(by=("group", "task"), group="tenant:*")
        cents = {
            key: (used.cost["cents"], used.estimated_cost.get("cents", 0))
            for key, used in totals.items()
        }
        assert cents == {
            ("tenant:acme", "ask"): (17, 10),
            ("tenant:acme", "store"): (1, 1),
            ("tenant:globex", "ask"): (250, 0),
        }
        by_task = billed_app.usage("task", group="tenant:acme", limit=1)
        assert {task: used.invocations for task, used in by_task.items()} == {"ask": 2}
        assert billed_app.usage(until="1h") == {}
        billed_app.work(once=True)
    assert billed_app.get_quota(ACME)["cents"].used == 18


def test_csv_invoice_agrees_with_the_quota(billed_app, cli):
    flags = ["--by=group", "--group=tenant:*", "--price=cents=0.01"]
    rows = list(csv.DictReader(cli("usage", *flags, "--csv").splitlines()))
    assert [(r["group"], r["cents"], r["estimated_cents"], Decimal(r["bill"])) for r in rows] == [
        ("tenant:acme", "18", "11", Decimal("0.18")),
        ("tenant:globex", "250", "0", Decimal("2.50")),
    ]
    first = json.loads(cli("usage", *flags, "--by=task", "--json"))[0]
    assert (first["group"], first["task"], first["bill"]) == ("tenant:acme", "ask", 0.17)
    assert "2.500000" in cli("usage", "--by=group,task", "--price=cents=0.01")
    assert 'Did you mean "cents"' in cli("usage", "--price=cent=0.01", status=2)


def test_names_stay_text_in_a_spreadsheet(app, cli):
    app.group("*")
    task = app.task(lambda name: None, name="work", concurrency_group="{name}")
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "007", "2027-01", 'a;=1,"b"', "Žalias"]
    task.enqueue_many([(name,) for name in names])
    app.work(once=True)
    output = cli("usage", "--by=group", "--csv")
    expected = [f"'{name}" for name in names[:6]] + names[6:]
    assert sorted(row["group"] for row in csv.DictReader(output.splitlines())) == sorted(expected)
    assert all(line.startswith('"') for line in output.splitlines())


@pytest.mark.parametrize("anchor", [None, "2027-01-17T14:37:12[Asia/Kathmandu]"])
def test_closed_periods_stay_exact_after_every_rollup(app, anchor):
    app.group("tenant:*", quota={"cents": "500/month"})
    task = app.task(
        lambda cents: None,
        name="spend",
        concurrency_group="tenant:acme",
        cost_units={"cents": lambda cents: cents},
    )
    with use_manual_clock(app) as clock:
        clock.now = datetime(2028, 1, 20, tzinfo=UTC).timestamp()
        supervisor = start_fake_supervisor(app)
        app.set_limit(ACME, quota_anchor=anchor)

        def spend_at(time, cents):
            clock.now = time.timestamp()
            task.enqueue(cents)
            supervisor.finish_jobs([job.id for job in supervisor.run_cycle(1).jobs])
            supervisor.run_cycle(1, run_maintenance=True)
            return app.get_quota(ACME)["cents"]

        quota, closed = app.get_quota(ACME)["cents"], []
        for month in range(1, 4):
            closed.append(spend_at(quota.resets_at - timedelta(seconds=0.5), 100 * month))
            quota = spend_at(quota.resets_at, month)
        app.set_limit(ACME, quota_anchor="2028-01-03T00:00Z")
        for _ in range(5):
            clock.now += 40 * 86400
            supervisor.run_cycle(1, run_maintenance=True)
        spans = app.client.run_read(
            lambda tx: tx.fetch_rows(
                "SELECT DISTINCT span FROM headrace_usage WHERE kind = 'group'"
            )
        )
        assert spans == [(86400,)]
        invoiced = [
            app.usage("group", quota.started_at, until=quota.resets_at)["tenant:acme"].cost["cents"]
            for quota in closed
        ]
        assert invoiced == [quota.used for quota in closed] == [100, 201, 302]
        assert all(old.resets_at == new.started_at for old, new in pairwise(closed))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": ()}, "by must be"),
        ({"by": ("group", "tenant")}, 'not "tenant"'),
        ({"by": ("task", "task")}, "twice"),
        ({"until": datetime(2027, 1, 1)}, "until has no time zone"),
        ({"since": "1h", "until": "2h"}, "is before since"),
    ],
)
def test_bad_report_is_refused_by_name(shop, box, options, message):
    with pytest.raises(InvalidValue, match=message):
        shop.usage(**options)
