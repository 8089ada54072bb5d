"""Declares a task for each of an agent's operations, and calls it as a step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, cast

from pydantic_ai import ToolsetTool
from pydantic_ai.durable_exec import (
    DurableOperation,
    JournalOperationNamer,
    ModelCompactMessagesId,
    ParameterTransports,
    RegisteredOperationBackend,
    RoleBasedOperationConfig,
    durable_unit_scope,
)

from headrace.app import App
from headrace.domain.errors import InvalidValue, JobFailed
from headrace.domain.validation import format_value
from headrace.llm.settings import ClientSettings
from headrace.pydantic_ai.errors import decode_error, encode_error
from headrace.pydantic_ai.metering import admit_compaction
from headrace.tasks.current_job import current_job
from headrace.tasks.task import Task
from headrace.workflows.body import execute_command
from headrace.workflows.execution.cache import current_replay
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.arguments import UNCHECKED_ARGUMENTS
from headrace.workflows.policy.journal import CallKind

TOOL_OPTIONS_KEY: Final = "headrace"  # In a tool's metadata.

type Options = Mapping[str, Any]
type Operation = DurableOperation[Any, Any, Any]


class StepBackend(RegisteredOperationBackend[Options]):
    """An operation's config is the options of its task. A tool's is those of `task.using`."""

    def __init__(
        self,
        app: App,
        agent_name: str,
        transports: ParameterTransports,
        settings: ClientSettings,
        model_options: Options,
        tool_options: Options,
    ) -> None:
        super().__init__(
            namer=JournalOperationNamer(agent_name),
            config=RoleBasedOperationConfig(
                model=model_options, event=tool_options, capability=tool_options, tool=tool_options
            ),
            parameter_transports=transports,
        )
        self._app, self._settings = app, settings

    def register(
        self, operation: Operation, *, name: str, config: Options
    ) -> tuple[OperationStep, Sequence[Callable[..., object]]]:
        async def execute_operation(params: dict[str, Any]) -> Any:
            try:
                loaded = operation.parameter_transport.load(params, runtime=None)
                with durable_unit_scope():
                    return operation.result_codec.dump(await call_handler(loaded))
            except Exception as error:
                if (raised := encode_error(error)) is error:
                    raise
                raise raised from error

        async def call_handler(params: object) -> object:
            if not isinstance(operation.operation_id, ModelCompactMessagesId):
                return await operation.handler(params)
            async with admit_compaction(self._settings):
                return await operation.handler(params)

        task = Task[..., Any](self._app, execute_operation, {**config, "name": name})
        return OperationStep(operation, task), ()

    def config_for_tool(
        self, operation: Operation, *, tool: object | None, tool_name: str
    ) -> Options:
        metadata = tool.tool_def.metadata if isinstance(tool, ToolsetTool) else None
        options = (metadata or {}).get(TOOL_OPTIONS_KEY, {})
        if not isinstance(options, Mapping):
            raise InvalidValue(
                f'The "{TOOL_OPTIONS_KEY}" metadata of the tool {format_value(tool_name)} must be '
                f'options such as {{"timeout": "1m"}}, not {format_value(options)}.'
            )
        return options

    def execution_attempt(self) -> int:
        return current_job().attempt


class OperationStep:
    """Its arguments are not checked on replay, because messages carry fresh times and ids."""

    def __init__(self, operation: Operation, task: Task[..., Any]) -> None:
        self.operation, self._task = operation, task

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        operation, replay = self.operation, current_replay.get()
        assert replay is not None
        task = self._task.using(**cast(Options, config)) if config else self._task
        label = operation.invocation_label and operation.invocation_label(params)
        job = task.prepare_job([operation.parameter_transport.dump(params)], {})
        name = f"{task.name}:{label}" if label else task.name
        try:
            entry = await execute_command(
                replay, Command(CallKind.STEP, name, [job], digests=UNCHECKED_ARGUMENTS)
            )
        except JobFailed as failure:
            if error := decode_error(failure):
                raise error from failure
            raise
        result = task.runner.signature.result_codec.decode(entry.value, f'The result of "{name}"')
        return operation.result_codec.load(result)
