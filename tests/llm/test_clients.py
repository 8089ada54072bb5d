"""Each rule of `headrace.llm`, through the official SDKs, against the fake provider's bill."""

import gzip
import json
import pickle
import socket
import subprocess
import sys
from itertools import product

import anthropic
import httpx2
import openai
import pytest

from headrace import AnyOf, BudgetExceeded, InvalidState, InvalidValue, QuotaExceeded
from headrace.llm import OutputTruncated, UnboundedCall, create_client
from headrace.llm.fake_provider import BilledCall, FakeProvider, Prompt, Reply
from support.model_calls import MODELS, ModelCaller

APIS = ["chat", "responses", "messages"]
every_mode = pytest.mark.parametrize(
    ("api", "is_async", "stream"), list(product(APIS, [False, True], [False, True]))
)
DOLLAR = {"microdollars": 1_000_000}
LONG_REPLY = Reply("word " * 5000)


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


@pytest.fixture
def app(app):
    app.group("provider")
    app.group("tenant")
    return app


@pytest.fixture
def run_call(app, box):
    """Call the model in a step. Return what that raised, and the cost that the run counted."""

    def run_call(caller, budget=DOLLAR, function=None, **parameters):
        errors = []

        async def call_model():
            try:
                await (function or caller.call_model)(**parameters)
            except Exception as error:
                errors.append(error)

        step = app.task(concurrency_group="tenant")(caller.build_task_function(call_model))

        @app.workflow(max_cost_units=budget or None)
        async def run_step(wf):
            await wf.step(step)

        run = run_step.dispatch()
        box.drain()
        assert run.status().state == "succeeded"
        cost = app.usage(by="group")["tenant"].cost
        return next(iter(errors), None), {m: n for m, n in cost.items() if n and m != "units"}

    return run_call


def queue_replies(provider, *replies):
    remaining = iter(replies)
    provider.respond = lambda prompt: next(remaining)


@every_mode
def test_usage_equals_the_bill_with_cached_tokens(provider, run_call, api, is_async, stream):
    queue_replies(provider, Reply("one two three", [("search", {"q": "x"})], cached_tokens=200))
    caller = ModelCaller(provider, api, is_async, stream, concurrency_group="provider")
    assert run_call(caller, text="secret prompt " * 100) == (None, provider.compute_bill())
    assert provider.calls[0].cached_tokens == 200
    assert provider.calls[0].prompt.max_output_tokens == 100


def test_embeddings_are_charged_for_input(provider, run_call):
    caller = ModelCaller(provider)
    arguments = {"model": "text-embedding-3-small", "input": ["text " * 900, "more"]}
    error, cost = run_call(caller, function=caller.sdk.embeddings.create, **arguments)
    assert (error, cost | {"output_tokens": 0}) == (None, provider.compute_bill())


@pytest.mark.parametrize("is_requested", [False, True])
def test_usage_chunk_is_visible_only_if_requested(provider, run_call, is_requested):
    caller = ModelCaller(provider, stream=True)
    options = {"stream_options": {"include_usage": is_requested}}
    assert run_call(caller, n=2, **options) == (None, provider.compute_bill())
    assert [not chunk.choices for chunk in caller.events].count(True) == is_requested


def test_caller_that_stops_at_the_finish_reason_pays_the_bill(provider, run_call):
    provider.event_interval = 0.005
    caller = ModelCaller(provider)

    async def read_until_finished():
        arguments = {"model": "gpt-4o", "messages": [], "stream": True}
        async with await caller.sdk.chat.completions.create(**arguments) as stream:
            async for chunk in stream:
                if chunk.choices[0].finish_reason:
                    break

    assert run_call(caller, function=read_until_finished) == (None, provider.compute_bill())


@every_mode
def test_response_that_is_cut_off_costs_its_reservation(provider, run_call, api, is_async, stream):
    queue_replies(provider, Reply("word " * 20, disconnects=True))
    caller = ModelCaller(provider, api, is_async, stream)
    caller.sdk.max_retries = 0
    error, cost = run_call(caller)
    assert error is not None
    assert cost["output_tokens"] == 100
    assert all(cost[meter] > billed for meter, billed in provider.compute_bill().items())


@pytest.mark.parametrize("api", APIS)
def test_http_error_costs_nothing(provider, run_call, api):
    queue_replies(provider, Reply(status=400))
    error, cost = run_call(ModelCaller(provider, api))
    assert (type(error).__name__, cost) == ("BadRequestError", {})


