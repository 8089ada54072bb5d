"""Sending messages, subject to each queue's `max_backlog`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from headrace.database.client import Client
from headrace.database.transaction import Transaction
from headrace.domain.errors import BacklogFull
from headrace.domain.limit_key import make_queue_key, split_limit_key
from headrace.engine.backlog_check import check_counts
from headrace.engine.producer_limits import load_scopes, open_limits
from headrace.messaging.persistence.send import NewMessages, insert_messages
from headrace.messaging.policy.batching import PENDING_STAGES
from headrace.tasks.registry import Registry

if TYPE_CHECKING:
    from headrace.database.group_commit import GroupCommitter
    from headrace.engine.repositories.limits import LimitRepository

type SendResult = list[str] | BacklogFull  # The ids of the messages, or why none was stored.


def send_messages(
    tx: Transaction, registry: Registry, requests: Sequence[NewMessages]
) -> list[SendResult]:
    """Store the `requests` that fit their queues' `max_backlog`, and return each one's result."""
    errors = find_backlog_errors(tx, registry, [(r.queue, len(r.bodies)) for r in requests])
    accepted = [request for index, request in enumerate(requests) if index not in errors]
    ids = iter(insert_messages(tx, accepted))
    return [errors.get(index) or next(ids) for index in range(len(requests))]


def find_backlog_errors(
    tx: Transaction, registry: Registry, counts: Sequence[tuple[str, int]]
) -> dict[int, BacklogFull]:
    """Return, by index, the error of each (queue, message count) that does not fit."""
    if not (scopes := load_scopes(tx).backlog_scopes + registry.backlog_keys):
        return {}
    requests: list[dict[str, int]] = [
        {key: count} if count and (key := make_queue_key(queue)) in scopes else {}
        for queue, count in counts
    ]
    if not any(requests):
        return {}
    limits = open_limits(tx, registry.get_local_manifest)
    return check_counts(limits, requests, _count_waiting_messages, "messages")


def _count_waiting_messages(limits: LimitRepository, key: str) -> int:
    from headrace.messaging.persistence.queues import QueueRepository

    _, name = split_limit_key(key)
    counts = QueueRepository.open_read_only(limits, name)[name].counts
    return sum(counts[stage] for stage in PENDING_STAGES)


def create_committer(client: Client, registry: Registry) -> GroupCommitter[NewMessages, SendResult]:
    from headrace.database.group_commit import GroupCommitter

    return GroupCommitter(lambda requests: client.run_write(send_messages, registry, requests))
