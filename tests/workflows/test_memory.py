"""The memory and the storage that runs take."""

import json
import weakref

import pytest

from headrace import App
from headrace.workflows.execution import cache
from support import wait_until

SUM_ARGUMENT_BYTES = """
SELECT sum(size) FROM (
    SELECT octet_length(args) AS size FROM headrace_jobs
    UNION ALL SELECT octet_length(body) FROM headrace_shared_values
) sizes
"""
LARGE_GLOBAL = [{"index": index} for index in range(20_000)]


class Marker:
    """It is alive for as long as the body that holds it."""


@pytest.fixture
def count_cached_bodies(sqlite_url, monkeypatch):
    """Suspend 12 bodies that each hold `await load(wf, list_rows)`, in a cache of 4 MiB."""
    monkeypatch.setattr(cache, "MAX_BYTES", 4 << 20)
    app, markers = App(sqlite_url), weakref.WeakSet()

    def count_cached_bodies(load):
        @app.task
        def list_rows(count):
            return [{"a": index} for index in range(count)]

        @app.workflow
        async def hold_rows(wf):
            rows = await load(wf, list_rows)
            markers.add(marker := Marker())
            await wf.wait_for("go")
            return len(rows), id(marker)

        runs = [hold_rows.dispatch() for _ in range(12)]
        app.work(once=True)
        count = len(markers)
        for run in runs:
            run.signal("go")
        app.work(once=True)
        assert all(run.result(timeout=0)[0] for run in runs)
        return count

    yield count_cached_bodies
    app.close()


async def load_result(wf, list_rows):
    return await wf.step(list_rows, 5_000)  # 54 KB as JSON, and 1.1 MB in memory.


async def compute_rows(wf, list_rows):
    return [{"a": index} for index in range(5_000)]


async def discard_result(wf, list_rows):
    return (await load_result(wf, list_rows))[:1]


async def refer_to_global(wf, list_rows):
    await load_result(wf, list_rows)
    return LARGE_GLOBAL


@pytest.mark.parametrize("load", [load_result, compute_rows])
def test_body_cache_is_bounded_by_the_memory_that_bodies_hold(count_cached_bodies, load):
    assert 1 <= count_cached_bodies(load) <= 4


@pytest.mark.parametrize("load", [discard_result, refer_to_global])
def test_body_cache_counts_neither_discarded_results_nor_globals(count_cached_bodies, load):
    assert count_cached_bodies(load) == 12


def test_for_each_stores_a_large_kwarg_once_and_each_job_has_it(app):
    expected_context = context = "ą'\"" * 20_000

    @app.task
    def is_intact(index: int, context: str, tail: str):
        return (context, tail) == (expected_context, "}")

    @app.workflow
    async def check_items(wf):
        return await wf.for_each(is_intact, range(50), {"context": context, "tail": "}"})

    run = check_items.dispatch()
    app.work(once=True)
    assert run.result(timeout=0) == [True] * 50
    assert app.jobs(task="is_intact", limit=1)[0].args["context"] == context
    [(stored_bytes,)] = app.client.run_read(lambda tx: tx.fetch_rows(SUM_ARGUMENT_BYTES))
    assert stored_bytes < 1.1 * len(json.dumps(context, ensure_ascii=False).encode())
    run.delete()
    assert app.client.run_read(lambda tx: tx.fetch_rows(SUM_ARGUMENT_BYTES)) == [(None,)]


def test_retried_items_get_the_corrected_kwarg_and_others_keep_theirs(app):
    contexts = ["old " * 100]

    @app.task(max_attempts=1)
    def read_context(index: int, context: str):
        assert index == 0 or context.startswith("new")
        return context[:3]

    @app.workflow(match_arguments=False)
    async def read_all(wf):
        return await wf.for_each(read_context, [0, 1], {"context": contexts[-1]})

    run = read_all.dispatch()
    app.work(once=True)
    contexts.append("new " * 100)
    run.retry()
    app.work(once=True)
    assert run.result(timeout=0) == ["old", "new"]
    assert {job.args["index"]: job.args["context"] for job in app.jobs()} == dict(
        enumerate(contexts)
    )


def test_idle_body_of_a_cancelled_run_is_released(app, monkeypatch):
    monkeypatch.setattr(cache, "MAX_IDLE_SECONDS", 0)
    closed_names = []

    @app.workflow
    async def wait_for_approval(wf, name: str):
        try:
            await wf.wait_for("approved")
        finally:
            closed_names.append(name)

    first = wait_for_approval.dispatch("first")
    app.work(once=True)
    first.cancel()
    wait_for_approval.dispatch("second")
    app.work(once=True)
    assert wait_until(lambda: closed_names) == ["first"]
