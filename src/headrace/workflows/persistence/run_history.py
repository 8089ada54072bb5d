"""The queries behind `Run.history` and `Run.tree`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Final

from headrace.database.transaction import Transaction
from headrace.domain.records import State
from headrace.domain.units import to_datetime
from headrace.engine.repositories.jobs import build_not_found_error
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.serialization import decode_json
from headrace.workflows.persistence.repository import SELECT_ENTRIES
from headrace.workflows.persistence.run_status import load_statuses
from headrace.workflows.persistence.views import Call, RunTree
from headrace.workflows.policy.journal import (
    CLEANUP_KINDS,
    START,
    WITH_ITEMS,
    CallKind,
    CallStatus,
    JournalEntry,
    Problem,
    decode_entry,
    decode_items,
)

SELECT_CALLS: Final = """
SELECT body FROM headrace_journal WHERE run_id = :id AND number > :after
ORDER BY number LIMIT :count
"""
SELECT_LAST_CALLS: Final = """
SELECT body FROM headrace_journal WHERE run_id = :id AND number > 0
ORDER BY number DESC LIMIT :count
"""
SELECT_CHILDREN: Final = """
SELECT id FROM headrace_jobs WHERE run_id = :id AND kind = 'run' ORDER BY id LIMIT :count
"""


def load_history(tx: Transaction, id: int, limit: int, after: int) -> list[Call]:
    """Return up to `limit` calls whose numbers are above `after`."""
    rows = tx.fetch_rows(SELECT_CALLS, id=id, after=after, count=limit)
    if not rows and not tx.fetch_rows("SELECT 1 FROM headrace_runs WHERE id = :id", id=id):
        raise build_not_found_error(id)
    return [_build_call(decode_entry(body)) for (body,) in rows]


def _get_state(problem: Problem | None) -> str:
    return (problem.status if problem else CallStatus.SUCCEEDED).value


def _get_call_state(entry: JournalEntry) -> str:
    if entry.is_forgotten:
        return "forgotten"
    if entry.kind is CallKind.REJECTED:
        return CallStatus.REFUSED.value
    if entry.kind in CLEANUP_KINDS and not entry.job_id_ranges:
        return "registered" if entry.pending else "skipped"
    return State.WAITING.value if entry.is_open or entry.pending else _get_state(entry.problem)


def _build_call(entry: JournalEntry) -> Call:
    problem, item_counts = entry.problem, None
    if entry.kind in WITH_ITEMS and not entry.is_open and not problem:
        items = decode_items(entry.value)
        value: Any = [decode_json(bytes(item.value)) for item in items]
        item_counts = dict(Counter(_get_state(item.problem) for item in items))
    else:
        value = None if entry.kind in CLEANUP_KINDS else decode_json(bytes(entry.value))
    is_pending_cleanup = entry.kind in CLEANUP_KINDS and entry.pending
    error = str(problem.failure) if problem else None
    if entry.kind is CallKind.REJECTED:
        error = value.pop("reason", None)
    return Call(
        number=entry.number,
        kind=entry.kind.value,
        name=entry.name,
        state=_get_call_state(entry),
        job_ids=[str(id) for id in entry.job_ids],
        value=value,
        item_counts=item_counts,
        cost=entry.cost,
        error=error,
        started_at=to_datetime(entry.called_at),
        finished_at=to_datetime(entry.ended_at)
        if entry.ended_at and not is_pending_cleanup
        else None,
    )


def load_tree(tx: Transaction, id: int, max_calls: int, max_runs: int) -> RunTree:
    """Load the run `id` and its descendants breadth first, up to `max_runs` in all."""
    running = SupervisorRegistry(tx).get_running_jobs(include_successors=False)
    root = _load_node(tx, id, max_calls, running)
    nodes = [root]
    for node in nodes:
        if (remaining := max_runs - len(nodes)) <= 0:
            break
        for (child,) in tx.fetch_rows(SELECT_CHILDREN, id=int(node.status.id), count=remaining):
            nodes.append(_load_node(tx, child, max_calls, running))
            node.children[str(child)] = nodes[-1]
    return root


def _load_node(tx: Transaction, id: int, max_calls: int, running: Mapping[int, object]) -> RunTree:
    start = tx.submit_query(SELECT_ENTRIES, r=[(id, START)])
    result = tx.submit_query("SELECT result FROM headrace_jobs WHERE id = :id", id=id)
    rows = tx.submit_query(SELECT_LAST_CALLS, id=id, count=max_calls)
    if not (statuses := load_statuses(tx, [id], running)):
        raise build_not_found_error(id)
    calls = [_build_call(decode_entry(body)) for (body,) in reversed(rows())]
    return RunTree(
        status=statuses[0],
        input=decode_json(bytes(decode_entry(start()[0][1]).value)),
        result=decode_json(result()[0][0] or "null"),
        calls=calls,
        omitted=calls[0].number - 1 if calls else 0,
    )
