"""What `charge` accepts, and what it does to a run whose budget it overdraws."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from headrace import BudgetExceeded, Emit, JobFailed, Throttled, current_job
from support.waiting import WAIT_TIMEOUT


@pytest.mark.parametrize(
    ("amounts", "expected"),
    [
        ([37.5] * 3, 113),
        ([0.1] * 10, 1),
        ([0.1 + 0.2] * 10, 3),
        ([0.0001], 1),
        ([Decimal("0.25"), 2, None], 3),
        ([1e300], 2**53),
    ],
)
def test_fractions_add_up_and_the_total_rounds_up(app, box, amounts, expected):
    @app.task
    def call_provider():
        for amount in amounts:
            current_job().charge(cents=amount)

    job = call_provider.enqueue()
    box.drain()
    assert (job.status().attempts, job.result()) == (1, None)
    assert app.usage()["call_provider"].cost["cents"] == expected


@pytest.mark.parametrize("amount", [-1, -0.5, math.nan, math.inf, "3", True, [1]])
def test_invalid_charge_counts_its_other_meters_and_is_not_retried(app, box, amount):
    @app.task(retry_delay=0)
    def call_provider():
        current_job().charge(cents=amount, tokens=9)

    job = call_provider.enqueue()
    box.drain()
    assert 'A charge of "cents" must be a finite number' in job.status().error
    assert (job.status().attempts, app.usage()["call_provider"].cost["tokens"]) == (1, 9)


@pytest.mark.parametrize("caller", ["step", "for_each", "child", "enqueue"])
def test_plain_budget_refuses_a_job_whose_cost_is_in_another_meter(app, box, executed, caller):
    @app.task(cost_units={"cents": 500})
    def call_provider(index: int = 0):
        executed.append(index)

    @app.task(max_attempts=1)
    def enqueue_call():
        call_provider.enqueue()

    @app.workflow
    async def child(wf):
        await wf.step(call_provider)

    @app.workflow(max_cost_units=10)
    async def spend_budget(wf):
        calls = {
            "step": lambda: wf.step(call_provider),
            "for_each": lambda: wf.for_each(call_provider, [0]),
            "child": lambda: wf.call(child),
            "enqueue": lambda: wf.step(enqueue_call),
        }
        await calls[caller]()

    run = spend_budget.dispatch()
    box.drain()
    with pytest.raises(JobFailed, match=r'Name the meter to limit: max_cost_units=\{"cents"'):
        run.result()
    assert executed == []

    spend_budget.using(max_cost_units={"units": 10}).dispatch()
    box.drain()
    assert executed == [0]


def test_plain_budget_fails_the_first_step_that_charges_only_another_meter(app, box, executed):
    @app.task
    def call_provider():
        executed.append("attempt")
        current_job().charge(cents=500)

    @app.workflow(max_cost_units=10)
    async def spend_budget(wf):
        for _ in range(3):
            await wf.step(call_provider)

    run = spend_budget.dispatch()
    box.drain()
    with pytest.raises(JobFailed, match="Name the meter"):
        run.result()
    assert executed == ["attempt"]


def test_jobs_from_a_thread_pool_count_in_the_sandbox(app, box):
    @app.task
    def process_item(index: int): ...

    @app.task
    def enqueue_items():
        with ThreadPoolExecutor(2) as executor:
            list(executor.map(process_item.enqueue, range(5)))

    @app.workflow(max_cost_units=4)
    async def process_all(wf):
        await wf.step(enqueue_items)

    run = process_all.dispatch()
    box.drain()
    with pytest.raises(BudgetExceeded):
        run.result()
    assert len(box.enqueued(process_item)) == 3


def declare_overdrawing_run(app, executed, returns_partial_result, **options):
    @app.task(cost_units={"cents": 1}, **options)
    async def call_provider() -> str:
        executed.append("attempt")
        try:
            current_job().charge(cents=10)
            current_job().charge(cents=10)
            if len(executed) == 1:
                await asyncio.sleep(WAIT_TIMEOUT)
        except asyncio.CancelledError:
            if returns_partial_result and current_job().cancelled:
                return "partial"
            raise
        return "complete"

    @app.workflow(max_cost_units={"cents": 10})
    async def spend_budget(wf) -> str:
        return await wf.step(call_provider)

    return spend_budget


@pytest.mark.parametrize(
    ("returns_partial_result", "max_attempts", "expected"),
    [(True, 5, ("partial", 1)), (False, 5, ("complete", 2)), (False, 1, ("complete", 2))],
)
def test_overdraft_stops_its_job_and_a_higher_budget_resumes_the_run(
    app, work, executed, returns_partial_result, max_attempts, expected
):
    workflow = declare_overdrawing_run(
        app, executed, returns_partial_result, max_attempts=max_attempts
    )
    work()
    run = workflow.dispatch()
    with pytest.raises(BudgetExceeded, match="20 are spent"):
        run.result(timeout=WAIT_TIMEOUT)
    run.retry()
    with pytest.raises(BudgetExceeded):
        run.result(timeout=WAIT_TIMEOUT)
    run.retry(max_cost_units={"cents": 100})
    assert (run.result(timeout=WAIT_TIMEOUT), len(executed)) == expected


@pytest.mark.parametrize("returns_partial_result", [True, False])
def test_overdraft_cancels_an_async_job_in_the_sandbox(app, box, executed, returns_partial_result):
    run = declare_overdrawing_run(app, executed, returns_partial_result).dispatch()
    box.drain()
    with pytest.raises(BudgetExceeded):
        run.result()
    assert executed == ["attempt"]


def test_def_job_sees_its_overdraft_in_the_sandbox(app, box):
    @app.task(cost_units={"cents": 1})
    def call_provider(item: int) -> int:
        call_count = 0
        while call_count < 10 and not current_job().cancelled:
            current_job().charge(cents=10)
            call_count += 1
        return call_count

    @app.workflow(max_cost_units={"cents": 10})
    async def spend_budget(wf) -> list[int]:
        return await wf.for_each(call_provider, [0])

    run = spend_budget.dispatch()
    box.drain()
    with pytest.raises(BudgetExceeded):
        run.result()
    run.retry(max_cost_units={"cents": 100})
    box.drain()
    assert run.result() == [2]


def test_machine_action_that_overdraws_is_not_run_again_after_a_retry(app, box, executed):
    @app.task
    def call_provider(data: dict) -> Emit:
        executed.append("attempt")
        current_job().charge(50)
        return Emit("paid")

    machine = app.machine("order", initial="paying", max_cost_units=10)
    machine.state("paying", action=call_provider, on={"paid": "done"})
    machine.state("done", final=True)
    run = machine.dispatch({})
    box.drain()
    with pytest.raises(BudgetExceeded):
        run.result()
    run.retry(max_cost_units=100)
    box.drain()
    assert (run.status().state, executed) == ("succeeded", ["attempt"])


def test_jobs_from_threads_count_or_are_refused(project):
    tasks = project("""
        from concurrent.futures import ThreadPoolExecutor
        from threading import Thread

        @app.task
        def process_item() -> None:
            log.record_event("processed")

        def try_enqueue(source):
            try:
                process_item.enqueue()
            except HeadraceError as error:
                log.record_event("refused", source=source, type=type(error).__name__)

        @app.task
        def enqueue_items(count: int) -> None:
            with ThreadPoolExecutor(4) as executor:
                list(executor.map(try_enqueue, ["pool"] * count))
            thread = Thread(target=try_enqueue, args=["thread"])
            thread.start()
            thread.join()

        @app.workflow(max_cost_units=4)
        async def process_all(wf, count: int) -> None:
            await wf.step(enqueue_items, count)
    """)
    tasks.process_all.dispatch(5)
    tasks.process_all.using(max_cost_units=None).dispatch(0)
    tasks.drain_jobs()
    refusals = sorted((entry.source, entry.type) for entry in tasks.log.get_entries("refused"))
    assert refusals == [*[("pool", "BudgetExceeded")] * 2, ("thread", "InvalidState")]
    assert tasks.log.count_entries("processed") == 3 + 1


def test_status_counts_throttles_and_shows_the_last_reason(app, work, executed):
    app.group("provider")

    @app.task(concurrency_group="provider")
    def call_provider():
        executed.append("attempt")
        if len(executed) <= 3:
            raise Throttled("1ms") from ConnectionError(f"429 number {len(executed)}")

    job = call_provider.enqueue()
    assert (job.status().throttles, job.status().throttle_reason) == (0, None)
    work()
    job.result(timeout=WAIT_TIMEOUT)
    status = job.status()
    assert (status.attempts, status.throttles, status.errors) == (1, 3, [])
    assert status.throttle_reason == (
        'Throttled for 1ms in the group "provider", after ConnectionError: 429 number 3'
    )
