"""Handlers for a queue's consumer. Its settings are stored as overrides, like a deploy file's."""

from typing import Final, Literal

from msgspec import UNSET, Struct, UnsetType, field

from headrace.domain.errors import NotFound
from headrace.domain.units import parse_milliseconds
from headrace.domain.validation import format_value, validate_name
from headrace.messaging.records import Setting
from headrace.web.cloudflare import views
from headrace.web.cloudflare.request import ApiRequest

# Cloudflare's name for each of our settings.
_API_NAMES: Final = {
    "max_batch_size": "batch_size",
    "max_retries": "max_retries",
    "retry_delay": "retry_delay",
    "max_concurrency": "max_concurrency",
    "max_batch_timeout": "max_wait_time_ms",
    "visibility_timeout": "visibility_timeout_ms",
}


class ConsumerSettings(Struct):
    batch_size: float | None = None
    max_retries: float | None = None
    retry_delay: float | None = None
    max_concurrency: float | UnsetType | None = UNSET  # null means automatic scaling.
    max_wait_time_ms: float | None = None
    visibility_timeout_ms: float | None = None


class ConsumerBody(Struct):
    type: Literal["worker", "http_pull"] = "worker"
    script_name: str | None = None
    dead_letter_queue: str | None = None
    settings: ConsumerSettings = field(default_factory=ConsumerSettings)


def list_consumers(request: ApiRequest) -> object:
    return views.format_consumers(request.admin.get_queue(request.resolve_queue_name()))


def get_consumer(request: ApiRequest) -> object:
    name = _resolve_consumer_queue(request)
    if consumers := views.format_consumers(request.admin.get_queue(name)):
        return consumers[0]
    raise NotFound(f"The queue {format_value(name)} has no consumer.")


def create_consumer(request: ApiRequest) -> object:
    body = request.parse_body(ConsumerBody)
    return _save_consumer(request, request.resolve_queue_name(), body, replace=False)


def replace_consumer(request: ApiRequest) -> object:
    body = request.parse_body(ConsumerBody)
    return _save_consumer(request, _resolve_consumer_queue(request), body, replace=True)


def delete_consumer(request: ApiRequest) -> None:
    request.admin.delete_consumer(_resolve_consumer_queue(request))


def _resolve_consumer_queue(request: ApiRequest) -> str:
    """Return the queue's name, if the path's `consumer_id` is the id derived from that name."""
    name, consumer_id = request.resolve_queue_name(), request.path["consumer_id"]
    if consumer_id != views.compute_id("consumer", name):
        raise NotFound(
            f"The queue {format_value(name)} has no consumer {format_value(consumer_id)}."
        )
    return name


def _save_consumer(request: ApiRequest, name: str, body: ConsumerBody, replace: bool) -> object:
    overrides = {}
    for key, api_name in _API_NAMES.items():
        value, parameter_name = getattr(body.settings, api_name), f"settings.{api_name}"
        if value is None and key == "max_concurrency":
            value = "auto"
        if value is not None and value is not UNSET:
            if api_name.endswith("_ms"):
                value = parse_milliseconds(value, parameter_name, 0)
            overrides[key] = Setting(value, parameter_name)
    if body.dead_letter_queue:
        overrides["dead_letter_queue"] = Setting(body.dead_letter_queue, "dead_letter_queue")
    script_name = body.script_name and validate_name(body.script_name, "script_name")
    queue = request.admin.save_consumer(name, body.type, script_name, overrides, replace=replace)
    return views.format_consumers(queue)[0]
