"""A pydantic-ai agent in a workflow, against the fake provider through the real SDKs."""

import asyncio
import subprocess
import sys
from dataclasses import dataclass
from datetime import date

import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    ImageUrl,
    ModelHTTPError,
    ModelRetry,
    RunContext,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from headrace import App, BudgetExceeded, RunFailed
from headrace.llm import create_async_client
from headrace.llm.fake_provider import Reply
from headrace.pydantic_ai import HeadraceDurability
from support.marks import on_sqlite
from support.waiting import wait_until

APIS = ["completions", "responses", "messages"]


def create_model(provider, api="completions", name="gpt-4o", **options):
    # Each drain of the sandbox has its own event loop, so no connection may be reused.
    options |= {"api_key": "test", "max_retries": 0, "default_headers": {"connection": "close"}}
    if api == "messages":
        client = AsyncAnthropic(base_url=provider.anthropic_url, **options)
        return AnthropicModel(
            "claude-haiku-4-5", provider=AnthropicProvider(anthropic_client=client)
        )
    client = AsyncOpenAI(base_url=provider.openai_url, **options)
    model_type = OpenAIChatModel if api == "completions" else OpenAIResponsesModel
    return model_type(name, provider=OpenAIProvider(openai_client=client))


def create_agent(app, model, **options):
    return Agent(model, name="support", capabilities=[HeadraceDurability(app, **options)])


def dispatch_agent(app, agent, cap=1_000_000, prompt="Hello", **options):
    @app.workflow(max_cost_units={"microdollars": cap})
    async def run_agent(wf) -> str:
        return str((await agent.run(prompt, **options)).output)

    return run_agent.dispatch()


def call_tools_once(*calls):
    return lambda prompt: Reply("All done") if prompt.tool_result_count else Reply("", calls)


def get_spend(run):
    return run.status().budget["usage"]["cost_units"].get("microdollars", 0)


def list_steps(run):
    return [call.name for call in run.history() if call.kind == "step"]


def read_values(run, key):
    return [event.value[key] for event in run.read_events() if key in (event.value or {})]


@on_sqlite
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", APIS)
def test_requests_and_tools_are_steps_and_cost_what_is_billed(app, box, provider, api, stream):
    provider.respond = call_tools_once(("get_weekday", {"day": "2027-01-08"}))
    agent = create_agent(app, create_model(provider, api), stream=stream)

    @agent.tool_plain
    def get_weekday(day: date) -> str:  # It runs on a thread, which a body could not use.
        return f"{day:%A}"

    run = dispatch_agent(app, agent)
    box.drain()
    assert run.result() == "All done"
    assert "Friday" in str(provider.calls[1].prompt.body)
    assert list_steps(run) == [
        "support__model.request",
        "support__function_toolset__<agent>.call_tool:get_weekday",
        "support__model.request",
    ]
    assert read_values(run, "delta") == (["All", " done"] if stream else [])
    assert 0 <= get_spend(run) - provider.compute_bill()["microdollars"] <= 1  # Steps round up.


@on_sqlite
@pytest.mark.parametrize("api", APIS)
def test_runaway_agent_stops_at_the_cap_and_resumes_under_a_higher_one(app, box, provider, api):
    provider.respond = lambda prompt: Reply("word " * 400, [("search", {})])
    agent = create_agent(app, create_model(provider, api))
    agent.tool_plain(name="search")(lambda: "Nothing yet")
    run = dispatch_agent(app, agent, cap=30_000)
    box.drain()
    with pytest.raises(BudgetExceeded):
        run.result()
    assert 10_000 < provider.compute_bill()["microdollars"] <= get_spend(run) <= 30_000

    provider.respond, call_count = lambda prompt: Reply("All done"), len(provider.calls)
    run.retry(max_cost_units={"microdollars": 1_000_000})
    box.drain()
    assert run.result() == "All done"
    assert len(provider.calls) == call_count + 1


@on_sqlite
def test_reply_that_the_cap_truncates_is_not_returned(app, box, provider):
    provider.respond = lambda prompt: Reply("word " * 3_000)
    run = dispatch_agent(app, create_agent(app, create_model(provider)), cap=10_000)
    box.drain()
    with pytest.raises(BudgetExceeded, match="cut off"):
        run.result()
    assert 0 < provider.compute_bill()["microdollars"] <= 10_000


@on_sqlite
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("unlisted", {}, "has no known price"),
        ("gpt-4o", {"model_settings": {"extra_body": {"n": 9}}}, "n in extra_body"),
        ("gpt-4o", {"prompt": [ImageUrl("https://example.invalid/a.png")]}, "max_cost_units"),
    ],
)
def test_request_that_could_pass_the_cap_is_not_sent(app, box, provider, name, options, expected):
    agent = create_agent(app, create_model(provider, name=name))
    run = dispatch_agent(app, agent, cap=100_000, **options)
    box.drain()
    with pytest.raises((RunFailed, BudgetExceeded), match=expected):
        run.result()
    assert provider.calls == []


