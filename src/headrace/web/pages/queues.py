"""The queues, one queue with its dead letters, and its consumer's settings."""

from typing import Literal

from headrace import App
from headrace.app.operator_text import pluralize
from headrace.domain.errors import InvalidValue
from headrace.domain.limit_key import make_queue_key
from headrace.web import charts
from headrace.web.endpoint import Endpoints
from headrace.web.filters import parse_setting_field
from headrace.web.render import PAGE_SIZE, View, make_toast

endpoints = Endpoints()


@endpoints.get("/queues")
def list_queues(app: App) -> View:
    return View("queues.html", overview=app.overview(), consumers=app.message_queues())


@endpoints.get("/queue")
def show_queue(
    app: App, name: str, since: charts.Period = "15m", offset: int = 0, failed_offset: int = 0
) -> View:
    statuses = {queue.name: queue for queue in app.message_queues()}
    if (status := statuses.get(name)) is None:
        return _show_job_queue(app, name, since)
    messages, dead_letter_queue = app.messages(name), statuses.get(status.dead_letter_queue or "")
    return View(
        "queue_messages.html",
        status=status,
        since=since,
        charts=charts.build_consumer_charts(app, status, since),
        offsets={"offset": offset, "failed_offset": failed_offset},
        waiting=messages.peek(PAGE_SIZE, failed=False, offset=offset),
        failed=messages.peek(PAGE_SIZE, failed=True, offset=failed_offset),
        is_dead_letter_queue=any(queue.dead_letter_queue == name for queue in statuses.values()),
        dead_letter_queue=dead_letter_queue,
        dead_letters=app.messages(dead_letter_queue.name).peek() if dead_letter_queue else [],
        job_counts=app.counts(name),
    )


def _show_job_queue(app: App, name: str, since: charts.Period) -> View:
    overview = app.overview()
    queues = [queue for queue in overview.queues if queue.name == name]
    return View(
        "queue_jobs.html",
        name=name,
        limit=app.limits(make_queue_key(name)),
        since=since,
        charts=charts.build_job_charts(app, since, queues, name),
        counts=app.counts(name),
        waits=[wait for wait in overview.waits if wait.queue == name],
    )


@endpoints.get("/queue/settings")
def show_queue_settings(app: App, name: str, since: charts.Period = "15m") -> View:
    status = app.messages(name).status()
    return View(
        "queue_settings.html",
        status=status,
        since=since,
        charts=charts.build_consumer_charts(app, status, since),
        limit=app.limits(make_queue_key(name)),
    )


@endpoints.post("/queue/concurrency")
def set_concurrency(
    app: App,
    name: str,
    mode: Literal["auto", "fixed", "declared"],
    max_concurrency: str | None = None,  # Parsed only if `mode` is "fixed".
) -> View:
    if mode == "fixed" and max_concurrency is None:
        raise InvalidValue("Give a maximum from 1 to 250, or choose automatic.")
    value: object = None
    if mode == "fixed" and max_concurrency:
        value = parse_setting_field(max_concurrency)
    elif mode == "auto" and app.messages(name).status().declared_max_concurrency:
        value = "auto"  # Otherwise automatic is the declared value, and needs no override.
    app.set_limit(make_queue_key(name), max_concurrency=value)
    description = {"auto": "automatic", "fixed": max_concurrency, "declared": "as declared"}[mode]
    return make_toast(f'The maximum concurrency of "{name}" is now {description}.')


@endpoints.post("/queue/redrive")
def redrive_messages(app: App, name: str, to: str | None = None, to_source: bool = False) -> View:
    count = app.messages(name).redrive(to=to, to_source=to_source)
    destination = "their source queues" if to_source else f'"{to or name}"'
    message = f"Sent {pluralize(count, 'message')} back to {destination}."
    return make_toast(message, "good" if count else "warn")


@endpoints.post("/queue/purge")
def purge_messages(app: App, name: str) -> View:
    return make_toast(f'Deleted {pluralize(app.messages(name).purge(), "message")} from "{name}".')
