"""How closely admission follows a provider's limits, whether declared or hidden."""

import csv
import os
import random
import statistics
import time
from bisect import bisect_right
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import accumulate

from bench import harness, job_log, provider
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import Processes, start_processes
from bench.provider import Call, KeyLimits, Request
from bench.systems import headrace
from bench.systems.headrace import app
from headrace import AnyOf, Throttled, TokenBucket, current_job

REPLAY_SECONDS = 36
# The whole trace, where each millisecond of latency counts as 0.1 s, and its busiest six minutes.
SPEEDUPS = {"token-bucket": 100, "token-bucket-peak": 10}
BURST_SECONDS = 10  # Of the trace's time. With a whole minute, no request would ever have to wait.
RATE_MULTIPLE = 1.5  # Of the trace's mean rate.
CONTROL_INTERVAL = 20  # One request in this many has a twin with no limit, to measure the pickup.

HIDDEN_LIMITS = (40, 10, 40)
PHASE_SECONDS = 12.0
SETTLING_FRACTION = 0.6
CALL_SECONDS = 0.25
RETRY_AFTER = 0.2
KEYS = ("key:a", "key:b", "key:c")
KEY_LIMIT = 10

type Trace = Sequence[tuple[float, int]]  # Times in seconds, and tokens.

app.group("metered")
app.group("unlimited")
app.group("hidden", adaptive=True)
app.group("key:*", concurrency_limit=KEY_LIMIT)


@app.task(concurrency_group="metered", cost_units={"tokens": lambda tokens: tokens})
async def call_provider(number: int, tokens: int = 0, seconds: float = 0.0) -> None:
    request = Request(current_job().groups[0], number, tokens, seconds)
    if not await provider.send_message(request, bool):
        raise Throttled(RETRY_AFTER)
    job_log.record_start(number)


def load_trace(path: str) -> Trace:
    with open(path, newline="") as file:
        return [
            (
                datetime.fromisoformat(row["TIMESTAMP"]).replace(tzinfo=UTC).timestamp(),
                int(row["ContextTokens"]) + int(row["GeneratedTokens"]),
            )
            for row in csv.DictReader(file)
        ]


def select_busiest(trace: Trace, speedup: int) -> Trace:
    """Return the part with the most tokens that takes `REPLAY_SECONDS` at `speedup`."""
    seconds = harness.scale_size(REPLAY_SECONDS) * speedup
    times, totals = [at for at, _ in trace], [0, *accumulate(tokens for _, tokens in trace)]
    spans = [(first, bisect_right(times, at + seconds)) for first, at in enumerate(times)]
    first, end = max(spans, key=lambda span: totals[span[1]] - totals[span[0]])
    return [((at - times[first]) / speedup, tokens) for at, tokens in trace[first:end]]


def compute_ideal_wait(trace: Trace, burst: int, period: float) -> float:
    """Return the mean wait if each request starts, in order, the moment that the bucket allows."""
    full_at, waits = 0.0, []
    for at, tokens in trace:
        full_at = max(full_at, at) + tokens * period / burst
        waits.append(max(full_at - period - at, 0))
    return statistics.fmean(waits)


def replay_trace(pool: Processes, trace: Trace) -> list[Call]:
    """Enqueue each request at its time. Return the calls, with `start` relative to that time."""
    jobs, times = harness.allocate_numbers(len(trace)), [at for at, _ in trace]
    controls = harness.allocate_numbers(len(trace))
    unlimited = call_provider.using(concurrency_group="unlimited")
    start, sent_count = time.monotonic(), 0
    while sent_count < len(trace):
        time.sleep(max(start + times[sent_count] - time.monotonic(), 0))
        due = range(sent_count, sent_count := bisect_right(times, time.monotonic() - start))
        call_provider.enqueue_many((jobs[i], trace[i][1]) for i in due)
        unlimited.enqueue_many((controls[i],) for i in due if i % CONTROL_INTERVAL == 0)
    pool.wait_until(lambda: job_log.have_all_started(jobs))
    calls = [call for call in provider.fetch_calls() if call.number >= jobs.start]
    for call in calls:
        call.start -= start + times[(call.number - jobs.start) % len(trace)]
    return calls


def measure_token_bucket(speedup: int) -> Figures:
    if not (path := os.environ.get("BENCH_TRACE")):
        return {}
    trace = load_trace(path)
    mean_rate = sum(tokens for _, tokens in trace) / (trace[-1][0] - trace[0][0])
    burst = round(RATE_MULTIPLE * mean_rate * BURST_SECONDS)
    trace, period = select_busiest(trace, speedup), BURST_SECONDS / speedup
    with (
        provider.start_provider(),
        start_processes(headrace.build_supervisor_command(__name__)) as pool,
    ):
        provider.set_limits(KeyLimits("unlimited"))
        provider.set_limits(KeyLimits("metered", tokens_per_second=burst / period, burst=burst))
        app.set_limit("group:metered", cost_rate={"tokens": TokenBucket(f"{burst}/{period}s")})
        replay_trace(pool, trace[:10])  # Waits for a worker to start.
        pool.wait_seconds(period)
        calls = replay_trace(pool, trace)
    waits = [call.start for call in calls if call.key == "metered" and call.is_accepted]
    harness.assert_equal("requests that were served", len(waits), len(trace))
    ideal = compute_ideal_wait(trace, burst, period)
    pickup = statistics.fmean(call.start for call in calls if call.key == "unlimited")
    return {
        "refused calls": sum(not call.is_accepted for call in calls),
        "mean wait ms": 1000 * statistics.fmean(waits),
        "ideal wait ms": 1000 * ideal,
        "pickup ms": 1000 * pickup,
        "allowed wait ms": 1000 * (1.1 * ideal + pickup),
    }


