"""A chat service with plans, a spend cap for each reply, streamed tokens and a stop button.

    pip install '.[llm,web]' fastapi openai
    python -m headrace.llm.fake_provider uvicorn --app-dir examples/chat chat:api

Open http://127.0.0.1:8000. To use OpenAI, set OPENAI_API_KEY and run uvicorn by itself.

It has no authentication. A real service takes the tenant from its session, and changes a plan from
its payment provider's webhook.
"""

from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse
from openai import AsyncOpenAI
from pydantic import BaseModel

from headrace import App, NotFound, Run, Workflow, current_job
from headrace.llm import create_async_client
from headrace.web import create_event_response

Tenant = Literal["acme", "globex"]

app = App()
app.group("openai", concurrency_limit=20, rate="500/min")
app.group("tenant:*", quota={"microdollars": "5000/month"}, concurrency_limit=1)
app.define_plan("pro", quota={"microdollars": "5000000/month"}, concurrency_limit=10, weight=5)

client = AsyncOpenAI(http_client=create_async_client(concurrency_group="openai"))


@app.task(concurrency_group="tenant:{tenant}")
async def stream_reply(tenant: str, messages: list[dict[str, str]]) -> None:
    async with await client.chat.completions.create(
        model="gpt-4o", messages=messages, max_tokens=200, stream=True
    ) as stream:
        async for chunk in stream:
            if chunk.choices and (text := chunk.choices[0].delta.content):
                current_job().publish_event({"delta": text})


@app.workflow(max_cost_units={"microdollars": 50_000})  # $0.05 for a reply, with its retries.
async def answer_message(wf: Workflow, tenant: str, messages: list[dict[str, str]]) -> None:
    await wf.step(stream_reply, tenant, messages)


@asynccontextmanager
async def run_worker(api: FastAPI):
    async with app.worker():  # In production, run `headrace work chat:app` instead.
        yield


api = FastAPI(lifespan=run_worker)


class Message(BaseModel):
    role: Literal["user", "assistant"]
    content: str


async def get_tenant_run(tenant: Tenant, run_id: str) -> Run:
    try:
        run = app.run(run_id)
        if (await run.astatus()).tags.get("tenant") == tenant:
            return run
    except NotFound:
        pass
    raise HTTPException(404)


TenantRun = Annotated[Run, Depends(get_tenant_run)]


@api.get("/")
async def get_page():
    return FileResponse(Path(__file__).with_name("index.html"))


@api.get("/tenants/{tenant}/quota")
async def get_quota(tenant: Tenant):
    quota = (await app.aget_quota(f"group:tenant:{tenant}"))["microdollars"]
    return {"used": quota.used, "limit": quota.limit}


@api.put("/tenants/{tenant}/plan", status_code=204)
async def set_plan(tenant: Tenant, plan: Annotated[Literal["free", "pro"], Body()]):
    await app.aset_plan(f"group:tenant:{tenant}", None if plan == "free" else plan)


@api.post("/tenants/{tenant}/replies", status_code=202)
async def start_reply(tenant: Tenant, messages: list[Message]):
    workflow = answer_message.using(tags={"tenant": tenant})
    run = await workflow.adispatch(tenant, [message.model_dump() for message in messages])
    return {"id": run.id}


@api.get("/tenants/{tenant}/replies/{run_id}")
async def get_reply_status(run: TenantRun):
    status = await run.astatus()
    return {"state": status.state, "error": status.error}


@api.get("/tenants/{tenant}/replies/{run_id}/events")
async def stream_events(run: TenantRun, request: Request):
    return create_event_response(run, request)


@api.post("/tenants/{tenant}/replies/{run_id}/stop", status_code=204)
async def stop_reply(run: TenantRun):
    await run.acancel()
