"""`wf.set_metadata`."""

import pytest

from headrace import RunFailed


@pytest.mark.parametrize("cache_size", [0, 10])
def test_metadata_shows_each_change_once(app, monkeypatch, cache_size):
    monkeypatch.setattr("headrace.workflows.execution.cache.MAX_BODIES", cache_size)
    echo = app.task(lambda value: value, name="echo")

    @app.workflow
    async def flow(wf):
        for amount in (1, 1, 2):
            wf.set_metadata({"ignored": True})
            wf.set_metadata({"approve": amount})
            await wf.step(echo, amount)
        if not await wf.wait_for("approval"):
            wf.set_metadata({"rejected": True})
            raise ValueError

    run = flow.dispatch()
    assert run.status().metadata == {}
    app.work(once=True)
    assert run.status().metadata == {"approve": 2}
    assert 'its metadata is {"approve":2}' in run.why()
    run.signal("approval", False)
    app.work(once=True)
    assert (run.status().state, run.status().metadata) == ("failed", {"rejected": True})
    run.retry()
    app.work(once=True)
    assert "ValueError" in run.status().error
    changes = [call.value for call in run.history() if call.kind == "metadata"]
    assert changes == [{"approve": 1}, {"approve": 2}, {"rejected": True}]


@pytest.mark.parametrize(
    ("metadata", "message"), [([1], "takes a dict"), ({"a": "x" * 20_000}, "maximum is 16,384")]
)
def test_invalid_metadata_is_a_clear_error(app, metadata, message):
    @app.workflow
    async def flow(wf):
        wf.set_metadata(metadata)

    run = flow.dispatch()
    app.work(once=True)
    with pytest.raises(RunFailed, match=message):
        run.result(timeout=0)
