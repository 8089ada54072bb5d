"""What a producer reads of the limits that can refuse an enqueue. It takes no lock."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final
from weakref import WeakKeyDictionary

import msgspec

from headrace.database.transaction import Database, Transaction
from headrace.domain.records import NewJob
from headrace.policy.limits.manifest import AppManifest

if TYPE_CHECKING:
    from headrace.engine.repositories.limits import LimitRepository

# Seconds for which a producer may not know of a first quota or `max_backlog` that its own code does
# not declare. A refresh costs a round trip, so jobs in no group rarely pay for one.
GROUP_SCOPES_TTL: Final = 1.0
QUEUE_SCOPES_TTL: Final = 60.0

type ManifestGetter = Callable[[], AppManifest | None]  # Of the producer's own declarations.


class StoredScopes(msgspec.Struct):
    """The fields of `GlobalState` that a producer reads."""

    quota_scopes: tuple[str, ...] = ()
    backlog_scopes: tuple[str, ...] = ()


_cached_scopes: Final = WeakKeyDictionary[Database, tuple[float, StoredScopes]]()


def clear_cached_scopes() -> None:
    _cached_scopes.clear()


def load_scopes(tx: Transaction, requests: Sequence[Sequence[NewJob]] = ()) -> StoredScopes:
    now, max_age = time.monotonic(), QUEUE_SCOPES_TTL
    for jobs in requests:
        if jobs and jobs[0].spec.partition.groups:
            max_age = GROUP_SCOPES_TTL
    if (entry := _cached_scopes.get(tx.database)) is None or now - entry[0] >= max_age:
        [(body,)] = tx.fetch_rows("SELECT body FROM headrace_state WHERE id = 1")
        entry = now, msgspec.json.decode(body, type=StoredScopes)
        _cached_scopes[tx.database] = entry
    return entry[1]


def open_limits(tx: Transaction, get_manifest: ManifestGetter) -> LimitRepository:
    # Imported here so that a program that only enqueues, with no such limit, does not load them.
    from headrace.engine.repositories.limits import LimitRepository
    from headrace.engine.repositories.supervisors import SupervisorRegistry

    supervisors = SupervisorRegistry(tx, "producer")  # With an id, it reads no claims.
    return LimitRepository(supervisors, None if supervisors.records else get_manifest())
