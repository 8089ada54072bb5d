"""Cloudflare's response envelope and error codes."""

from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.responses import Response

from headrace.domain.errors import (
    BacklogFull,
    DatabaseUnavailable,
    HeadraceError,
    InvalidState,
    InvalidValue,
    NotFound,
)
from headrace.domain.validation import escape_unprintable
from headrace.messaging.records import BodyTooLarge, DeliveryPaused

ROUTE_NOT_FOUND = 7003
QUEUE_NOT_FOUND = 10104
UNAUTHORIZED = 10106
MESSAGE_TOO_LARGE = 10204
BATCH_TOO_LARGE = 10205
TOO_MANY_MESSAGES = 10206
INVALID_REQUEST = 10207
INVALID_JSON = 10208
QUEUE_DISABLED = 10252
GENERIC_ERROR = 10001

_STATUS_AND_CODE: dict[type[HeadraceError], tuple[int, int]] = {
    BodyTooLarge: (413, MESSAGE_TOO_LARGE),  # Before InvalidValue, its base class.
    DeliveryPaused: (409, QUEUE_DISABLED),  # Before InvalidState.
    NotFound: (404, QUEUE_NOT_FOUND),
    InvalidValue: (400, INVALID_REQUEST),
    InvalidState: (409, GENERIC_ERROR),
    BacklogFull: (429, GENERIC_ERROR),
    DatabaseUnavailable: (503, GENERIC_ERROR),
}


class ApiError(Exception):
    def __init__(self, status: int, code: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


@dataclass(frozen=True)
class Page:
    items: list[Any]
    result_info: dict[str, int]


def render_result(result: object) -> Response:
    if isinstance(result, Page):
        return _render_envelope(200, [], result=result.items, result_info=result.result_info)
    return _render_envelope(200, [], result=result)


def render_exception(error: ApiError | HeadraceError) -> Response:
    if isinstance(error, ApiError):
        return render_error(error.status, str(error), error.code)
    matches = (
        status_and_code
        for error_type, status_and_code in _STATUS_AND_CODE.items()
        if isinstance(error, error_type)
    )
    status, code = next(matches, (500, GENERIC_ERROR))
    return render_error(status, str(error), code)


def render_error(status: int, message: str, code: int | None = None) -> Response:
    """Render an error. `code` defaults to Cloudflare's code for the HTTP `status`."""
    code = code or {
        401: UNAUTHORIZED,
        403: UNAUTHORIZED,
        404: ROUTE_NOT_FOUND,
        405: ROUTE_NOT_FOUND,
    }.get(status, GENERIC_ERROR)
    response = _render_envelope(
        status, [{"code": code, "message": escape_unprintable(message)}], result=None
    )
    if status != 503:
        # The SDK would otherwise repeat a request that got a 409 or a 500, even a POST.
        response.headers["x-should-retry"] = "false"
    return response


def _render_envelope(status: int, errors: list[Any], **fields: object) -> Response:
    envelope = {"success": not errors, "errors": errors, "messages": [], **fields}
    return Response(msgspec.json.encode(envelope), status, media_type="application/json")
