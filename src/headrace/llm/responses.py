"""Reads the usage of a response, whole or as server-sent events. No I/O."""

import re
from collections import Counter
from typing import Any, Final

import msgspec

from headrace.llm.pricing import INPUT_TOKENS, OUTPUT_TOKENS
from headrace.llm.requests import Json, get_price_variant

# By API: where in its `usage` object to find each usage key of genai-prices. Paths add up.
_CHAT_PATHS: Final = {
    INPUT_TOKENS: ["prompt_tokens"],
    OUTPUT_TOKENS: ["completion_tokens"],
    "cache_read_tokens": ["prompt_tokens_details.cached_tokens"],
    "cache_write_tokens": ["prompt_tokens_details.cache_write_tokens"],
    "input_audio_tokens": ["prompt_tokens_details.audio_tokens"],
    "output_audio_tokens": ["completion_tokens_details.audio_tokens"],
}
USAGE_PATHS: Final = {
    "completions": _CHAT_PATHS,
    "embeddings": _CHAT_PATHS,
    "responses": {
        INPUT_TOKENS: ["input_tokens"],
        OUTPUT_TOKENS: ["output_tokens"],
        "cache_read_tokens": ["input_tokens_details.cached_tokens"],
        "cache_write_tokens": ["input_tokens_details.cache_write_tokens"],
    },
    "messages": {
        INPUT_TOKENS: ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"],
        OUTPUT_TOKENS: ["output_tokens"],
        "cache_read_tokens": ["cache_read_input_tokens"],
        "cache_write_tokens": ["cache_creation_input_tokens"],
        "cache_write_1h_tokens": ["cache_creation.ephemeral_1h_input_tokens"],
        "web_searches": ["server_tool_use.web_search_requests"],
    },
}
OUTPUT_ITEM_FEES: Final = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
}
FINAL_EVENT_TYPES: Final = frozenset(
    {"response.completed", "response.incomplete", "response.failed", "message_stop"}
)
EVENT_END: Final = re.compile(rb"\r?\n\r?\n")
EVENT_DATA: Final = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)


class ResponseReader:
    """Give it a whole body with `read_body`, or a stream with `read_chunk` and `flush_events`."""

    def __init__(self, api: str, *, hides_usage: bool = False, choice_count: int = 1) -> None:
        self.variant: dict[str, str] = {}
        self.is_truncated = False  # Whether the reply reached its maximum output.
        self.has_ended = False  # Whether the stream's final event has been read.
        self._api, self._hides_usage, self._open_choice_count = api, hides_usage, choice_count
        self._usage: Json = {}
        self._fees: Counter[str] = Counter()
        self._is_usage_final = False
        self._buffer = bytearray()
        self._held_events: list[bytes] = []

    def compute_usage(self) -> dict[str, int] | None:
        """Return the counts by usage key, or `None` if the response has not reported them all."""
        paths = USAGE_PATHS[self._api]
        if not self._is_usage_final or self._usage.get(paths[INPUT_TOKENS][0]) is None:
            return None
        counts = {
            key: sum([int(get_path(self._usage, path) or 0) for path in sources])
            for key, sources in paths.items()
        }
        return {key: count for key, count in counts.items() if count} | self._fees

    def read_body(self, content: bytes) -> None:
        self._read_object(decode_object(content))
        self._is_usage_final = True

    def read_chunk(self, chunk: bytes) -> bytes:
        """Return the events that `chunk` completes and the caller may see now.

        Those from the finish reason on are held for `flush_events`, because a caller may stop
        reading there: before the usage, or before learning that the reply was truncated.
        """
        start, search_start = 0, max(len(self._buffer) - 3, 0)
        self._buffer += chunk
        visible: list[bytes] = []
        for end in [match.end() for match in EVENT_END.finditer(self._buffer, search_start)]:
            event, start = bytes(self._buffer[start:end]), end
            if self._read_event(b"\n".join(EVENT_DATA.findall(event))):
                is_held = self.has_ended or self.is_truncated or self._open_choice_count <= 0
                (self._held_events if is_held else visible).append(event)
        del self._buffer[:start]
        return b"".join(visible)

    def flush_events(self) -> bytes:
        events = b"".join([*self._held_events, self._buffer])
        self._held_events, self._buffer = [], bytearray()
        return events

    def _read_event(self, data: bytes) -> bool:
        """Return whether the caller sees the event."""
        event = decode_object(data)
        self.has_ended |= data == b"[DONE]" or str(event.get("type")) in FINAL_EVENT_TYPES
        for fields in (event.get("message"), event.get("response"), event.get("delta"), event):
            if isinstance(fields, dict):
                self._read_object(fields)
        # Anthropic, and some servers with OpenAI's API, also report usage while a reply continues.
        if self.has_ended or (event.get("usage") and self._open_choice_count <= 0):
            self._is_usage_final = True
        return not (self._hides_usage and event.get("usage") and not event.get("choices"))

    def _read_object(self, fields: Json) -> None:
        if isinstance(usage := fields.get("usage"), dict):
            self._usage |= {key: value for key, value in usage.items() if value is not None}
            self.variant |= get_price_variant(fields) | get_price_variant(usage)
            kinds = [str(get_path(item, "type")) for item in fields.get("output") or ()]
            self._fees = Counter(filter(None, map(OUTPUT_ITEM_FEES.get, kinds)))
        reasons = [get_path(choice, "finish_reason") for choice in fields.get("choices") or ()]
        reasons += [fields.get("stop_reason"), get_path(fields, "incomplete_details.reason")]
        for reason in filter(None, reasons):
            self._open_choice_count -= 1
            self.is_truncated |= reason in ("length", "max_tokens", "max_output_tokens")


def decode_object(content: bytes) -> Json:
    """Return an empty dict unless `content` is a JSON object."""
    try:
        return msgspec.json.decode(content, type=dict)
    except msgspec.DecodeError, UnicodeDecodeError:
        return {}


def get_path(value: Any, path: str) -> Any:
    """Return the value at the dotted `path`, or `None`."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