@on_sqlite
def test_model_with_a_metered_client_is_refused(app, box, provider):
    agent = create_agent(app, create_model(provider, http_client=create_async_client()))
    run = dispatch_agent(app, agent)
    box.drain()
    with pytest.raises(RunFailed, match="charged twice"):
        run.result()


@on_sqlite
def test_429_holds_the_group_back_and_the_request_is_sent_again(app, box, provider):
    replies = [Reply("All done"), Reply(status=429, headers={"retry-after": "30"})]
    provider.respond = lambda prompt: replies.pop()
    app.group("openai", concurrency_limit=1)
    agent = create_agent(app, create_model(provider), concurrency_group="openai")
    started_at, run = box.now, dispatch_agent(app, agent)
    box.drain()
    assert run.result() == "All done"
    assert (box.now - started_at).total_seconds() >= 30
    assert get_spend(run) == provider.compute_bill()["microdollars"]


@on_sqlite
def test_client_error_reaches_the_body_as_itself_without_a_retry(app, box, provider):
    provider.respond = lambda prompt: Reply(status=400, error={"message": "Malformed"})
    agent = create_agent(app, create_model(provider))

    @app.workflow(max_cost_units={"microdollars": 100_000})
    async def describe_error(wf) -> list:
        try:
            await agent.run("Hello")
        except ModelHTTPError as error:
            return [error.status_code, error.model_name, error.body["message"]]

    run = describe_error.dispatch()
    box.drain()
    assert run.result() == [400, "gpt-4o", "Malformed"]
    assert (len(provider.calls), get_spend(run)) == (1, 0)


@on_sqlite
def test_server_error_is_retried(app, box, provider):
    replies = [Reply("All done"), Reply(status=500)]
    provider.respond = lambda prompt: replies.pop()
    run = dispatch_agent(app, create_agent(app, create_model(provider)))
    box.drain()
    box.advance("1m")
    box.drain()
    assert run.result() == "All done"


@on_sqlite
def test_each_member_of_a_fallback_model_has_its_own_price(app, box, provider):
    provider.respond = lambda prompt: (
        Reply(status=503) if prompt.body["model"] == "gpt-4o" else Reply("word " * 100)
    )
    model = FallbackModel(create_model(provider), create_model(provider, name="gpt-4o-mini"))
    run = dispatch_agent(app, create_agent(app, model))
    box.drain()
    assert len(run.result().split()) == 100
    assert get_spend(run) == provider.compute_bill()["microdollars"]


@dataclass
class Customer:
    name: str
    joined_on: date


@on_sqlite
def test_tool_receives_deps_and_options_and_can_ask_for_a_retry(app, box, provider):
    provider.respond = call_tools_once(("greet", {}))
    app.queue("slow")
    durability = HeadraceDurability(app)
    agent = Agent(create_model(provider), name="a", deps_type=Customer, capabilities=[durability])

    @agent.tool(metadata={"headrace": {"queue": "slow"}})
    def greet(ctx: RunContext[Customer]) -> str:
        raise ModelRetry(f"{ctx.deps.name} joined in {ctx.deps.joined_on.year}")

    run = dispatch_agent(app, agent, deps=Customer("Acme", date(2020, 1, 1)))
    box.drain()
    assert run.result() == "All done"
    assert "Acme joined in 2020" in str(provider.calls[1].prompt.body)
    assert app.job(run.history()[1].job_ids[0]).status().queue == "slow"


@on_sqlite
def test_event_stream_handler_and_run_stream_work_in_a_body(app, box, provider):
    provider.respond, event_types = call_tools_once(("search", {})), set()

    async def record_events(ctx, events):
        event_types.update([type(event).__name__ async for event in events])

    agent = create_agent(app, create_model(provider), event_stream_handler=record_events)
    agent.tool_plain(name="search")(lambda: "Found")

    @app.workflow
    async def stream_answer(wf) -> str:
        async with agent.run_stream("Hello") as response:
            return await response.get_output()

    run = stream_answer.dispatch()
    box.drain()
    assert run.result() == "".join(read_values(run, "delta")) == "All done"
    assert {"PartDeltaEvent", "FunctionToolResultEvent"} <= event_types


@on_sqlite
def test_agent_is_metered_in_a_task_and_unchanged_outside_a_job(app, box, provider):
    agent = create_agent(app, create_model(provider))

    @app.task
    async def answer() -> str:
        return (await agent.run("Hello")).output

    @app.workflow(max_cost_units={"microdollars": 100_000})
    async def call_task(wf) -> str:
        return await wf.step(answer)

    run = call_task.dispatch()
    box.drain()
    assert list_steps(run) == ["answer"]
    assert get_spend(run) == provider.compute_bill()["microdollars"] > 0
    assert asyncio.run(agent.run("Hello")).output == run.result()


