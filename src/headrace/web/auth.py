"""Middleware for authentication, CSRF protection and security headers."""

import time
from collections.abc import Callable
from typing import Final

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from headrace import App
from headrace.app.sessions import is_session_revoked
from headrace.domain.errors import DatabaseError
from headrace.web.tokens import Caller, Role, Tokens, compare_secrets

CSRF_HEADER: Final = "X-Headrace-Proof"
CONTENT_SECURITY_POLICY: Final = (
    "default-src 'none'; script-src {source}; style-src {source}; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_SECURITY_HEADERS: Final = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY.format(source="'self'"),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# These show no data, and must work during an outage.
_PATHS_WITHOUT_DATABASE: Final = ("/static/", "/sign-in", "/sign-out", "/healthz")
_PERMISSIONS: Final[dict[Role, str]] = {"read": "read", "send": "send messages"}


class AuthMiddleware:
    """Runs before routing, so a new route requires a token unless it is explicitly exempt."""

    def __init__(
        self,
        app: ASGIApp,
        tokens: Tokens,
        headrace_app: App,
        get_required_role: Callable[[str, str], Role | None],
        render_error: Callable[[Request, int, str], Response],
    ) -> None:
        self.app, self.tokens, self.headrace_app = app, tokens, headrace_app
        self.get_required_role, self.render_error = get_required_role, render_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            handler = self.app if scope["type"] == "lifespan" else WebSocketClose()
            return await handler(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        # Mounts below this one change `root_path`, and links must use the original.
        scope["headrace.root"] = scope.get("root_path", "")
        request = Request(scope)
        scope["headrace.caller"] = self._authenticate(request)
        error_response = self._check_access(request) or await self._check_revocation(request)
        await (error_response or self.app)(scope, receive, send_with_headers)

    def _authenticate(self, request: Request) -> Caller | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.tokens.authenticate_token(token)
        return self.tokens.authenticate_session(
            request.cookies.get(get_cookie_name(request), ""), time.time()
        )

    def _check_access(self, request: Request) -> Response | None:
        """Return an error response, or None if the caller may make the request."""
        required_role, caller = (
            self.get_required_role(request.method, get_route_path(request)),
            get_caller(request),
        )
        if required_role is None:
            return None
        if caller is None:
            return self._render_challenge(request)
        if not caller.has_role(required_role):
            return self.render_error(
                request, 403, f"This token may only {_PERMISSIONS[caller.role]}."
            )
        if caller.csrf_token and _fails_csrf_check(request, caller):
            return self.render_error(
                request, 403, "This request did not come from the dashboard. Reload the page."
            )
        return None

    async def _check_revocation(self, request: Request) -> Response | None:
        """Return an error response if the session was signed out, on any replica."""
        caller, path = get_caller(request), get_route_path(request)
        if caller is None or not caller.session or path.startswith(_PATHS_WITHOUT_DATABASE):
            return None
        try:
            is_revoked = await run_in_threadpool(
                is_session_revoked, self.headrace_app, caller.session
            )
        except DatabaseError as error:
            return self.render_error(request, 503, str(error))
        return self._render_challenge(request) if is_revoked else None

    def _render_challenge(self, request: Request) -> Response:
        response = self.render_error(
            request, 401, 'This needs a valid token, as in "Authorization: Bearer TOKEN".'
        )
        response.headers["WWW-Authenticate"] = "Bearer"
        return response


def _fails_csrf_check(request: Request, caller: Caller) -> bool:
    """SameSite cookies are not enough: other ports and sibling domains count as the same site."""
    if request.method in ("GET", "HEAD"):
        # Allow cross-origin navigation, but not fetches, which a host app's CORS may permit.
        return is_cross_origin(request) and request.headers.get("sec-fetch-mode") != "navigate"
    csrf_token = request.headers.get(CSRF_HEADER, "")
    return is_cross_origin(request) or not compare_secrets(csrf_token, caller.csrf_token)


def is_cross_origin(request: Request) -> bool:
    return request.headers.get("sec-fetch-site") in ("cross-site", "same-site")


def get_caller(request: Request) -> Caller | None:
    caller: Caller | None = request.scope["headrace.caller"]
    return caller


def get_root_path(request: Request) -> str:
    """Return the path at which the server is mounted."""
    return str(request.scope["headrace.root"])


def get_route_path(request: Request) -> str:
    """Return the request's path relative to the mount point."""
    path, root = str(request.scope["path"]), get_root_path(request)
    return path.removeprefix(root) if path.startswith(root + "/") else path


def get_cookie_name(request: Request) -> str:
    """Browsers share cookies between ports, so two servers on one host need two names."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"headrace_{port}" if port.isascii() and port.isdecimal() else "headrace"
