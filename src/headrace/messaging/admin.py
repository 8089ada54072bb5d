"""`QueueAdmin`, the handle that manages queues and their consumers at run time."""

from collections.abc import Collection, Mapping
from typing import Any, Final

from headrace.domain.errors import InvalidState, NotFound
from headrace.domain.limit_key import make_queue_key
from headrace.domain.validation import format_value
from headrace.engine import limit_operations
from headrace.messaging.persistence import operations
from headrace.messaging.persistence.access import modify_queue, read_queue
from headrace.messaging.persistence.queues import QueueRepository, Registration
from headrace.messaging.persistence.transitions import LockedQueueRepository
from headrace.messaging.policy.dead_letters import require_no_cycle
from headrace.messaging.policy.delivery import validate_setting
from headrace.messaging.queue import read_queues
from headrace.messaging.records import ConsumerInfo, QueueInfo, Setting
from headrace.tasks.app_core import AppCore

# Overrides by the name of a `DeliverySettings` field. None removes the override.
type Overrides = Mapping[str, Setting | None]

_NO_CONSUMER_OVERRIDES: Final[Mapping[str, None]] = dict.fromkeys(
    (
        "max_batch_size",
        "max_retries",
        "retry_delay",
        "max_concurrency",
        "max_batch_timeout",
        "visibility_timeout",
        "dead_letter_queue",
    )
)


class QueueAdmin:
    """Methods that take the `name` of an existing queue raise `NotFound` if there is none."""

    def __init__(self, app: AppCore) -> None:
        self._app = app

    def list_names(self) -> list[str]:
        return read_queues(self._app, QueueRepository.list_names)

    def list_queues(
        self, names: Collection[str], offset: int, limit: int
    ) -> tuple[list[QueueInfo], int]:
        """Return one page of queues and the total count. `names`, unless empty, filters them."""

        def read_page(queues: QueueRepository) -> tuple[list[QueueInfo], int]:
            matches = [name for name in queues.list_names() if not names or name in names]
            page = matches[offset : offset + limit]
            return [_describe_queue(queues, name) for name in page], len(matches)

        return read_queues(self._app, read_page)

    def get_queue(self, name: str) -> QueueInfo:
        return read_queue(self._app, name, lambda queues: _describe_queue(queues, name))

    def create_queue(self, name: str, overrides: Overrides, paused: bool | None) -> QueueInfo:
        def insert_queue(queues: LockedQueueRepository) -> QueueInfo:
            if queues.is_known(name):
                raise InvalidState(f"The queue {format_value(name)} exists already.")
            queues[name].created = True
            return _configure_queue(queues, name, overrides, paused)

        return modify_queue(self._app, name, insert_queue, must_exist=False)

    def update_queue(self, name: str, overrides: Overrides, paused: bool | None) -> QueueInfo:
        """Apply `overrides`, and pause or resume the queue unless `paused` is None."""
        return modify_queue(
            self._app, name, lambda queues: _configure_queue(queues, name, overrides, paused)
        )

    def delete_queue(self, name: str) -> None:
        """Delete a queue with its messages and overrides, unless code declares it."""
        if read_queue(self._app, name, lambda queues: queues.is_declared(name)):
            raise InvalidState(
                f"Code declares the queue {format_value(name)}. Remove it from the code."
            )
        operations.delete_queue(self._app.client, name)

    def purge_queue(self, name: str) -> QueueInfo:
        read_queue(self._app, name, lambda queues: None)  # Or the purge would create its record.
        operations.purge_queue(self._app.client, name)
        return self.get_queue(name)

    def save_consumer(
        self,
        name: str,
        consumer_type: str,
        script_name: str | None,
        overrides: Overrides,
        *,
        replace: bool,
    ) -> QueueInfo:
        """Register the queue's consumer, or with `replace` redefine its existing consumer.

        Consumer settings that are not in `overrides` return to their declared values.
        """

        def register_consumer(queues: LockedQueueRepository) -> QueueInfo:
            record = queues[name]
            if replace:
                _require_consumer(queues, name)
            elif record.registration:
                raise InvalidState(f"The queue {format_value(name)} already has a consumer.")
            if consumer_type == "http_pull" and queues.get_consumer_spec(name):
                raise InvalidState(
                    f"Code declares a consumer of {format_value(name)}, and a queue can have only "
                    "one."
                )
            settings = {**_NO_CONSUMER_OVERRIDES, **_validate_overrides(name, overrides)}
            created_at = record.registration.created_at if record.registration else queues.tx.now
            record.registration = Registration(consumer_type, script_name, created_at)
            operations.set_overrides(queues.transaction, name, settings)
            require_no_cycle(name, queues.get_dead_letter_queue)
            return _describe_queue(queues, name)

        return modify_queue(self._app, name, register_consumer)

    def delete_consumer(self, name: str) -> None:
        """Remove the consumer that `save_consumer` registered, and its overrides."""

        def unregister_consumer(queues: LockedQueueRepository) -> None:
            _require_consumer(queues, name)
            if not queues[name].registration:
                raise InvalidState("Code declares this consumer. Remove it from the code.")
            queues[name].registration = None
            operations.set_overrides(queues.transaction, name, _NO_CONSUMER_OVERRIDES)
            require_no_cycle(name, queues.get_dead_letter_queue)

        modify_queue(self._app, name, unregister_consumer)


def _validate_overrides(name: str, overrides: Overrides) -> dict[str, Any]:
    return {
        key: setting and validate_setting(name, key, setting.value, setting.parameter_name)
        for key, setting in overrides.items()
    }


def _configure_queue(
    queues: LockedQueueRepository, name: str, overrides: Overrides, paused: bool | None
) -> QueueInfo:
    operations.set_overrides(queues.transaction, name, _validate_overrides(name, overrides))
    if paused is not None:
        limit_operations.set_paused(queues.transaction, make_queue_key(name), paused)
    return _describe_queue(queues, name)


def _require_consumer(queues: QueueRepository, name: str) -> None:
    if _describe_consumer(queues, name) is None:
        raise NotFound(f"The queue {format_value(name)} has no consumer.")


def _describe_consumer(queues: QueueRepository, name: str) -> ConsumerInfo | None:
    """Describe the consumer that is registered or that code declares. Code decides its name."""
    record, spec = queues[name], queues.get_consumer_spec(name)
    if registration := record.registration:
        script_name = spec.partition.task if spec else registration.script_name
        return ConsumerInfo(registration.type, script_name, registration.created_at)
    return ConsumerInfo("worker", spec.partition.task, record.created_at) if spec else None


def _describe_queue(queues: QueueRepository, name: str) -> QueueInfo:
    record = queues[name]
    return QueueInfo(
        name=name,
        created_at=record.created_at or record.modified_at,
        modified_at=record.modified_at,
        paused=queues.is_paused(name),
        settings=queues.resolve_settings(name),
        pull_batch_size=record.pull_batch_size,
        consumer=_describe_consumer(queues, name),
        purge_started_at=record.last_purge[0],
        purge_completed=record.last_purge[1],
    )
