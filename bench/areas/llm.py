"""Forty agent loops on the official SDKs that share a provider's request and token limits."""

import time
from functools import partial

import anthropic
import openai

from bench import harness
from bench.model import DATABASE_NAMES, OUR_DATABASES, Figures, Target, Workload
from bench.processes import start_processes
from bench.systems import headrace
from bench.systems.headrace import app
from headrace import TokenBucket
from headrace.llm import create_async_client
from headrace.llm.fake_provider import BilledCall, FakeProvider, Reply

JOB_COUNT = 40
SECONDS = 10
BURST_SECONDS = 2
LATENCY = 0.2
MAX_TOKENS = 200
REPLY = Reply("word " * 50)
MESSAGES = [{"role": "user", "content": "word " * 40}]
# By workload: the SDK, and the requests and tokens that are allowed in a minute.
CASES = {
    "openai-requests": ("openai", 1200, 1_200_000),
    "openai-tokens": ("openai", 6000, 240_000),
    "anthropic-tokens": ("anthropic", 6000, 150_000),
}

app.group("model")
http_client = create_async_client(concurrency_group="model")


@app.task
async def run_agent(sdk: str, url: str) -> None:
    if sdk == "openai":
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", http_client=http_client)
        create = partial(client.chat.completions.create, model="gpt-4o")
    else:
        claude = anthropic.AsyncAnthropic(base_url=url, api_key="key", http_client=http_client)
        create = partial(claude.messages.create, model="claude-haiku-4-5")
    while True:
        await create(messages=MESSAGES, max_tokens=MAX_TOKENS)


def count_rate_tokens(sdk: str, call: BilledCall) -> int:
    if sdk == "openai":
        return max(call.input_tokens, MAX_TOKENS)
    return call.input_tokens + call.output_tokens


def measure_shared_limits(sdk: str, request_limit: int, token_limit: int) -> Figures:
    seconds = harness.scale_size(SECONDS)
    rate, token_rate = (
        TokenBucket(f"{limit}/min", burst=limit * BURST_SECONDS // 60)
        for limit in (request_limit, token_limit)
    )
    app.set_limit("group:model", rate=rate, cost_rate={"tokens": token_rate})
    with FakeProvider(
        lambda prompt: REPLY,
        latency=LATENCY,
        requests_per_minute=request_limit,
        tokens_per_minute=token_limit,
        burst_seconds=BURST_SECONDS,
    ) as provider:
        run_agent.enqueue_many([(sdk, provider.anthropic_url)] * JOB_COUNT)
        command = headrace.build_supervisor_command(__name__, "--workers=1", "--grace=0s")
        with start_processes(command, command, command) as pool:
            pool.wait_until(lambda: provider.calls)
            pool.wait_seconds(2 * BURST_SECONDS)  # The initial burst would inflate the use.
            start = time.monotonic()
            pool.wait_seconds(seconds)
            harness.assert_equal("running jobs", headrace.count_jobs("running"), JOB_COUNT)
    accepted = [
        call
        for call in provider.calls
        if call.status == 200 and start <= call.started_at < start + seconds
    ]
    token_count = sum(count_rate_tokens(sdk, call) for call in accepted)
    used = max(len(accepted) / request_limit, token_count / token_limit) * 60 / seconds
    return {
        "refused calls": sum(call.status == 429 for call in provider.calls),
        "use of the tighter limit %": 100 * used,
    }


WORKLOADS = [
    Workload(name, db, partial(measure_shared_limits, *case))
    for name, case in CASES.items()
    for db in OUR_DATABASES
]

TARGETS = [
    Target(
        f"Forty agent loops, {name}, on {DATABASE_NAMES[db]}: {label}",
        (f"llm/{name}/{db}", label),
        comparison,
        limit,
    )
    for db in OUR_DATABASES
    for name in CASES
    for label, comparison, limit in (
        ("refused calls", "at most", 0),
        ("use of the tighter limit %", "at least", 90),
    )
]
