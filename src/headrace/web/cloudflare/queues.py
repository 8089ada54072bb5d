"""Handlers that create, list, update, purge and delete queues."""

from typing import Final

from msgspec import Struct, field

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import validate_name
from headrace.messaging.records import Setting
from headrace.web.cloudflare import views
from headrace.web.cloudflare.envelope import Page
from headrace.web.cloudflare.request import ApiRequest

# Cloudflare's name for each of our settings.
_API_NAMES: Final = {"delivery_delay": "delivery_delay", "retention": "message_retention_period"}
MAX_PAGE_SIZE: Final = 1_000


class QueueSettings(Struct):
    delivery_paused: bool | None = None
    delivery_delay: float | None = None
    message_retention_period: float | None = None


class QueueBody(Struct):
    queue_name: str | None = None
    settings: QueueSettings = field(default_factory=QueueSettings)


class PurgeBody(Struct):
    delete_messages_permanently: bool = False


def list_queues(request: ApiRequest) -> Page:
    page = request.parse_integer("page", 1, 2**31)
    per_page = request.parse_integer("per_page", 100, MAX_PAGE_SIZE)
    names = set(request.query.getlist("name"))
    queues, total_count = request.admin.list_queues(names, (page - 1) * per_page, per_page)
    result_info = {
        "page": page,
        "per_page": per_page,
        "count": len(queues),
        "total_count": total_count,
        "total_pages": -(-total_count // per_page),
    }
    return Page(list(map(views.format_queue, queues)), result_info)


def create_queue(request: ApiRequest) -> object:
    body = request.parse_body(QueueBody)
    name, overrides = validate_name(body.queue_name, "queue_name"), _parse_overrides(body.settings)
    return views.format_queue(
        request.admin.create_queue(name, overrides, body.settings.delivery_paused)
    )


def get_queue(request: ApiRequest) -> object:
    return views.format_queue(request.admin.get_queue(request.resolve_queue_name()))


def replace_queue(request: ApiRequest) -> object:
    """Handle PUT, which resets omitted settings to their declared values."""
    name, settings = _parse_update(request)
    overrides = dict.fromkeys(_API_NAMES) | _parse_overrides(settings)
    return views.format_queue(
        request.admin.update_queue(name, overrides, bool(settings.delivery_paused))
    )


def edit_queue(request: ApiRequest) -> object:
    """Handle PATCH, which leaves omitted settings unchanged."""
    name, settings = _parse_update(request)
    return views.format_queue(
        request.admin.update_queue(name, _parse_overrides(settings), settings.delivery_paused)
    )


def delete_queue(request: ApiRequest) -> None:
    request.admin.delete_queue(request.resolve_queue_name())


def get_metrics(request: ApiRequest) -> object:
    return views.format_metrics(request.broker.get_metrics(request.resolve_queue_name()))


def purge_queue(request: ApiRequest) -> object:
    if not request.parse_body(PurgeBody).delete_messages_permanently:
        raise InvalidValue("A purge must be confirmed with delete_messages_permanently: true.")
    return views.format_queue(request.admin.purge_queue(request.resolve_queue_name()))


def get_purge_status(request: ApiRequest) -> object:
    queue = request.admin.get_queue(request.resolve_queue_name())
    if not queue.purge_started_at:
        return {}
    return {
        "started_at": views.format_timestamp(queue.purge_started_at),
        "completed": str(queue.purge_completed).lower(),
    }


def _parse_update(request: ApiRequest) -> tuple[str, QueueSettings]:
    body, name = request.parse_body(QueueBody), request.resolve_queue_name()
    if body.queue_name not in (None, name):
        request.admin.get_queue(name)  # An unknown queue is a 404, whatever the body says.
        raise InvalidValue("A queue cannot be renamed, because code refers to it by name.")
    return name, body.settings


def _parse_overrides(settings: QueueSettings) -> dict[str, Setting]:
    return {
        key: Setting(value, f"settings.{api_name}")
        for key, api_name in _API_NAMES.items()
        if (value := getattr(settings, api_name)) is not None
    }
