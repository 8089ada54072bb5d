"""Sends a request under a permit. The sync and async clients differ only in their `ClientIO`."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, Final

import httpx2

from headrace.domain.errors import HeadraceError, InvalidState
from headrace.llm.admission import admit_call
from headrace.llm.call import ModelCall, parse_request
from headrace.llm.rate_limits import compute_retry_delay, read_capacities
from headrace.llm.settings import ClientSettings
from headrace.tasks.current_job import JobContext, job_context

RATE_LIMIT_PERIOD: Final = "1m"
UNSENT_ERRORS: Final = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    httpx2.UnsupportedProtocol,
)
ENCODING_HEADERS: Final = frozenset({"content-encoding", "content-length"})


@dataclass(frozen=True)
class ClientIO:
    """With `is_blocking`, none of these suspends, so a coroutine over them needs no event loop."""

    is_blocking: bool
    send_request: Callable[[httpx2.Request], Awaitable[httpx2.Response]]  # Up to the headers.
    read_body: Callable[[httpx2.Response], Awaitable[bytes]]
    sleep: Callable[[float], Awaitable[None]]
    wrap_stream: Callable[
        [httpx2.Response, ModelCall], httpx2.SyncByteStream | httpx2.AsyncByteStream
    ]


async def send_with_permit(
    request: httpx2.Request, stream: bool, settings: ClientSettings, io: ClientIO
) -> httpx2.Response:
    try:
        if (job := job_context.get()) is None:
            raise InvalidState(
                "A client of headrace.llm only sends requests inside a job, whose limits apply to "
                "them. Move this call into a task or a step. A thread that a job starts needs its "
                "context: use asyncio.to_thread or contextvars.copy_context().run."
            )
        response = await _send_until_accepted(job, request, settings, io)
        if not stream:
            await io.read_body(response)
        return response
    except HeadraceError as error:
        if "anthropic-version" in request.headers and (sdk := sys.modules.get("anthropic")):
            error_type: type = type(error)
            error.__class__ = _derive_error_type(error_type, sdk.AnthropicError)
        raise


async def _send_until_accepted(
    job: JobContext, original: httpx2.Request, settings: ClientSettings, io: ClientIO
) -> httpx2.Response:
    request = parse_request(original, settings.price_list, settings.history)
    groups = settings.groups
    for retry_count in count():
        permit, reservation = await admit_call(
            job,
            groups,
            request.bounds,
            request.pricing,
            settings.default_max_output_tokens,
            is_blocking=io.is_blocking,
            defers_start=True,
        )
        call, response = ModelCall(request, permit, reservation), None
        try:
            response = await io.send_request(call.build_request(io.is_blocking))
            permit.report_start()  # A custom transport may not call the trace extension.
            _report_capacities(job, groups, response.headers)
            if response.is_success:
                return await _accept_response(response, call, request.api, io)
            if response.status_code != httpx2.codes.TOO_MANY_REQUESTS:
                call.refund_permit()
                return response
            delay = compute_retry_delay(response.headers, await io.read_body(response), retry_count)
            if delay is not None:
                permit.throttle(delay)
            call.refund_permit()
        except BaseException as error:
            if isinstance(error, UNSENT_ERRORS) or (response and not response.is_success):
                call.refund_permit()
            call.release_permit()
            raise
        if delay is None:
            response.headers["x-should-retry"] = "false"  # Both SDKs obey it.
            return response
        if not groups:  # Otherwise the next permit waits, because the group is held back.
            await io.sleep(delay)
    raise AssertionError("count() never ends")


async def _accept_response(
    response: httpx2.Response, call: ModelCall, api: str | None, io: ClientIO
) -> httpx2.Response:
    if api is None:
        call.release_permit()
    elif call.is_streamed:
        # The new body is decoded, and may lack an event.
        headers = [
            item for item in response.headers.multi_items() if item[0] not in ENCODING_HEADERS
        ]
        return httpx2.Response(
            response.status_code,
            headers=headers,
            stream=io.wrap_stream(response, call),
            request=response.request,
            extensions=response.extensions,
        )
    else:
        call.reader.read_body(await io.read_body(response))
        call.finish_response()
    return response


def _report_capacities(job: JobContext, groups: tuple[str, ...], headers: httpx2.Headers) -> None:
    for group in groups:
        for meter, limit, remaining in read_capacities(headers):
            job.on_capacity_report(group, meter, limit, remaining, RATE_LIMIT_PERIOD, True)


@cache
def _derive_error_type(error_type: type, sdk_type: type) -> Any:
    """Return a subclass of `error_type` with the same name that is also an `sdk_type`.

    Anthropic's SDK turns any other exception into a connection error, and retries the request.
    """

    def reduce_error(error: HeadraceError) -> tuple[object, ...]:
        return error_type, error.args, error.__dict__

    namespace = {"__module__": error_type.__module__, "__reduce__": reduce_error}
    return type(error_type.__name__, (error_type, sdk_type), namespace)
