"""Usage by tenant, and a tenant's page."""

import html
import re
import time

import pytest

from headrace import InvalidValue, Throttled, TokenBucket
from headrace.engine.repositories.group_search import list_unflushed_groups
from headrace.monitoring import tenant_status
from headrace.web.filters import format_amount
from support import wait_until
from support.inline_worker import run_inline_worker
from support.waiting import WAIT_TIMEOUT


@pytest.fixture
def ask(app):
    app.group("tenant:*", concurrency_limit=5)

    @app.task(
        name="ask", concurrency_group="tenant:{tenant}", cost_units={"cents": lambda cents: cents}
    )
    async def ask(tenant: str, cents: int = 1) -> None: ...

    return ask


def fetch_text(site, path, **query):
    page = site.client.get(path, params=query).raise_for_status().text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_usage_is_sorted_by_any_meter_searched_and_paged(app, ask, site):
    tenants = [f"{'tT'[n % 2]}-{n}" for n in range(60)]
    ask.enqueue_many([(name,) for name in tenants] * 2 + [("Ünal", 9000)])
    app.work(once=True)

    def list_tenants(**options):
        return [
            name.removeprefix("tenant:") for name in site.get("/api/usage", by="group", **options)
        ]

    assert list_tenants(sort="cost.cents", limit=1) == ["Ünal"]
    assert list_tenants(search="ün", limit=1) == list_tenants(search="NAL", limit=1) == ["Ünal"]
    assert list_tenants(search="%") == []
    pages = [list_tenants(limit=25, offset=offset) for offset in (0, 25, 50)]
    assert [name for page in pages for name in page] == [*sorted(tenants), "Ünal"]
    assert "tenant:Ünal" not in fetch_text(site, "/usage", by="group")
    assert "tenant:Ünal" in fetch_text(site, "/usage", by="group", offset=50)
    assert "cents ↓ units tenant:Ünal" in fetch_text(site, "/usage", by="group", sort="cost.cents")
    with pytest.raises(InvalidValue, match=r'as in "cost\.cents"'):
        app.usage(sort="cents")


def test_a_tenant_has_its_share_its_spend_by_task_and_its_waits(app, ask, site):
    @app.task(
        name="embed", concurrency_group=["tenant:{tenant}", "model"], cost_units={"tokens": 7}
    )
    async def embed(tenant: str) -> None: ...

    app.group("model")
    app.set_limit("group:tenant:acme", weight=3)
    ask.enqueue_many([("acme", 10), ("other", 30), ("other", 60)])
    embed.enqueue("acme")
    app.work(once=True)
    app.pause("group:model")
    embed.enqueue_many([("acme",), ("acme",), ("acme-eu",)])
    app.work(once=True)
    ask.using(delay="1h").enqueue("acme")

    tenant = site.get("/api/limit/tenant", name="group:tenant:acme")
    share = tenant["share"]
    assert (share["tenants"], share["expected"]) == (2, 0.75)
    assert share["actual"] == {"cents": 0.1, "jobs": 0.5, "tokens": 1, "units": 0.5}
    assert [(wait["reason"], wait["limit"], wait["jobs"]) for wait in tenant["waits"]] == [
        ("paused", "group:model", 2),
        ("delayed", None, 1),
    ]
    assert app.get_tenant("group:model").share is None
    text = fetch_text(site, "/limit", name="group:tenant:acme")
    assert "75% by its weight of 3 10% of the cents" in text
    assert "cents tokens units ask 10 cents, 1 unit 1 0 10 0 1" in text
    assert "embed 7 tokens, 1 unit 1 0 0 7 1" in text
    assert "cents 10 in 24h" in text
    text = fetch_text(site, "/limit", name="group:tenant:acme", task="embed")
    assert "tokens 7 in 24h" in text and "cents 10 in 24h" not in text


