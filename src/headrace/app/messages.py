"""The `App` methods for message queues and their consumers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

from headrace.app.limits import Limits
from headrace.domain.errors import InvalidValue
from headrace.domain.units import Duration
from headrace.domain.validation import validate_name, validate_options
from headrace.messaging.queue import Queue, read_queues, require_queue
from headrace.policy.limits.settings import LimitOptions, list_setting_names
from headrace.tasks.app_core import make_async

if TYPE_CHECKING:
    from headrace.messaging.consumer import ConsumerOptions
    from headrace.messaging.persistence.status import QueueStatus


class Messages(Limits):
    def queue(
        self, name: str, *, retention: Duration | None = None, **limits: Unpack[LimitOptions]
    ) -> Queue:
        """Declare a queue, with any limits on its jobs and its consumer's invocations."""
        name = validate_name(name, "The name of a queue")
        settings = list_setting_names("queue", declarable_only=True)
        validate_options(limits, (*settings, "retention"), f'The queue "{name}"')
        if retention is not None:
            from headrace.messaging.policy.delivery import validate_setting

            label = f'The retention of the queue "{name}"'
            duration = validate_setting(name, "retention", retention, label)
            if self._get_declared_settings(name).setdefault("retention", duration) != duration:
                raise InvalidValue(f"{label} is declared twice, with different values.")
        self._declare("queue", name, limits)
        return Queue(self, name)

    def consumer[F: Callable[..., Any]](
        self, queue: str | Queue, /, **options: Unpack[ConsumerOptions]
    ) -> Callable[[F], F]:
        """Return a decorator that makes a function the consumer of `queue`, and declares it."""
        from headrace.messaging.consumer import Consumer, find_consumer
        from headrace.messaging.policy.dead_letters import require_no_cycle
        from headrace.messaging.policy.delivery import FEATURE

        name = validate_name(
            queue.name if isinstance(queue, Queue) else queue, "A consumer's queue"
        )

        def declare_consumer(fn: F) -> F:
            if existing := find_consumer(self.registry, name):
                raise InvalidValue(
                    f'The queue "{name}" already has the consumer "{existing.name}". '
                    "A queue can have only one."
                )
            consumer = Consumer(self.registry, name, fn, options)
            declared = self.registry.features.get(FEATURE, {}) | {name: consumer.settings}
            require_no_cycle(name, lambda queue: declared.get(queue, {}).get("dead_letter_queue"))
            for queue_name in (name, consumer.settings.get("dead_letter_queue", name)):
                self.queue(queue_name)
            self.registry.add_runnable(consumer)
            self._get_declared_settings(name).update(consumer.settings)
            return fn

        return declare_consumer

    def messages(self, name: str) -> Queue:
        """Return an existing queue, whether or not this app declares it."""
        return Queue(self, require_queue(self, name, "The name of a queue"))

    def message_queues(self) -> list[QueueStatus]:
        """Return the status of each queue that has a consumer or has had messages."""
        from headrace.messaging.persistence import status

        return read_queues(self, status.list_statuses)

    amessages = make_async(messages)
    amessage_queues = make_async(message_queues)

    def _get_declared_settings(self, name: str) -> dict[str, Any]:
        """Return the mutable dict of the queue's declared settings in the app manifest."""
        from headrace.messaging.policy.delivery import FEATURE

        settings: dict[str, Any] = self.registry.features.setdefault(FEATURE, {}).setdefault(
            name, {}
        )
        return settings
