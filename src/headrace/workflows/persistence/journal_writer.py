"""The state changes of a journal entry: open, resolved, failed or void."""

from typing import Final

from msgspec import Raw

from headrace.domain.errors import BudgetExceeded
from headrace.domain.failure import Failure
from headrace.engine.transaction import AdmissionTransaction
from headrace.workflows.persistence.budget_accounting import BudgetAccounting
from headrace.workflows.persistence.repository import RunRepository
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.journal import (
    NULL,
    CallKind,
    CallStatus,
    JournalEntry,
    Problem,
    RunRecord,
)
from headrace.workflows.policy.results import append_result, end_call

ABANDONED: Final = Problem(
    Failure("Cancelled", "Nothing waited for it any more."), CallStatus.CANCELLED
)


class JournalWriter:
    def __init__(
        self,
        transaction: AdmissionTransaction,
        repository: RunRepository,
        accounting: BudgetAccounting,
    ) -> None:
        self.transaction, self.repository, self.accounting = transaction, repository, accounting
        self.job_ids_to_cancel: list[int] = []  # The `Reconciler` cancels these jobs in bulk.
        self.updated_run_ids: set[int] = set()  # Runs that may need an activation.

    def open_entry(self, record: RunRecord, command: Command) -> JournalEntry:
        """Add an open entry for `command` to the journal."""
        entry = JournalEntry(
            command.number,
            command.kind,
            command.name,
            self.transaction.now,
            command.cause,
            command.ordinal,
            command.size,
        )
        entry.collects_errors, entry.scope = command.collects_errors, command.scope
        record.last_call_number = max(record.last_call_number, command.number)
        record.open_call_count += 1
        self.repository.mark_dirty(record, entry)
        return entry

    def post_result(self, record: RunRecord, kind: CallKind, name: str, value: str) -> None:
        """Add an unrequested result. A new epoch stops an activation reusing its number."""
        entry = self.open_entry(record, Command(kind, name, number=record.last_call_number + 1))
        entry.cause = None
        record.epoch += 1
        self.resolve_entry(record, entry, Raw(value))

    def add_note(self, record: RunRecord, command: Command) -> JournalEntry:
        """Add an informational entry, which is never delivered to the body."""
        entry = self.open_entry(record, command)
        self._close_entry(record, entry, Raw(command.note or "null"), None)
        self.accounting.add_usage(record, transitions=int(command.kind is CallKind.TRANSITION))
        return entry

    def set_metadata(self, record: RunRecord, command: Command) -> JournalEntry:
        """Make the note in `command` the run's metadata. No replay has to match its entry."""
        entry = self.add_note(record, command)
        entry.cause, record.metadata = None, command.note
        self.accounting.add_usage(record, state_bytes=len(entry.value))
        return entry

    def reopen_entry(self, record: RunRecord, entry: JournalEntry) -> None:
        entry.ended_at = entry.problem = None
        record.open_call_count += 1
        self.repository.mark_dirty(record, entry)

    def try_charge_result(self, record: RunRecord, entry: JournalEntry, size: int) -> bool:
        """Charge `size` bytes for the result of `entry`. If refused, fail it and return `False`."""
        try:
            self.accounting.charge_result(record, size, entry)
        except BudgetExceeded as error:
            self.fail_entry(record, entry, Problem.from_exception(error))
            return False
        return True

    def fail_entry(self, record: RunRecord, entry: JournalEntry, problem: Problem) -> None:
        self.resolve_entry(record, entry, NULL, problem)

    def resolve_entry(
        self, record: RunRecord, entry: JournalEntry, value: Raw, problem: Problem | None = None
    ) -> None:
        """End `entry`, assign it the next position, and mark the run as having a new result."""
        self._close_entry(record, entry, value, problem)
        append_result(record, entry)
        self.updated_run_ids.add(record.id)

    def void_entry(self, record: RunRecord, entry: JournalEntry) -> None:
        """Withdraw `entry`'s result, or cancel the call if it is open."""
        if entry.is_open:
            self._close_entry(record, entry, NULL, ABANDONED)
        entry.position = None
        record.unseen_results.pop(entry.number, None)
        self.repository.mark_dirty(record, entry)

    def _close_entry(
        self, record: RunRecord, entry: JournalEntry, value: Raw, problem: Problem | None
    ) -> None:
        """Close `entry`. If it fails while it has unfinished jobs, queue those for cancellation."""
        if not entry.job_id_ranges:
            record.timers.pop(entry.number, None)
            record.awaited_signals.pop(entry.number, None)
        elif problem and entry.pending and entry.kind is not CallKind.JOIN:
            self.job_ids_to_cancel += entry.job_ids
        end_call(record, entry, self.transaction.now, value, problem)
        self.repository.mark_dirty(record, entry)
