"""The `httpx2` clients that the SDKs accept as `http_client`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final

import httpx2

from headrace.llm.pricing import Prices
from headrace.llm.reservation import DEFAULT_MAX_OUTPUT_TOKENS
from headrace.llm.sending import ClientIO, send_with_permit
from headrace.llm.settings import ClientSettings, parse_settings
from headrace.llm.streams import AsyncMeteredStream, MeteredStream

# Those of the SDKs' own clients. An SDK applies its own timeout unless `timeout` is set here.
DEFAULT_OPTIONS: Final[dict[str, Any]] = {
    "follow_redirects": True,
    "limits": httpx2.Limits(max_connections=1000, max_keepalive_connections=100),
}


def create_client(
    concurrency_group: str | None = None,
    *,
    prices: Prices | None = None,
    default_max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS,
    **options: Any,
) -> httpx2.Client:
    """Return an `http_client` for `OpenAI` or `Anthropic` that sends each request under a permit.

    The permit holds `concurrency_group`, and its cost counts in the job's quotas and its run's
    budget. `prices` overrides genai-prices, by model name. `options` go to `httpx2.Client`.
    """
    settings = parse_settings(concurrency_group, prices, default_max_output_tokens)
    return _Client(settings, **DEFAULT_OPTIONS | options)


def create_async_client(
    concurrency_group: str | None = None,
    *,
    prices: Prices | None = None,
    default_max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS,
    **options: Any,
) -> httpx2.AsyncClient:
    """Like `create_client`, for `AsyncOpenAI` or `AsyncAnthropic`."""
    settings = parse_settings(concurrency_group, prices, default_max_output_tokens)
    return _AsyncClient(settings, **DEFAULT_OPTIONS | options)


# These override `send` because a custom transport would disable proxies and be bypassed by mounts.
class _Client(httpx2.Client):
    def __init__(self, settings: ClientSettings, **options: Any) -> None:
        super().__init__(**options)
        self._settings = settings

    def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        io = ClientIO(
            is_blocking=True,
            send_request=_make_awaitable(partial(super().send, stream=True, **options)),
            read_body=_make_awaitable(httpx2.Response.read),
            sleep=_make_awaitable(time.sleep),
            wrap_stream=MeteredStream,
        )
        try:
            send_with_permit(request, stream, self._settings, io).send(None)
        except StopIteration as stop:
            response: httpx2.Response = stop.value
            return response
        raise AssertionError("A blocking request was suspended.")


class _AsyncClient(httpx2.AsyncClient):
    def __init__(self, settings: ClientSettings, **options: Any) -> None:
        super().__init__(**options)
        self._settings = settings

    async def send(
        self, request: httpx2.Request, *, stream: bool = False, **options: Any
    ) -> httpx2.Response:
        io = ClientIO(
            is_blocking=False,
            send_request=partial(super().send, stream=True, **options),
            read_body=httpx2.Response.aread,
            sleep=asyncio.sleep,
            wrap_stream=AsyncMeteredStream,
        )
        return await send_with_permit(request, stream, self._settings, io)


def _make_awaitable[A, R](function: Callable[[A], R]) -> Callable[[A], Awaitable[R]]:
    async def call_function(argument: A) -> R:
        return function(argument)

    return call_function
