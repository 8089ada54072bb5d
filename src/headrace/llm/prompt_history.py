"""Tightens the bound on a prompt that extends one whose size the provider has reported.

The bound of a token for each byte is about four times too high. An agent sends its whole
conversation again in each request, so it would leave several calls' worth of a budget unused.
"""

import hashlib
import threading
from collections.abc import Sequence
from typing import Final

import msgspec

from headrace.llm.requests import NON_PROMPT_PARAMETERS, TEMPLATE_TOKENS, Json

MAX_ENTRIES: Final = 4096


def compute_prefix_digests(url: str, body: Json) -> list[bytes]:
    """Return a digest of the prompt up to each of its messages, the shortest first."""
    name = "messages" if "messages" in body else "input"
    others = {
        key: value
        for key, value in body.items()
        if key not in NON_PROMPT_PARAMETERS and key != name
    }
    state = hashlib.sha256(msgspec.json.encode([url, body.get("model"), others]))
    messages, digests = body.get(name), []
    for message in messages if isinstance(messages, list) else [messages]:
        state.update(msgspec.json.encode(message))
        digests.append(state.digest())
    return digests


class PromptHistory:
    """By how many tokens the bounds of recent prompts were too high. It stores only digests."""

    def __init__(self) -> None:
        self._excess: dict[bytes, int] = {}  # The oldest first.
        self._lock = threading.Lock()

    def get_excess(self, digests: Sequence[bytes]) -> int:
        """Return what may be subtracted from the bound of the prompt with these prefixes."""
        return next(filter(None, map(self._excess.get, reversed(digests))), 0)

    def record_size(self, digests: Sequence[bytes], bound: int, input_tokens: int) -> None:
        if digests and input_tokens:
            with self._lock:
                self._excess[digests[-1]] = bound - input_tokens - TEMPLATE_TOKENS
                if len(self._excess) > MAX_ENTRIES:
                    del self._excess[next(iter(self._excess))]
