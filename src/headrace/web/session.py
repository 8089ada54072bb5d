"""Sign-in and sign-out. The browser exchanges a token for an HttpOnly session cookie."""

import re
import secrets
import time

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from headrace import App
from headrace.app.sessions import revoke_session
from headrace.domain.errors import DatabaseError
from headrace.web.auth import (
    CONTENT_SECURITY_POLICY,
    get_caller,
    get_cookie_name,
    get_root_path,
    is_cross_origin,
)
from headrace.web.endpoint import DEFAULT_MAX_BODY_BYTES, parse_form_fields, read_body
from headrace.web.render import View, get_relative_url, make_toast, render_view
from headrace.web.tokens import SESSION_SECONDS, Tokens

# Prevents an open redirect: browsers read "//host" and "/\host" as another site.
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")
_NOT_REVOKED_MESSAGE = (
    "This browser is signed out. The database is unavailable, "
    "so a copy of its cookie would work until it expires or the token changes."
)


def render_sign_in_page(
    request: Request, status: int, error: str = "", next_path: str = ""
) -> Response:
    """Render the page with inline style and script, because static files require a token."""
    nonce = secrets.token_urlsafe()
    next_path = next_path or (get_relative_url(request) if request.method == "GET" else "/")
    view = View("sign_in.html", error=error, next_path=next_path, nonce=nonce)
    response = render_view(request, view, status)
    response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY.format(
        source=f"'nonce-{nonce}'"
    )
    return response


def create_routes(app: App, tokens: Tokens) -> list[Route]:
    def show_sign_in(request: Request) -> Response:
        return render_sign_in_page(request, 200, next_path="/")

    async def sign_in(request: Request) -> Response:
        form = dict(parse_form_fields(await read_body(request, DEFAULT_MAX_BODY_BYTES)))
        next_path = form["next_path"] if _LOCAL_PATH.fullmatch(form.get("next_path", "")) else "/"
        caller = tokens.authenticate_token(form.get("token", ""))
        if is_cross_origin(request):
            return render_sign_in_page(request, 403, "Sign in from this page.", next_path)
        if caller is None:
            return render_sign_in_page(
                request, 401, "That is not one of this server's tokens.", next_path
            )
        if not caller.has_role("read"):
            return render_sign_in_page(
                request, 403, "That token may only send messages.", next_path
            )
        response = RedirectResponse(get_root_path(request) + next_path, 303)
        _set_cookie(request, response, tokens.create_session(caller.role, time.time()))
        return response

    def sign_out(request: Request) -> Response:
        response = Response(headers={"HX-Refresh": "true"})
        try:
            if (caller := get_caller(request)) and caller.session:
                revoke_session(app, caller.session, SESSION_SECONDS)
        except DatabaseError:
            response = render_view(request, make_toast(_NOT_REVOKED_MESSAGE, "warn"), 503)
        _set_cookie(request, response, "")
        return response

    return [
        Route("/sign-in", show_sign_in),
        Route("/sign-in", sign_in, methods=["POST"]),
        Route("/sign-out", sign_out, methods=["POST"]),
    ]


def _set_cookie(request: Request, response: Response, session: str) -> None:
    # Behind a proxy that ends TLS, only the browser's Origin shows that it used HTTPS.
    origin = request.headers.get("origin", "")
    response.set_cookie(
        get_cookie_name(request),
        session,
        max_age=SESSION_SECONDS if session else 0,
        path=get_root_path(request) or "/",
        secure=request.scope["scheme"] == "https" or origin.startswith("https:"),
        httponly=True,
        samesite="lax",  # So that a link in an alert opens the page.
    )
