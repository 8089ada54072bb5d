"""What happens to a message after a delivery: acknowledge, retry, fail or release."""

from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from headrace.domain.records import OUT_OF_MEMORY, ExitReason, Outcome, TraceHeaders
from headrace.messaging.policy.batching import ACK, Decision, MessageRange, Stage, shrink_batch_size
from headrace.messaging.policy.delivery import DeliverySettings
from headrace.policy.retries import compute_backoff

MAX_ERROR_LENGTH: Final = 1_000


class RangeHeader(NamedTuple):
    """A message range as a worker receives it."""

    first_id: int
    message_count: int
    attempt: int
    sent_at: float
    trace_headers: TraceHeaders | None


class Decisions(Struct, omit_defaults=True):
    """The decisions that a consumer's code made, by message id."""

    acked: list[int] = []
    others: dict[int, Decision] = {}
    # The results of a `retry_delay` function, by attempt number.
    delays: dict[int, float] = {}


def is_worker_crash(outcome: Outcome) -> bool:
    """Whether the invocation's worker crashed, or was killed for exceeding its memory."""
    if outcome.exit_reason is ExitReason.INTERRUPTED and outcome.failure:
        return outcome.failure.type == OUT_OF_MEMORY
    return outcome.exit_reason is ExitReason.CRASHED


def decide_default(outcome: Outcome, isolated: bool) -> Decision:
    """Return the decision for the messages that an invocation left undecided.

    `isolated` is whether the invocation had a worker to itself.
    """
    error = str(outcome.failure)[:MAX_ERROR_LENGTH] if outcome.failure else None
    match outcome.exit_reason:
        case ExitReason.RETURNED:
            return ACK
        case ExitReason.RAISED:
            return Decision("fail" if outcome.retry_after is None else "retry", error=error)
        # In a shared worker, another job may have caused it.
        case _ if isolated and is_worker_crash(outcome):
            return Decision("retry", error=error)
        case _:
            return Decision("release", outcome.retry_after)


def release_range(message_range: MessageRange, delay: float | None, now: float) -> MessageRange:
    """Return the range to its queue, at its original position or after `delay` seconds."""
    stage = Stage.ISOLATED if message_range.isolated else Stage.WAITING
    due_at = now + delay if delay else message_range.enqueued_at
    return replace(message_range, stage=stage, holder_id=None, due_at=due_at)


def retry_range(
    message_range: MessageRange,
    decision: Decision,
    delivery: DeliverySettings,
    now: float,
    jitter: float,
    failed_batch_size: int = 0,
) -> MessageRange:
    """Count a failed delivery, and return the range as pending or, with no retry left, failed.

    `jitter` is a random number in [0, 1). `failed_batch_size` is the size of the batch if the
    consumer raised, and otherwise 0.
    """
    attempts = message_range.attempts + 1
    attempts_left = delivery.max_retries + 1 - attempts
    error = decision.error or message_range.error
    retried = replace(release_range(message_range, None, now), attempts=attempts, error=error)
    if decision.action == "fail" or attempts_left <= 0:
        error = error or f"Its consumer asked for a retry on delivery {attempts}, the last."
        return replace(retried, stage=Stage.FAILED, due_at=now, error=error)
    delay = delivery.retry_delay if decision.delay is None else decision.delay
    retried.due_at = now + (compute_backoff(attempts, jitter) if delay is None else delay)
    if failed_batch_size:
        retried.max_batch_size = shrink_batch_size(failed_batch_size, attempts_left)
    return retried


def reset_range(message_range: MessageRange, now: float, source_queue: str | None) -> MessageRange:
    """Return the range with no attempts, for a redrive or dead-lettering. It keeps a send delay."""
    start = max(now, message_range.enqueued_at)
    return MessageRange(
        *(message_range.first_id, message_range.sizes, message_range.sent_at, start, start),
        is_text=message_range.is_text,
        error=message_range.error,
        headers=message_range.headers,
        source_queue=source_queue,
    )