def test_the_window_of_a_share_shrinks_with_the_amount_of_usage(app, ask, monkeypatch):
    monkeypatch.setattr(tenant_status, "MAX_USAGE_ROWS", 6)

    def run_jobs(*tenants):
        for job in ask.enqueue_many([(name,) for name in tenants]):
            job.result(WAIT_TIMEOUT)
        wait_until(lambda: not app.client.run_read(list_unflushed_groups))
        return app.get_tenant("group:tenant:a").share

    with run_inline_worker(app):
        share = run_jobs("old")
        assert (share.window, share.tenants) == (900, 2)
        second = int(time.time())
        wait_until(lambda: int(time.time()) > second)
        share = run_jobs("a", "b", "c", "d")
    assert share.window < 900 and share.tenants <= 4


def test_settings_show_what_applies_without_an_override(app, ask, site):
    app.define_plan("pro", concurrency_limit=20)
    app.work(once=True)
    name = "group:tenant:acme"
    assert "at once Declared 5" in fetch_text(site, "/limit", name=name)
    app.set_plan(name, "pro")
    app.set_limit(name, concurrency_limit=9)
    assert "at once From the plan or pattern 20" in fetch_text(site, "/limit", name=name)
    app.set_limit("group:tenant:*", concurrency_limit=7)
    assert "at once From the pattern 7" in fetch_text(site, "/limit", name="group:tenant:other")


@pytest.mark.parametrize(
    ("microdollars", "expected"),
    [(0, "$0.00"), (1, "$0.000001"), (1200, "$0.0012"), (500_000, "$0.50"), (10**9, "$1,000.00")],
)
def test_microdollars_are_formatted_as_dollars(microdollars, expected):
    assert format_amount(microdollars, "microdollars") == expected


def test_each_gauge_names_its_unit_and_period(app, site):
    app.group(
        "model",
        rate=TokenBucket("500/min"),
        cost_rate={"<b>": "90/h"},
        quota={"microdollars": "5000000/month"},
    )
    cost = {"microdollars": 1200, "<b>": 1}
    app.task(name="call", concurrency_group="model", cost_units=cost)(lambda: None).enqueue()
    app.work(once=True)
    text = fetch_text(site, "/limit", name="group:model")
    for label in (
        "of 500 starts, refills in 1m",
        "1 of 90 <b> in 1h",
        "$0.0012 of $5.00 this month",
    ):
        assert label in text


def test_a_group_links_to_the_run_that_holds_it(app, site):
    app.group("browser", concurrency_limit=1)

    @app.workflow
    async def browse(wf):
        async with wf.hold_limits("browser"):
            await wf.wait_for("done")

    run = browse.dispatch()
    app.work(once=True)
    assert f'href="/runs/{run.id}"' in site.client.get("/limit?name=group:browser").text
    assert "Only runs hold it" in fetch_text(site, "/limit", name="group:browser")


def test_a_tenant_with_an_asterisk_is_not_shown_as_a_pattern(app, ask, site):
    ask.enqueue_many([("a*", 5), ("ab", 100)])
    app.work(once=True)
    text = fetch_text(site, "/limit", name="group:tenant:a*")
    assert "This is a pattern" not in text and "cents units ask 5 cents, 1 unit 1 0 5 1" in text
    assert "This is a pattern" in fetch_text(site, "/limit", name="group:tenant:*")


def test_a_search_with_no_result_links_only_to_a_page_that_exists(ask, site):
    assert "open group tenant:new" in fetch_text(site, "/limits", search="tenant:new")
    assert "open group" not in fetch_text(site, "/limits", search="nobody")


def test_an_adaptive_group_shows_the_limit_that_it_has_learned(app, site):
    app.group("model", concurrency_limit=8, adaptive=True)

    @app.task(concurrency_group="model")
    async def call() -> None:
        raise Throttled(retry_after="1h")

    call.enqueue()
    with run_inline_worker(app):
        wait_until(lambda: app.limits("group:model").adaptive_history)
    learned = app.limits("group:model").adaptive_history[-1][1]
    assert learned < 8
    text = fetch_text(site, "/limit", name="group:model")
    assert f"Learned concurrency limit {learned} jobs" in text
    assert f"of 8 running 0 of {learned} running (learned)" in text
