"""Parsing a request: its body, its query, and the queue that its path names."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from headrace.app import App
from headrace.domain.errors import HeadraceError, NotFound
from headrace.domain.validation import format_value, validate_integer
from headrace.messaging.admin import QueueAdmin
from headrace.messaging.broker import MessageBroker
from headrace.web.cloudflare.envelope import (
    BATCH_TOO_LARGE,
    INVALID_JSON,
    INVALID_REQUEST,
    MESSAGE_TOO_LARGE,
    ApiError,
    render_exception,
    render_result,
)
from headrace.web.cloudflare.views import compute_id
from headrace.web.endpoint import LARGE_BODY_BYTES, read_body

# How a pull or a peek returns the JSON text of a body.
type JsonBodyEncoding = Literal["base64", "plain"]

_names_by_id: dict[str, str] = {}  # An id is a hash of the name, so an entry is never stale.


@dataclass(frozen=True)
class ApiRequest:
    admin: QueueAdmin
    broker: MessageBroker
    path: Mapping[str, str]
    query: QueryParams
    content: bytes
    json_body_encoding: JsonBodyEncoding

    def resolve_queue_name(self) -> str:
        """Return the name for the path's `queue_id`, which may be a queue's id or its name."""
        queue_id = self.path["queue_id"]
        if not queue_id.isprintable():
            raise NotFound(f"There is no queue {format_value(queue_id)}.")
        if queue_id not in _names_by_id and re.fullmatch("[0-9a-f]{32}", queue_id):
            _names_by_id.update({compute_id("queue", n): n for n in self.admin.list_names()})
        return _names_by_id.get(queue_id, queue_id)

    def parse_integer(self, name: str, default: int, maximum: int) -> int:
        """Return the query parameter `name`, which must be from 1 to `maximum`."""
        text = self.query.get(name, str(default))
        value = float(text) if re.fullmatch(r"[0-9]+(\.0+)?", text) else text
        return validate_integer(value, name, 1, maximum)

    def parse_body[T](self, schema: type[T]) -> T:
        try:
            return msgspec.json.decode(self.content or b"{}", type=schema)
        except msgspec.ValidationError as error:
            raise ApiError(400, INVALID_REQUEST, f"{str(error)[:500]}.") from None
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            message = f"The request is not JSON: {str(error)[:500]}."
            raise ApiError(400, INVALID_JSON, message) from None


type Handler = Callable[[ApiRequest], object]


def create_endpoint(
    app: App, handler: Handler, json_body_encoding: JsonBodyEncoding
) -> Callable[[Request], Awaitable[Response]]:
    """Adapt `handler` to Starlette: run it in a thread, and wrap its result or its error."""
    admin, broker = QueueAdmin(app), MessageBroker(app)

    async def handle_request(request: Request) -> Response:
        try:
            content = await _read_content(request)
            parsed = ApiRequest(
                admin,
                broker,
                request.path_params,
                request.query_params,
                content,
                json_body_encoding,
            )
            return render_result(await run_in_threadpool(handler, parsed))
        except (ApiError, HeadraceError) as error:
            return render_exception(error)

    return handle_request


async def _read_content(request: Request) -> bytes:
    try:
        return await read_body(request, LARGE_BODY_BYTES)
    except HTTPException as error:
        code = BATCH_TOO_LARGE if request.url.path.endswith("/batch") else MESSAGE_TOO_LARGE
        raise ApiError(error.status_code, code, error.detail) from None