def test_refused_connection_costs_nothing(provider, run_call):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        provider.openai_url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        caller = ModelCaller(provider)
        caller.sdk.max_retries = 0
        error, cost = run_call(caller)
    assert (type(error), cost) == (openai.APIConnectionError, {})


@every_mode
def test_reply_that_the_budget_truncates_raises(provider, run_call, api, is_async, stream):
    queue_replies(provider, LONG_REPLY)
    caller = ModelCaller(provider, api, is_async, stream)
    error, cost = run_call(caller, {"microdollars": 2000}, max_tokens=64_000)
    assert isinstance(error, BudgetExceeded), error
    assert "cut off at" in str(error)
    assert type(pickle.loads(pickle.dumps(error))) is BudgetExceeded
    assert cost == provider.compute_bill()
    assert 1800 < cost["microdollars"] <= 2000


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize(
    ("prompt_words", "reply_words", "keeps_history"),
    [(5, 100, False), (2000, 5, False), (100, 5, True)],
)
def test_runaway_loop_uses_nine_tenths_of_a_cap_for_50_calls(
    provider, run_call, api, prompt_words, reply_words, keeps_history
):
    provider.respond = lambda prompt: Reply("word " * reply_words)
    caller, message = ModelCaller(provider, api), {"role": "user", "content": "a " * prompt_words}
    prompts = [[message] * (index + 1 if keeps_history else 1) for index in range(60)]
    lines = [
        BilledCall(prompt, 200, 0, prompt.input_tokens, 0, reply_words)
        for prompt in [Prompt(api, "", {"model": MODELS[api], "messages": m}) for m in prompts]
    ]
    cap = int(sum(line.microdollars for line in lines[:50]))

    async def run_loop():
        for messages in prompts:
            await caller.call_model(messages=messages, max_tokens=1000)

    error, _ = run_call(caller, {"microdollars": cap}, run_loop)
    assert isinstance(error, BudgetExceeded)
    assert 0.9 * cap <= provider.compute_bill()["microdollars"] <= cap


def test_lowered_maximum_covers_every_choice(provider, run_call):
    queue_replies(provider, LONG_REPLY)
    run_call(ModelCaller(provider), {"microdollars": 2000}, max_tokens=1000, n=4)
    assert 1700 < provider.compute_bill()["microdollars"] <= 2000


def test_lowered_maximum_lowers_the_thinking_budget(provider, run_call):
    thinking = {"type": "enabled", "budget_tokens": 10_000}
    caller = ModelCaller(provider, "messages")
    error, _ = run_call(caller, {"output_tokens": 3000}, max_tokens=64_000, thinking=thinking)
    body = provider.calls[0].prompt.body
    assert (error, body["max_tokens"], body["thinking"]["budget_tokens"]) == (None, 3000, 2999)


@pytest.mark.parametrize(
    ("limit", "expected_type"),
    [
        ({"quota": {"output_tokens": "50/month"}}, QuotaExceeded),
        ({"cost_rate": {"output_tokens": "50/min"}}, OutputTruncated),
    ],
)
def test_quota_or_rate_lowers_the_maximum(app, provider, run_call, limit, expected_type):
    app.set_limit("group:tenant", **limit)
    queue_replies(provider, LONG_REPLY)
    error, cost = run_call(ModelCaller(provider, "messages"), None)
    assert isinstance(error, expected_type)
    assert cost["output_tokens"] == 50


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_job_that_a_quota_truncates_waits_for_credit_if_configured(app, box, provider, api):
    app.set_limit("group:tenant", quota={"microdollars": "2000/month"}, on_quota_exceeded="wait")
    provider.respond = lambda prompt: Reply("word " * 500)
    caller = ModelCaller(provider, api, is_async=False)
    function = caller.build_task_function(lambda: caller.call_model(max_tokens=1000))
    job = app.task(concurrency_group="tenant", max_attempts=1)(function).enqueue()
    box.drain()
    assert job.status().state not in ("succeeded", "failed")
    assert provider.compute_bill()["microdollars"] <= 2000
    app.add_credit("group:tenant", {"microdollars": 50_000})
    box.drain()
    assert job.status().state == "succeeded"


def test_prompt_of_more_bytes_than_a_token_rate_is_sent(app, provider, run_call):
    app.set_limit("group:provider", cost_rate={"tokens": "30000/min"})
    caller = ModelCaller(provider, concurrency_group="provider")
    assert run_call(caller, text="word " * 10_000) == (None, provider.compute_bill())
    assert provider.calls[0].prompt.max_output_tokens == 100


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_default_maximum_applies_under_a_limit_and_is_named(provider, run_call, api):
    queue_replies(provider, LONG_REPLY)
    error, cost = run_call(ModelCaller(provider, api), max_tokens=None)
    assert isinstance(error, OutputTruncated)
    assert "default_max_output_tokens=4096" in str(error)
    assert cost["output_tokens"] == 4096


