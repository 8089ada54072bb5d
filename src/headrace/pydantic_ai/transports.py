"""Converts an operation's parameters to JSON and back, since its step may run on any worker."""

from dataclasses import fields
from typing import Any, Final, cast

from opentelemetry.trace import get_tracer
from pydantic_ai import AbstractToolset, FunctionToolset, RunContext, ToolDefinition, UserError
from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import AgentStreamEvent, ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters
from pydantic_ai.toolsets.function import FunctionToolsetTool
from pydantic_ai.workspaces import WorkspaceRef

type Json = dict[str, Any]

CODEC: Final = durable.JSON_CODEC
# By the name of a field of the parameters. The values of other fields are left as JSON.
FIELD_TYPES: Final[dict[str, object]] = {
    "messages": list[ModelMessage],
    "model_request_parameters": ModelRequestParameters,
    "response": ModelResponse,
    "event": AgentStreamEvent,
    "tool_def": ToolDefinition | None,
    "ref": WorkspaceRef | None,
    "call": durable.WorkspaceCall,
}
REQUEST_CONTEXT_FIELDS: Final = ("messages", "model_settings", "model_request_parameters")


class StepRunContext(durable.DurableRunContext[Any]):
    def unavailable_field_message(self, name: str) -> str:
        return f"ctx.{name} is not available in a step. Pass what the tool needs in deps."


class JsonTransport:
    """Transports the dataclass `params_type`. Its `tool`, if it has one, belongs to `toolset`."""

    def __init__(self, owner: JsonTransports, params_type: Any, toolset: Any = None) -> None:
        self._agent, self._engine_spec = owner.agent, owner.engine_spec
        self._params_type, self._toolset = params_type, toolset

    def dump(self, params: Any) -> Json:
        return {
            field.name: self._dump_field(field.name, getattr(params, field.name))
            for field in fields(params)
        }

    def load(self, payload: Json, *, runtime: object) -> Any:
        values = {name: self._load_field(name, value) for name, value in payload.items()}
        if values.get("tool"):
            values["tool"] = self._load_tool(values["tool"], values["ctx"])
        return self._params_type(**values)

    def _dump_field(self, name: str, value: Any) -> Any:
        if isinstance(value, RunContext):
            return {
                "deps": CODEC.dump(self._agent.deps_type, value.deps),
                "fields": CODEC.dump(Any, StepRunContext.serialize_run_context(value)),
            }
        if name == "tool" and value:
            original = value.original_name if isinstance(value, FunctionToolsetTool) else None
            return {"definition": CODEC.dump(ToolDefinition, value.tool_def), "name": original}
        if name == "request_context":
            return {
                key: self._dump_field(key, getattr(value, key)) for key in REQUEST_CONTEXT_FIELDS
            }
        return CODEC.dump(FIELD_TYPES.get(name, Any), value)

    def _load_field(self, name: str, value: Any) -> Any:
        if name in ("ctx", "run_context") and value:
            return StepRunContext.restore(
                value["fields"] | {"tracer": get_tracer("pydantic-ai")},
                deps=CODEC.load(self._agent.deps_type, value["deps"]),
                agent=self._agent,
                engine_spec=self._engine_spec,
            )
        if name == "request_context":  # The operation's handler sets the model.
            loaded = {key: self._load_field(key, item) for key, item in value.items()}
            return ModelRequestContext(model=cast(Model, None), **loaded)
        return CODEC.load(FIELD_TYPES.get(name, Any), value)

    def _load_tool(self, tool: Json, ctx: RunContext[Any]) -> Any:
        definition = CODEC.load(ToolDefinition, tool["definition"])
        options = {"original_name": tool["name"]} if tool["name"] else {}
        try:
            return self._toolset.tool_for_tool_def(definition, ctx=ctx, **options)
        except KeyError:
            raise UserError(
                f'The agent "{self._agent.name}" no longer has the tool "{definition.name}". '
                "Put it back, then retry the run."
            ) from None


class JsonTransports(durable.ParameterTransports):
    def __init__(
        self, agent: AbstractAgent[Any, Any], engine_spec: durable.DurabilityEngineSpec
    ) -> None:
        self.agent, self.engine_spec = agent, engine_spec

    def model_request(self, result_type: object) -> JsonTransport:
        return JsonTransport(self, durable.ModelRequestParams)

    def compact_messages(self) -> JsonTransport:
        return JsonTransport(self, durable.ModelCompactMessagesParams)

    def cancel_suspended_response(self) -> JsonTransport:
        return JsonTransport(self, durable.ModelCancelSuspendedResponseParams)

    def event_stream_handler(self) -> JsonTransport:
        return JsonTransport(self, durable.EventStreamHandlerParams)

    def capability_operation(self, declaration: object) -> JsonTransport:
        return JsonTransport(self, durable.CapabilityOperationParams)

    def workspace_call(self) -> JsonTransport:
        return JsonTransport(self, durable.WorkspaceCallParams)

    def function_call(self, toolset: AbstractToolset[Any]) -> JsonTransport:
        return JsonTransport(self, durable.ToolsetCallToolParams, toolset)

    def get_tools(self, toolset: AbstractToolset[Any]) -> JsonTransport:
        return JsonTransport(self, durable.ToolsetGetToolsParams)

    def dynamic_call(self, toolset: AbstractToolset[Any]) -> JsonTransport:
        return JsonTransport(self, durable.DynamicToolsetCallToolParams)

    mcp_call = function_call
    get_instructions = dynamic_get_tools = get_tools

    async def prepare_function_call(
        self, toolset: FunctionToolset[Any], params: durable.ToolsetCallToolParams
    ) -> durable.ToolsetCallToolParams:
        return await durable.revalidate_function_call(toolset, params, engine_spec=self.engine_spec)
