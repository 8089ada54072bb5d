"""The Cloudflare Queues HTTP API, for mounting at /client/v4."""

import re
from typing import Literal

from starlette.routing import Route

from headrace.app import App
from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value
from headrace.web.cloudflare import consumers, messages, queues
from headrace.web.cloudflare.envelope import ROUTE_NOT_FOUND, ApiError, render_error
from headrace.web.cloudflare.request import ApiRequest, Handler, JsonBodyEncoding, create_endpoint

__all__ = ["JsonBodyEncoding", "build_routes", "get_required_access", "render_error"]

_QUEUES_PATH = "/accounts/{account}/queues"
_QUEUE_PATH = _QUEUES_PATH + "/{queue_id}"
_PUSH_PATH = re.compile(r"/accounts/[^/]+/queues/[^/]+/messages(/batch)?")
_PEEK_PATH = re.compile(r"/accounts/[^/]+/queues/[^/]+/messages/peek")

_HANDLERS: dict[str, dict[str, Handler]] = {
    _QUEUE_PATH + "/messages": {"POST": messages.push_message},
    _QUEUE_PATH + "/messages/batch": {"POST": messages.push_batch},
    _QUEUE_PATH + "/messages/pull": {"POST": messages.pull_messages},
    _QUEUE_PATH + "/messages/ack": {"POST": messages.ack_messages},
    _QUEUE_PATH + "/messages/peek": {"POST": messages.peek_messages},
    _QUEUE_PATH + "/messages/purge": {"POST": messages.purge_messages},
    _QUEUES_PATH: {"GET": queues.list_queues, "POST": queues.create_queue},
    _QUEUE_PATH: {
        "GET": queues.get_queue,
        "PUT": queues.replace_queue,
        "PATCH": queues.edit_queue,
        "DELETE": queues.delete_queue,
    },
    _QUEUE_PATH + "/metrics": {"GET": queues.get_metrics},
    _QUEUE_PATH + "/purge": {"GET": queues.get_purge_status, "POST": queues.purge_queue},
    _QUEUE_PATH + "/consumers": {
        "GET": consumers.list_consumers,
        "POST": consumers.create_consumer,
    },
    _QUEUE_PATH + "/consumers/{consumer_id}": {
        "GET": consumers.get_consumer,
        "PUT": consumers.replace_consumer,
        "DELETE": consumers.delete_consumer,
    },
}


def build_routes(app: App, json_body_encoding: JsonBodyEncoding) -> list[Route]:
    if json_body_encoding not in ("base64", "plain"):
        raise InvalidValue(
            f'json_body_encoding must be "base64" or "plain", '
            f"not {format_value(json_body_encoding)}."
        )
    api_routes = [
        Route(path, create_endpoint(app, handler, json_body_encoding), methods=[method])
        for path, handlers in _HANDLERS.items()
        for method, handler in handlers.items()
    ]
    methods = ["GET", "POST", "PUT", "PATCH", "DELETE"]
    return [
        *api_routes,
        Route(
            "/{rest:path}",
            create_endpoint(app, _reject_unknown_route, json_body_encoding),
            methods=methods,
        ),
    ]


def get_required_access(method: str, path: str) -> Literal["read", "send", "admin"]:
    """Return the lowest token level for a request. A pull leases messages, so it needs "admin"."""
    if method in ("GET", "HEAD") or (method == "POST" and _PEEK_PATH.fullmatch(path)):
        return "read"
    return "send" if method == "POST" and _PUSH_PATH.fullmatch(path) else "admin"


def _reject_unknown_route(request: ApiRequest) -> None:
    raise ApiError(
        404, ROUTE_NOT_FOUND, "The Queues API has no such route, or not with this method."
    )
