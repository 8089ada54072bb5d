"""The records that `QueueAdmin` and `MessageBroker` accept and return."""

from typing import Any

from msgspec import Struct

from headrace.domain.errors import InvalidState, InvalidValue
from headrace.messaging.policy.delivery import DeliverySettings


class Setting(Struct, frozen=True):
    """An unvalidated value, and the caller's name for it, which error messages use."""

    value: Any
    parameter_name: str


class ConsumerInfo(Struct, frozen=True):
    type: str  # "worker" or "http_pull".
    script_name: str | None
    created_at: float


class QueueInfo(Struct, frozen=True, kw_only=True):
    """A queue's configuration. Times are Unix timestamps, or 0 if the event has not happened."""

    name: str
    created_at: float
    modified_at: float
    paused: bool
    settings: DeliverySettings
    pull_batch_size: int
    consumer: ConsumerInfo | None
    purge_started_at: float
    purge_completed: bool


class BacklogMetrics(Struct, frozen=True):
    message_count: int
    byte_count: int
    oldest_sent_at: float | None


class MessageGroup(Struct, frozen=True):
    """Bodies to send with the same options."""

    bodies: list[Any]  # Values decoded from JSON.
    delay: float | None  # None means the queue's `delivery_delay`.
    is_text: bool


class Lease(Struct, frozen=True):
    """The right to acknowledge or retry one message of one pull."""

    message_id: int
    holder_id: int


class RemoteMessage(Struct):
    """A message as a pull or a peek returns it."""

    id: int
    holder_id: int | None  # Identifies the lease, for a pulled message.
    body: str  # The text itself if `is_text`, and otherwise JSON.
    is_text: bool
    attempts: int  # Deliveries so far, including that of the pull.
    sent_at: float


class BodyTooLarge(InvalidValue):
    """A message body exceeds the maximum size."""


class DeliveryPaused(InvalidState):
    """The queue, or a group of its consumer, is paused."""
