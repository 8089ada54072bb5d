"""One request under a permit: what to send, and what to charge for its response. No I/O."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import httpx2
import msgspec

from headrace.llm.pricing import INPUT_TOKENS, TOKENS, ModelPricing, PriceList, compute_meters
from headrace.llm.prompt_history import PromptHistory, compute_prefix_digests
from headrace.llm.requests import Json, compute_bounds, set_max_output
from headrace.llm.reservation import CallBounds, Reservation
from headrace.llm.responses import ResponseReader, decode_object, get_path
from headrace.tasks.charges import Amount
from headrace.tasks.permits import InvalidPermit, Permit

PRICED_PATH: Final = re.compile(
    r"(?:/chat/(completions)|/(responses|embeddings)|^(?!.*/threads/).*/(messages))/?$"
)
FREE_PATH: Final = re.compile(r"/(count_tokens|input_tokens|moderations|files|cancel)/?$")


@dataclass(frozen=True)
class ModelRequest:
    """`api` is `None` for an endpoint whose usage cannot be read."""

    original: httpx2.Request
    api: str | None
    body: Json
    bounds: CallBounds
    pricing: ModelPricing | None = None
    record_input_tokens: Callable[[int], None] | None = None


def parse_request(
    request: httpx2.Request, price_list: PriceList, history: PromptHistory
) -> ModelRequest:
    path, is_post = request.url.path, request.method == "POST"
    if not (is_post and (match := PRICED_PATH.search(path))):
        feature = f"the endpoint {path}" if is_post and not FREE_PATH.search(path) else None
        bounds = CallBounds(output_count=0, unbounded_feature=feature)
        return ModelRequest(request, None, {}, bounds)
    api, body = next(filter(None, match.groups())), decode_object(request.content)
    url, bounds = f"{request.url.scheme}://{request.url.host}{path}", compute_bounds(api, body)
    pricing = price_list.find_pricing(bounds.model, url)
    if bounds.hidden_input or bounds.unbounded_feature or api == "embeddings":
        return ModelRequest(request, api, body, bounds, pricing)
    digests = compute_prefix_digests(url, body)
    record = partial(history.record_size, digests, bounds.input_tokens)
    bounds = replace(bounds, input_tokens=bounds.input_tokens - history.get_excess(digests))
    return ModelRequest(request, api, body, bounds, pricing, record)


class ModelCall:
    """Owns `permit`, until `finish_response`, `release_permit` or `refund_permit` is called."""

    def __init__(self, request: ModelRequest, permit: Permit, reservation: Reservation) -> None:
        self._request, self._permit, self._reservation = request, permit, reservation
        body, self._is_released = request.body, False
        self.is_streamed = bool(body.get("stream"))
        self._adds_usage = (
            request.api == "completions"
            and self.is_streamed
            and not get_path(body, "stream_options.include_usage")
        )
        self.reader = ResponseReader(
            request.api or "completions",
            hides_usage=self._adds_usage,
            choice_count=request.bounds.output_count if request.api == "completions" else 1,
        )

    def build_request(self, is_blocking: bool) -> httpx2.Request:
        original, api, body = self._request.original, self._request.api, self._request.body
        if api and (maximum := self._reservation.max_output_tokens):
            body = set_max_output(api, body, maximum)
        if self._adds_usage:
            options = (body.get("stream_options") or {}) | {"include_usage": True}
            body = body | {"stream_options": options}
        trace = self._trace_event if is_blocking else self._atrace_event
        extensions = {"trace": trace, **original.extensions}
        headers, stream = original.headers.copy(), original.stream
        if body is not self._request.body:
            content = msgspec.json.encode(body)
            headers["content-length"], stream = str(len(content)), httpx2.ByteStream(content)
        request = httpx2.Request(
            original.method, original.url, headers=headers, stream=stream, extensions=extensions
        )
        if api:
            request.read()  # So that `content` is available to hooks and errors.
        return request

    def _trace_event(self, name: str, details: object) -> None:
        if name.endswith(".send_request_body.complete"):
            self._permit.report_start()

    async def _atrace_event(self, name: str, details: object) -> None:
        self._trace_event(name, details)

    def finish_response(self) -> None:
        """Release the permit. Raise if the reply reached a maximum that the caller did not set."""
        self.release_permit()
        if self.reader.is_truncated and self._reservation.truncation_error:
            raise self._reservation.truncation_error

    def release_permit(self) -> None:
        """Charge the reported usage. Without one, the permit costs its reservation."""
        meters = None
        # Usage that is malformed or inconsistent counts as not reported.
        with suppress(TypeError, ValueError):
            if (usage := self.reader.compute_usage()) is not None:
                meters = compute_meters(usage, self._request.pricing, self.reader.variant)
                if record := self._request.record_input_tokens:
                    record(usage.get(INPUT_TOKENS, 0))
        has_succeeded = meters is not None or self._request.api is None
        self._release(meters or {}, has_succeeded, self._compute_retained())

    def refund_permit(self) -> None:
        """Release the permit of a request that the provider refused or never received."""
        self._release(dict.fromkeys(self._reservation.cost, 0), False, {})

    def _compute_retained(self) -> dict[str, int]:
        """OpenAI's rate limit counts at least the maximum output, whatever the reply uses."""
        bounds = self._request.bounds
        maximum = self._reservation.max_output_tokens or bounds.max_output_tokens
        if maximum is None or self._request.api == "messages":
            return {}
        return {TOKENS: maximum * bounds.output_count}

    def _release(
        self, meters: dict[str, Amount], has_succeeded: bool, retained: dict[str, int]
    ) -> None:
        if not self._is_released:
            self._is_released = True
            with suppress(InvalidPermit):  # The attempt ended first, and paid the reservation.
                self._permit.charge(**meters)
            self._permit.release(has_succeeded, retained)
