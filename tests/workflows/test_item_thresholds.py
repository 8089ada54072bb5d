"""`max_failures` and `min_successes` of a fan-out."""

import asyncio

import pytest

from headrace import InvalidValue, RunFailed
from support.waiting import WAIT_TIMEOUT, wait_until


@pytest.fixture
def failing_items():
    return {"bad 1", "bad 2"}


@pytest.fixture
def fetch(app, executed, failing_items):
    @app.task(max_attempts=1)
    async def fetch(item):
        executed.append(item)
        if item == "slow":
            await asyncio.sleep(WAIT_TIMEOUT)
        if item == "late":
            await asyncio.to_thread(wait_until, lambda: app.counts()["failed"])
        assert item not in failing_items
        return item

    return fetch


@pytest.fixture
def flow(app, fetch):
    @app.workflow
    async def flow(wf, items, **options):
        results = await wf.for_each(fetch, items, **options)
        return [value if isinstance(value, str) else type(value).__name__ for value in results]

    return flow


def test_failures_up_to_max_failures_are_collected(flow, work):
    work()
    run = flow.dispatch(["bad 1", "a", "bad 2"], max_failures=2)
    assert run.result(timeout=WAIT_TIMEOUT) == ["JobFailed", "a", "JobFailed"]
    assert run.history()[0].item_counts == {"succeeded": 1, "failed": 2}


@pytest.mark.parametrize("options", [{"max_failures": 1}, {"min_successes": 2}])
def test_one_failure_too_many_fails_the_call_at_once(app, flow, work, options):
    work()
    with pytest.raises(RunFailed, match="AssertionError"):
        flow.dispatch(["slow", "bad 1", "bad 2"], **options).result(timeout=WAIT_TIMEOUT / 2)
    wait_until(lambda: app.counts()["cancelled"] == 1)


def test_min_successes_returns_early_and_cancels_the_rest(app, flow, work):
    work()
    run = flow.dispatch(["slow", "a", "bad 1", "late"], min_successes=2)
    assert run.result(timeout=WAIT_TIMEOUT / 2) == ["Cancelled", "a", "JobFailed", "late"]
    assert run.history()[0].item_counts == {"succeeded": 2, "failed": 1, "cancelled": 1}
    wait_until(lambda: app.counts()["cancelled"] == 1)


def test_retry_counts_earlier_successes(flow, work, executed, failing_items):
    work()
    run = flow.dispatch(["a", "slow", "bad 1"], min_successes=2)
    expected = "1 left, 1 of 1 allowed failures, 1 of 2 required successes"
    wait_until(lambda: expected in run.why())
    run.cancel()
    failing_items.clear()
    run.retry()
    assert run.result(timeout=WAIT_TIMEOUT / 2) == ["a", "Cancelled", "bad 1"]
    assert executed.count("a") == 1


def test_pipeline_has_none_for_an_item_without_a_result(app, fetch, work):
    pipeline = app.pipeline("fetch all").for_each("items", fetch, "first", min_successes=1)
    pipeline.for_each("more", fetch, "second", max_failures=1)
    work()
    run = pipeline.dispatch({"items": ["slow", "a"], "more": ["b", "bad 1"]})
    state = run.result(timeout=WAIT_TIMEOUT / 2)
    assert (state["first"], state["second"]) == ([None, "a"], ["b", None])


def test_invalid_threshold_starts_nothing(app, flow, fetch, executed):
    with pytest.raises(InvalidValue, match="max_failures"):
        app.pipeline("invalid").for_each("items", fetch, "results", max_failures=-1)
    run = flow.dispatch(["a"], min_successes=2)
    app.work(once=True)
    with pytest.raises(RunFailed, match="min_successes=2 cannot be reached with 1 items"):
        run.result(timeout=0)
    assert executed == []
