"""Assembles the ASGI app: its routes, the role that each requires, and error responses."""

from typing import Any, Final

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from headrace import App
from headrace.app.administration import get_database_name
from headrace.domain.errors import (
    BacklogFull,
    DatabaseError,
    HeadraceError,
    InvalidEvent,
    InvalidState,
    NotFound,
)
from headrace.domain.validation import escape_unprintable
from headrace.web import api, cloudflare, metrics, openapi, pages, render, session
from headrace.web.auth import AuthMiddleware, get_root_path, get_route_path
from headrace.web.tokens import Role, Tokens

CLOUDFLARE_PREFIX: Final = "/client/v4"

_ROLE_OVERRIDES: Final[dict[str, Role | None]] = {
    "GET /healthz": None,
    "HEAD /healthz": None,
    "GET /sign-in": None,
    "HEAD /sign-in": None,
    "POST /sign-in": None,
    "POST /sign-out": "read",
    "POST /api/messages": "send",
}
_ERROR_STATUSES: Final = [
    (NotFound, 404),
    (InvalidState, 409),
    (InvalidEvent, 409),
    (BacklogFull, 429),
    (DatabaseError, 503),
]


def asgi(
    app: App,
    *,
    token: str | None = None,
    read_token: str | None = None,
    send_token: str | None = None,
    json_body_encoding: cloudflare.JsonBodyEncoding = "base64",
) -> Starlette:
    """All that `headrace serve` serves, to run or to mount at any path of another ASGI app.

    The tokens default to `$HEADRACE_TOKEN`, `$HEADRACE_READ_TOKEN` and `$HEADRACE_SEND_TOKEN`.
    `json_body_encoding` is how the Cloudflare API returns a `json` body: "base64" or "plain".
    """
    tokens = Tokens(token, read_token, send_token)
    site = Starlette(
        routes=[
            # First, because routes are tried in order and pushes are the busiest.
            Mount(CLOUDFLARE_PREFIX, routes=cloudflare.build_routes(app, json_body_encoding)),
            *(
                endpoint.create_route(app, _render_json, accepts_forms=False)
                for endpoint in api.ENDPOINTS
            ),
            *(
                endpoint.create_route(app, render.render_view, accepts_forms=True)
                for endpoint in pages.ENDPOINTS
            ),
            *metrics.create_routes(app),
            *session.create_routes(app, tokens),
            Route("/api/openapi.json", _get_openapi_document),
            Mount("/static", StaticFiles(directory=render.STATIC_DIRECTORY)),
        ],
        middleware=[
            Middleware(
                AuthMiddleware,
                tokens=tokens,
                headrace_app=app,
                get_required_role=get_required_role,
                render_error=_render_error,
            )
        ],
        exception_handlers={
            HeadraceError: _handle_headrace_error,
            HTTPException: _handle_http_error,
            ClientDisconnect: _handle_disconnect,
        },
    )
    site.state.database = get_database_name(app)
    return site


def get_required_role(method: str, path: str) -> Role | None:
    """Return the role that a request requires, or None if it is public. Admin has every role."""
    if path.startswith(CLOUDFLARE_PREFIX + "/"):
        return cloudflare.get_required_access(method, path.removeprefix(CLOUDFLARE_PREFIX))
    return _ROLE_OVERRIDES.get(f"{method} {path}", "read" if method in ("GET", "HEAD") else "admin")


def _get_openapi_document(request: Request) -> Response:
    return _render_json(
        request, openapi.build_document(api.ENDPOINTS, get_root_path(request), get_required_role)
    )


def _render_json(request: Request, value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _render_error(request: Request, status: int, message: str) -> Response:
    """Render an error in the format of the requested path: Cloudflare, JSON or HTML."""
    path, message = get_route_path(request), escape_unprintable(message, keep="\n")
    if path.startswith(CLOUDFLARE_PREFIX + "/"):
        return cloudflare.render_error(status, message)
    if path.startswith("/api/") or path in ("/metrics", "/healthz"):
        return _render_json(request, openapi.Problem(message), status)
    if status == 401 and "hx-request" in request.headers:
        # The sign-in page cannot be swapped into a page whose CSP forbids its inline style.
        return Response(status_code=status, headers={"HX-Refresh": "true"})
    if status == 401:
        return session.render_sign_in_page(request, status)
    return render.render_error(request, status, message)


def _handle_headrace_error(request: Request, error: Exception) -> Response:
    status = next(
        (status for error_class, status in _ERROR_STATUSES if isinstance(error, error_class)), 400
    )
    return _render_error(request, status, str(error))


def _handle_http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = "Nothing is at this address." if error.status_code == 404 else error.detail
    response = _render_error(request, error.status_code, message)
    response.headers.update(error.headers or {})
    return response


def _handle_disconnect(request: Request, error: Exception) -> Response:
    return _render_error(request, 400, "The request ended before its body did.")
