"""Renders a completion in each API's format: the whole body, and the events that stream it."""

import json
import secrets
from collections.abc import Callable
from typing import Final

from headrace.llm.fake_provider.records import Completion, Json

type Rendering = tuple[Json, list[Json]]


def render_chat(completion: Completion) -> Rendering:
    call, request = completion.call, completion.call.prompt.body
    header = {"id": _create_id("chatcmpl"), "created": 0, "model": request["model"]}
    usage = {
        "prompt_tokens": call.input_tokens,
        "completion_tokens": call.output_tokens,
        "total_tokens": call.input_tokens + call.output_tokens,
        "prompt_tokens_details": {"cached_tokens": call.cached_tokens},
    }
    tool_calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        for id, name, args in completion.tool_calls
    ]
    reason = "length" if completion.is_truncated else "tool_calls" if tool_calls else "stop"
    message: Json = {"role": "assistant", "content": "".join(completion.words) or None}
    message |= {"tool_calls": tool_calls} if tool_calls else {}
    indexes = range(request.get("n") or 1)
    choices = [{"index": index, "message": message, "finish_reason": reason} for index in indexes]
    deltas: list[Json] = [{"role": "assistant"}, *({"content": word} for word in completion.words)]
    deltas += [{"tool_calls": [{"index": index} | each]} for index, each in enumerate(tool_calls)]
    chunks: list[Json] = [
        {"choices": [{"index": index, "delta": delta, "finish_reason": None if delta else reason}]}
        for delta in [*deltas, {}]
        for index in indexes
    ]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    body = header | {"object": "chat.completion", "choices": choices, "usage": usage}
    return body, [header | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]


def render_response(completion: Completion) -> Rendering:
    call = completion.call
    output: list[Json] = []
    events: list[Json] = []

    def add_item(item: Json, empty_fields: Json, updates: list[Json]) -> None:
        item |= {"id": _create_id("item"), "status": "completed"}
        added = {"type": "response.output_item.added", "item": item | empty_fields}
        done = {"type": "response.output_item.done", "item": item}
        for event in (added, *({"item_id": item["id"]} | each for each in updates), done):
            events.append(event | {"output_index": len(output)})
        output.append(item)

    if text := "".join(completion.words):
        part = {"type": "output_text", "text": text, "annotations": []}
        updates: list[Json] = [
            {"type": "response.content_part.added", "part": part | {"text": ""}},
            *({"type": "response.output_text.delta", "delta": word} for word in completion.words),
            {"type": "response.output_text.done", "text": text},
            {"type": "response.content_part.done", "part": part},
        ]
        updates = [update | {"content_index": 0, "logprobs": []} for update in updates]
        message = {"type": "message", "role": "assistant", "content": [part]}
        add_item(message, {"content": []}, updates)
    for id, name, args in completion.tool_calls:
        item = {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(args)}
        delta = {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
        add_item(item, {"arguments": ""}, [delta])
    started: Json = {
        "id": _create_id("resp"),
        "object": "response",
        "created_at": 0,
        "model": call.prompt.body["model"],
        "status": "in_progress",
        "output": [],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }
    body = started | {
        "status": "incomplete" if completion.is_truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if completion.is_truncated else None,
        "output": output,
        "usage": {
            "input_tokens": call.input_tokens,
            "input_tokens_details": {"cached_tokens": call.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": call.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": call.input_tokens + call.output_tokens,
        },
    }
    events.insert(0, {"type": "response.created", "response": started})
    events.append({"type": f"response.{body['status']}", "response": body})
    return body, [event | {"sequence_number": index} for index, event in enumerate(events)]


def render_embeddings(completion: Completion) -> Rendering:
    call = completion.call
    data = [
        {"object": "embedding", "index": index, "embedding": [0.6, 0.8]}
        for index in range(len(call.prompt.messages))
    ]
    usage = {"prompt_tokens": call.input_tokens, "total_tokens": call.input_tokens}
    return {"object": "list", "model": call.prompt.body["model"], "data": data, "usage": usage}, []


def render_message(completion: Completion) -> Rendering:
    call = completion.call
    content: list[Json] = []
    events: list[Json] = []

    def add_block(block: Json, empty_fields: Json, deltas: list[Json]) -> None:
        index = {"index": len(content)}
        events.append(
            index | {"type": "content_block_start", "content_block": block | empty_fields}
        )
        events.extend(index | {"type": "content_block_delta", "delta": each} for each in deltas)
        events.append(index | {"type": "content_block_stop"})
        content.append(block)

    if completion.words:
        deltas = [{"type": "text_delta", "text": word} for word in completion.words]
        add_block({"type": "text", "text": "".join(completion.words)}, {"text": ""}, deltas)
    for id, name, args in completion.tool_calls:
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(args)}]
        add_block(
            {"type": "tool_use", "id": id, "name": name, "input": args}, {"input": {}}, deltas
        )
    reason = "tool_use" if completion.tool_calls else "end_turn"
    stop = {"stop_reason": "max_tokens" if completion.is_truncated else reason}
    input_usage = {
        "input_tokens": call.input_tokens - call.cached_tokens,
        "cache_read_input_tokens": call.cached_tokens,
        "cache_creation_input_tokens": 0,
    }
    output_usage = {"output_tokens": call.output_tokens}
    started: Json = {
        "id": _create_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": call.prompt.body["model"],
        "content": [],
        "usage": input_usage | {"output_tokens": 1},
    }
    return started | stop | {"content": content, "usage": input_usage | output_usage}, [
        {"type": "message_start", "message": started},
        *events,
        {"type": "message_delta", "delta": stop, "usage": output_usage},
        {"type": "message_stop"},
    ]


def _create_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(6)}"


RENDERERS: Final[dict[str, Callable[[Completion], Rendering]]] = {
    "completions": render_chat,
    "responses": render_response,
    "embeddings": render_embeddings,
    "messages": render_message,
}
