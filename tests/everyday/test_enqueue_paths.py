"""Every enqueue path applies the task's limits. test_django.py covers Django's path."""

import asyncio
from contextlib import closing

from support import assert_remains_true, wait_until
from support.connections import connect

SOURCES = {
    "single",
    "async",
    "bulk",
    "unique",
    "transaction",
    "schedule",
    "retry",
    "step",
    "action",
}


def test_every_enqueue_path_applies_the_limits(url, project):
    tasks = project("""
        app.group("small_budget", cost_budget=3)

        @app.task(concurrency_group="small_budget", cost_units=2)
        async def limited(source):
            name = source["source"] if isinstance(source, dict) else source
            with log.record_span("job", source=name):
                await latch("go").await_open()
                await asyncio.sleep(0.02)

        @app.workflow
        async def flow(wf):
            await wf.step(limited, "step")

        machine = app.machine("machine", initial="acting")
        machine.state("acting", action=limited, on={"stop": "done"})
        machine.state("done", final=True)

        app.schedule(limited, every="200ms", args=("schedule",))
    """)
    tasks.limited.enqueue("single")
    asyncio.run(tasks.limited.aenqueue("async"))
    tasks.limited.enqueue_many([("bulk",), ("bulk",)])
    tasks.limited.using(unique_key="k").enqueue("unique")
    with closing(connect(url)) as connection:
        tasks.limited.using(connection=connection).enqueue("transaction")
        connection.commit()
    retried = tasks.limited.enqueue("retry")
    retried.cancel()
    retried.retry()
    tasks.flow.dispatch()
    tasks.machine.dispatch({"source": "action"})

    tasks.start_supervisor()
    wait_until(
        lambda: (
            len(tasks.app.jobs(task="limited")) == len(SOURCES) + 1
            and tasks.log.count_entries("job")
        )
    )
    assert_remains_true(lambda: tasks.log.count_entries("job") == 1, 0.3)
    tasks.latch("go").open()
    wait_until(lambda: {entry.source for entry in tasks.log.get_entries("job")} == SOURCES)
    assert tasks.log.get_peak_cost("job") == 1
