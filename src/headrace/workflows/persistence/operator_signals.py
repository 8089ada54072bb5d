"""Signals from operators, which are checked against the wait that they resolve."""

from typing import Any, Final, NamedTuple

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.errors import InvalidState, InvalidValue
from headrace.domain.validation import suggest_name
from headrace.engine.transaction import AdmissionTransaction
from headrace.serialization import decode_json
from headrace.serialization.json_schema import find_mismatch
from headrace.workflows.persistence import signals
from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.persistence.repository import RunRepository
from headrace.workflows.persistence.run_history import load_history
from headrace.workflows.persistence.views import Call
from headrace.workflows.policy.journal import CallKind, RunRecord

EVENT_OUTCOMES: Final = (CallKind.TRANSITION, CallKind.DEFERRED, CallKind.REJECTED)


class OpenWait(Struct, frozen=True):
    number: int
    name: str
    schema: Any  # The JSON schema of its `type`, or `None`.


class Receipt(NamedTuple):
    warning: str | None = None
    event_number: int | None = None  # The call number of an event that a machine has yet to apply.


def load_open_waits(repository: RunRepository, record: RunRecord) -> list[OpenWait]:
    """Return the `wait_for` calls that await a signal, oldest first."""
    keys = [(record.id, number) for number in record.awaited_signals]
    repository.load_rows((), keys)
    return [
        OpenWait(entry.number, entry.name, decode_json(entry.signal_schema or "null"))
        for entry in (repository.entries[key] for key in keys)
    ]


def send_checked_signal(
    transaction: AdmissionTransaction, signal: signals.Signal, value: Any, call: int | None
) -> Receipt:
    """Deliver `signal`, which encodes `value`, unless it fails the wait's type or misses `call`."""
    coordinator = RunCoordinator.for_transaction(transaction)
    signals.deliver_inbox(transaction)
    record = coordinator.repository.get_record(signal.run_id)
    if signals.is_duplicate_event(transaction.tx, signal.run_id, signal.event_id):
        return Receipt("The run has already received it, so this copy was ignored.")
    warning = None
    if record.accepts_signals and not record.machine_state:
        coordinator.waits.fire_timers(record)
        warning = _check_wait(coordinator.repository, record, signal.name, value, call)
    elif record.accepts_signals and call not in (None, record.last_call_number):
        raise InvalidState(f"The {record} has changed since call {call}, so nothing was sent.")
    signals.send_signal(transaction, signal)
    return Receipt(warning, record.last_call_number if record.machine_state else None)


def _check_wait(
    repository: RunRepository, record: RunRecord, name: str, value: Any, call: int | None
) -> str | None:
    """Raise if the signal must not be delivered. Return a warning if no call awaits it."""
    wait = next((wait for wait in load_open_waits(repository, record) if wait.name == name), None)
    if call is not None and (wait is None or wait.number != call):
        raise InvalidState(
            f'Call {call} of {record} is not the next to wait for "{name}", so nothing was sent. '
            "It may have been answered already."
        )
    if wait is None:
        hint = suggest_name(name, record.awaited_signals.values())
        return f'The run is not waiting for "{name}", so it stays unread until it does.{hint}'
    if wait.schema and (mismatch := find_mismatch(wait.schema, value, wait.schema)):
        raise InvalidValue(f'The value of "{name}" was not sent: {mismatch}.')
    return None


def find_event_outcome(tx: Transaction, signal: signals.Signal, event_number: int) -> Call | None:
    """Return the entry with which the machine handled the event `event_number`, if it has."""
    calls = load_history(tx, signal.run_id, 1_000, event_number)
    return next((c for c in calls if c.name == signal.name and c.kind in EVENT_OUTCOMES), None)