def test_request_is_unchanged_without_a_limit(provider, run_call):
    queue_replies(provider, LONG_REPLY)
    assert run_call(ModelCaller(provider), None, max_tokens=None) == (None, provider.compute_bill())
    assert provider.calls[0].output_tokens == 5000


@pytest.mark.parametrize("api", APIS)
def test_reply_that_reaches_the_callers_own_maximum_is_returned(provider, run_call, api):
    queue_replies(provider, LONG_REPLY)
    assert run_call(ModelCaller(provider, api, stream=True)) == (None, provider.compute_bill())


@every_mode
def test_spent_budget_raises_as_itself_and_sends_nothing(provider, run_call, api, is_async, stream):
    error, cost = run_call(ModelCaller(provider, api, is_async, stream), {"microdollars": 10})
    assert isinstance(error, BudgetExceeded)
    assert (provider.calls, cost) == ([], {})


@pytest.mark.parametrize(
    ("parameters", "expected_input_tokens"),
    [
        ({"previous_response_id": "resp_1"}, 128_000),
        ({"text": [{"type": "input_file", "file_url": "https://example.com/a.pdf"}]}, 128_000),
        ({"tools": [{"type": "web_search"}], "max_tool_calls": 1}, 256_000),
    ],
)
def test_hidden_input_reserves_the_context_window(
    provider, run_call, parameters, expected_input_tokens
):
    queue_replies(provider, Reply("word " * 20, disconnects=True))
    _, cost = run_call(ModelCaller(provider, "responses", stream=True), **parameters)
    assert cost["input_tokens"] == expected_input_tokens


