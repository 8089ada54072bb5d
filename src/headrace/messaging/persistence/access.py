"""Transactions on one existing queue, for callers that may name a queue that does not exist."""

from collections.abc import Callable

from headrace.database.transaction import Transaction
from headrace.domain.errors import NotFound
from headrace.domain.validation import format_value
from headrace.engine.lock import run_locked
from headrace.engine.repositories.limits import LimitRepository
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.engine.transaction import AdmissionTransaction
from headrace.messaging.persistence.operations import get_repository
from headrace.messaging.persistence.queues import QueueRepository
from headrace.messaging.persistence.transitions import LockedQueueRepository
from headrace.tasks.app_core import AppCore


def load_queue(app: AppCore, tx: Transaction, name: str) -> QueueRepository:
    """Return a read-only repository with the queue `name` loaded, or raise `NotFound`."""
    queues = QueueRepository.open_read_only(
        LimitRepository(SupervisorRegistry(tx), app.registry.get_local_manifest()), name
    )
    _require_queue(queues, name)
    return queues


def read_queue[T](app: AppCore, name: str, operation: Callable[[QueueRepository], T]) -> T:
    """Run `operation` in a read transaction, if the queue `name` exists."""
    return app.client.run_read(lambda tx: operation(load_queue(app, tx, name)))


def modify_queue[T](
    app: AppCore,
    name: str,
    operation: Callable[[LockedQueueRepository], T],
    *,
    must_exist: bool = True,
) -> T:
    """Run `operation` under the admission lock, after counting newly sent messages."""

    def run_operation(transaction: AdmissionTransaction) -> T:
        transaction.limits.local_manifest = app.registry.get_local_manifest()
        queues = get_repository(transaction, transaction.limits.local_manifest)
        queues.drain_send_log()
        if must_exist:
            _require_queue(queues, name)
        return operation(queues)

    return run_locked(app.client, run_operation)


def _require_queue(queues: QueueRepository, name: str) -> None:
    # Suggest no similar name: the caller may be allowed to send but not to list queues.
    if not queues.is_known(name):
        raise NotFound(f"There is no queue {format_value(name)}.")
