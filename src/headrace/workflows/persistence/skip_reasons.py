"""Which steps and child runs a bulk retry or delete must skip, and why.

A reason names no id, so that callers can group by it.
"""

from collections.abc import Sequence
from functools import cache
from typing import Final

from headrace.domain.records import State
from headrace.engine.hooks import OperationName
from headrace.engine.repositories.job_state import JobRow
from headrace.workflows.persistence.budget_accounting import is_cleanup
from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.persistence.pruning import select_retained
from headrace.workflows.persistence.retrying import load_failed_entries
from headrace.workflows.persistence.rewinding import find_retry_refusal
from headrace.workflows.policy.job_kind import is_run

REQUIRED_BY_RUN: Final = "part of a run that has not succeeded; delete that run instead"
RUN_CANCELLED: Final = "part of a cancelled run; retry that run instead"
RUN_SUCCEEDED: Final = "part of a run that has succeeded, so nothing would read the result"
NOT_AWAITED: Final = "part of a run that has moved past the call, so nothing would read the result"
RUNNING_CLEANUP: Final = "a cleanup that its run is waiting for; cancel it by its id"


def find_skip_reasons(
    coordinator: RunCoordinator, operation: OperationName, rows: Sequence[JobRow]
) -> dict[int, str]:
    """Return a reason, by id, for each of `rows` that `operation` must not change."""
    cleanup_ids = _select_cleanup_ids(coordinator, rows)
    if operation == "cancel":
        return dict.fromkeys(cleanup_ids, RUNNING_CLEANUP)
    repository = coordinator.repository
    owner_ids = {row.run_id for row in rows if row.run_id}
    repository.load_rows(owner_ids)
    owners = [repository.records[id] for id in owner_ids if id in repository.records]
    repository.load_ancestors(owners)
    lineages = {owner.id: [run.id for run in repository.get_lineage(owner)] for owner in owners}
    if operation == "delete":
        reasons = dict.fromkeys(select_retained(coordinator, rows, pruning=False), REQUIRED_BY_RUN)
        reasons |= dict.fromkeys(cleanup_ids, RUNNING_CLEANUP)
    else:
        reasons = _find_retry_skip_reasons(coordinator, rows, lineages)
        repository.load_rows(row.id for row in rows if is_run(row.kind))
        for row in [row for row in rows if row.id not in reasons]:
            if refusal := find_retry_refusal(coordinator, row.id, row.run_id, row.step):
                reasons[row.id] = refusal.skip_reason
    # The operation on a run cascades to these descendants, so they are not skipped.
    changed_ids = {row.id for row in rows} - reasons.keys()
    for row in rows:
        if reasons.get(row.id) in (REQUIRED_BY_RUN, RUN_CANCELLED) and changed_ids.intersection(
            lineages.get(row.run_id or 0, ())
        ):
            del reasons[row.id]
    return reasons


def _select_cleanup_ids(coordinator: RunCoordinator, rows: Sequence[JobRow]) -> list[int]:
    """Return the unfinished cleanups among `rows`."""
    ids = [row.id for row in rows if row.run_id and not row.step and row.state is State.WAITING]
    return [job.id for job in coordinator.transaction.jobs.load_unfinished(ids) if is_cleanup(job)]


def _find_retry_skip_reasons(
    coordinator: RunCoordinator, rows: Sequence[JobRow], lineages: dict[int, list[int]]
) -> dict[int, str]:
    """`lineages` has the ids of each owner of `rows` and of its ancestors, nearest first."""
    repository = coordinator.repository
    run_ids = {id for lineage in lineages.values() for id in lineage}
    runs = {row.id: row for row in coordinator.transaction.jobs.load_rows(run_ids)}
    repository.load_rows(
        (),
        {
            (row.run_id, row.step)
            for row in [*rows, *runs.values()]
            if row.run_id in runs and row.step
        },
    )

    @cache
    def load_failed_job_ids(run_id: int) -> set[int]:
        entries = load_failed_entries(coordinator, repository.records[run_id])
        return {id for entry in entries for id in entry.job_ids}

    def is_cancelled(run_id: int) -> bool:
        state = runs[run_id].state  # An ended run that is stored as waiting is being stopped.
        return state is State.CANCELLED or (
            state is State.WAITING and repository.records[run_id].ended
        )

    def find_reason(row: JobRow) -> str | None:
        """Follow the calls that a retry would reopen, up to the first run that is unfinished."""
        if any(map(is_cancelled, lineage := lineages.get(row.run_id or 0, []))):
            return RUN_CANCELLED
        for run_id in lineage:
            if not row.step:
                return None
            if runs[run_id].state is State.SUCCEEDED:
                return RUN_SUCCEEDED
            entry = repository.entries.get((run_id, row.step))
            if not (entry and entry.is_open) and row.id not in load_failed_job_ids(run_id):
                return NOT_AWAITED
            if (row := runs[run_id]).state is State.WAITING:
                return None
        return None

    return {row.id: reason for row in rows if (reason := find_reason(row))}
