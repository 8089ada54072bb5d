"""Handlers that push, pull and acknowledge messages."""

import re
from base64 import b64encode
from itertools import groupby
from operator import attrgetter
from typing import Any, Final, Literal

from msgspec import Struct

from headrace.domain.errors import InvalidValue
from headrace.domain.units import parse_duration, parse_milliseconds
from headrace.domain.validation import format_value
from headrace.messaging.records import Lease, MessageGroup, RemoteMessage
from headrace.web.cloudflare import views
from headrace.web.cloudflare.envelope import TOO_MANY_MESSAGES, ApiError
from headrace.web.cloudflare.request import ApiRequest

MAX_MESSAGES_PER_REQUEST: Final = 10_000

_REF: Final = re.compile(r"[0-9]{1,18}")
_LEASE_ID: Final = re.compile(r"([0-9]{1,18})\.([0-9]{1,18})")


class PushBody(Struct, gc=False):
    body: Any
    content_type: Literal["json", "text"] = "json"
    delay_seconds: float | None = None


class BulkPushBody(Struct):
    messages: list[PushBody]
    delay_seconds: float | None = None


class PullBody(Struct):
    batch_size: float | None = None
    visibility_timeout_ms: float | None = None
    visibility_timeout: float | None = None  # Also in milliseconds.


class PeekBody(Struct):
    batch_size: float | None = None


class RefEntry(Struct):
    ref: str


class PurgeBody(Struct):
    refs: list[RefEntry]


class LeaseEntry(Struct):
    lease_id: str
    delay_seconds: float | None = None


class AckBody(Struct):
    acks: list[LeaseEntry] = []
    retries: list[LeaseEntry] = []


def push_message(request: ApiRequest) -> object:
    return _send_messages(request, [request.parse_body(PushBody)], None)


def push_batch(request: ApiRequest) -> object:
    body = request.parse_body(BulkPushBody)
    _validate_count(len(body.messages))
    return _send_messages(request, body.messages, _parse_delay(body.delay_seconds))


def _send_messages(
    request: ApiRequest, messages: list[PushBody], default_delay: float | None
) -> object:
    groups = []
    for (delay, content_type), run in groupby(
        messages, attrgetter("delay_seconds", "content_type")
    ):
        bodies, is_text = [message.body for message in run], content_type == "text"
        for body in bodies if is_text else ():
            if not isinstance(body, str):
                raise InvalidValue(
                    f'A body of the content_type "text" must be a string, not {format_value(body)}.'
                )
        delay = default_delay if delay is None else _parse_delay(delay)
        groups.append(MessageGroup(bodies, delay, is_text))
    metrics = request.broker.send_messages(request.resolve_queue_name(), groups)
    return {"metadata": {"metrics": views.format_metrics(metrics)}}


def pull_messages(request: ApiRequest) -> object:
    body = request.parse_body(PullBody)
    timeout = body.visibility_timeout_ms
    if timeout is None:
        timeout = body.visibility_timeout
    if timeout is not None:
        timeout = parse_milliseconds(timeout, "visibility_timeout_ms")
    name = request.resolve_queue_name()
    messages, metrics = request.broker.pull_messages(name, body.batch_size, timeout)
    return {
        "message_backlog_count": metrics.message_count,
        "messages": [
            _format_message(request, message, lease_id=f"{message.id}.{message.holder_id}")
            for message in messages
        ],
        "metadata": {"metrics": views.format_metrics(metrics)},
    }


def peek_messages(request: ApiRequest) -> object:
    body = request.parse_body(PeekBody)
    messages = request.broker.peek_messages(request.resolve_queue_name(), body.batch_size)
    return {
        "messages": [_format_message(request, message, ref=str(message.id)) for message in messages]
    }


def purge_messages(request: ApiRequest) -> object:
    refs = [entry.ref for entry in request.parse_body(PurgeBody).refs]
    _validate_count(len(refs))
    ids = {ref: int(ref) for ref in refs if _REF.fullmatch(ref)}
    purged_ids = request.broker.purge_messages(request.resolve_queue_name(), set(ids.values()))
    return {
        "errors": [
            {"message": f"{format_value(ref)} is not a ref."} for ref in refs if ref not in ids
        ],
        "warnings": {
            ref: "The message is not in this queue."
            for ref, id in ids.items()
            if id not in purged_ids
        },
    }


def _format_message(request: ApiRequest, message: RemoteMessage, **fields: str) -> dict[str, Any]:
    is_plain = message.is_text or request.json_body_encoding == "plain"
    return {
        "id": str(message.id),
        "body": message.body if is_plain else b64encode(message.body.encode()).decode(),
        "timestamp_ms": int(message.sent_at * 1000),
        "attempts": message.attempts,
        "metadata": {"CF-Content-Type": "text" if message.is_text else "json"},
        **fields,
    }


def ack_messages(request: ApiRequest) -> object:
    body = request.parse_body(AckBody)
    _validate_count(len(body.acks) + len(body.retries))
    lease_ids: dict[Lease, str] = {}
    warnings: dict[str, str] = {}

    def parse_lease(lease_id: str) -> Lease | None:
        if (match := _LEASE_ID.fullmatch(lease_id)) is None:
            warnings[lease_id[:255]] = "This is not a lease_id."
            return None
        lease = Lease(int(match[1]), int(match[2]))
        lease_ids[lease] = lease_id
        return lease

    acks = [lease for entry in body.acks if (lease := parse_lease(entry.lease_id))]
    retry_delays: dict[Lease, float | None] = {}
    for entry in body.retries:
        delay = _parse_delay(entry.delay_seconds)
        if lease := parse_lease(entry.lease_id):
            retry_delays.setdefault(lease, delay)
    applied = request.broker.apply_acks(request.resolve_queue_name(), acks, retry_delays)
    for lease in lease_ids.keys() - applied:
        warnings[lease_ids[lease]] = "The message is already acknowledged, or the lease has ended."
    ack_count = len(applied.intersection(acks))
    return {"ackCount": ack_count, "retryCount": len(applied) - ack_count, "warnings": warnings}


def _parse_delay(delay_seconds: float | None) -> float | None:
    return None if delay_seconds is None else parse_duration(delay_seconds, "delay_seconds")


def _validate_count(message_count: int) -> None:
    if message_count > MAX_MESSAGES_PER_REQUEST:
        raise ApiError(
            413,
            TOO_MANY_MESSAGES,
            f"A request may hold {MAX_MESSAGES_PER_REQUEST:,} messages, not {message_count:,}.",
        )
