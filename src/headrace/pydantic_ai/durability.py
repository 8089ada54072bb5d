"""The capability that connects an agent to an app."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.durable_exec import JSON_CODEC, BaseDurabilityCapability, DurabilityEngineSpec
from pydantic_ai.models import Model

from headrace.app import App
from headrace.domain.errors import InvalidValue
from headrace.domain.units import Duration, parse_duration
from headrace.domain.validation import format_value
from headrace.llm.pricing import Prices
from headrace.llm.reservation import DEFAULT_MAX_OUTPUT_TOKENS
from headrace.llm.settings import parse_settings
from headrace.pydantic_ai.approvals import SignalWaiter, collect_approvals
from headrace.pydantic_ai.metering import wrap_model
from headrace.pydantic_ai.steps import TOOL_OPTIONS_KEY, StepBackend
from headrace.pydantic_ai.transports import JsonTransports
from headrace.tasks.current_job import job_context
from headrace.tasks.options import TaskOptions
from headrace.tasks.runner import BadResult
from headrace.workflows.body import Workflow
from headrace.workflows.execution.cache import current_replay
from headrace.workflows.execution.errors import BrokenBody
from headrace.workflows.execution.runner import RunRunner


class HeadraceDurability(BaseDurabilityCapability[Any]):
    """In a workflow of `app`, makes each of an agent's model requests and tool calls a step.

    In any job, each model request takes a permit on `concurrency_group`, and is charged to the
    job. Outside a job, it does nothing.
    """

    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="Headrace",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
        serialization_failure=lambda error: BadResult(f"A step's result is not JSON: {error}"),
        toolset_lifecycles={
            "function": "enter-outside-durable",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key=TOOL_OPTIONS_KEY,
        nondeterminism_error_types=(BrokenBody,),
        thread_wakeable_loop=False,
    )

    def __init__(
        self,
        app: App,
        concurrency_group: str | None = None,
        *,
        prices: Prices | None = None,
        default_max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS,
        stream: bool = True,
        approval_timeout: Duration | None = None,
        model_options: TaskOptions | None = None,
        tool_options: TaskOptions | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[Any] | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(app, App):
            raise InvalidValue(f"HeadraceDurability takes an App first, not {format_value(app)}.")
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._app, self._streams = app, stream
        self._settings = parse_settings(concurrency_group, prices, default_max_output_tokens)
        self._model_options, self._tool_options = model_options or {}, tool_options or {}
        self._approval_timeout = (
            None
            if approval_timeout is None
            else parse_duration(approval_timeout, "The approval_timeout")
        )

    @property
    def in_durable_context(self) -> bool:
        return current_replay.get() is not None

    def get_durable_operation_backend(self) -> StepBackend:
        return self._backend

    def get_wrapper_model(self, model: Model) -> Model | None:
        job = job_context.get()
        if job is None or self.in_durable_context:
            return None
        return wrap_model(model, job, self._settings, self._streams)

    async def durable_sleep(self, seconds: float) -> None:
        await self._get_workflow().sleep(max(seconds, 0))

    def external_event_waiter(self) -> SignalWaiter:
        return SignalWaiter(self._get_workflow())

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Wait for a signal for each approval, unless the agent returns its requests as output."""
        assert self.agent is not None
        output_type: object = self.agent.output_type
        output_types = output_type if isinstance(output_type, list | tuple) else [output_type]
        if not (self.in_durable_context and requests.approvals) or (
            DeferredToolRequests in output_types
        ):
            return None
        return await collect_approvals(self._get_workflow(), requests, self._approval_timeout)

    def _bind_to_agent(self, agent: AbstractAgent[Any, Any]) -> None:
        """Declare every task now, since a worker may run a step without running its body."""
        self._backend = StepBackend(
            self._app,
            self.name,
            JsonTransports(agent, self.engine_spec),
            self._settings,
            self._model_options,
            self._tool_options,
        )
        super()._bind_to_agent(agent)
        if self._event_stream_handler:
            self._bound_event_operation = self._bind_event_operation(self._backend)

    def _get_workflow(self) -> Workflow:
        replay = current_replay.get()
        assert replay is not None
        runner = self._app.registry.runnables.get(f"run:{replay.record.workflow}")
        if not isinstance(runner, RunRunner) or runner.signature is None:
            raise InvalidValue(
                f'The agent "{self.name}" runs in "{replay.record.workflow}", which is not a '
                "workflow of the app that its HeadraceDurability was given."
            )
        return Workflow(self._app, replay, runner.signature)
