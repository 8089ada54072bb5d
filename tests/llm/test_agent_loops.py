"""Unchanged agent loops under real supervisors, measured by the fake provider's own bill."""

import os
import signal

import pytest

from headrace import BudgetExceeded, QuotaExceeded
from headrace.llm.fake_provider import FakeProvider, Reply
from support import wait_until

COMMON = """
    from headrace.llm import create_async_client, create_client

    app.group("provider", concurrency_limit=4)
    app.group("tenant:*")
    MESSAGES = [{"role": "user", "content": "secret prompt"}]

    def connect(sdk_type, tenant, create=create_async_client):
        url = PROVIDER_URL + ("/v1" if "OpenAI" in sdk_type.__name__ else "")
        http_client = create(concurrency_group="provider")
        return sdk_type(base_url=url, api_key=f"secret-{tenant}", http_client=http_client)

    def look_up() -> str:
        return "nothing"

    as_agent = app.task(concurrency_group="tenant:{tenant}")

    @app.workflow
    async def run_child(wf, tenant: str) -> None:
        await wf.step(run_agent, tenant)

    @app.workflow
    async def run_team(wf, tenant: str) -> None:
        calls = [wf.step(run_agent, tenant), wf.step(run_agent, tenant), wf.call(run_child, tenant)]
        for result in await asyncio.gather(*calls, return_exceptions=True):
            raise result
"""
# Each loop runs until it raises.
LOOPS = {
    "openai": """
    import openai

    @as_agent
    async def run_agent(tenant: str) -> None:
        client = connect(openai.AsyncOpenAI, tenant)
        async def loop():
            while True:
                async for _ in await client.chat.completions.create(
                    model="gpt-4o", messages=MESSAGES, max_tokens=200, stream=True
                ):
                    pass
        for result in await asyncio.gather(loop(), loop(), return_exceptions=True):
            raise result
    """,
    "anthropic": """
    import anthropic

    @as_agent
    def run_agent(tenant: str) -> None:
        client = connect(anthropic.Anthropic, tenant, create_client)
        while True:
            with client.messages.stream(
                model="claude-haiku-4-5", messages=MESSAGES, max_tokens=64_000
            ) as stream:
                stream.get_final_message()
    """,
    "pydantic-ai": """
    import openai
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    @as_agent
    async def run_agent(tenant: str) -> None:
        provider = OpenAIProvider(openai_client=connect(openai.AsyncOpenAI, tenant))
        agent = Agent(OpenAIChatModel("gpt-4o", provider=provider), tools=[look_up])
        await agent.run("secret prompt", usage_limits=UsageLimits(request_limit=None))
    """,
    "openai-agents": """
    import agents, openai
    agents.set_tracing_disabled(True)

    @as_agent
    async def run_agent(tenant: str) -> None:
        model = agents.OpenAIResponsesModel("gpt-4o", connect(openai.AsyncOpenAI, tenant))
        agent = agents.Agent("looper", model=model, tools=[agents.function_tool(look_up)])
        result = agents.Runner.run_streamed(agent, "secret prompt", max_turns=999)
        async for _ in result.stream_events():
            pass
    """,
}
CAP = 20_000


@pytest.fixture
def provider():
    with FakeProvider(
        lambda p: Reply("word " * 100, [(name, {}) for name in p.tool_names])
    ) as fake:
        yield fake


@pytest.fixture
def create_project(project, provider):
    url = f"    PROVIDER_URL = {provider.anthropic_url!r}\n"
    return lambda source: project(url + COMMON + source)


def get_run_cost(run):
    return run.status().budget["usage"]["cost_units"]["microdollars"]


@pytest.mark.parametrize(
    ("url", "sdk"),
    list(zip(["sqlite", "postgres"] * 2, LOOPS, strict=True)),
    indirect=["url"],
)
def test_loops_on_three_supervisors_never_pass_a_cap_or_a_quota(create_project, provider, sdk):
    p = create_project(LOOPS[sdk])
    p.app.set_limit("group:tenant:metered", quota={"microdollars": f"{CAP}/month"})
    capped = p.run_team.using(max_cost_units={"microdollars": CAP}).dispatch("capped")
    metered = p.run_team.dispatch("metered")
    supervisors = [p.start_supervisor("--workers=1", "--concurrency=2") for _ in range(3)]
    with pytest.raises(BudgetExceeded):
        capped.result(timeout=90)
    with pytest.raises(QuotaExceeded):
        metered.result(timeout=90)
    quota = p.app.get_quota("group:tenant:metered")["microdollars"]
    for tenant, counted in (("capped", get_run_cost(capped)), ("metered", quota.used)):
        billed = provider.compute_bill(f"secret-{tenant}")["microdollars"]
        assert CAP / 2 < billed <= counted <= CAP
        assert counted - billed < 3  # Each of three jobs rounds its total up.
    stored = repr([(job, p.app.job(job.id).status()) for job in p.app.jobs()])
    assert "secret-" not in stored + "".join(supervisor.output for supervisor in supervisors)


ONE_CALL = """
    import openai

    @app.task(concurrency_group="tenant:a", max_attempts=1)
    async def call_model() -> None:
        log.record_event("calling")
        client = connect(openai.AsyncOpenAI, "a").with_options(max_retries=0)
        await client.chat.completions.create(model="gpt-4o", messages=MESSAGES, max_tokens=200)
"""


def test_kill_during_a_call_costs_at_least_the_bill(create_project, provider):
    p = create_project(ONE_CALL)

    def kill_worker(prompt):
        os.kill(p.log.get_entries("calling")[0].pid, signal.SIGKILL)
        return Reply("word " * 200)

    provider.respond = kill_worker
    p.app.set_limit("group:tenant:a", quota={"microdollars": f"{CAP}/month"})
    job = p.call_model.enqueue()
    p.start_supervisor("--workers=1")
    wait_until(lambda: provider.calls and job.status().state == "failed")
    quota = p.app.get_quota("group:tenant:a")["microdollars"]
    assert quota.used >= provider.compute_bill()["microdollars"] > 2000
    assert quota.reserved == 0


def test_429_holds_the_group_back_and_the_request_goes_again(create_project, provider):
    replies = iter([Reply(status=429, headers={"retry-after": "1"}), Reply("a"), Reply("b")])
    provider.respond = lambda prompt: next(replies)
    p = create_project(ONE_CALL)
    p.app.set_limit("group:provider", concurrency_limit=1)
    jobs = [p.call_model.enqueue(), p.call_model.enqueue()]
    p.start_supervisor("--workers=1")
    for job in jobs:
        job.result(timeout=40)
    refused, *accepted = provider.calls
    assert [call.started_at - refused.started_at > 0.99 for call in accepted] == [True, True]
