"""What a job does while it runs: permits, model requests, events and progress."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench import harness, job_log, web
from bench.areas.wide import timing
from bench.areas.wide.timing import Case, Cost
from headrace import Job, current_job

PERMITS = 1200  # In all, where it is the number of waiting jobs that grows.
COST = {"tokens": 2000, "microdollars": 300}
TOKEN = {"delta": "token"}
REQUEST = {"model": "gpt-4o", "max_tokens": 50, "messages": [{"role": "user", "content": "Hello"}]}

app = timing.create_app()
app.group("client:*", quota={"microdollars": "1000000000/month"})
app.group("model", concurrency_limit=8, cost_rate={"tokens": "1000000000/min"})


@app.task(concurrency_group="client:0")
def acquire_permits(count: int) -> None:
    for _ in range(count):
        with current_job().acquire_limits("model", cost_units=COST) as permit:
            permit.charge(tokens=700, microdollars=100)


@app.task(concurrency_group="client:{client}")
async def acquire_permits_async(count: int, client: int = 0) -> None:
    for _ in range(count):
        async with current_job().acquire_limits("model", cost_units=COST) as permit:
            permit.charge(tokens=700, microdollars=100)


@app.task(concurrency_group="client:0")
def send_requests(count: int, url: str, stream: bool) -> None:
    from headrace.llm import create_client  # The other cases need not wait for this import.

    with create_client("model") as client:
        for _ in range(count):
            client.post(url, json=REQUEST | {"stream": stream}).raise_for_status()


@app.task(concurrency_group="client:0")
async def send_requests_async(count: int, url: str, stream: bool) -> None:
    from headrace.llm import create_async_client

    async with create_async_client("model") as client:
        for _ in range(count):
            (await client.post(url, json=REQUEST | {"stream": stream})).raise_for_status()


@app.task
def publish_events(count: int) -> None:
    for _ in range(count):
        current_job().publish_event(TOKEN)


@app.task
def report_progress(count: int) -> None:
    for done in range(count):
        current_job().set_progress(done + 1, count)


@app.task
async def publish_tokens(number: int, count: int) -> None:
    job_log.record_start(number)
    for _ in range(count):
        current_job().publish_event(TOKEN)
        await asyncio.sleep(0)


def time_job(size: int, task: Any, *args: object) -> Cost:
    return timing.time_after_warm_up(size, lambda count: task.enqueue(count, *args).result())


def measure_permits(size: int) -> Iterator[Cost]:
    with timing.start_supervisor(__name__):
        yield time_job(size, acquire_permits)
        yield time_job(size, acquire_permits_async)
    used = app.get_quota("group:client:0")["microdollars"].used
    harness.assert_equal("microdollars used", used, 200 * (size + timing.WARM_UP_SIZE))


def measure_waiting_permits(size: int) -> Iterator[Cost]:
    count = max(1, harness.scale_size(PERMITS) // size)

    def run_jobs(job_count: int) -> None:
        calls = [(count, client) for client in timing.draw_skewed(job_count, 20)]
        for job in acquire_permits_async.enqueue_many(calls):
            job.result()

    with timing.start_supervisor(__name__):
        acquire_permits_async.enqueue(timing.WARM_UP_SIZE).result()
        yield timing.time_per_item(size * count, partial(run_jobs, size))


def measure_model_requests(size: int) -> Iterator[Cost]:
    from headrace.llm.fake_provider import FakeProvider, Reply

    with (
        FakeProvider(lambda prompt: Reply("word " * 20)) as provider,
        timing.start_supervisor(__name__, worker_count=1),
    ):
        for stream in (False, True):
            for task in (send_requests, send_requests_async):
                yield time_job(size, task, f"{provider.openai_url}/chat/completions", stream)
        tokens = sum(call.input_tokens + call.output_tokens for call in provider.calls)
    harness.assert_equal("tokens", app.usage(by="group")["client:0"].cost["tokens"], tokens)


async def count_events(job: Job[None]) -> int:
    return len([event async for event in job.aread_events()])


def measure_events(size: int) -> Iterator[Cost]:
    with timing.start_supervisor(__name__):
        yield time_job(size, report_progress)
        yield time_job(size, publish_events)
    [status] = app.jobs(task=publish_events.name, newest_first=True, limit=1)
    job = app.job(status.id)
    with web.start_server() as client:
        for read in (
            lambda: len(list(job.read_events())),
            lambda: asyncio.run(count_events(job)),
            lambda: timing.run_headrace(f"show {job.id} --follow").count("token"),
            lambda: client.get(f"/api/job/{job.id}/events").count(b"token"),
        ):
            yield timing.time_per_item(
                size, lambda read=read: harness.assert_equal("events read", read(), size)
            )


def measure_streams(size: int) -> Iterator[Cost]:
    """Each job publishes 20 events, which a reader of its own follows."""

    async def follow_jobs(count: int) -> None:
        jobs = await publish_tokens.aenqueue_many(
            [(n, 20) for n in harness.allocate_numbers(count)]
        )
        harness.assert_equal("events", await asyncio.gather(*map(count_events, jobs)), [20] * count)

    with timing.start_supervisor(__name__):
        yield timing.time_after_warm_up(size, lambda count: asyncio.run(follow_jobs(count)))


_PYTHON = ("sync", "async")

CASES = {
    "permits": Case(measure_permits, 500, timing.list_labels("permit", interfaces=_PYTHON)),
    "jobs-awaiting-permits": Case(measure_waiting_permits, 200, ["permit"]),
    "model-requests": Case(
        measure_model_requests, 150, timing.list_labels("request", "stream", interfaces=_PYTHON)
    ),
    "events": Case(measure_events, 50_000, ["progress", "publish", *timing.list_labels("read")]),
    "streams": Case(measure_streams, 1000, ["follow"]),
}
