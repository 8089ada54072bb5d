"""Calls that wait for a timer or a signal, and the buffer of signals that arrive early."""

from typing import Final

from msgspec import Raw

from headrace.domain.failure import Failure
from headrace.workflows.persistence.journal_writer import ABANDONED, JournalWriter
from headrace.workflows.policy.journal import (
    NULL,
    CallKind,
    CallStatus,
    JournalEntry,
    Problem,
    RunRecord,
    count_bytes,
)

INSERT_SIGNAL: Final = "INSERT INTO headrace_signals VALUES (:run, :name, :id, :body, :dispatch)"
SELECT_OLDEST_SIGNAL: Final = """
SELECT id, body, dispatch FROM headrace_signals WHERE run_id = :run AND name = :name
ORDER BY id LIMIT 1
"""
DELETE_SIGNAL: Final = (
    "DELETE FROM headrace_signals WHERE run_id = :run AND name = :name AND id = :id"
)
REDELIVERY_OFFSET: Final = -(1 << 53)  # Sorts redelivered signals before all other buffered ones.


class Waits:
    def __init__(self, journal: JournalWriter) -> None:
        self.transaction = journal.transaction
        self.repository = journal.repository
        self.journal = journal
        self.accounting = journal.accounting

    def start_wait(self, record: RunRecord, entry: JournalEntry, seconds: float | None) -> None:
        """Register the timer and the signal that `entry` awaits. Consume a buffered signal."""
        if seconds is not None:
            record.timers[entry.number] = entry.called_at + seconds
        if entry.kind is CallKind.WAIT_FOR:
            record.awaited_signals[entry.number] = entry.name
            if record.buffered_signal_count:
                self._consume_buffered_signal(record, entry)

    def _consume_buffered_signal(self, record: RunRecord, entry: JournalEntry) -> None:
        tx, signal_key = self.transaction.tx, {"run": record.id, "name": entry.name}
        for id, value, dispatch in tx.fetch_rows(SELECT_OLDEST_SIGNAL, **signal_key):
            if self._try_resolve(record, entry, value, dispatch):
                tx.execute(DELETE_SIGNAL, **signal_key, id=id)
                record.buffered_signal_count -= 1

    def deliver_signal(self, record: RunRecord, name: str, value: str, dispatch: str) -> None:
        """Deliver a signal to the oldest `wait_for(name)`, or buffer it. Timeouts fire first."""
        self.fire_timers(record)
        self._deliver_or_buffer(record, name, value, dispatch, None)

    def redeliver_signal(self, record: RunRecord, entry: JournalEntry) -> None:
        """Redeliver the signal in `entry`, which the body abandoned before it read the result."""
        if entry.position is None:
            return
        value, signal_id = bytes(entry.value).decode(), entry.position + REDELIVERY_OFFSET
        self.accounting.add_usage(record, state_bytes=-count_bytes(value))
        entry.value, entry.problem = NULL, ABANDONED
        self.journal.void_entry(record, entry)
        record.read_signal_count -= 1
        self._deliver_or_buffer(record, entry.name, value, entry.dispatch, signal_id)

    def _deliver_or_buffer(
        self, record: RunRecord, name: str, value: str, dispatch: str, signal_id: int | None
    ) -> None:
        """Resolve the oldest `wait_for(name)`, or buffer `value`: at `signal_id`, or else last."""
        numbers = (number for number, awaited in record.awaited_signals.items() if awaited == name)
        if (number := next(numbers, None)) is not None:
            entry = self.repository.get_entry(record, number)
            if self._try_resolve(record, entry, value, dispatch):
                return
        id = signal_id or self.transaction.tx.allocate_ids(1)[0]
        self.transaction.tx.execute(
            INSERT_SIGNAL, run=record.id, name=name, id=id, body=value, dispatch=dispatch
        )
        record.buffered_signal_count += 1
        self.repository.mark_dirty(record)

    def _try_resolve(
        self, record: RunRecord, entry: JournalEntry, value: str, dispatch: str
    ) -> bool:
        """Resolve `entry` with `value`. Return `False` if `max_state_bytes` refused it."""
        if is_charged := self.journal.try_charge_result(record, entry, count_bytes(value)):
            entry.dispatch, record.read_signal_count = dispatch, record.read_signal_count + 1
            entry.signal_schema = ""
            self.journal.resolve_entry(record, entry, Raw(value))
        return is_charged

    def list_due_timers(self, record: RunRecord) -> list[int]:
        """Return the numbers of the calls whose timers have expired, earliest first."""
        now, timers = self.transaction.now, record.timers
        due = sorted((at, number) for number, at in timers.items() if at <= now)
        return [number for _, number in due]

    def fire_timers(self, record: RunRecord) -> None:
        """Resolve the expired sleeps, and fail the other calls whose timers have expired."""
        numbers = self.list_due_timers(record)
        self.repository.load_rows((), [(record.id, number) for number in numbers])
        for number in numbers:
            entry = self.repository.entries[record.id, number]
            if entry.kind is CallKind.SLEEP:
                self.journal.resolve_entry(record, entry, NULL)
            else:
                failure = Failure(
                    "TimeoutError",
                    f'No signal "{entry.name}" came in time.' if entry.name else "It expired.",
                )
                self.journal.fail_entry(record, entry, Problem(failure, CallStatus.TIMED_OUT))