@on_sqlite
def test_agent_of_another_app_is_refused(app, box, provider, url):
    run = dispatch_agent(app, create_agent(App(url, name="other"), create_model(provider)))
    box.drain()
    with pytest.raises(RunFailed, match="not a workflow of the app"):
        run.result()


def declare_refund_tool(agent, provider):
    provider.respond = call_tools_once(("refund", {"order": 1}), ("refund", {"order": 2}))
    refunded = []

    @agent.tool_plain(requires_approval=True)
    def refund(order: int) -> None:
        refunded.append(order)

    return refunded


def read_approvals(run, count):
    approvals = (event.value["approval"] for event in run.read_events())
    return [next(approvals) for _ in range(count)]


@on_sqlite
@pytest.mark.parametrize("is_denied", [True, False])
def test_tool_runs_only_after_its_approval_signal(app, box, provider, is_denied):
    agent = create_agent(app, create_model(provider), approval_timeout="1d")
    refunded = declare_refund_tool(agent, provider)
    run = dispatch_agent(app, agent)
    box.drain()
    first, second = read_approvals(run, 2)
    assert (second["tool"], second["args"], refunded) == ("refund", {"order": 2}, [])
    run.signal(second["signal"], True)
    if is_denied:
        run.signal(first["signal"], False)
    else:
        box.advance("1d")
    box.drain()
    assert (run.result(), refunded) == ("All done", [2])
    assert ("denied" if is_denied else "timeout") in str(provider.calls[1].prompt.body)


@on_sqlite
def test_agent_that_outputs_deferred_requests_does_not_wait(app, box, provider):
    agent = Agent(
        create_model(provider),
        name="support",
        output_type=[str, DeferredToolRequests],
        capabilities=[HeadraceDurability(app)],
    )
    declare_refund_tool(agent, provider)
    run = dispatch_agent(app, agent)
    box.drain()
    assert run.result().startswith("DeferredToolRequests")


@on_sqlite
def test_resume_token_names_the_run_and_its_signal(app, box, provider):
    asked = []

    async def record_token(ctx, requests, token):
        asked.append((token, [call.tool_call_id for call in requests.approvals]))

    capabilities = [HandleDeferredToolCalls(record_token), HeadraceDurability(app)]
    agent = Agent(create_model(provider), name="support", capabilities=capabilities)
    refunded = declare_refund_tool(agent, provider)
    run = dispatch_agent(app, agent)
    box.drain()
    [(token, call_ids)] = asked
    run_id, signal = token.split(":", 1)
    app.run(run_id).signal(signal, {"approvals": dict(zip(call_ids, [True, False], strict=True))})
    box.drain()
    assert (run.result(), refunded) == ("All done", [1])


AGENT_PROJECT = """
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from headrace.pydantic_ai import HeadraceDurability

    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url={url!r}, api_key="test"))
    agent = Agent(model, name="support", capabilities=[HeadraceDurability(app)])

    @agent.tool_plain
    def search(page: int) -> str:
        if page == 2:
            latch(f"reached-{{os.getpid()}}").open()
            latch("resume").wait()
        return "Nothing yet"

    @app.workflow(max_cost_units={{"microdollars": {cap}}})
    async def research(wf, agent_count: int) -> list[str]:
        results = await asyncio.gather(*[agent.run("Hello") for _ in range(agent_count)])
        return [result.output for result in results]
"""


def test_agent_that_is_killed_repeats_no_finished_request(project, provider):
    provider.respond = lambda prompt: (
        Reply("All done")
        if prompt.tool_result_count == 4
        else Reply("", [("search", {"page": prompt.tool_result_count})])
    )
    tasks = project(AGENT_PROJECT.format(url=provider.openai_url, cap=1_000_000))
    supervisors = [tasks.start_supervisor("--workers=1", "--lease=3s") for _ in range(2)]
    run = tasks.research.dispatch(1)

    def find_blocked_supervisor():
        for supervisor in supervisors:
            if any(
                tasks.latch(f"reached-{w.pid}").is_open() for w in supervisor.list_descendants()
            ):
                return supervisor

    wait_until(find_blocked_supervisor)
    find_blocked_supervisor().destroy()
    tasks.latch("resume").open()
    assert run.result(timeout=60) == ["All done"]
    assert [call.prompt.tool_result_count for call in provider.calls] == [0, 1, 2, 3, 4]


def test_parallel_agents_on_two_supervisors_stay_under_the_cap(project, provider):
    provider.respond = lambda prompt: Reply("word " * 400, [("search", {"page": 0})])
    tasks = project(AGENT_PROJECT.format(url=provider.openai_url, cap=150_000))
    for _ in range(2):
        tasks.start_supervisor("--workers", "1")
    run = tasks.research.dispatch(4)
    with pytest.raises(BudgetExceeded):
        run.result(timeout=60)
    assert 75_000 < provider.compute_bill()["microdollars"] <= 150_000


def test_importing_headrace_does_not_load_pydantic_ai():
    code = "import sys, headrace; print([name for name in sys.modules if 'pydantic' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
