"""Plain jobs: their payloads, queues, priorities, failures and history, and single calls."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import batched
from typing import Any

from bench import harness, job_log, web
from bench.areas.wide import timing
from bench.areas.wide.timing import Case, Cost, convert_drain, time_per_item
from bench.processes import start_processes
from bench.systems import headrace
from bench.systems.headrace import app, noop

QUEUES = [f"queue-{number}" for number in range(100)]
SUPERVISOR = headrace.build_supervisor_command(__name__)
STEADY = 20_000  # jobs, where it is something else that grows

for queue in QUEUES:
    app.queue(queue)


@app.task
async def echo(number: int, text: str) -> str:
    job_log.record_start(number)
    return text


@app.task(concurrency_group="tenant:{tenant}")
async def for_tenant(number: int, tenant: int) -> None:
    job_log.record_start(number)


@app.task(max_attempts=1)
async def fail(number: int) -> None:
    job_log.record_start(number)
    raise RuntimeError("This job always fails.")


def time_drain(jobs: range) -> Cost:
    return convert_drain(headrace.measure_enqueued_drain(jobs, SUPERVISOR))


def enqueue_and_run(jobs: range, enqueue: Callable[[], object]) -> list[Cost]:
    return [time_per_item(len(jobs), enqueue), time_drain(jobs)]


def measure_payloads(length: int, size: int) -> list[Cost]:
    jobs, text = harness.allocate_numbers(size), "x" * length
    handles: list[Any] = []

    def read() -> None:
        harness.assert_equal(
            "the results", all(job.result(timeout=0) == text for job in handles), True
        )

    costs = enqueue_and_run(jobs, lambda: handles.extend(echo.enqueue(n, text) for n in jobs))
    return [*costs, time_per_item(size, read)]


def measure_tenants(size: int) -> list[Cost]:
    jobs = harness.allocate_numbers(size)
    return enqueue_and_run(
        jobs, lambda: headrace.enqueue_all(for_tenant, zip(jobs, jobs, strict=True))
    )


def measure_one_tenant(size: int) -> list[Cost]:
    jobs = harness.allocate_numbers(size)
    return enqueue_and_run(jobs, lambda: headrace.enqueue_all(for_tenant, ((n, 0) for n in jobs)))


def measure_option_values(option: str, values: list[Any], size: int) -> list[Cost]:
    """A steady number of jobs, shared among `size` values of an option, in calls of 100."""
    jobs = harness.allocate_numbers(harness.scale_size(STEADY, minimum=size))

    def enqueue() -> None:
        for index, bulk in enumerate(batched(zip(jobs), 100, strict=False)):
            noop.using(**{option: values[index % size]}).enqueue_many(bulk)

    return enqueue_and_run(jobs, enqueue)


def measure_due_jobs(size: int) -> list[Cost]:
    jobs = harness.allocate_numbers(size)
    return enqueue_and_run(jobs, lambda: headrace.enqueue_all(noop.using(delay=0.2), zip(jobs)))


def measure_drain_beside_delayed(size: int) -> list[Cost]:
    headrace.enqueue_all(noop.using(delay="1d"), zip(harness.allocate_numbers(size)))
    return [convert_drain(headrace.measure_drain(harness.scale_size(STEADY), command=SUPERVISOR))]


def measure_failures(size: int) -> list[Cost]:
    """A failure storm, and then each bulk operation through each interface."""
    jobs = harness.allocate_numbers(size)
    headrace.enqueue_all(fail, zip(jobs))
    with start_processes(SUPERVISOR) as pool:
        costs = [convert_drain(harness.measure_drain(pool, jobs, headrace.is_drained))]
    harness.assert_equal("failed jobs", headrace.count_jobs("failed"), size)
    with web.start_server() as client:
        for action, state in (
            (partial(app.retry, task="fail"), "waiting"),
            (partial(app.cancel, task="fail"), "cancelled"),
            (partial(timing.run_headrace, "retry --task=fail --state=cancelled"), "waiting"),
            (partial(client.post, "/api/jobs/cancel", {"task": "fail"}), "cancelled"),
        ):
            costs.append(time_per_item(size, action))
            harness.assert_equal(f"{state} jobs", headrace.count_jobs(state), size)
    costs.append(time_per_item(size, partial(app.delete, task="fail")))
    harness.assert_equal("jobs left", sum(app.counts().values()), 0)
    return costs


def measure_result_waits(size: int) -> list[Cost]:
    def wait() -> None:
        jobs = harness.allocate_numbers(size)
        results = [job.result() for job in noop.enqueue_many(list(zip(jobs)))]
        harness.assert_equal("the results", results, list(jobs))

    async def await_all() -> None:
        jobs = harness.allocate_numbers(size)
        handles = await noop.aenqueue_many(list(zip(jobs)))
        results = await asyncio.gather(*(job.aresult() for job in handles))
        harness.assert_equal("the results", results, list(jobs))

    with start_processes(SUPERVISOR):
        wait()
        return [time_per_item(size, wait), time_per_item(size, lambda: asyncio.run(await_all()))]


def measure_history(size: int) -> list[Cost]:
    headrace.measure_drain(size, command=SUPERVISOR)
    jobs = harness.allocate_numbers(harness.scale_size(STEADY))
    reads: list[Callable[[], object]] = [
        partial(app.jobs, state="failed"),
        app.counts,
        app.usage,
        partial(timing.run_headrace, "status"),
    ]
    costs = enqueue_and_run(jobs, partial(headrace.fill_queue, jobs))
    return [*costs, *(Cost(1000 * harness.measure_median_ms(read, times=11)) for read in reads)]


def measure_interfaces(size: int) -> list[Cost]:
    """One call at a time, through each interface that enqueues or sends."""

    async def aenqueue() -> None:
        for number in range(size):
            await noop.aenqueue(number)

    queue = app.queue(QUEUES[0])
    with web.start_server() as client:
        path = f"{client.create_queue(QUEUES[0])}/messages"
        costs = [
            time_per_item(size, lambda: headrace.enqueue_each(range(size))),
            time_per_item(size, lambda: asyncio.run(aenqueue())),
            time_per_item(size, lambda: [queue.send(number) for number in range(size)]),
            time_per_item(size, lambda: [client.post(path, {"body": n}) for n in range(size)]),
        ]
    harness.assert_equal("jobs", headrace.count_waiting(), 2 * size)
    harness.assert_equal("messages", queue.status().backlog, 2 * size)
    return costs


_BOTH = ["enqueue", "run"]
_PAYLOAD = [*_BOTH, "result"]
_BULK = ["fail", "retry", "cancel", "retry by command", "cancel by HTTP", "delete"]

CASES = {
    "jobs-of-100B": Case(partial(measure_payloads, 100), 5000, _PAYLOAD),
    "jobs-of-100KB": Case(partial(measure_payloads, 100_000), 1000, _PAYLOAD),
    "jobs-of-10MB": Case(partial(measure_payloads, 10_000_000), 20, _PAYLOAD),
    "jobs-of-one-tenant": Case(measure_one_tenant, 10_000, _BOTH),
    "tenants": Case(measure_tenants, 100_000, _BOTH),
    "queues": Case(partial(measure_option_values, "queue", QUEUES), 100, _BOTH),
    "priorities": Case(
        partial(measure_option_values, "priority", list(range(-100, 100))), 200, _BOTH
    ),
    "jobs-coming-due": Case(measure_due_jobs, 100_000, _BOTH),
    "delayed-jobs": Case(measure_drain_beside_delayed, 200_000, ["run"]),
    "failures": Case(measure_failures, 50_000, _BULK),
    "results-awaited": Case(measure_result_waits, 1000, ["result", "aresult"]),
    "jobs-in-history": Case(
        measure_history,
        200_000,
        [*_BOTH, "list", "counts", "usage", "status command"],
    ),
    "single-calls": Case(measure_interfaces, 2000, ["enqueue", "aenqueue", "send", "send by HTTP"]),
}
