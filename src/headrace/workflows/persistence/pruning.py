"""Deletion of runs. A tree is deleted as a unit, so no run loses a result or part of its usage."""

from collections.abc import Sequence
from itertools import batched
from typing import Final

from headrace.domain.records import State
from headrace.engine.replacement import release_successors
from headrace.engine.repositories.job_state import STATE_CODES, JobRow, load_jobs
from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.persistence.generations import select_retired_jobs
from headrace.workflows.persistence.repository import load_descendants
from headrace.workflows.policy.job_kind import is_run

MAX_PRUNED_JOBS: Final = 50_000  # Per transaction. The next one prunes the rest.

DELETE_RUN_ROWS: Final = [
    f"DELETE FROM headrace_{table} WHERE {column} IN (SELECT id FROM bulk(:r, id int))"
    for table, column in [
        ("runs", "id"),
        ("journal", "run_id"),
        ("signals", "run_id"),
        ("seen_events", "run_id"),
        ("tags", "run_id"),
        ("shared_values", "run_id"),
    ]
]


def select_retained(coordinator: RunCoordinator, rows: Sequence[JobRow], pruning: bool) -> set[int]:
    """Return the ids among `rows` that must not be deleted yet.

    An operator may not delete a step or a child that its run still needs. Pruning deletes only root
    runs and the jobs of earlier generations, once every descendant has been finished for
    `keep_finished`.
    """
    transaction = coordinator.transaction
    owners = {
        row.id: row
        for row in transaction.jobs.load_rows({row.run_id for row in rows if row.run_id})
    }
    owned = [row for row in rows if row.run_id in owners]
    if not pruning:
        deleted_ids = {row.id for row in rows if row.run_id not in owners}
        return {
            row.id
            for row in owned
            if (row.step or is_run(row.kind))
            and row.run_id not in deleted_ids
            and owners[row.run_id or 0].state is not State.SUCCEEDED
        }
    retained_ids = {row.id for row in owned} - select_retired_jobs(coordinator.reconciler, owned)
    roots = [row.id for row in rows if is_run(row.kind) and row.id not in retained_ids]
    pruned_count = 0
    for root_batch in batched(roots, 100, strict=False):
        if pruned_count > MAX_PRUNED_JOBS:
            retained_ids.update(root_batch)
            continue
        all_descendants = load_descendants(transaction.tx, root_batch)
        cutoffs = {
            root.id: transaction.now - transaction.supervisors.get_retention(root.spec.partition)
            for root in load_jobs(transaction.tx, root_batch, State.SUCCEEDED, State.CANCELLED)
        }
        # No call has reported a failed detached job, so keep it for an operator.
        retained_roots = {
            descendant.root
            for descendant in all_descendants
            if descendant.finished_at is None
            or descendant.finished_at > cutoffs[descendant.root]
            or (descendant.state == STATE_CODES[State.FAILED] and descendant.step is None)
        }
        retained_ids |= retained_roots
        pruned_count += sum(descendant.root not in retained_roots for descendant in all_descendants)
    return retained_ids


def defer_deletions(coordinator: RunCoordinator, ids: Sequence[int]) -> set[int]:
    """Unwind those of the runs `ids` whose trees have holds or cleanups, and delete them later.

    Return the ids of everything in those trees.
    """
    if not ids:
        return set()
    repository, reconciler = coordinator.repository, coordinator.reconciler
    reconciler.process_pending()
    if not (root_ids := _select_roots_with_scopes(coordinator, ids)):
        return set()
    new_ids = [id for id in root_ids if not repository.records[id].is_deleted]
    reconciler.cascaded_run_ids.difference_update(new_ids)
    reconciler.cancel_descendants(new_ids)
    reconciler.process_pending()
    root_ids = _select_roots_with_scopes(coordinator, root_ids)
    for id in root_ids:
        repository.records[id].is_deleted = True
        repository.mark_dirty(repository.records[id])
    return {*root_ids, *[job.id for job in load_descendants(repository.tx, root_ids)]}


def _select_roots_with_scopes(coordinator: RunCoordinator, ids: Sequence[int]) -> list[int]:
    repository = coordinator.repository
    runs = [(id, id) for id in ids]
    runs += [(d.id, d.root) for d in load_descendants(repository.tx, ids) if is_run(d.kind)]
    repository.load_rows(id for id, _ in runs)
    scopes_by_root = [(root, repository.records[id].scopes) for id, root in runs]
    return sorted({root for root, scopes in scopes_by_root if scopes and not scopes.is_empty})


def delete_trees(coordinator: RunCoordinator, ids: Sequence[int]) -> None:
    """Delete the records and the descendants of the runs `ids`, whose jobs are already deleted."""
    transaction = coordinator.transaction
    all_descendants = load_descendants(transaction.tx, ids)
    coordinator.reconciler.process_pending()
    coordinator.repository.save_changes()
    runs = [*ids, *[descendant.id for descendant in all_descendants if is_run(descendant.kind)]]
    coordinator.repository.evict_records(runs)
    if transaction.supervisors.global_state.predecessor_counts:
        release_successors(transaction, runs)
    for statement in DELETE_RUN_ROWS:
        transaction.tx.execute(statement, r=[(id,) for id in runs])
    running_ids = {
        job.id
        for job in transaction.jobs.cancel(
            [descendant.id for descendant in all_descendants if not descendant.state],
            then_delete=True,
        )
    }
    coordinator.is_deleting = True
    transaction.jobs.delete(
        transaction.jobs.load_rows(
            descendant.id for descendant in all_descendants if descendant.id not in running_ids
        )
    )
    coordinator.is_deleting = False
