"""The dashboard, the JSON API, the metrics and the Cloudflare Queues API, as one ASGI app."""

from headrace.domain.errors import format_missing_extra

try:
    from headrace.web.events import create_event_response
    from headrace.web.site import asgi
except ModuleNotFoundError as error:
    error.add_note(format_missing_extra("headrace.web", "web", error))
    raise

__all__ = ["asgi", "create_event_response"]
