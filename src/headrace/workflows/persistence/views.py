"""The public, read-only records that describe runs."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from headrace.domain.events import JobProgress
from headrace.domain.records import State


class RunStatus(Struct, frozen=True, kw_only=True):
    id: str
    workflow: str
    state: State
    waiting_for: str | None
    signals: list[str]  # The awaited signals, or the events that a machine's state accepts.
    tags: dict[str, str]
    error: str | None
    budget: dict[str, dict[str, Any]]
    parent_id: str | None
    current: str | None  # A machine's state.
    data: dict[str, Any] | None  # A machine's data.
    metadata: dict[str, Any]  # From `wf.set_metadata`.
    timeout_at: datetime | None
    held_groups: list[str]  # By `wf.hold_limits`.
    pending_cleanups: int  # Its cleanups and compensations that have not finished.
    step_groups: list[str]
    generation: int  # The number of times that it has continued as new.
    unread_signals: int
    created_at: datetime
    finished_at: datetime | None
    progress: JobProgress | None  # The finished items of its latest `for_each`.


class Call(Struct, frozen=True, kw_only=True):
    """One entry of a run's history."""

    number: int
    kind: str
    name: str
    # waiting, succeeded, failed, cancelled, refused, timed out or forgotten. A cleanup or a
    # compensation may also be registered or skipped.
    state: str
    job_ids: list[str]  # Of its jobs or its child runs.
    value: Any
    item_counts: dict[str, int] | None  # By state, for a fan-out or a join that has succeeded.
    cost: dict[str, int]  # By meter, what its jobs' ended attempts cost.
    error: str | None
    started_at: datetime
    finished_at: datetime | None


class RunTree(Struct, kw_only=True):
    """A run with its latest calls and its first children."""

    status: RunStatus
    input: Any
    result: Any
    calls: list[Call]
    omitted: int  # The number of earlier calls.
    children: dict[str, RunTree] = {}
