"""An operator's commands on a run, which execute under the admission lock."""

from collections.abc import Mapping
from typing import Any

from headrace.domain.errors import InvalidState, InvalidValue
from headrace.domain.records import State
from headrace.engine import job_operations
from headrace.engine.transaction import AdmissionTransaction
from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.persistence.repository import load_state
from headrace.workflows.persistence.retrying import (
    change_budgets,
    find_refused_detached_jobs,
    resume_jobs,
)
from headrace.workflows.persistence.rewinding import find_retry_refusal
from headrace.workflows.policy.journal import RunRecord


def cancel_run(transaction: AdmissionTransaction, id: int) -> bool:
    """Cancel the run and return whether it was unfinished. Cancel its descendants either way."""
    coordinator = RunCoordinator.for_transaction(transaction)
    coordinator.repository.get_record(id)
    was_unfinished = bool(job_operations.cancel_jobs(transaction, [id]))
    coordinator.reconciler.cancel_descendants([id])
    return was_unfinished


def retry_run(
    transaction: AdmissionTransaction,
    id: int,
    budgets: Mapping[str, Any],
    from_call: int | None = None,
) -> None:
    """Apply `budgets`, then resume the run and the detached jobs that its budgets refused."""
    coordinator = RunCoordinator.for_transaction(transaction)
    record = coordinator.repository.get_record(id)
    if from_call is not None:
        _validate_from_call(record, from_call, load_state(transaction.tx, id))
        coordinator.from_calls[id] = from_call
    [row] = transaction.jobs.load_rows([id])
    if row.state is not State.SUCCEEDED and (
        refusal := find_retry_refusal(coordinator, id, row.run_id, row.step)
    ):
        raise InvalidState(refusal.message)
    detached_ids = find_refused_detached_jobs(transaction.tx, id) if budgets else []
    change_budgets(coordinator, record, budgets)
    if not resume_jobs(coordinator, [id]) and not detached_ids:
        state = load_state(transaction.tx, id)
        raise InvalidState(f"Only a failed or cancelled run can be retried. Run {id} is {state}.")
    resume_jobs(coordinator, detached_ids)


def _validate_from_call(record: RunRecord, from_call: int, state: State) -> None:
    if record.machine_state:
        raise InvalidValue(f"from_call is for workflows and pipelines, but {record} is a machine.")
    if state is State.SUCCEEDED or not record.ended:
        raise InvalidState(
            f"from_call needs a failed or cancelled run, but run {record.id} is {state}."
        )
    if from_call < record.first_call_number:
        raise InvalidValue(
            f"from_call={from_call} names a call from before {record} continued as new. The first "
            f"one that it can make again has the number {record.first_call_number}."
        )
    if from_call > record.last_call_number:
        raise InvalidValue(
            f"from_call={from_call} names no call: the last one of {record} has the number "
            f"{record.last_call_number}."
        )


def delete_run(transaction: AdmissionTransaction, id: int) -> None:
    """Delete the run and its descendants, unless its parent still needs it."""
    coordinator = RunCoordinator.for_transaction(transaction)
    record = coordinator.repository.get_record(id)
    if not job_operations.delete_jobs(transaction, [id]):
        raise InvalidState(f"Run {id} cannot be deleted while run {record.parent} needs it.")
