"""Computes upper bounds on the usage of a request to each API."""

import re
from collections.abc import Iterator
from typing import Any, Final

import msgspec

from headrace.domain.validation import format_value
from headrace.llm.reservation import CallBounds

type Json = dict[str, Any]

# Top-level parameters that add nothing to the prompt. Any other one is assumed to.
NON_PROMPT_PARAMETERS: Final = frozenset(
    {
        *("model", "stream", "stream_options", "n", "metadata", "store", "temperature", "user"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "encoding_format"),
    }
)
TEMPLATE_TOKENS: Final = 16  # Around the prompt. JSON's punctuation covers each message's own.
OPENAI_TOOL_TOKENS: Final = 64  # The instructions that the provider adds for tools.
ANTHROPIC_TOOL_TOKENS: Final = 800
BUILT_IN_TOOL_TOKENS: Final = 8_000  # The definition of a tool that the provider supplies.
IMAGE_TOKENS: Final = 50_000  # The maximum for one image, which is on gpt-4o-mini.
MIN_THINKING_TOKENS: Final = 1024
MIN_RESPONSES_OUTPUT_TOKENS: Final = 16

STORED_INPUT_PARAMETERS: Final = ("previous_response_id", "conversation", "prompt", "thread")
UNBOUNDED_PARAMETERS: Final = (
    "background",
    "web_search_options",
    "mcp_servers",
    "container",
    "fallbacks",
    "compaction",
)
IMAGE_TYPES: Final = frozenset({"image", "image_url", "input_image", "computer_screenshot"})
# Their tokens do not depend on their size in the request: a PDF is compressed, for example.
FILE_TYPES: Final = frozenset({"file", "input_file", "document", "input_audio", "item_reference"})
CUSTOM_TOOL_TYPES: Final = frozenset({"function", "custom", "namespace"})
CLIENT_TOOL_TYPE: Final = re.compile(r"apply_patch|bash|computer|local_shell|memory|text_editor")
# By the prefix of a server-side tool's type: the usage key of its fee for each use.
SERVER_TOOL_FEES: Final = {
    "web_search": "web_searches",
    "file_search": "storage_searches",
    "web_fetch": None,
}


def get_output_parameter(api: str, body: Json) -> str:
    """Return the name of the parameter that sets the maximum output."""
    if api == "responses":
        return "max_output_tokens"
    is_legacy = body.get("max_tokens") is not None and body.get("max_completion_tokens") is None
    return "max_tokens" if api == "messages" or is_legacy else "max_completion_tokens"


def set_max_output(api: str, body: Json, maximum: int) -> Json:
    """Return a copy of `body` with that maximum output."""
    body = body | {get_output_parameter(api, body): maximum}
    if _get_thinking_budget(body) >= maximum:  # Anthropic requires it to be below the maximum.
        body["thinking"] = body["thinking"] | {"budget_tokens": maximum - 1}
    return body


def compute_bounds(api: str, body: Json) -> CallBounds:
    """`api` is "completions", "responses", "embeddings" or "messages"."""
    model = str(body.get("model"))
    prompt = {name: value for name, value in body.items() if name not in NON_PROMPT_PARAMETERS}
    input_tokens = len(msgspec.json.encode(prompt)) + TEMPLATE_TOKENS
    if api == "embeddings":
        return CallBounds(model=model, input_tokens=input_tokens, output_count=0)
    hidden_input = next(filter(body.get, STORED_INPUT_PARAMETERS), None)
    for part in _walk_objects([body.get("messages"), body.get("input"), body.get("system")]):
        if _is_inline_image(part):
            input_tokens += IMAGE_TOKENS - len(msgspec.json.encode(part))
        else:
            hidden_input = hidden_input or _describe_hidden_input(part)
    tools = [tool for tool in _get_list(body, "tools") if isinstance(tool, dict)]
    if tools or body.get("functions") or body.get("output_config"):
        input_tokens += ANTHROPIC_TOOL_TOKENS if api == "messages" else OPENAI_TOOL_TOKENS
    unbounded_feature = _find_unbounded_parameter(body)
    pass_count, fees = 1, dict[str, int]()
    for tool in tools:
        if (kind := str(tool.get("type") or "custom")) in CUSTOM_TOOL_TYPES:
            continue
        input_tokens += BUILT_IN_TOOL_TOKENS
        if _runs_on_client(kind, tool):
            continue
        feature = f"the server-side tool {format_value(kind)}"
        limit_name = "max_uses" if api == "messages" else "max_tool_calls"
        use_count = _get_count(tool, limit_name) or _get_count(body, limit_name)
        prefix = next(filter(kind.startswith, SERVER_TOOL_FEES), None)
        if prefix is None or use_count is None:
            unbounded_feature = f"{feature} without {limit_name}" if prefix else feature
            continue
        # The model reads its context again after each use.
        hidden_input, pass_count = feature, pass_count + use_count
        if fee := SERVER_TOOL_FEES[prefix]:
            fees[fee] = fees.get(fee, 0) + use_count
    has_audio = "audio" in _get_list(body, "modalities")
    return CallBounds(
        model=model,
        input_tokens=input_tokens,
        max_output_tokens=_get_count(body, get_output_parameter(api, body)),
        min_output_tokens=_get_min_output(api, body),
        output_count=(_get_count(body, "n") or 1) * (pass_count if api == "messages" else 1),
        hidden_input=hidden_input,
        context_count=pass_count,
        unbounded_feature=unbounded_feature,
        input_kinds=_list_input_kinds(api, prompt, bool(hidden_input)),
        output_kinds=("output_audio_tokens",) if has_audio else (),
        fees=fees,
        variant=get_price_variant(body),
    )


