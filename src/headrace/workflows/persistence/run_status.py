"""The query behind `Run.status`."""

from collections.abc import Mapping, Sequence
from typing import Final

from headrace.database.transaction import Transaction
from headrace.domain.records import State
from headrace.domain.units import to_datetime
from headrace.engine.repositories.jobs import build_not_found_error
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.serialization import decode_json
from headrace.serialization.rows import STORED_STATES
from headrace.workflows.persistence.explain import SELECT_OPEN_CALLS, summarize_wait
from headrace.workflows.persistence.views import RunStatus
from headrace.workflows.policy.budget import build_budget_report
from headrace.workflows.policy.journal import (
    RunRecord,
    decode_entry,
    decode_record,
)

SELECT_STATUSES: Final = """
SELECT n.body, j.state, j.error, j.enqueued_at, j.finished_at
FROM bulk(:r, id int) CROSS JOIN headrace_runs n CROSS JOIN headrace_jobs j
WHERE n.id = r.id AND j.id = r.id
"""
SELECT_TAGS: Final = """
SELECT t.run_id, t.name, t.content FROM bulk(:r, id int) CROSS JOIN headrace_tags t
WHERE t.run_id = r.id
"""


def load_status(tx: Transaction, id: int) -> RunStatus:
    """Return the status of the run `id`, or raise `NotFound`."""
    if not (statuses := load_statuses(tx, [id], SupervisorRegistry(tx).get_running_jobs())):
        raise build_not_found_error(id)
    return statuses[0]


def load_statuses(
    tx: Transaction, ids: Sequence[int], running: Mapping[int, object]
) -> list[RunStatus]:
    """Return the statuses of those runs `ids` that exist, in the same order."""
    tag_rows = tx.submit_query(SELECT_TAGS, r=[(id,) for id in ids])
    rows = [
        (decode_record(row[0]), row[1:])
        for row in tx.fetch_rows(SELECT_STATUSES, r=[(id,) for id in ids])
    ]
    open_calls = [
        tx.submit_query(SELECT_OPEN_CALLS, id=record.id, count=min(record.open_call_count, 3))
        if record.open_call_count
        else list
        for record, _ in rows
    ]
    tags: dict[int, dict[str, str]] = {}
    for id, name, content in tag_rows():
        tags.setdefault(id, {})[name] = content
    statuses = {}
    for (record, (state_code, error, created_at, finished_at)), calls in zip(
        rows, open_calls, strict=True
    ):
        state, machine = STORED_STATES[state_code], record.machine_state
        scopes = record.get_scopes()
        statuses[record.id] = RunStatus(
            id=str(record.id),
            workflow=record.workflow,
            state=State.RUNNING if record.id in running else state,
            waiting_for=summarize_wait(record, [decode_entry(body) for (body,) in calls()]),
            signals=_list_awaited_signals(record),
            tags=tags.get(record.id, {}),
            error=error if state is State.FAILED else None,
            budget=build_budget_report(record.budgets, record.spent),
            parent_id=None if record.parent is None else str(record.parent),
            current=machine.current if machine else None,
            data=machine.data if machine else None,
            metadata=decode_json(record.metadata or "{}"),
            timeout_at=to_datetime(record.timeout_at) if record.timeout_at else None,
            progress=record.progress,
            held_groups=[group for hold in scopes.holds for group in hold.groups],
            pending_cleanups=len(scopes.cleanups),
            step_groups=[*record.step_groups],
            generation=record.generation,
            unread_signals=record.buffered_signal_count,
            created_at=to_datetime(created_at),
            finished_at=finished_at and to_datetime(finished_at),
        )
    return [statuses[id] for id in ids if id in statuses]


def _list_awaited_signals(record: RunRecord) -> list[str]:
    if record.ended:
        return []
    return (
        record.machine_state.accepted_events
        if record.machine_state
        else [*dict.fromkeys(record.awaited_signals.values())]
    )
