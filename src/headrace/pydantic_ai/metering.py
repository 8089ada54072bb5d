"""A model wrapper that sends each request under a permit, and publishes its streamed text."""

import asyncio
import copy
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, Final, cast

from pydantic_ai import ModelHTTPError, ModelSettings, RunContext, UserError
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_core import to_json

from headrace.llm.admission import admit_call
from headrace.llm.pricing import TOKENS, ModelPricing, compute_meters
from headrace.llm.rate_limits import compute_retry_delay
from headrace.llm.reservation import CallBounds, Reservation
from headrace.llm.settings import ClientSettings
from headrace.pydantic_ai.bounds import compute_bounds, read_price_variant
from headrace.tasks.current_job import JobContext, job_context
from headrace.tasks.permits import Permit

# The attributes of `RequestUsage` that genai-prices has under the same names.
USAGE_KEYS: Final = (
    *("input_tokens", "cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens"),
    *("input_audio_tokens", "cache_audio_read_tokens", "output_tokens", "output_audio_tokens"),
)


def wrap_model(model: Model, job: JobContext, settings: ClientSettings, streams: bool) -> Model:
    """Meter `model`, or each member of a `FallbackModel`, since they have different prices."""
    if not isinstance(model, FallbackModel):
        return MeteredModel(model, job, settings, streams)
    fallback = copy.copy(model)
    fallback.models = [wrap_model(member, job, settings, streams) for member in model.models]
    return fallback


@asynccontextmanager
async def admit_compaction(settings: ClientSettings) -> AsyncGenerator[None]:
    """Hold a permit for a provider's compaction endpoint. A limit on money refuses it."""
    bounds = CallBounds(output_count=0, unbounded_feature="a provider's compaction endpoint")
    job = job_context.get()
    assert job is not None
    permit, _ = await admit_call(job, settings.groups, bounds, None)
    try:
        yield
    finally:
        permit.release()


@dataclass
class _Call:
    """One attempt at a request. Without a finished response, its permit costs the reservation."""

    permit: Permit
    reservation: Reservation
    pricing: ModelPricing | None
    settings: ModelSettings
    retains_max_output: bool

    def finish_response(self, response: ModelResponse) -> None:
        """Charge the usage. Raise if the reply reached a maximum that the caller did not set."""
        usage = response.usage
        if usage.total_tokens and not usage.unmeasured_requests:
            counts = {key: amount for key in USAGE_KEYS if (amount := getattr(usage, key))}
            variant = read_price_variant({**self.settings, **(response.provider_details or {})})
            self.permit.charge(**compute_meters(counts, self.pricing, variant))
        maximum = self.settings.get("max_tokens") if self.retains_max_output else None
        self.permit.release(retained={TOKENS: maximum} if maximum else None)
        if response.finish_reason == "length" and self.reservation.truncation_error:
            raise self.reservation.truncation_error

    def refund_permit(self, error: ModelHTTPError, retry_count: int) -> float | None:
        """Return the seconds to wait if `error` is a 429 that waiting may resolve."""
        delay = None
        if error.status_code == 429:
            # The SDKs differ in whether `body` is the response's "error" or includes it.
            body = error.body
            body = body if isinstance(body, dict) and "error" in body else {"error": body}
            content = to_json(body, fallback=str)
            delay = compute_retry_delay(error.headers or {}, content, retry_count)
        if delay is not None:
            self.permit.throttle(delay)
        self.permit.charge(**dict.fromkeys(self.reservation.cost, 0))
        return delay


class MeteredModel(WrapperModel):
    def __init__(
        self, model: Model, job: JobContext, settings: ClientSettings, streams: bool
    ) -> None:
        super().__init__(model)
        self._job, self._client_settings, self._streams = job, settings, streams
        while isinstance(model, WrapperModel):
            model = model.wrapped
        self._can_stream = type(model).request_stream is not Model.request_stream and not (
            isinstance(model, FunctionModel) and model.stream_function is None
        )
        http_client = getattr(getattr(model, "client", None), "_client", None)
        if type(http_client).__module__.startswith("headrace.llm."):
            raise UserError(
                "This model has an http_client of headrace.llm, and its agent has "
                "HeadraceDurability, so each request would be charged twice. Remove the "
                "http_client, and pass its options to HeadraceDurability."
            )

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        parameters = model_request_parameters
        if self._streams and self._can_stream:
            async with self.request_stream(messages, model_settings, parameters) as stream:
                async for _ in stream:
                    pass
            return stream.get()

        @asynccontextmanager
        async def send_request(settings: ModelSettings) -> AsyncGenerator[ModelResponse]:
            yield await self.wrapped.request(messages, settings, parameters)

        async with self._open_call(messages, model_settings, parameters, send_request) as opened:
            call, response = opened
            call.finish_response(response)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        parameters = model_request_parameters

        def open_stream(settings: ModelSettings) -> AbstractAsyncContextManager[StreamedResponse]:
            return self.wrapped.request_stream(messages, settings, parameters, run_context)

        async with self._open_call(messages, model_settings, parameters, open_stream) as opened:
            call, stream = opened
            proxy = _PublishingStream(stream, self._job if self._streams else None)
            yield cast(StreamedResponse, proxy)
            if proxy.is_exhausted:  # Otherwise its usage may be partial.
                call.finish_response(stream.get())

    @asynccontextmanager
    async def _open_call[R](
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        parameters: ModelRequestParameters,
        open_response: Callable[[ModelSettings], AbstractAsyncContextManager[R]],
    ) -> AsyncGenerator[tuple[_Call, R]]:
        """Enter `open_response` under a permit, again after each 429."""
        client_settings, model = self._client_settings, self.wrapped
        settings: ModelSettings = {**(model.settings or {}), **(model_settings or {})}
        bounds = compute_bounds(model, messages, settings, parameters)
        pricing = client_settings.price_list.find_pricing(model.model_name, model.base_url)
        groups, default_maximum = client_settings.groups, client_settings.default_max_output_tokens
        for retry_count in count():
            permit, reservation = await admit_call(
                self._job, groups, bounds, pricing, default_maximum
            )
            call = _Call(permit, reservation, pricing, settings.copy(), model.system != "anthropic")
            if reservation.max_output_tokens:
                call.settings["max_tokens"] = reservation.max_output_tokens
            async with AsyncExitStack() as stack:
                stack.callback(permit.release, has_succeeded=False)
                try:
                    response = await stack.enter_async_context(open_response(call.settings))
                except ModelHTTPError as error:
                    if error.in_stream or (delay := call.refund_permit(error, retry_count)) is None:
                        raise
                else:
                    yield call, response
                    return
            if not groups:  # Otherwise the next permit waits, because the group is held back.
                await asyncio.sleep(delay)


class _PublishingStream:
    """A proxy of `stream` that publishes its text to `job` as it is iterated."""

    def __init__(self, stream: StreamedResponse, job: JobContext | None) -> None:
        self._stream, self._job = stream, job
        self.is_exhausted = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aiter__(self) -> AsyncIterator[ModelResponseStreamEvent]:
        async for event in self._stream:
            match event:
                case (
                    PartStartEvent(part=TextPart(content=text))
                    | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
                ) if text and self._job:
                    self._job.publish_event({"delta": text})
            yield event
        self.is_exhausted = True
