"""pydantic-ai's own conformance suite, with every cell at `supported`."""

from contextlib import closing

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from headrace import App, Fail
from headrace.pydantic_ai import HeadraceDurability
from headrace.testing import sandbox


class SandboxEngine:
    """Recovers a run by cancelling and retrying it, which replays its journal in a new body."""

    name = "Headrace"

    def __init__(self, app, box):
        self.app, self.box, self.max_step_count = app, box, None

        @app.middleware
        def interrupt_run(job):
            if len(self.list_steps("succeeded")) == self.max_step_count:
                raise Fail("The run has reached max_step_count.")
            yield

    def durability(self):
        return HeadraceDurability(self.app, model_options={"max_attempts": 1})

    async def run(self, agent, prompt):
        @self.app.workflow
        async def run_agent(wf) -> None:
            self.output = (await agent.run(prompt)).output
            await wf.wait_for("finish")  # Keeps the run open, so that it can be cancelled.

        self.agent, self.workflow = agent, run_agent
        self.handle = await run_agent.adispatch()
        return await self.drain_run()

    async def recover(self, run, *, after=None):
        if after is not None:  # A journal cannot be cut, so record a new one up to that step.
            self.handle, self.max_step_count = await self.workflow.adispatch(), after
            assert (await self.drain_run()).units == run.units[:after]
            self.max_step_count = None
        await self.handle.acancel()
        await self.handle.aretry()
        return await self.drain_run()

    async def drain_run(self):
        self.output = None
        await self.box.adrain()
        status = await self.handle.astatus()
        output = self.output or RuntimeError(f"{status.state}: {status.error}")
        return EngineRun(
            self.handle.id, output, self.list_steps("succeeded"), failed=self.list_steps("failed")
        )

    def list_steps(self, state):
        return [
            call.name.removeprefix(f"{self.agent.name}__")
            for call in self.handle.history()
            if (call.kind, call.state) == ("step", state)
        ]


class TestHeadrace(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, sqlite_url):
        with closing(App(sqlite_url)) as app, sandbox(app) as box:
            yield SandboxEngine(app, box)
