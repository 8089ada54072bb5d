"""The warning that `result()` logs when no worker can run the job that it waits for."""

from concurrent.futures import ThreadPoolExecutor

from support import wait_until
from support.marks import on_sqlite


@on_sqlite
def test_run_warns_about_an_unserved_step_of_its_child(app, caplog, monkeypatch):
    monkeypatch.setattr("headrace.tasks.job.NO_WORKER_WARNING_DELAY", 0.01)
    app.queue("remote")
    answer = app.task(lambda: 42, name="answer", queue="remote")

    @app.workflow
    async def child(wf):
        return await wf.step(answer)

    @app.workflow
    async def parent(wf):
        return await wf.call(child)

    run = parent.dispatch()
    app.work(once=True, queue="default")
    with ThreadPoolExecutor() as pool:
        result = pool.submit(run.result)
        try:
            wait_until(lambda: 'no worker serves the queue "remote"' in caplog.text)
        finally:
            app.work(once=True)
        assert result.result() == 42