def get_price_variant(fields: Json) -> dict[str, str]:
    """Return those of a request's or response's `fields` that select other prices."""
    names = ("service_tier", "speed")
    return {name: fields[name] for name in names if isinstance(fields.get(name), str)}


def _list_input_kinds(api: str, prompt: Json, has_hidden_input: bool) -> list[tuple[str, ...]]:
    if api != "messages":  # OpenAI writes to its cache without being asked.
        return [("cache_write_tokens",), *([("input_audio_tokens",)] if has_hidden_input else [])]
    controls = [
        part["cache_control"] for part in _walk_objects(prompt) if part.get("cache_control")
    ]
    if any(isinstance(control, dict) and control.get("ttl") == "1h" for control in controls):
        return [("cache_write_tokens", "cache_write_1h_tokens")]
    return [("cache_write_tokens",)] if controls else []


def _find_unbounded_parameter(body: Json) -> str | None:
    for name in UNBOUNDED_PARAMETERS:
        if body.get(name) not in (None, False, []):
            return f"a request with {name}"
    for edit in _walk_objects(body.get("context_management")):
        if str(edit.get("type")).startswith("compact"):
            return "a request with compaction in context_management"
    return None


def _runs_on_client(kind: str, tool: Json) -> bool:
    if kind == "shell":
        return all(part.get("type") == "local" for part in _walk_objects(tool.get("environment")))
    return tool.get("execution") == "client" or bool(CLIENT_TOOL_TYPE.match(kind))


def _is_inline_image(part: Json) -> bool:
    if str(part.get("type")) not in IMAGE_TYPES:
        return False
    source = part.get("source") or part.get("image_url")
    if isinstance(source, dict):
        source = "data:" if source.get("type") == "base64" else source.get("url")
    return isinstance(source, str) and source.startswith("data:")


def _describe_hidden_input(part: Json) -> str | None:
    kind, source = str(part.get("type")), part.get("source")
    if kind == "document" and isinstance(source, dict) and source.get("type") == "text":
        return None
    if kind in IMAGE_TYPES or kind in FILE_TYPES:
        return f"an input of type {format_value(kind)}"
    if kind == "reasoning" and not part.get("encrypted_content"):
        return "a stored reasoning item"
    if part.keys() == {"id"}:  # An item reference may omit its type. So does a chat's audio.
        return "a reference to a stored item"
    return None


def _get_min_output(api: str, body: Json) -> int:
    if _get_thinking_budget(body):
        return MIN_THINKING_TOKENS + 1
    return MIN_RESPONSES_OUTPUT_TOKENS if api == "responses" else 1


def _get_thinking_budget(body: Json) -> int:
    thinking = body.get("thinking")
    return (_get_count(thinking, "budget_tokens") or 0) if isinstance(thinking, dict) else 0


def _get_count(fields: Json, name: str) -> int | None:
    value = fields.get(name)
    return int(value) if isinstance(value, int | float) and value >= 1 else None


def _get_list(fields: Json, name: str) -> list[Any]:
    return value if isinstance(value := fields.get(name), list) else []


def _walk_objects(value: Any) -> Iterator[Json]:
    """Yield every object in `value`, except in the arguments of a tool call, which are text."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict):
            yield value
            pending += () if value.get("type") == "tool_use" else value.values()
