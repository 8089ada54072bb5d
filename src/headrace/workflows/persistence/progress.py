"""Recording the `Progress` of one activation in the run's record and journal."""

from collections.abc import Iterator
from typing import Final

from msgspec.structs import replace

from headrace.domain.events import NewEvent
from headrace.domain.records import JobTransition, State, StoredJob
from headrace.engine.hooks import EventHook
from headrace.workflows.persistence.inheritance import update_step_groups
from headrace.workflows.persistence.journal_writer import ABANDONED
from headrace.workflows.persistence.reconciler import Reconciler
from headrace.workflows.persistence.shared_args import attach_shared_args
from headrace.workflows.policy.activation import Command, Progress
from headrace.workflows.policy.journal import (
    CLEANUP_KINDS,
    RELEASE_KINDS,
    CallKind,
    JournalEntry,
    Problem,
    RunRecord,
)

MAX_CONSECUTIVE_REFUSALS: Final = 1_000
UNREFUSABLE_KINDS: Final = CLEANUP_KINDS | {CallKind.METADATA}


class ProgressWriter:
    def __init__(self, reconciler: Reconciler) -> None:
        self.reconciler, self.calls, self.journal = reconciler, reconciler.calls, reconciler.journal
        self.repository, self.accounting = reconciler.repository, reconciler.accounting

    def record_progress(self, record: RunRecord, progress: Progress, ids: Iterator[int]) -> None:
        """Record `progress`, whose entries must be loaded. `ids` are for its new jobs."""
        repository, journal, waits = self.repository, self.journal, self.calls.waits
        record.seen_position = progress.seen_position
        record.unseen_results = {
            number: position
            for number, position in record.unseen_results.items()
            if position > progress.seen_position
        }
        record.patches += progress.patches
        repository.mark_dirty(record)
        if progress.step_groups is not None and progress.step_groups != record.declared_step_groups:
            update_step_groups(journal, record, progress.step_groups)
        if progress.events:
            events = [NewEvent(record.id, record.id, 1, "data", value) for value in progress.events]
            for hook in self.reconciler.transaction.hooks.select_hooks(EventHook):
                hook.on_events(events)
        if progress.machine_state:
            record.machine_state = progress.machine_state
            growth = progress.machine_state.size - record.spent.state_bytes
            self.accounting.add_usage(record, state_bytes=growth)
        withdrawn_numbers = {*progress.abandoned_calls, *progress.dropped_calls}
        unread = []
        for number in sorted(withdrawn_numbers):
            if number <= record.last_call_number:
                entry = repository.entries[record.id, number]
                if record.scopes and (hold := record.scopes.find_hold(number)):
                    entry.problem = ABANDONED  # It was granted, but the body will not enter it.
                    self.reconciler.unwinder.close_hold(record, hold)
                if entry.kind is CallKind.CALL and progress.problem:
                    record.interrupted_calls.append(number)
                if entry.is_open or entry.problem:
                    journal.void_entry(record, entry)
                elif entry.kind is CallKind.WAIT_FOR and number in progress.abandoned_calls:
                    unread.append(entry)
                if number in progress.dropped_calls:
                    entry.cause = None
                    repository.mark_dirty(record, entry)
        for entry in unread:
            waits.redeliver_signal(record, entry)
        entries = [
            self._apply_command(record, command, command.number not in withdrawn_numbers, ids)
            for command in progress.commands
        ]
        entries = [entry for entry in entries if entry.kind not in UNREFUSABLE_KINDS]
        if entries and all(entry.problem and not entry.is_void for entry in entries):
            record.consecutive_refusals += 1
            if record.consecutive_refusals >= MAX_CONSECUTIVE_REFUSALS and not progress.problem:
                progress.problem = _build_refusal_loop_problem(entries[-1])
        elif entries:
            record.consecutive_refusals = 0

    def build_final_transition(self, job: StoredJob, progress: Progress) -> JobTransition:
        """Build the final transition of a run's `job` from the `progress` that ended it."""
        record = self.repository.records[job.id]
        record.problem_position = progress.problem_position
        if progress.problem:
            return JobTransition(
                job, State.FAILED, None, progress.problem.failure, None, record.created_at
            )
        return JobTransition(job, State.SUCCEEDED, progress.result, None, None, record.created_at)

    def _apply_command(
        self, record: RunRecord, command: Command, is_awaited: bool, ids: Iterator[int]
    ) -> JournalEntry:
        """Journal and start `command`, or restart its void entry. Void it unless `is_awaited`."""
        journal, unwinder = self.journal, self.reconciler.unwinder
        if command.kind in CLEANUP_KINDS:
            return unwinder.add_cleanup(record, command)
        if command.kind is CallKind.METADATA:
            return journal.set_metadata(record, command)
        if command.note is not None:
            return journal.add_note(record, command)
        if command.number > record.last_call_number:
            entry = journal.open_entry(record, command)
        else:
            # Store buffered changes first, because a retry reads its jobs' states.
            self.reconciler.process_pending()
            entry = self.repository.entries[record.id, command.number]
            if not entry.is_void or record.ended:
                return entry
            journal.reopen_entry(record, entry)
            entry.scope = command.scope
        entry.digests, entry.thresholds = command.digests, command.thresholds
        if command.item_digests:
            self.repository.add_shared_value(record, command.item_digests)
        attach_shared_args(self.repository, record, command)
        if not is_awaited:
            journal.void_entry(record, entry)
        if command.kind in RELEASE_KINDS:
            unwinder.start_release(record, entry)
        elif is_awaited:
            self._start_call(record, entry, command, ids)
        return entry

    def _start_call(
        self, record: RunRecord, entry: JournalEntry, command: Command, ids: Iterator[int]
    ) -> None:
        if entry.kind is CallKind.HOLD:
            entry.job_id_ranges = []  # An earlier job's success would prove no hold.
        if entry.job_id_ranges:
            self.calls.retry_call(record, entry, command.jobs)
        else:
            self.calls.start_call(record, entry, command, ids)
        if (entry.scope or record.inherited_hold_ids) and entry.is_open:
            self.reconciler.unwinder.holds.check_request(record, entry)


def _build_refusal_loop_problem(entry: JournalEntry) -> Problem:
    """Build the problem of a body that keeps repeating a call that fails immediately."""
    assert entry.problem is not None
    failure = entry.problem.failure
    message = (
        f"The body keeps catching this and calling again, {MAX_CONSECUTIVE_REFUSALS:,} times in a "
        f"row: {failure.message}"
    )
    return Problem.from_final_state(State.FAILED, replace(failure, message=message, traceback=""))
