"""The read and the conditional write of `MachineRun.send`. Guards run between the two."""

from typing import Final

from headrace.database.transaction import Transaction
from headrace.domain.records import State
from headrace.engine.transaction import AdmissionTransaction
from headrace.serialization import decode_json
from headrace.workflows.persistence import signals
from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.persistence.repository import RunRepository, load_state
from headrace.workflows.policy.activation import Activation, Progress
from headrace.workflows.policy.journal import Event, RunRecord

SELECT_INBOX_EVENTS: Final = "SELECT id, name, body FROM headrace_signal_inbox WHERE run_id = :run"


def read_machine(
    tx: Transaction, id: int, event_id: str | None
) -> tuple[Activation, list[Event]] | None:
    """Return the machine's activation and inbox events, or `None` for a duplicate `event_id`."""
    repository = RunRepository(tx)
    record = repository.get_record(id)
    if signals.is_duplicate_event(tx, id, event_id):
        return None
    # A machine that has succeeded is in a final state, which gives a more specific error.
    if record.ended and (state := load_state(tx, id)) is not State.SUCCEEDED:
        raise signals.build_ended_error(record, state)
    inbox_events = [
        Event(name, decode_json(body))
        for _, name, body in sorted(tx.fetch_rows(SELECT_INBOX_EVENTS, run=id))
    ]
    return Activation(tx.now, record, repository.load_unseen_results(record)), inbox_events


def commit_progress(
    transaction: AdmissionTransaction, snapshot: RunRecord, progress: Progress, event_id: str | None
) -> bool:
    """Record `progress` and return `True`, unless the run has changed since `snapshot` was read."""
    coordinator = RunCoordinator.for_transaction(transaction)
    record = coordinator.repository.get_record(snapshot.id)
    if _get_version(record) != _get_version(snapshot):
        return False
    if event_id is not None and not signals.record_event_id(transaction.tx, record.id, event_id):
        return True
    coordinator.repository.load_rows(
        [record.id], [(record.id, number) for number in progress.abandoned_calls]
    )
    coordinator.progress_writer.record_progress(record, progress, iter(()))
    record.epoch += 1
    if progress.result is None or record.id in transaction.supervisors.get_running_jobs():
        coordinator.forced_run_ids.add(record.id)
    else:
        [job] = transaction.jobs.load_unfinished([record.id])
        transaction.jobs.dequeue([job])
        transaction.jobs.apply_transitions(
            [coordinator.progress_writer.build_final_transition(job, progress)]
        )
    return True


def _get_version(record: RunRecord) -> tuple[int, ...]:
    return record.epoch, record.last_call_number, record.position, record.seen_position
