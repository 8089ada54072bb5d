from contextlib import closing, contextmanager

import pytest

from headrace import App, State
from support import wait_until
from support.inline_worker import run_inline_worker
from support.waiting import Latch


@pytest.fixture
def operator(url):
    """An app that declares no tasks, like that of a command or the dashboard."""
    with closing(App(url)) as app:
        yield app


@pytest.fixture
def latch(tmp_path):
    return Latch(tmp_path, "go")


@pytest.fixture
def provider_task(app, latch):
    app.queue("providers")
    app.group("llm", cost_budget=10)
    app.group("tenant:*", concurrency_limit=2)

    @app.task(
        queue="providers",
        concurrency_group=["llm", "tenant:{tenant}"],
        cost_units=lambda cost: cost,
    )
    async def call(tenant: str, cost: int = 1) -> None:
        await latch.await_open()

    return call


@pytest.fixture
def hold_running_jobs(app, latch):
    """Run a worker, wait until `running` jobs block on `latch`, and open it on exit."""

    @contextmanager
    def hold_running_jobs(running, **flags):
        with run_inline_worker(app, **flags):
            try:
                wait_until(lambda: app.counts()[State.RUNNING] == running)
                yield
            finally:
                latch.open()

    return hold_running_jobs
