"""A queue's status, including the reason for its current concurrency."""

from msgspec import Struct

from headrace.domain.limit_key import make_queue_key
from headrace.domain.records import Partition
from headrace.domain.units import format_duration
from headrace.engine.explain import explain_block, explain_worker_wait
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.messaging.persistence.batches import count_due_batches
from headrace.messaging.persistence.queues import QueueRepository
from headrace.messaging.policy.batching import Stage
from headrace.messaging.policy.delivery import DeliverySettings
from headrace.messaging.policy.retention import forecast_expiry


class QueueStatus(Struct, frozen=True, kw_only=True):
    name: str
    consumer: str | None
    backlog: int  # Not yet acknowledged: waiting, delayed or being delivered.
    backlog_bytes: int
    oldest_age: float
    failed: int
    sent: int
    acked: int
    expired: int
    errors: int  # Invocations that failed.
    last_error: str | None
    concurrency: int
    ceiling: int
    max_concurrency: int | None  # The effective setting. None means automatic.
    declared_max_concurrency: int | None
    paused: bool
    dead_letter_queue: str | None
    reason: str
    warning: str | None


class QueueSummary(Struct, frozen=True):
    """A queue's row in the overview."""

    queue: str
    backlog: int
    oldest_age: float | None
    failed: int
    concurrency: int
    reason: str
    warning: str | None


def list_statuses(queues: QueueRepository) -> list[QueueStatus]:
    names = queues.list_names(include_unused=False)
    queues.load_records(names)
    queues.limits.load_records(make_queue_key(name) for name in names)
    return [get_status(queues, name) for name in names]


def list_summaries(queues: QueueRepository) -> list[QueueSummary]:
    return [
        QueueSummary(
            s.name, s.backlog, s.oldest_age or None, s.failed, s.concurrency, s.reason, s.warning
        )
        for s in list_statuses(queues)
    ]


def get_status(queues: QueueRepository, name: str) -> QueueStatus:
    record, delivery = queues[name], queues.resolve_settings(name)
    spec = queues.get_consumer_spec(name)
    age = queues.tx.now - oldest.enqueued_at if (oldest := queues.find_oldest_range(name)) else 0.0
    return QueueStatus(
        name=name,
        consumer=spec.partition.task if spec else None,
        backlog=record.backlog,
        backlog_bytes=record.backlog_bytes,
        oldest_age=age,
        failed=record.counts[Stage.FAILED],
        sent=record.sent,
        acked=record.acked,
        expired=record.expired,
        errors=record.errors,
        last_error=record.last_error,
        concurrency=len(record.running),
        ceiling=min(record.autoscaler.ceiling, delivery.effective_max_concurrency),
        max_concurrency=delivery.max_concurrency,
        declared_max_concurrency=DeliverySettings.from_settings(
            queues.get_declared_settings(name), {}
        ).max_concurrency,
        paused=queues.is_paused(name),
        dead_letter_queue=delivery.dead_letter_queue,
        reason=_explain_concurrency(queues, name, delivery),
        warning=_build_expiry_warning(queues, name, delivery, age),
    )


def is_out_of_workers(supervisors: SupervisorRegistry, partition: Partition) -> bool:
    """Return whether no live supervisor would accept a job of `partition` now."""
    return all(
        server.metadata.draining or partition.placement_key in server.metadata.refusal_reasons
        for server in supervisors.list_serving(partition)
    )


def _explain_concurrency(queues: QueueRepository, name: str, delivery: DeliverySettings) -> str:
    """Return the first condition that limits the consumer's concurrency, as a sentence."""
    record, limits, now = queues[name], queues.limits, queues.tx.now
    autoscaler, running_count = record.autoscaler, len(record.running) + record.count_leases(now)
    if queues.is_paused(name):
        return f'paused: nothing is delivered until "{make_queue_key(name)}" is resumed'
    if (spec := queues.get_consumer_spec(name)) is None:
        pull_spec = queues.get_pull_spec(name)
        if record.counts[Stage.WAITING] and (
            block_reason := explain_block(limits, pull_spec.partition, pull_spec.cost, "a pull")
        ):
            return f"held by a limit: {block_reason}"
        return "no consumer: its messages wait until one is running, or they are pulled"
    if not limits.supervisors.list_serving(spec.partition):
        return "out of workers: no supervisor runs its consumer; start one with `headrace work`"
    ceiling = min(autoscaler.ceiling, delivery.effective_max_concurrency)
    failing_reason = (
        f"failing: errors have lowered concurrency to {ceiling}; the last was {record.last_error}"
    )
    if autoscaler.outage_count and record.backlog:
        return failing_reason
    if not count_due_batches(queues, name, delivery, 1):
        return "keeping up: no batch is waiting"
    if running_count >= delivery.effective_max_concurrency:
        source = "" if delivery.max_concurrency else ", the most that automatic scaling allows"
        return f"at max_concurrency of {delivery.effective_max_concurrency}{source}"
    if block_reason := explain_block(limits, spec.partition, spec.cost, "an invocation"):
        return f"held by a limit: {block_reason}"
    if is_out_of_workers(limits.supervisors, spec.partition):
        return (
            f"out of workers or memory: {explain_worker_wait(limits.supervisors, spec.partition)}"
        )
    if autoscaler.is_failing(now):
        return failing_reason
    return f"scaling up: batches are waiting, and the ceiling is {autoscaler.ceiling} so far"


def _build_expiry_warning(
    queues: QueueRepository, name: str, delivery: DeliverySettings, age: float
) -> str | None:
    """Return a warning if messages will reach `retention` at the current rates."""
    if delivery.retention is None:
        return None
    record = queues[name]
    arrival_rate, drain_rate = record.flow.compute_rates(queues.tx.now)
    # Messages that are delayed, or waiting for their batch to fill, are not falling behind.
    if age <= min(delivery.max_batch_timeout, delivery.retention / 2):
        return None
    seconds_left = forecast_expiry(
        delivery.retention, record.backlog, age, arrival_rate, drain_rate
    )
    if seconds_left is None:
        return None
    when = (
        f"will start to expire in about {format_duration(seconds_left)}"
        if seconds_left
        else "are expiring"
    )
    return (
        f"messages {when}: {arrival_rate:,.1f} a second arrive and {drain_rate:,.1f} leave, "
        f"and the retention is {format_duration(delivery.retention)}"
    )
