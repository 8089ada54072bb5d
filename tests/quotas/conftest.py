from contextlib import closing
from datetime import UTC, datetime

import pytest

from headrace import App, current_job
from headrace.testing import sandbox


@pytest.fixture
def shop():
    """An app with a quota of 500 cents a month for each tenant, and the task `shop.spend`."""
    with closing(App("sqlite:///unused.db")) as app:
        app.group("tenant:*", quota={"cents": "500/month"})
        app.define_plan("pro", weight=5, quota={"cents": "2000/month"})
        app.define_plan("daily", quota={"cents": "300/day"})
        app.define_plan("unmetered", quota="unlimited")

        @app.task(concurrency_group="tenant:{tenant}", cost_units={"cents": lambda cents: cents})
        def spend(cents: int, charge: int | None = None, tenant: str = "acme") -> None:
            if charge is not None:
                current_job().charge(cents=charge)

        app.spend = spend
        yield app


@pytest.fixture
def box(shop):
    with sandbox(shop, now=datetime(2028, 1, 10, 12, tzinfo=UTC)) as box:
        yield box
