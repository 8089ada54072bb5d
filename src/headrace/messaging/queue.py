"""`Queue`, the handle that sends messages to a queue and inspects it."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Final

from headrace.domain.errors import BacklogFull, InvalidValue
from headrace.domain.units import Duration, parse_duration
from headrace.domain.validation import format_value, validate_integer, validate_name
from headrace.messaging.persistence.send import NewMessages
from headrace.messaging.persistence.submit import SendResult, create_committer, send_messages
from headrace.serialization import Codec
from headrace.serialization.record_types import is_record_class
from headrace.serialization.value import get_class_codec
from headrace.tasks import tracing
from headrace.tasks.app_core import AppCore, make_async
from headrace.tasks.current_job import require_outside_workflow

if TYPE_CHECKING:
    from headrace.messaging.persistence.peek import MessageStatus
    from headrace.messaging.persistence.queues import QueueRepository
    from headrace.messaging.persistence.samples import Sample
    from headrace.messaging.persistence.status import QueueStatus

MAX_PEEK: Final = 10_000

_JSON_CODEC: Final = Codec(
    advice="Send JSON's own types, a dataclass, a Struct or a pydantic model."
)
_JSON_TYPES: Final = frozenset({dict, list, str, int, float, bool})


class Queue:
    def __init__(self, app: AppCore, name: str) -> None:
        self.app, self.name = app, name

    def __repr__(self) -> str:
        return f"<Queue {self.name}>"

    def send(self, body: Any, delay: Duration | None = None, *, connection: object = None) -> str:
        """Return the message's id once it is durable, or is in the transaction of `connection`."""
        return self._store_messages(self._prepare_message(body, delay), connection)[0]

    async def asend(
        self, body: Any, delay: Duration | None = None, *, connection: object = None
    ) -> str:
        return (await self._astore_messages(self._prepare_message(body, delay), connection))[0]

    def send_batch(
        self, bodies: Iterable[Any], delay: Duration | None = None, *, connection: object = None
    ) -> list[str]:
        """Send all of the messages or none, and return their ids."""
        return self._store_messages(self._prepare_batch(bodies, delay), connection)

    async def asend_batch(
        self, bodies: Iterable[Any], delay: Duration | None = None, *, connection: object = None
    ) -> list[str]:
        return await self._astore_messages(self._prepare_batch(bodies, delay), connection)

    def _encode_body(self, body: Any, label: str) -> bytes:
        """Encode `body` as JSON, by its own class or else by the consumer's annotation."""
        body_type: type = type(body)
        is_record = body_type not in _JSON_TYPES and is_record_class(body_type)
        try:
            return (get_class_codec(body_type) if is_record else _JSON_CODEC).encode_bytes(
                body, label
            )
        except InvalidValue:
            from headrace.messaging.consumer import find_consumer

            consumer = find_consumer(self.app.registry, self.name)
            if consumer is None or consumer.codec.annotation is Any:
                raise
        return consumer.codec.encode_bytes(body, label)

    def _prepare_message(self, body: Any, delay: Duration | None) -> NewMessages:
        return self._build_request([self._encode_body(body, "The body")], delay)

    def _prepare_batch(self, bodies: Iterable[Any], delay: Duration | None) -> NewMessages:
        if isinstance(bodies, str | bytes | Mapping) or not isinstance(bodies, Iterable):
            raise InvalidValue(
                f"send_batch takes a list of bodies, not {format_value(bodies)}. For one, use send."
            )
        encoded: list[bytes] = []
        for body in bodies:
            try:
                encoded.append(self._encode_body(body, "Its body"))
            except InvalidValue as error:
                raise InvalidValue(f"Message {len(encoded)} of send_batch: {error}") from error
        return self._build_request(encoded, delay)

    def _build_request(self, bodies: list[bytes], delay: Duration | None) -> NewMessages:
        require_outside_workflow()
        return NewMessages(
            self.name, bodies, None if delay is None else parse_duration(delay, "The delay")
        )

    def _store_messages(self, messages: NewMessages, connection: object) -> list[str]:
        with tracing.trace_send(messages) as record_ids:
            results = self.app.client.write_on_connection(
                connection, send_messages, self.app.registry, [messages]
            )
            record_ids(ids := _unwrap_ids(*results))
        return ids

    async def _astore_messages(self, messages: NewMessages, connection: object) -> list[str]:
        with tracing.trace_send(messages) as record_ids:
            if connection is None:
                committer = self.app.client.get_singleton(create_committer, self.app.registry)
                results = await committer.submit_items([messages])
            else:
                results = await self.app.client.awrite_on_connection(
                    connection, send_messages, self.app.registry, [messages]
                )
            record_ids(ids := _unwrap_ids(*results))
        return ids

    def status(self) -> QueueStatus:
        from headrace.messaging.persistence import status

        return read_queues(self.app, status.get_status, self.name)

    def peek(
        self, limit: int = 20, *, failed: bool | None = None, offset: int = 0
    ) -> list[MessageStatus]:
        """List messages without delivering them. `failed` selects failed ones, or the others."""
        from headrace.messaging.persistence.peek import peek_messages

        count = validate_integer(limit, "The limit", 1, MAX_PEEK)
        offset = validate_integer(offset, "The offset")
        return read_queues(self.app, peek_messages, self.name, count, failed, offset)

    def series(self, since: Duration = "1h") -> list[Sample]:
        """Return the backlog, concurrency and errors every 10 s, for up to the last day."""
        from headrace.messaging.persistence import samples

        return self.app.client.run_read(
            samples.load_samples, self.name, parse_duration(since, "since")
        )

    def redrive(self, to: str | Queue | None = None, *, to_source: bool = False) -> int:
        """Reset the failed messages' attempts and requeue them, and return their count.

        With `to`, move them and the waiting messages to that queue. If its dead letters come here,
        those of other queues stay. With `to_source`, return each dead letter to its `source_queue`.
        """
        from headrace.messaging.persistence.redrive import build_router, redrive_messages

        target = to.name if isinstance(to, Queue) else to
        if target is not None:
            if to_source:
                raise InvalidValue("A redrive takes either to or to_source, not both.")
            require_queue(self.app, target, "The queue to redrive to")
        router = read_queues(self.app, build_router, self.name, target, to_source)
        include_pending = to_source or target not in (None, self.name)
        return redrive_messages(self.app.client, self.name, router, include_pending)

    def purge(self) -> int:
        """Delete every message, and return their count."""
        from headrace.messaging.persistence import operations

        return operations.purge_queue(self.app.client, self.name)

    astatus = make_async(status)
    apeek = make_async(peek)
    aseries = make_async(series)
    aredrive = make_async(redrive)
    apurge = make_async(purge)


def read_queues[**P, T](
    app: AppCore,
    operation: Callable[Concatenate[QueueRepository, P], T],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    """Run `operation` on a `QueueRepository` in a read transaction."""
    from headrace.engine.repositories.limits import LimitRepository
    from headrace.engine.repositories.supervisors import SupervisorRegistry
    from headrace.messaging.persistence.queues import QueueRepository

    local_manifest = app.registry.get_local_manifest()
    return app.client.run_read(
        lambda tx: operation(
            QueueRepository.open_read_only(LimitRepository(SupervisorRegistry(tx), local_manifest)),
            *args,
            **kwargs,
        )
    )


def require_queue(app: AppCore, name: str, label: str) -> str:
    """Return `name` if a queue has it, and otherwise raise `NotFound`."""
    validated = validate_name(name, label)
    read_queues(app, lambda queues: queues.require_queue(validated))
    return validated


def _unwrap_ids(result: SendResult) -> list[str]:
    if isinstance(result, BacklogFull):
        raise result
    return result
