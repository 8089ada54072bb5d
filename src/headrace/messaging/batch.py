"""`Batch` and `Message`, which a consumer receives, and acknowledges or retries."""

from collections.abc import Callable, Iterable
from datetime import datetime

from headrace.domain.units import Duration, parse_duration, to_datetime
from headrace.domain.validation import format_value
from headrace.messaging.policy.batching import ACK, Decision


def _build_retry(delay: Duration | None) -> Decision:
    return Decision("retry", None if delay is None else parse_duration(delay, "delay"))


class DecisionRecorder:
    """The first decision for each message of a batch. `on_acks` makes acknowledgements durable."""

    __slots__ = ("_on_acks", "decisions")

    def __init__(self, on_acks: Callable[[list[int]], None]) -> None:
        self.decisions: dict[int, Decision] = {}
        self._on_acks = on_acks

    def record_decision(self, message_ids: Iterable[int], decision: Decision) -> None:
        undecided_ids = [id for id in message_ids if id not in self.decisions]
        self.decisions.update(dict.fromkeys(undecided_ids, decision))
        if undecided_ids and decision is ACK:
            self._on_acks(undecided_ids)


class Message[T]:
    """One delivery of a message. The first `ack` or `retry` that covers it takes effect."""

    __slots__ = ("_message_id", "_recorder", "_sent_at", "attempts", "body")

    def __init__(
        self,
        message_id: int,
        body: T,
        attempts: int,
        sent_at: float,
        recorder: DecisionRecorder,
    ) -> None:
        self.body = body
        self.attempts = attempts
        self._message_id = message_id
        self._sent_at = sent_at
        self._recorder = recorder

    def __repr__(self) -> str:
        return f"Message(id={self.id!r}, body={format_value(self.body)}, attempts={self.attempts})"

    @property
    def id(self) -> str:
        """The message's id, which is the same on every delivery and in a dead-letter queue."""
        return str(self._message_id)

    @property
    def timestamp(self) -> datetime:
        """When the message was sent."""
        return to_datetime(self._sent_at)

    def ack(self) -> None:
        """Do not deliver the message again, even if the consumer then raises or crashes."""
        self._record_decision(ACK)

    def retry(self, delay: Duration | None = None) -> None:
        """Redeliver after `delay`, or the consumer's `retry_delay`. This uses an attempt."""
        self._record_decision(_build_retry(delay))

    def _record_decision(self, decision: Decision) -> None:
        self._recorder.record_decision([self._message_id], decision)


class Batch[T]:
    """One invocation's messages. Returning acknowledges the undecided; raising retries them."""

    __slots__ = ("_delivered", "messages", "queue")

    def __init__(self, queue: str, messages: list[Message[T]]) -> None:
        self.queue = queue
        self.messages = messages
        self._delivered = tuple(messages)  # A copy: the consumer may modify `messages`.

    def __repr__(self) -> str:
        return f"<Batch of {len(self._delivered)} from {self.queue!r}>"

    def ack_all(self) -> None:
        """Acknowledge every message that is still undecided."""
        self._record_decision(ACK)

    def retry_all(self, delay: Duration | None = None) -> None:
        """Retry every message that is still undecided."""
        self._record_decision(_build_retry(delay))

    def _record_decision(self, decision: Decision) -> None:
        if self._delivered:
            message_ids = [message._message_id for message in self._delivered]
            self._delivered[0]._recorder.record_decision(message_ids, decision)
