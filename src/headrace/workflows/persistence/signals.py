"""Delivery of signals and events to runs: directly, or through the inbox table."""

from typing import Final, NamedTuple

from headrace.database.transaction import Transaction
from headrace.domain.errors import InvalidState
from headrace.domain.records import JobSpec, State
from headrace.engine.transaction import AdmissionTransaction
from headrace.serialization import decode_json
from headrace.serialization.emit import validate_machine_data
from headrace.serialization.rows import to_json
from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.persistence.repository import RunRepository, load_state
from headrace.workflows.persistence.signal_dispatch import (
    INSERT_INBOX_SIGNAL,
    decode_dispatch,
    find_or_start_run,
    is_ignored,
    post_to_inbox,
)
from headrace.workflows.policy.journal import CallKind, RunRecord, decode_record

INBOX_BATCH_SIZE: Final = 500
LOCKED_KEY_RETRY_DELAY: Final = 0.05  # Seconds.

# Select the visible rows, and never use a watermark: a lower id may commit later.
DELETE_INBOX_BATCH: Final = f"""
DELETE FROM headrace_signal_inbox
WHERE id IN (SELECT id FROM headrace_signal_inbox ORDER BY id LIMIT {INBOX_BATCH_SIZE})
RETURNING id, run_id, name, body, event_id, dispatch
"""
SELECT_RECIPIENTS: Final = f"""
SELECT n.body, i.name
FROM (SELECT run_id, name FROM headrace_signal_inbox ORDER BY id LIMIT {INBOX_BATCH_SIZE}) i
CROSS JOIN headrace_runs n WHERE n.id = i.run_id
"""
SELECT_DUPLICATE_EVENT: Final = """
SELECT 1 FROM headrace_seen_events WHERE run_id = :run AND event_id = :event
UNION ALL SELECT 1 FROM headrace_signal_inbox WHERE run_id = :run AND event_id = :event
"""
INSERT_EVENT_ID: Final = """
INSERT INTO headrace_seen_events VALUES (:run, :event) ON CONFLICT DO NOTHING RETURNING run_id
"""


class Signal(NamedTuple):
    run_id: int
    name: str
    body: str
    event_id: str | None
    dispatch: str = ""  # An encoded `Dispatch`.


def send_signal(transaction: AdmissionTransaction, signal: Signal) -> None:
    """Deliver `signal` now, after the earlier signals in the inbox."""
    coordinator = RunCoordinator.for_transaction(transaction)
    deliver_inbox(transaction)
    record = coordinator.repository.get_record(signal.run_id)
    if checked := _validate_signal(transaction.tx, record, signal):
        _deliver_signal(coordinator, checked)


def post_signal(tx: Transaction, signal: Signal) -> None:
    """Store `signal` in the inbox. It takes no admission lock, so an external transaction may."""
    if checked := _validate_signal(tx, RunRepository(tx).get_record(signal.run_id), signal):
        tx.execute(INSERT_INBOX_SIGNAL, id=tx.allocate_ids(1)[0], **checked._asdict())
        tx.notify_supervisors()


def _validate_signal(tx: Transaction, record: RunRecord, signal: Signal) -> Signal | None:
    """Return `signal` as it is to be stored, or `None` for a duplicate. Raise if it is invalid."""
    if is_duplicate_event(tx, signal.run_id, signal.event_id):
        return None
    if not record.accepts_signals:
        raise build_ended_error(record, load_state(tx, record.id))
    if record.machine_state is None:
        return signal
    if signal.body in ("true", "null"):
        return signal._replace(body="{}")
    validate_machine_data(decode_json(signal.body))
    return signal


def build_ended_error(record: RunRecord, state: State) -> InvalidState:
    outcome = f"has {state}" if state in (State.SUCCEEDED, State.FAILED) else "was cancelled"
    return InvalidState(f"The {record} {outcome}, so it takes no more signals or events.")


def is_duplicate_event(tx: Transaction, run_id: int, event_id: str | None) -> bool:
    """Return whether the run has received `event_id`, or has it waiting in the inbox."""
    return event_id is not None and bool(
        tx.fetch_rows(SELECT_DUPLICATE_EVENT, run=run_id, event=event_id)
    )


def record_event_id(tx: Transaction, run_id: int, event_id: str) -> bool:
    """Record that the run has received `event_id`, and return whether that is the first time."""
    return bool(tx.fetch_rows(INSERT_EVENT_ID, run=run_id, event=event_id))


def _deliver_signal(coordinator: RunCoordinator, signal: Signal) -> None:
    record = coordinator.repository.records.get(signal.run_id)
    if record is None or not (record.accepts_signals or signal.dispatch):
        return
    if signal.event_id is None or record_event_id(
        coordinator.transaction.tx, signal.run_id, signal.event_id
    ):
        if record.machine_state:
            coordinator.journal.post_result(record, CallKind.EVENT, signal.name, signal.body)
        else:
            coordinator.waits.deliver_signal(record, signal.name, signal.body, signal.dispatch)


def _has_succeeded(coordinator: RunCoordinator, run_id: int) -> bool:
    """A run that has been pruned or deleted counts too, since it will read no signal."""
    record = coordinator.repository.records.get(run_id)
    tx = coordinator.transaction.tx
    return record is None or (record.ended and load_state(tx, run_id) is State.SUCCEEDED)


def _forward_signal(coordinator: RunCoordinator, signal: Signal, locked_ids: set[int]) -> None:
    """Deliver `signal` to the next run of its key. `locked_ids` has runs whose keys are locked."""
    transaction, dispatch = coordinator.transaction, decode_dispatch(signal.dispatch)
    if is_ignored(dispatch, signal.run_id, coordinator.repository.records.get(signal.run_id)):
        return
    if signal.run_id not in locked_ids and (run_id := find_or_start_run(transaction, dispatch)):
        coordinator.repository.load_rows([run_id])
        _deliver_signal(coordinator, signal._replace(run_id=run_id, dispatch=to_json(dispatch)))
    else:
        locked_ids.add(signal.run_id)  # So that no later signal overtakes this one.
        post_to_inbox(transaction.tx, signal.run_id, signal.name, signal.body, dispatch)
        transaction.wakeups.schedule_wakeup(transaction.now + LOCKED_KEY_RETRY_DELAY)


def deliver_inbox(transaction: AdmissionTransaction) -> None:
    """Deliver and delete one batch of the inbox, in id order."""
    coordinator = RunCoordinator.for_transaction(transaction)
    rows = sorted(transaction.tx.fetch_rows(DELETE_INBOX_BATCH))
    coordinator.repository.load_rows([row[1] for row in rows])
    coordinator.reconciler.has_reposted_signals, locked_ids = False, set[int]()
    for signal in [Signal(*row[1:]) for row in rows]:
        if signal.dispatch and _has_succeeded(coordinator, signal.run_id):
            _forward_signal(coordinator, signal, locked_ids)
        else:
            _deliver_signal(coordinator, signal)
    if len(rows) == INBOX_BATCH_SIZE:
        transaction.wakeups.schedule_wakeup(transaction.now)


def list_inbox_demand(tx: Transaction) -> list[tuple[JobSpec, int]]:
    """Return a spec for each suspended run that the inbox will wake, to count as demand."""
    partitions = {
        record.id: record.suspended_partition
        for body, name in tx.fetch_rows(SELECT_RECIPIENTS)
        if (record := decode_record(body)).suspended_partition
        and not record.ended
        and (record.machine_state or name in record.awaited_signals.values())
    }
    return [(JobSpec(partition, {}), 1) for partition in partitions.values()]
