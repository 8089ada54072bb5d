"""Runs on real supervisors and workers, some of which are killed."""

import os
import signal
from contextlib import suppress

import pytest

from support.waiting import WAIT_TIMEOUT, wait_until


def test_children_on_several_supervisors_cannot_exceed_the_root_budget(project):
    tasks = project("""
        @app.task(cost_units=3)
        async def spend():
            log.record_event("spend")
            await asyncio.sleep(0.01)

        @app.workflow
        async def child(wf):
            await wf.wait_for("go")
            try:
                while True:
                    await wf.step(spend)
            except BudgetExceeded:
                pass

        @app.workflow(max_cost_units=200)
        async def root(wf):
            await wf.gather(*(wf.call(child) for _ in range(8)))
    """)
    for _ in range(3):
        tasks.start_supervisor("--workers=1", "--concurrency=2")
    run = tasks.root.dispatch()
    wait_until(lambda: len(tasks.app.runs(workflow="child")) == 8)
    for child in tasks.app.runs(workflow="child"):
        tasks.app.run(child.id).signal("go")
    run.result(timeout=WAIT_TIMEOUT)
    assert (tasks.log.count_entries("spend"), run.status().budget["usage"]["cost_units"]) == (
        66,
        198,
    )


def test_each_result_reaches_its_own_caller_through_twenty_kills(project):
    tasks = project("""
        import random

        @app.task
        async def echo(word):
            await asyncio.sleep(random.random() * 0.05)
            return word

        @app.task
        async def where():
            log.record_event("worker")

        @app.workflow
        async def child(wf, word):
            return await wf.step(echo, word)

        @app.workflow
        async def braid(wf, rounds):
            async def branch(name):
                first = await wf.step(echo, name + "1")
                return first + await wf.call(child, name + "2")

            found = []
            for number in range(rounds):
                found.append(await wf.gather(branch("a"), branch("b"), branch("c")))
                await wf.wait_for("next")
            return found
    """)
    tasks.start_supervisor("--workers=2")
    run = tasks.braid.dispatch(20)
    for _ in range(20):
        job = tasks.where.enqueue()
        job.result(timeout=WAIT_TIMEOUT)
        with suppress(ProcessLookupError):
            os.kill(tasks.log.get_entries("worker")[-1].pid, signal.SIGKILL)
        run.signal("next")
    assert run.result(timeout=WAIT_TIMEOUT) == [["a1a2", "b1b2", "c1c2"]] * 20
    assert len(tasks.app.runs(workflow="child", limit=100)) == 60


def test_waiting_run_holds_no_worker_and_no_limit(project):
    tasks = project("""
        app.group("one", concurrency_limit=1)

        @app.task(concurrency_group="one")
        def part(name):
            with log.record_span("part"):
                time.sleep(0.05)
            return name

        @app.workflow
        async def whole(wf):
            both = await wf.gather(wf.step(part, "a"), wf.step(part, "b"))
            return both + await wf.for_each(part, ["c", "d"])

        machine = app.machine("machine", initial="end")
        machine.state("end", action=app.task(concurrency_group="one", name="act")(
            lambda data: part("e") and None
        ), final=True)
    """)
    run, m = tasks.whole.dispatch(), tasks.machine.dispatch()
    tasks.drain_jobs("--workers=1", "--threads=4")
    assert (run.result(timeout=0), m.result(timeout=0)) == (["a", "b", "c", "d"], {})
    assert (tasks.log.count_entries("part"), tasks.log.get_peak_cost("part")) == (5, 1)


def test_cancelled_parent_frees_a_limit_only_after_the_code_has_stopped(project):
    tasks = project("""
        @app.task(concurrency_limit=1)
        def hold(seconds):
            with log.hold_slots("slot"):
                log.record_event("start")
                try:
                    time.sleep(seconds)
                finally:
                    time.sleep(0.3)

        @app.workflow
        async def parent(wf):
            await wf.step(hold, 60)
    """)
    tasks.start_supervisor("--workers=2")
    run = tasks.parent.dispatch()
    wait_until(lambda: tasks.log.count_entries("start"))
    following = tasks.hold.enqueue(0)
    run.cancel()
    following.result(timeout=WAIT_TIMEOUT)
    assert tasks.log.count_entries("breach") == 0


def test_attempt_after_an_interruption_is_charged(project):
    tasks = project("""
        @app.task(cost_units=5)
        def fatal():
            log.record_event("start")
            os.kill(os.getpid(), signal.SIGKILL)

        @app.workflow(max_cost_units=12)
        async def doomed(wf):
            await wf.step(fatal)
    """)
    run = tasks.doomed.dispatch()
    tasks.start_supervisor("--workers=1")
    with pytest.raises(tasks.BudgetExceeded):
        run.result(timeout=WAIT_TIMEOUT)
    assert (tasks.log.count_entries("start"), run.status().budget["usage"]["cost_units"]) == (2, 10)
