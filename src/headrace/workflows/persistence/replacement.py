"""Gives a debounced run the input of a later call."""

from typing import Final

from headrace.domain.records import NewJob, StoredJob
from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.persistence.repository import INSERT_TAGS, build_run
from headrace.workflows.policy.journal import START, count_bytes

DELETE_TAGS: Final = "DELETE FROM headrace_tags WHERE run_id = :id"


def replace_input(coordinator: RunCoordinator, run: StoredJob, job: NewJob, due_at: float) -> bool:
    """Replace the input and options of `run`. Return false if it has started.

    The run keeps the signals that it has been sent.
    """
    repository, tx, id = coordinator.repository, coordinator.transaction.tx, run.id
    record = repository.get_record(id)
    if (
        record.epoch
        or record.generation
        or record.position != START
        or START not in record.unseen_results
    ):
        return False
    old_size = count_bytes(bytes(repository.get_entry(record, START).value).decode())
    new_record, entry = build_run(id, job, due_at)
    coordinator.accounting.add_usage(record, state_bytes=new_record.spent.state_bytes - old_size)
    record.budgets, record.machine_state = new_record.budgets, new_record.machine_state
    record.step_groups = new_record.step_groups
    record.created_at, record.timeout = due_at, new_record.timeout
    record.timeout_at = run.deadline = new_record.timeout_at
    repository.entries[id, START] = entry
    repository.mark_dirty(record, entry)
    assert job.new_run is not None
    tx.execute(DELETE_TAGS, id=id)
    tx.execute(INSERT_TAGS, r=[(id, *tag) for tag in job.new_run.tags.items()])
    return True
