"""Deliberate faults in a supervisor, to show that the invariant checker detects them."""

import math
import random
import time


def remove_admission_lock():
    """Supervisors on PostgreSQL admit jobs at the same time."""
    from headrace.database.postgres import connection
    from headrace.engine import cycle
    from headrace.engine.repositories.supervisors import SupervisorRegistry

    assert "advisory" in connection.ACQUIRE_ADMISSION_LOCK
    connection.ACQUIRE_ADMISSION_LOCK = "SELECT 1"
    # Otherwise a race could delete a manifest, which breaks the checker's own queries.
    SupervisorRegistry.delete_unused_manifests = lambda self: None
    check_fencing = cycle.check_fencing

    def check_fencing_with_delay(transaction, request):
        # With the admission lock this would only be slow. Without it, the cycles overlap.
        supervisor = check_fencing(transaction, request)
        time.sleep(random.uniform(0, 0.05))
        return supervisor

    cycle.check_fencing = check_fencing_with_delay


def remove_version_check():
    """A supervisor plans from its caches, whatever others have changed."""
    from headrace.engine.cache import transaction

    assert "version" in transaction.SELECT_STATE_VERSION
    transaction.SELECT_STATE_VERSION = "SELECT 1"
    transaction.create_state_version = lambda: 1


def remove_fencing():
    """A supervisor's jobs run on after its lease has run out."""
    from headrace.supervisor import lease

    assert lease.FENCING_FRACTION < 1
    lease.FENCING_FRACTION = math.inf


def drop_charges():
    """A charge that a worker has not reported by its death is lost."""
    from headrace.worker import spend_log

    assert callable(spend_log.read_spend)
    spend_log.read_spend = lambda path: None
