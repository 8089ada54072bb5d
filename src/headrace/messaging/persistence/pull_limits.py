"""Admission of pulls. A pulled batch counts as one invocation until its lease ends."""

from headrace.domain.limit_key import format_limit_key, is_queue_key
from headrace.domain.records import JOBS
from headrace.messaging.persistence.queues import LimitedLease, QueueRepository
from headrace.messaging.policy.delivery import DeliverySettings
from headrace.messaging.records import DeliveryPaused
from headrace.policy.admission.alternatives import select_limits
from headrace.policy.limits.quota import QuotaCap, record_spend
from headrace.policy.limits.state import Block, LeasedCapacity, Limit, check_limits

# No partition has this id, so a pull never takes capacity that is reserved for a waiting job.
_NO_PARTITION_ID = 0


def load_pull_limits(queues: QueueRepository, name: str) -> list[Limit]:
    """Return the limits of a pull from `name`, or raise `DeliveryPaused` if one is paused."""
    spec, now = queues.get_pull_spec(name), queues.tx.now
    limits = queues.limits.get_partition_limits(spec.partition)
    limits = select_limits(spec.partition, limits, _NO_PARTITION_ID, spec.cost, 1, now).limits
    for limit in limits:
        if limit.paused:
            raise DeliveryPaused(
                f"The {format_limit_key(limit.key)} is paused, so a pull delivers nothing."
            )
    # A queue that was created over HTTP is undeclared, and has no caps.
    return [limit for limit in limits if limit.declared or not is_queue_key(limit.key)]


def has_pull_capacity(
    queues: QueueRepository, name: str, limits: list[Limit], delivery: DeliverySettings
) -> bool:
    """Return whether one more batch fits `limits` and `max_concurrency`."""
    record, spec, now = queues[name], queues.get_pull_spec(name), queues.tx.now
    concurrency = len(record.running) + record.count_leases(now)
    if delivery.max_concurrency and concurrency >= delivery.max_concurrency:
        return False
    result = check_limits(limits, _NO_PARTITION_ID, spec.partition.priority, spec.cost, 1, now)
    return not isinstance(result, Block)


def acquire_pull_limits(
    queues: QueueRepository,
    name: str,
    limits: list[Limit],
    delivery: DeliverySettings,
    holder_id: int,
    expires_at: float,
) -> None:
    """Count the lease `holder_id` in `limits`. Call this before storing its ranges.

    A lease is stored only where a cap bounds how many there can be.
    """
    cost, held_keys = queues.get_pull_spec(name).cost, []
    for limit in limits:
        limit.record_usage(cost | {JOBS: 1}, queues.tx.now)
        record_spend(limit.caps, limit, cost, queues.tx.now)
        held_caps = [cap for cap in limit.caps if not cap.period and not isinstance(cap, QuotaCap)]
        if any(cap.get_required(cost) for cap in held_caps):
            limit.record.leases[holder_id] = LeasedCapacity(cost, expires_at)
            held_keys.append(limit.key)
    if held_keys or delivery.max_concurrency:
        queues[name].limited_leases[holder_id] = LimitedLease(held_keys, expires_at)