def enqueue_calls(
    group: str | AnyOf, concurrency: int, seconds: float, call_seconds: float
) -> range:
    """Enqueue more calls than `concurrency` can serve in `seconds`."""
    jobs = harness.allocate_numbers(round(1.5 * concurrency * seconds / call_seconds))
    rng = random.Random(0)
    calls = ((number, 0, call_seconds * rng.uniform(0.5, 1.5)) for number in jobs)
    headrace.enqueue_all(call_provider.using(concurrency_group=group), calls)
    return jobs


def build_fleet_commands() -> list[list[str]]:
    return [headrace.build_supervisor_command(__name__)] * 3


def compute_usage(calls: list[Call], key: str, window: tuple[float, float]) -> float:
    spans = [(call.start, call.end) for call in calls if call.key == key and call.is_accepted]
    return job_log.compute_mean_concurrency(spans, window)


def compute_refused_percent(calls: list[Call], start: float, end: float) -> float:
    return 100 * statistics.fmean(not c.is_accepted for c in calls if start <= c.start < end)


def measure_adaptive_group() -> Figures:
    seconds = harness.scale_size(round(PHASE_SECONDS))
    jobs = enqueue_calls("hidden", sum(HIDDEN_LIMITS), seconds, CALL_SECONDS)
    phases = []
    with provider.start_provider():
        provider.set_limits(KeyLimits("hidden", HIDDEN_LIMITS[0]))
        with start_processes(*build_fleet_commands()) as pool:
            first_at = pool.wait_until(lambda: job_log.has_any_started(jobs))
            for limit in HIDDEN_LIMITS:
                start = time.monotonic()
                provider.set_limits(KeyLimits("hidden", limit))
                pool.wait_seconds(seconds)
                phases.append((limit, (start + SETTLING_FRACTION * seconds, start + seconds)))
        calls = provider.fetch_calls()
    used = [100 * compute_usage(calls, "hidden", window) / limit for limit, window in phases]
    return {
        "lowest settled use %": min(used),
        "highest settled refusals %": max(compute_refused_percent(calls, *w) for _, w in phases),
        "all refusals %": compute_refused_percent(calls, first_at, time.monotonic()),
        **{f"use in phase {index + 1} %": percent for index, percent in enumerate(used)},
    }


def measure_throttled_key() -> Figures:
    seconds = harness.scale_size(10)
    jobs = enqueue_calls(AnyOf(*KEYS), len(KEYS) * KEY_LIMIT, seconds + 2, 2 * CALL_SECONDS)
    with provider.start_provider():
        for key in KEYS:  # Every job tries the throttled key first.
            provider.set_limits(KeyLimits(key, 0 if key == KEYS[0] else KEY_LIMIT))
        with start_processes(*build_fleet_commands()) as pool:
            start = pool.wait_until(lambda: job_log.has_any_started(jobs)) + 2
            pool.wait_seconds(seconds + 2)
        calls = provider.fetch_calls()
    refused_keys = {call.key for call in calls if not call.is_accepted}
    harness.assert_equal("keys that refused calls", refused_keys, {KEYS[0]})
    used = [compute_usage(calls, key, (start, start + seconds)) for key in KEYS[1:]]
    return {"lowest use %": 100 * min(used) / KEY_LIMIT}


WORKLOADS = [
    Workload(name, db, measure)
    for name, measure in (
        *[(name, partial(measure_token_bucket, speedup)) for name, speedup in SPEEDUPS.items()],
        ("adaptive", measure_adaptive_group),
        ("throttled-key", measure_throttled_key),
    )
    for db in OUR_DATABASES
]

TARGETS = [
    target
    for db, name in ((db, DATABASE_NAMES[db]) for db in OUR_DATABASES)
    for target in (
        *[
            Target(
                f"A production trace at {speedup}x under a token bucket on {name}: {text}",
                (f"providers/{workload}/{db}", label),
                "at most",
                limit,
                baselines=tuple((f"providers/{workload}/{db}", other) for other in baselines),
            )
            for workload, speedup in SPEEDUPS.items()
            for text, label, limit, baselines in (
                ("calls refused", "refused calls", 0, ()),
                ("wait, against the ideal + 10% + pickup", "mean wait ms", 1, ("allowed wait ms",)),
            )
        ],
        Target(
            f"An adaptive group on {name}: use of a hidden limit of 40, 10 and 40",
            (f"providers/adaptive/{db}", "lowest settled use %"),
            "at least",
            85,
        ),
        Target(
            f"An adaptive group on {name}: calls refused once settled",
            (f"providers/adaptive/{db}", "highest settled refusals %"),
            "at most",
            3,
        ),
        Target(
            f"Use of two keys while a third is throttled, on {name}",
            (f"providers/throttled-key/{db}", "lowest use %"),
            "at least",
            95,
        ),
    )
]
