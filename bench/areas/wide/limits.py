"""Token buckets, adaptive groups, `AnyOf`, ordered groups, and calls that supersede others."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench import harness, job_log
from bench.areas.wide import timing
from bench.areas.wide.timing import Case, Cost
from bench.processes import Processes
from bench.systems import headrace
from headrace import AnyOf, Task, TokenBucket

JOBS_PER_TENANT = 10
# The bucket refills faster than the jobs run, so that the time is Headrace's and not the rate's.
PROVIDERS: dict[str, str | AnyOf] = {
    "token bucket": "bucket",
    "adaptive": "learned",
    "AnyOf": AnyOf("key:a", "key:b", "key:c"),
}
SUPERSEDING: dict[str, dict[str, Any]] = {
    "debounce": {"debounce": "0.05s", "max_debounce": "1m"},
    "on_conflict": {"on_conflict": "cancel"},
}

app = timing.create_app()
app.group("team:*", concurrency_limit=20)
app.group("bucket", cost_rate={"tokens": TokenBucket("200000000/s", burst=1_000_000)})
app.group("learned", adaptive=True)
app.group("key:*", concurrency_limit=16)
app.group("document:*", ordered=True)


@app.task(cost_units={"units": 1, "tokens": lambda tokens: tokens})
async def request(number: int, team: int, tokens: int) -> None:
    job_log.record_start(number)


@app.task(concurrency_group="document:{document}")
async def edit(number: int, document: int) -> None:
    job_log.record_start(number)


@app.task
async def reindex(number: int) -> None:
    job_log.record_start(number)


def run_requests(pool: Processes, provider: str | AnyOf, size: int) -> None:
    rng, task = random.Random(size), request.using(concurrency_group=[provider, "team:{team}"])
    tokens = [min(round(rng.lognormvariate(7, 1)), 100_000) for _ in range(size)]
    timing.run_jobs(pool, task, timing.draw_skewed(size, 1 + size // JOBS_PER_TENANT), tokens)


def measure_providers(size: int) -> Iterator[Cost]:
    with timing.start_supervisor(__name__) as pool:
        for provider in PROVIDERS.values():
            yield timing.time_after_warm_up(size, partial(run_requests, pool, provider))


def measure_ordered_groups(size: int) -> Iterator[Cost]:
    """One group, and then four times the jobs in groups of four."""
    documents = random.Random(size).sample([*range(size)] * 4, 4 * size)
    with timing.start_supervisor(__name__) as pool:
        yield timing.time_after_warm_up(size, lambda n: timing.run_jobs(pool, edit, [0] * n))
        yield timing.time_per_item(4 * size, lambda: timing.run_jobs(pool, edit, documents))


def resume_jobs(pool: Processes, jobs: range) -> None:
    app.resume("queue:default")
    timing.wait_for_jobs(pool, jobs)


def measure_superseding(size: int) -> Iterator[Cost]:
    """Each key gets three calls while the queue is paused. Only the last may run."""
    with timing.start_supervisor(__name__) as pool:
        for name, options in SUPERSEDING.items():
            superseded, jobs = harness.allocate_numbers(1), harness.allocate_numbers(size)
            tasks: list[Task[[int], None]] = [
                reindex.using(unique_key=f"{name}-{number}", **options) for number in jobs
            ]
            app.pause("queue:default")
            for _ in range(2):
                cost = timing.time_calls(lambda task, n=superseded[0]: task.enqueue(n), tasks)
            yield cost
            calls = zip(tasks, jobs, strict=True)
            yield timing.time_async_calls(lambda call: call[0].aenqueue(call[1]), calls)
            yield timing.time_per_item(size, partial(resume_jobs, pool, jobs))
            harness.assert_equal("a superseded call ran", job_log.get_start_times(superseded), [])
            harness.assert_equal("jobs left", headrace.count_waiting(), 0)


CASES = {
    "provider-calls": Case(measure_providers, 5000, [*PROVIDERS]),
    "ordered-jobs": Case(measure_ordered_groups, 1000, ["one group", "many groups"]),
    "superseded-keys": Case(
        measure_superseding,
        500,
        timing.list_labels(*SUPERSEDING, interfaces=("sync", "async", "run")),
    ),
}
