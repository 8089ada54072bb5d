"""The engine's global state, which is one row beside the state version."""

from collections.abc import Callable
from typing import Any, Final

import msgspec
from msgspec import Struct, field

from headrace.database.transaction import Transaction

SELECT_STATE: Final = "SELECT body FROM headrace_state WHERE id = 1"
UPDATE_STATE: Final = """
UPDATE headrace_state SET version = :version, body = coalesce(:body, body) WHERE id = 1
"""


class GlobalState(Struct, omit_defaults=True):
    """The engine's global state. Stored as JSON, in a single row."""

    queue_rotation: list[str] = field(default_factory=list, name="rotation")  # See `Planner`.
    # By the id of a job that was cancelled while running: whether to delete it once it stops.
    stopping: dict[int, bool] = {}
    # The digests of the manifests that were registered at the last cycle.
    manifest_digests: list[str] = field(default_factory=list, name="catalogs")
    cursors: dict[str, Any] = {}  # The position of each maintenance scan.
    # By the name of every app that a supervisor has ever registered: its last `keep_finished`.
    app_retentions: dict[str, float] = {}
    # Every limit key or pattern under which a quota or a plan has ever been set.
    quota_scopes: tuple[str, ...] = ()
    backlog_scopes: tuple[str, ...] = ()  # The same for `max_backlog`.
    has_ordered_groups: bool = False  # Whether any group has ever been ordered.
    predecessor_counts: dict[str, int] = {}  # The rows of `headrace_predecessors`, by task.
    permit_recheck_times: dict[str, float] = {}  # By limit key: when a blocked permit may fit.
    # By manifest digest: the last second in which a peer ran maintenance, and that peer's id.
    maintenance_owners: dict[str, tuple[int, str]] = {}
    # The supervisors that were asked to claim jobs, and have not planned since.
    recruit_ids: list[str] = []


decode_global_state: Final = msgspec.json.Decoder(GlobalState).decode


def query_global_state(tx: Transaction) -> Callable[[], GlobalState]:
    """Return a function that gives the state, to read it without the admission lock."""
    fetch = tx.submit_query(SELECT_STATE)
    return lambda: decode_global_state(fetch()[0][0])


def load_app_names(tx: Transaction) -> list[str]:
    """Return the name of every app that a supervisor has registered, oldest first."""
    return list(query_global_state(tx)().app_retentions)
