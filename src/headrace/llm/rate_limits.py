"""Interprets a provider's 429 responses and rate-limit headers."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Final

from headrace.llm.pricing import INPUT_TOKENS, OUTPUT_TOKENS, TOKENS
from headrace.llm.responses import decode_object, get_path
from headrace.tasks.capacity_reports import REQUESTS

MIN_RETRY_DELAY: Final = 0.05
MAX_RETRY_DELAY: Final = 86_400.0
MAX_BACKOFF_COUNT: Final = 7  # Without a retry-after header, it waits 1, 2, 4, ... 64 seconds.
SPENT_ACCOUNT_CODE: Final = re.compile(r"insufficient_quota|spend_limit|credit_balance|billing")
SPENT_ACCOUNT_MESSAGE: Final = re.compile(
    r"spend|usage limit|monthly|credit balance", re.IGNORECASE
)
OVERSIZED_MESSAGE: Final = "Request too large"  # It alone exceeds OpenAI's tokens per minute.
COUNT: Final = re.compile(r"[0-9]{1,15}")


def compute_retry_delay(
    headers: Mapping[str, str], content: bytes, retry_count: int
) -> float | None:
    """Return the seconds to wait after a 429, or `None` if waiting would not help."""
    error = decode_object(content).get("error")
    codes = [str(get_path(error, path)) for path in ("code", "type", "details.error_code")]
    message = str(get_path(error, "message"))
    if any(map(SPENT_ACCOUNT_CODE.search, codes)) or message.startswith(OVERSIZED_MESSAGE):
        return None
    if (delay := _parse_retry_after(headers)) is not None and math.isfinite(delay):
        return min(max(delay, MIN_RETRY_DELAY), MAX_RETRY_DELAY)
    is_final = headers.get("x-should-retry") == "false" or SPENT_ACCOUNT_MESSAGE.search(message)
    return None if is_final or retry_count >= MAX_BACKOFF_COUNT else 2.0**retry_count


def read_capacities(headers: Mapping[str, str]) -> Iterator[tuple[str, int, int | None]]:
    """Yield each meter with its limit for a minute, and what remains of that."""
    for meter in (REQUESTS, INPUT_TOKENS, OUTPUT_TOKENS, TOKENS):
        # Anthropic's "tokens" only repeats the more restrictive of its two limits.
        if meter == TOKENS and "anthropic-ratelimit-input-tokens-limit" in headers:
            continue
        name = meter.replace("_", "-")
        limit, remaining = (
            headers.get(f"x-ratelimit-{field}-{name}")
            or headers.get(f"anthropic-ratelimit-{name}-{field}", "")
            for field in ("limit", "remaining")
        )
        if COUNT.fullmatch(limit) and int(limit):
            yield meter, int(limit), int(remaining) if COUNT.fullmatch(remaining) else None


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
