"""Computes upper bounds on the usage of a pydantic-ai request, for any provider."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Final

from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.messages import ModelMessage, ModelRequest, RetryPromptPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_core import to_json

from headrace.domain.validation import format_value
from headrace.llm import requests
from headrace.llm.reservation import CallBounds

PART_FIELDS: Final = ("content", "args", "tool_name", "tool_call_id", "signature")
# The tokens of a file do not depend on its size in the request. In JSON text, quotes are escaped.
FILE_KIND: Final = re.compile(
    rb'"kind":"((?:image|audio|video|document)-url|binary|uploaded-file)"'
)
STORED_INPUT_SETTING: Final = re.compile(r"(previous_response_id|conversation_id|cached_content)$")
UNBOUNDED_SETTING: Final = re.compile(
    r"_(background|native_tools|builtin_tools|container|context_management)$"
)
VARIANT_SETTING: Final = re.compile(r"(service_tier|speed)$")
BODY_OUTPUT_PARAMETERS: Final = ("n", "max_tokens", "max_completion_tokens", "max_output_tokens")


def compute_bounds(
    model: Model,
    messages: Sequence[ModelMessage],
    settings: Mapping[str, Any],
    parameters: ModelRequestParameters,
) -> CallBounds:
    """`settings` has the model's own settings too."""
    prompt = _encode_prompt(messages, parameters)
    is_anthropic = model.system in ("anthropic", "bedrock") or "claude" in model.model_name
    overhead = requests.TEMPLATE_TOKENS
    if parameters.function_tools or parameters.output_tools or parameters.output_object:
        overhead += requests.ANTHROPIC_TOOL_TOKENS if is_anthropic else requests.OPENAI_TOOL_TOKENS
    names = [name for name, value in settings.items() if value]
    hidden_input = next(filter(STORED_INPUT_SETTING.search, names), None)
    if match := FILE_KIND.search(prompt):
        hidden_input = f"an input of kind {format_value(match[1].decode())}"
    extra_body = settings.get("extra_body") or {}
    unbounded = [
        *(f"the native tool {format_value(tool.kind)}" for tool in parameters.native_tools),
        *(f"the setting {name}" for name in filter(UNBOUNDED_SETTING.search, names)),
        *(f"{name} in extra_body" for name in BODY_OUTPUT_PARAMETERS if name in extra_body),
    ]
    input_kinds: list[tuple[str, ...]] = [("cache_write_tokens",)]
    if "1h" in settings.values() or b'"ttl":"1h"' in prompt:
        input_kinds.append(("cache_write_tokens", "cache_write_1h_tokens"))
    if hidden_input:
        input_kinds.append(("input_audio_tokens",))
    thinking_budget = (settings.get("anthropic_thinking") or {}).get("budget_tokens", 0)
    return CallBounds(
        model=model.model_name,
        input_tokens=len(prompt) + overhead,
        max_output_tokens=settings.get("max_tokens"),
        min_output_tokens=max(thinking_budget + 1, requests.MIN_RESPONSES_OUTPUT_TOKENS),
        hidden_input=hidden_input,
        unbounded_feature=next(iter(unbounded), None),
        input_kinds=input_kinds,
        variant=read_price_variant(settings),
    )


def read_price_variant(values: Mapping[str, Any]) -> dict[str, str]:
    """`values` is a request's settings, whose names may have a prefix, or a response's details."""
    return requests.get_price_variant(
        {match[1]: values[name] for name in values if (match := VARIANT_SETTING.search(name))}
    )


def _encode_prompt(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> bytes:
    """Encode what the model reads. Times, usage and other metadata would inflate the bound."""
    parts = [
        [part.model_response(), part.tool_call_id]
        if isinstance(part, RetryPromptPart)
        else [getattr(part, name, None) for name in PART_FIELDS]
        for message in messages
        for part in message.parts
    ]
    instructions = [each.instructions for each in messages if isinstance(each, ModelRequest)]
    latest_instructions = next(filter(None, reversed(instructions)), None)
    return to_json(
        [
            parts,
            None if parameters.instruction_parts else latest_instructions,
            JSON_CODEC.dump(ModelRequestParameters, parameters),
        ],
        bytes_mode="base64",
        fallback=str,
    )
