"""Queues, consumers and metrics in the JSON format of Cloudflare's API."""

from hashlib import blake2b
from typing import Any

from headrace.domain.units import to_datetime
from headrace.messaging.records import BacklogMetrics, QueueInfo


def compute_id(kind: str, name: str) -> str:
    """Derive an id from `name`, so that every server agrees on it and none is stored."""
    return blake2b(f"{kind}:{name}".encode(), digest_size=16).hexdigest()


def format_timestamp(timestamp: float) -> str | None:
    return to_datetime(timestamp).isoformat().replace("+00:00", "Z") if timestamp else None


def format_queue(queue: QueueInfo) -> dict[str, Any]:
    consumers = format_consumers(queue)
    return {
        "queue_id": compute_id("queue", queue.name),
        "queue_name": queue.name,
        "created_on": format_timestamp(queue.created_at),
        "modified_on": format_timestamp(queue.modified_at),
        "consumers": consumers,
        "consumers_total_count": len(consumers),
        "producers": [],
        "producers_total_count": 0,
        "settings": {
            "delivery_paused": queue.paused,
            "delivery_delay": queue.settings.delivery_delay,
            "message_retention_period": queue.settings.retention,
        },
    }


def format_consumers(queue: QueueInfo) -> list[dict[str, Any]]:
    """Return a list of the queue's one consumer, or an empty list."""
    consumer, delivery = queue.consumer, queue.settings
    if consumer is None:
        return []
    settings = {
        "batch_size": delivery.max_batch_size,
        "max_retries": delivery.max_retries,
        "retry_delay": delivery.retry_delay,
    }
    view: dict[str, Any] = {
        "consumer_id": compute_id("consumer", queue.name),
        "queue_name": queue.name,
        "type": consumer.type,
        "created_on": format_timestamp(consumer.created_at),
        "dead_letter_queue": delivery.dead_letter_queue or "",
        "settings": settings,
    }
    if consumer.type == "worker":
        # The SDKs read `script_name`, and wrangler reads `script`.
        view["script_name"] = view["script"] = consumer.script_name
        settings["max_wait_time_ms"] = round(delivery.max_batch_timeout * 1000)
        settings["max_concurrency"] = delivery.max_concurrency
    else:
        settings["batch_size"] = queue.pull_batch_size
        settings["visibility_timeout_ms"] = round(delivery.visibility_timeout * 1000)
    return [view]


def format_metrics(metrics: BacklogMetrics) -> dict[str, int]:
    return {
        "backlog_count": metrics.message_count,
        "backlog_bytes": metrics.byte_count,
        "oldest_message_timestamp_ms": int((metrics.oldest_sent_at or 0) * 1000),
    }