@pytest.mark.parametrize(
    ("api", "parameters", "expected"),
    [
        ("chat", {"model": "in-house"}, "in-house.* has no known price"),
        ("chat", {"web_search_options": {}}, "web_search_options"),
        ("responses", {"background": True}, "background"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search.* without max_tool_calls"),
        ("responses", {"tools": [{"type": "code_interpreter"}]}, "code_interpreter"),
        ("messages", {"tools": [{"type": "web_search_20250305"}]}, "without max_uses"),
    ],
)
def test_unbounded_request_is_refused_by_name(provider, run_call, api, parameters, expected):
    error, _ = run_call(ModelCaller(provider, api), **parameters)
    with pytest.raises(UnboundedCall, match=expected):
        raise error
    assert provider.calls == []


def test_unpriced_endpoint_is_refused_by_name(provider, run_call):
    caller = ModelCaller(provider)
    error, _ = run_call(caller, function=caller.sdk.images.generate, prompt="a river")
    assert isinstance(error, UnboundedCall)
    assert "/v1/images/generations" in str(error)


def test_limit_on_cents_alone_is_an_error(provider, run_call):
    error, _ = run_call(ModelCaller(provider), {"cents": 100})
    assert isinstance(error, UnboundedCall)
    assert '"cents"' in str(error)


def test_unknown_model_without_a_limit_on_money_is_charged_tokens(provider, run_call):
    error, cost = run_call(ModelCaller(provider), {"tokens": 1000}, model="in-house")
    assert (error, cost.keys()) == (None, {"input_tokens", "output_tokens", "tokens"})


def test_prices_option_prices_a_model(provider, run_call):
    caller = ModelCaller(provider, prices={"in-house": {"input_mtok": 1, "output_mtok": 2}})
    assert run_call(caller, model="in-house") == (None, provider.compute_bill())


@pytest.mark.parametrize(
    ("api", "body", "expected_microdollars"),
    [
        (
            "messages",
            {
                "usage": {
                    "input_tokens": 10,
                    "output_tokens": 2,
                    "cache_creation_input_tokens": 300,
                    "cache_creation": {"ephemeral_1h_input_tokens": 100},
                    "server_tool_use": {"web_search_requests": 1},
                }
            },
            10 + 2 * 5 + 200 * 1.25 + 100 * 2 + 10_000,
        ),
        (
            "responses",
            {
                "service_tier": "priority",
                "output": [{"type": "web_search_call"}],
                "usage": {"input_tokens": 100, "output_tokens": 10},
            },
            100 * 4.25 + 10 * 17 + 10_000,
        ),
    ],
)
def test_cache_writes_tiers_and_searches_are_priced_in_a_compressed_response(
    provider, run_call, api, body, expected_microdollars
):
    headers = {"content-encoding": "gzip", "content-type": "application/json"}
    response = httpx2.Response(
        200, headers=headers, content=gzip.compress(json.dumps(body).encode())
    )
    caller = ModelCaller(provider, api, transport=httpx2.MockTransport(lambda request: response))
    error, cost = run_call(caller)
    assert (error, cost["microdollars"]) == (None, expected_microdollars)


def test_stream_is_read_whatever_its_chunk_boundaries(provider, run_call):
    events = [
        {"choices": [{"index": 0, "delta": {"content": "é"}, "finish_reason": "stop"}]},
        {"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 1}},
    ]
    lines = [": comment", *[f"data: {json.dumps(e, ensure_ascii=False)}" for e in events]]
    content = "\r\n\r\n".join([*lines, "data: [DONE]", ""]).encode()
    response = httpx2.Response(200, content=(bytes([byte]) for byte in content))
    transport = httpx2.MockTransport(lambda request: response)
    caller = ModelCaller(provider, is_async=False, stream=True, transport=transport)
    error, cost = run_call(caller)
    assert (error, cost["microdollars"]) == (None, 20)
    assert [chunk.choices[0].delta.content for chunk in caller.events] == ["é"]


@pytest.mark.parametrize(
    ("api", "error"),
    [
        ("chat", {"code": "insufficient_quota"}),
        ("chat", {"code": "rate_limit_exceeded", "message": "Request too large for gpt-4o"}),
        ("messages", {"details": {"error_code": "enforced_spend_limit_reached"}}),
    ],
)
def test_429_that_waiting_cannot_fix_is_not_retried(app, provider, run_call, api, error):
    provider.respond = lambda prompt: Reply(status=429, error=error)
    raised, cost = run_call(ModelCaller(provider, api, concurrency_group="provider"))
    assert isinstance(raised, openai.RateLimitError | anthropic.RateLimitError)
    assert (len(provider.calls), cost) == (1, {})
    assert app.limits("group:provider").throttled_until is None


def test_429_without_a_group_waits_and_goes_again(provider, run_call):
    queue_replies(provider, *[Reply(status=429, headers={"retry-after-ms": "60"})] * 4, Reply("ok"))
    assert run_call(ModelCaller(provider, is_async=False)) == (None, provider.compute_bill())
    assert provider.calls[-1].started_at - provider.calls[0].started_at >= 0.24


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize("is_adaptive", [False, True])
def test_only_an_adaptive_group_learns_from_headers(app, run_call, api, is_adaptive):
    app.set_limit("group:provider", adaptive=is_adaptive)
    with FakeProvider(requests_per_minute=500, tokens_per_minute=90_000) as provider:
        run_call(ModelCaller(provider, api, concurrency_group="provider"))
    caps = app.limits("group:provider").caps
    learned = {cap.meter: cap.allowed for cap in caps if cap.setting.startswith("reported")}
    assert learned == ({"jobs": 500, "tokens": 90_000} if is_adaptive else {})


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_rate_retains_the_maximum_output_only_for_openai(app, provider, run_call, api):
    app.set_limit("group:provider", cost_rate={"tokens": "9000/min burst 9000"})
    _, cost = run_call(ModelCaller(provider, api, concurrency_group="provider"), max_tokens=700)
    [cap] = app.limits("group:provider").caps
    assert cap.used == (700 if api == "chat" else cost["tokens"])


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_request_outside_a_job_is_an_error(provider, api):
    with pytest.raises(InvalidState, match="inside a job"):
        ModelCaller(provider, api, is_async=False).call_model().send(None)
    assert provider.calls == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"concurrency_group": AnyOf("a", "b")}, "one key"),
        ({"default_max_output_tokens": 0}, "default_max_output_tokens"),
        ({"prices": {"m": 3}}, "input_mtok"),
        ({"prices": {"m": {"input_mtok": 1}}}, "output_mtok"),
        ({"prices": {"m": {"input_mtok": 1, "ouput_mtok": 1}}}, "output_mtok"),
        ({"prices": {"m": {"input_mtok": -1, "output_mtok": 1}}}, "at least 0"),
    ],
)
def test_invalid_option_is_an_error(options, expected):
    with pytest.raises(InvalidValue, match=expected):
        create_client(**options)


def test_importing_headrace_loads_no_llm_package():
    code = "import headrace, sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"headrace.llm", "httpx2", "genai_prices", "openai", "anthropic"}.isdisjoint(modules)
