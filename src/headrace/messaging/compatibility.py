"""Finds the messages that a deploy would leave with no consumer. It writes nothing."""

from headrace.database.transaction import Transaction
from headrace.engine.repositories.limits import LimitRepository
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.messaging.persistence.peek import peek_messages
from headrace.messaging.persistence.queues import QueueRepository
from headrace.messaging.policy.delivery import list_consumed_queues
from headrace.policy.limits.manifest import AppManifest
from headrace.tasks.compatibility import MAX_LISTED_IDS, Incompatibility


def list_stranded_messages(tx: Transaction, new_manifest: AppManifest) -> list[Incompatibility]:
    """Check the queues that only the deployed versions of the app of `new_manifest` consume."""
    queues = QueueRepository.open_read_only(LimitRepository(SupervisorRegistry(tx)))
    previous, remaining = set[str](), set(list_consumed_queues(new_manifest))
    for manifest in queues.manifests:
        is_replaced = manifest.app_name == new_manifest.app_name
        (previous if is_replaced else remaining).update(list_consumed_queues(manifest))
    reason = "this code has no consumer of that queue. Keep the consumer until the queue is empty"
    problems = []
    for name in sorted(previous - remaining):
        if ids := [message.id for message in peek_messages(queues, name, MAX_LISTED_IDS, False)]:
            count = queues[name].backlog
            problems.append(Incompatibility("message", name, "removed", reason, count, ids))
    return problems
