"""Renders views to HTML with Jinja."""

from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, Final
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from headrace.domain.permits import MICRODOLLARS
from headrace.domain.validation import escape_unprintable
from headrace.web.auth import get_caller, get_root_path, get_route_path
from headrace.web.filters import FILTERS

STATIC_DIRECTORY: Final = Path(__file__).with_name("static")
PAGE_SIZE: Final = 50  # Rows.


def _escape_control_characters(value: object) -> object:
    # Autoescaping handles markup. Control characters could still make one name look like another.
    return escape_unprintable(value, keep="\n\t") if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([Path(__file__).with_name("templates"), STATIC_DIRECTORY]),
    autoescape=True,
    finalize=_escape_control_characters,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= FILTERS
_TEMPLATES.globals |= {"PAGE_SIZE": PAGE_SIZE, "MICRODOLLARS": MICRODOLLARS}


class View:
    """A template name and its context."""

    def __init__(self, template: str, /, **values: Any) -> None:
        self.template, self.values = template, values
        self.status = 200


def make_toast(message: str, tone: str = "good", **values: Any) -> View:
    """Build the notification with which a POST responds."""
    return View("toast.html", message=message, tone=tone, **values)


def render_view(request: Request, view: View, status: int | None = None) -> Response:
    caller = get_caller(request)
    html = _TEMPLATES.get_template(view.template).render(
        url=partial(_build_url, get_root_path(request)),
        current_url=get_relative_url(request),
        is_refresh="hx-request" in request.headers,
        is_admin=caller is not None and caller.has_role("admin"),
        database=request.app.state.database,
        csrf_token=caller.csrf_token if caller else "",
        **view.values,
    )
    return HTMLResponse(html, status or view.status)


def render_error(request: Request, status: int, message: str) -> Response:
    if request.method == "POST":
        return render_view(request, make_toast(message, "bad"), status)
    title = HTTPStatus(status).phrase.capitalize()
    return render_view(
        request, View("error.html", title=title, section="", message=message), status
    )


def get_relative_url(request: Request) -> str:
    """Return the request's path and query, relative to the mount point."""
    path = "/" + quote(get_route_path(request).lstrip("/"), errors="replace")
    query = quote(request.scope["query_string"], safe="%&=+")
    return f"{path}?{query}" if query else path


def _build_url(root_path: str, path: str, /, **query: object) -> str:
    """Build a link below the mount point, omitting empty `query` values."""
    query_string = urlencode(
        {name: value for name, value in query.items() if value not in (None, "")}
    )
    return f"{root_path}{path}?{query_string}" if query_string else root_path + path
