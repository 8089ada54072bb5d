"""Ends a run's scopes: waits for their work to stop, runs their cleanups, and releases their holds.

All of it is driven by the run's record, so it continues after a cancel, with no body.
"""

from typing import Final

import msgspec
from msgspec.structs import replace

from headrace.domain.failure import ErrorCode, Failure
from headrace.domain.records import JobTransition, NewJob, State
from headrace.serialization.rows import to_json
from headrace.workflows.persistence.budget_accounting import compute_cost
from headrace.workflows.persistence.calls import Calls
from headrace.workflows.persistence.holds import Holds
from headrace.workflows.persistence.inheritance import apply_inheritance
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.journal import NULL, CallKind, JournalEntry, Problem, RunRecord
from headrace.workflows.policy.scopes import RUN_SCOPE, Cleanup, Hold, Scopes

_decode_job: Final = msgspec.json.Decoder(NewJob).decode
_BORROWING_KINDS: Final = frozenset(
    {CallKind.STEP, CallKind.FOR_EACH, CallKind.CALL, CallKind.HOLD}
)


class Unwinder:
    def __init__(self, calls: Calls) -> None:
        self._transaction, self._repository = calls.transaction, calls.repository
        self._calls, self._journal, self._accounting = calls, calls.journal, calls.accounting
        self.holds = Holds(calls)
        self.pending_run_ids: set[int] = set()  # Runs whose scopes may be able to advance.
        self.deletable_run_ids: set[int] = set()  # Deleted runs that may have finished unwinding.

    # Events

    def add_cleanup(self, record: RunRecord, command: Command) -> JournalEntry:
        """Journal and register the cleanup or compensation `command`."""
        [job] = command.jobs
        job.spec = job.spec.replace_partition(ignores_quotas=True)
        entry = self._journal.add_note(record, replace(command, note=to_json(job)))
        entry.digests = command.digests
        self._accounting.add_usage(record, transitions=1)
        self.register_cleanup(record, entry)
        return entry

    def register_cleanup(self, record: RunRecord, entry: JournalEntry) -> None:
        """Prepay the job of `entry`. No budget refuses it, but an overdraft refuses other work."""
        entry.pending = 1
        self._accounting.add_shared_usage(record, compute_cost([_decode_job(entry.value)]))
        scope = entry.scope if record.get_scopes().find_hold(entry.scope) else RUN_SCOPE
        cleanup = Cleanup(entry.number, scope, entry.kind is CallKind.COMPENSATION)
        record.get_scopes().cleanups.append(cleanup)
        self._repository.mark_dirty(record, entry)

    def start_release(self, record: RunRecord, entry: JournalEntry) -> None:
        """End the block that `entry` releases, and resolve `entry` once its hold is released."""
        if hold := record.get_scopes().find_hold(entry.scope):
            hold.release_number = entry.number
            self.close_hold(record, hold, has_failed=entry.kind is CallKind.ABORT)
        elif entry.is_open:
            self._journal.resolve_entry(record, entry, NULL)

    def close_hold(self, record: RunRecord, hold: Hold, has_failed: bool = True) -> None:
        if not hold.is_closing:
            hold.is_closing = True
            self.end_scope(record, hold.number, has_failed)
            self.skip_compensations(record, hold.number)

    def close_run(self, record: RunRecord, state: State | None, failure: Failure | None) -> None:
        """End all scopes of a run that ends in `state`. A `BodyChanged` leaves them as they are."""
        if record.is_called:
            parent = self._repository.get_record(record.parent or 0)
            parent.unwinding_children[record.id] = record.inherited_hold_ids
            self._repository.mark_dirty(parent)
            self.pending_run_ids.add(record.id)
        if (scopes := record.scopes) is None:
            return
        for caller in self._repository.get_lineage(record):
            caller.get_scopes()  # So that its retry looks for the cleanups of its children.
            self._repository.mark_dirty(caller)
            if not caller.is_called:
                break
        scopes.is_restoring, scopes.restore_failure = False, None
        if failure is None or failure.code is not ErrorCode.BODY_CHANGED:
            for hold in scopes.holds:
                self.close_hold(record, hold)
            self.end_scope(record, RUN_SCOPE, has_failed=state is not State.SUCCEEDED)
        self.pending_run_ids.add(record.id)

    def record_finished_job(self, record: RunRecord, transition: JobTransition) -> None:
        job = transition.job
        self.pending_run_ids.add(record.id)
        self._repository.mark_dirty(record)
        if job.spec.partition.acquired_groups:
            self.holds.record_acquisition(record, transition)
        cleanups = record.scopes.cleanups if record.scopes and job.step is None else []
        for cleanup in [cleanup for cleanup in cleanups if cleanup.job_id == job.id]:
            entry = self._finish_cleanup(record, cleanup)
            if transition.state is not State.SUCCEEDED:
                failure = transition.failure
                entry.problem = Problem.from_final_state(transition.state, failure, job.id)

    def end_scope(self, record: RunRecord, scope: int, has_failed: bool) -> None:
        for cleanup in record.get_scopes().cleanups:
            if cleanup.scope == scope and (has_failed or not cleanup.is_compensation):
                cleanup.is_due = True
        self.pending_run_ids.add(record.id)

    def skip_compensations(self, record: RunRecord, scope: int) -> None:
        """Remove and refund those of `scope` that are not due."""
        skipped = [c for c in record.get_scopes().cleanups if c.scope == scope and not c.is_due]
        self._repository.load_rows((), [(record.id, cleanup.number) for cleanup in skipped])
        for cleanup in skipped:
            entry = self._finish_cleanup(record, cleanup)
            self._accounting.refund_usage(record, compute_cost([_decode_job(entry.value)]))

    def _finish_cleanup(self, record: RunRecord, cleanup: Cleanup) -> JournalEntry:
        record.get_scopes().cleanups.remove(cleanup)
        entry = self._load_entry(record, cleanup)
        entry.pending, entry.ended_at = 0, self._transaction.now
        return entry

    def _load_entry(self, record: RunRecord, cleanup: Cleanup) -> JournalEntry:
        """Return the entry of `cleanup`, for the caller to change."""
        entry = self._repository.get_entry(record, cleanup.number)
        self._repository.mark_dirty(record, entry)
        return entry

    # Progress

    def advance_runs(self) -> None:
        """Advance the pending runs. Every cancellation must have been applied first."""
        ids, self.pending_run_ids = self.pending_run_ids, set()
        for record in [record for id in ids if (record := self._repository.records.get(id))]:
            if (scopes := record.scopes) and not record.stopping_job_ids:
                self._advance_scopes(record, scopes)
            if scopes and not scopes.is_unwinding:
                self._finish_unwinding(record, scopes)
            if record.is_called and not (record.ended and record.is_unwinding):
                parent = self._repository.get_record(record.parent or 0)
                if parent.unwinding_children.pop(record.id, None) is not None:
                    self.pending_run_ids.add(parent.id)
                self._repository.mark_dirty(parent)

    def _advance_scopes(self, record: RunRecord, scopes: Scopes) -> None:
        if not scopes.is_unwinding:
            return
        self._repository.mark_dirty(record)
        for hold in scopes.holds[::-1]:
            if any(hold.id in hold_ids for hold_ids in record.unwinding_children.values()) or any(
                nested.scope == hold.number and nested.is_closing for nested in scopes.holds
            ):
                continue
            if hold.is_closing and self._has_open_calls(record, hold):
                continue
            if not self._run_next_cleanup(record, hold.number) and hold.is_closing:
                self.holds.release_hold(record, hold)
        if not record.unwinding_children and not any(hold.is_closing for hold in scopes.holds):
            self._run_next_cleanup(record, RUN_SCOPE)

    def _has_open_calls(self, record: RunRecord, hold: Hold) -> bool:
        """A task that was created inside the block may outlive it."""
        if any(nested.scope == hold.number for nested in record.get_scopes().holds):
            return True
        return record.open_call_count > 0 and any(
            entry.scope == hold.number and entry.kind in _BORROWING_KINDS
            for entry in self._repository.load_open_entries(record)
        )

    def _run_next_cleanup(self, record: RunRecord, scope: int) -> bool:
        """Start the last due cleanup of `scope`, unless one runs. Return whether any remains."""
        due = [c for c in record.get_scopes().cleanups if c.scope == scope and c.is_due]
        if due and not any(cleanup.job_id for cleanup in due):
            cleanup = due[-1]
            entry = self._load_entry(record, cleanup)
            job = _decode_job(entry.value)
            [cleanup.job_id] = self._transaction.tx.allocate_ids(1)
            entry.job_id_ranges, job.run_id = [(cleanup.job_id, cleanup.job_id)], record.id
            entry.called_at = self._transaction.now
            apply_inheritance(record, [job], scope)
            self._calls.new_jobs[cleanup.job_id] = job
        return bool(due)

    def _finish_unwinding(self, record: RunRecord, scopes: Scopes) -> None:
        if scopes.is_restoring:
            self._restore_next_hold(record, scopes)
        elif outcome := scopes.outcome:
            scopes.outcome = None
            if not outcome.failure:
                self.skip_compensations(record, RUN_SCOPE)
            self._repository.mark_dirty(record)
            state = State.FAILED if outcome.failure else State.SUCCEEDED
            for job in self._transaction.jobs.load_unfinished([record.id]):
                job.attempts += 1  # The activation that ended the body.
                self._transaction.jobs.apply_transitions(
                    [
                        JobTransition(
                            job, state, outcome.result, outcome.failure, None, record.created_at
                        )
                    ]
                )
        elif record.ended:
            lineage = self._repository.get_lineage(record)
            self.deletable_run_ids.update(run.id for run in lineage if run.is_deleted)

    def _restore_next_hold(self, record: RunRecord, scopes: Scopes) -> None:
        """Acquire the holds of a retried run again, outermost first. Then let its body continue."""
        missing = [hold for hold in scopes.holds if not hold.groups]
        if not missing or scopes.restore_failure:
            scopes.is_restoring = False
            record.epoch += 1  # An activation that is running may have seen `is_restoring`.
            self._journal.updated_run_ids.add(record.id)
        elif not missing[0].job_id:
            self.holds.request_again(record, missing[0])
        self._repository.mark_dirty(record)
