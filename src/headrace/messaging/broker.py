"""`MessageBroker`, the handle that sends, pulls and acknowledges for remote clients."""

from collections.abc import Mapping, Sequence, Set
from itertools import count
from typing import Any, Final

from headrace.database.transaction import Transaction
from headrace.domain.units import format_size
from headrace.domain.validation import validate_integer
from headrace.messaging.persistence import operations, pull
from headrace.messaging.persistence.access import load_queue, modify_queue, read_queue
from headrace.messaging.persistence.queues import QueueRepository
from headrace.messaging.persistence.send import NewMessages, insert_messages
from headrace.messaging.persistence.submit import find_backlog_errors
from headrace.messaging.persistence.transitions import LockedQueueRepository
from headrace.messaging.policy.batching import ACK, Decision, Stage
from headrace.messaging.policy.delivery import MAX_BATCH_SIZE
from headrace.messaging.records import (
    BacklogMetrics,
    BodyTooLarge,
    Lease,
    MessageGroup,
    RemoteMessage,
)
from headrace.serialization import MAX_BYTES, MAX_DEPTH
from headrace.serialization.bounds import check_bounds
from headrace.serialization.envelope import wrap_json
from headrace.serialization.record_types import encode_json
from headrace.tasks.app_core import AppCore

# Each send sums the send log for its metrics, and no supervisor may be running to drain the log.
SENDS_PER_DRAIN: Final = 50

_send_counter: Final = count(1)


class MessageBroker:
    """Every method raises `NotFound` if there is no queue called `name`."""

    def __init__(self, app: AppCore) -> None:
        self._app = app

    def get_metrics(self, name: str) -> BacklogMetrics:
        return read_queue(self._app, name, lambda queues: _measure_backlog(queues, name))

    def send_messages(self, name: str, groups: Sequence[MessageGroup]) -> BacklogMetrics:
        """Store all of the messages or none, and return metrics that include them."""
        requests = [
            NewMessages(name, _encode_bodies(group.bodies), group.delay, group.is_text)
            for group in groups
        ]

        def store_messages(tx: Transaction) -> BacklogMetrics:
            queues = load_queue(self._app, tx, name)
            total = sum(len(request.bodies) for request in requests)
            if errors := find_backlog_errors(tx, self._app.registry, [(name, total)]):
                raise errors[0]
            insert_messages(tx, requests)
            record = queues[name]  # Changed only for the metrics: it is never saved.
            for request in requests:
                record.counts[Stage.WAITING] += len(request.bodies)
                record.backlog_bytes += sum(map(len, request.bodies))
            return _measure_backlog(queues, name)

        # Drain before the write: an error after it would make the client send duplicates.
        if next(_send_counter) % SENDS_PER_DRAIN == 0:
            operations.drain_send_log(self._app.client)
        return self._app.client.run_write(store_messages)

    def pull_messages(
        self, name: str, batch_size: float | None, visibility_timeout: float | None
    ) -> tuple[list[RemoteMessage], BacklogMetrics]:
        """Lease due messages for `visibility_timeout` seconds. None means the queue's setting."""
        size = _validate_batch_size(batch_size)

        def lease_messages(
            queues: LockedQueueRepository,
        ) -> tuple[list[RemoteMessage], BacklogMetrics]:
            max_count = size or queues[name].pull_batch_size
            messages = pull.lease_messages(queues, name, max_count, visibility_timeout)
            return messages, _measure_backlog(queues, name)

        return modify_queue(self._app, name, lease_messages)

    def peek_messages(self, name: str, batch_size: float | None) -> list[RemoteMessage]:
        """Return the due messages that a pull would lease, without leasing them."""
        size = _validate_batch_size(batch_size)
        return read_queue(
            self._app,
            name,
            lambda queues: pull.peek_due_messages(
                queues, name, size or queues[name].pull_batch_size
            ),
        )

    def purge_messages(self, name: str, ids: Set[int]) -> set[int]:
        """Delete the messages `ids`, and return those that were in the queue."""
        return modify_queue(
            self._app, name, lambda queues: operations.purge_messages(queues, name, ids)
        )

    def apply_acks(
        self, name: str, acks: Sequence[Lease], retry_delays: Mapping[Lease, float | None]
    ) -> set[Lease]:
        """Acknowledge and retry messages, and return the leases for which that took effect.

        A lease that is in both `acks` and `retry_delays` is acknowledged.
        """
        decisions = dict.fromkeys(acks, ACK)
        for lease, delay in retry_delays.items():
            decisions.setdefault(lease, Decision("retry", delay))
        return modify_queue(
            self._app, name, lambda queues: pull.apply_acks(queues, name, decisions)
        )


def _validate_batch_size(batch_size: float | None) -> int | None:
    return (
        None
        if batch_size is None
        else validate_integer(batch_size, "batch_size", 1, MAX_BATCH_SIZE)
    )


def _encode_bodies(bodies: list[Any]) -> list[bytes]:
    encoded = [wrap_json(encode_json(body)) for body in bodies]
    max_size = max(map(len, encoded))
    if max_size > MAX_BYTES:
        raise BodyTooLarge(f"A body is larger than {format_size(MAX_BYTES)}.")
    # The bodies came from JSON, so only their depth can be invalid. A level takes two brackets.
    if max_size > 2 * MAX_DEPTH:
        for body, data in zip(bodies, encoded, strict=True):
            if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
                check_bounds(body, "A body")
    return encoded


def _measure_backlog(queues: QueueRepository, name: str) -> BacklogMetrics:
    record, oldest = queues[name], queues.find_oldest_range(name)
    return BacklogMetrics(
        max(record.backlog, 0), max(record.backlog_bytes, 0), oldest.sent_at if oldest else None
    )
