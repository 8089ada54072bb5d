"""What the fake provider receives, replies and bills."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Final

type Json = dict[str, Any]

# Microdollars for a token of input, cached input and output. They are independent of the prices
# that the client uses, so that a test can compare the two.
PRICES: Final = {
    "gpt-4o": ("2.5", "1.25", "10"),
    "gpt-4o-mini": ("0.15", "0.075", "0.6"),
    "claude-haiku-4-5": ("1", "0.1", "5"),
    "text-embedding-3-small": ("0.02", "0", "0"),
}
DEFAULT_PRICE: Final = ("1", "1", "2")
CHARACTERS_PER_TOKEN: Final = 4


@dataclass(frozen=True)
class Prompt:
    """A request. `api` is "completions", "responses", "embeddings" or "messages"."""

    api: str
    api_key: str
    body: Json

    @property
    def messages(self) -> list[Any]:
        messages = self.body.get("messages") or self.body.get("input") or []
        return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages

    @property
    def text(self) -> str:
        """The text of the last message."""
        content = self.messages[-1].get("content") or ""
        if isinstance(content, str):
            return content
        return "".join(part.get("text", "") for part in content)

    @property
    def tool_names(self) -> list[str]:
        return [tool.get("function", tool).get("name") for tool in self.body.get("tools") or ()]

    @property
    def tool_result_count(self) -> int:
        pattern = r'"role": "tool"|"type": "(?:function_call_output|tool_result)"'
        return len(re.findall(pattern, json.dumps(self.messages)))

    @property
    def max_output_tokens(self) -> int | None:
        names = ("max_completion_tokens", "max_output_tokens", "max_tokens")
        return next(filter(None, map(self.body.get, names)), None)

    @property
    def input_tokens(self) -> int:
        names = ("system", "instructions", "messages", "input", "tools")
        text = json.dumps([self.body[name] for name in names if name in self.body])
        return math.ceil(len(text) / CHARACTERS_PER_TOKEN)


@dataclass(frozen=True)
class Reply:
    """A response. Each word of `text` is one token, and so is each tool call."""

    text: str = ""
    tool_calls: Sequence[tuple[str, Json]] = ()  # The name and arguments of each.
    cached_tokens: int = 0
    status: int = 200  # Any other status sends `error`, and is not billed.
    error: Json = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    disconnects: bool = False  # Close the connection halfway through the body.


@dataclass(frozen=True)
class BilledCall:
    """One line of the bill."""

    prompt: Prompt
    status: int
    started_at: float  # By `time.monotonic`.
    input_tokens: int = 0  # Includes `cached_tokens`.
    cached_tokens: int = 0
    output_tokens: int = 0

    @property
    def microdollars(self) -> Fraction:
        counts = (self.input_tokens - self.cached_tokens, self.cached_tokens, self.output_tokens)
        prices = PRICES.get(self.prompt.body.get("model", ""), DEFAULT_PRICE)
        return Fraction(sum(Fraction(p) * count for p, count in zip(prices, counts, strict=True)))


@dataclass(frozen=True)
class Completion:
    """A reply after the request's maximum output has been applied."""

    call: BilledCall
    words: list[str]
    tool_calls: list[tuple[str, str, Json]]  # The id, name and arguments of each.
    is_truncated: bool
