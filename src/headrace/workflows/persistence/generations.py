"""`wf.continue_as_new`: starts a run's next *generation*, and prunes the jobs of earlier ones.

Call numbers and positions go on rising, so neither is ever reused within a run.
"""

from collections.abc import Sequence
from typing import Final

from msgspec import Raw

from headrace.domain.records import State
from headrace.engine.repositories.job_state import STATE_CODES, JobRow
from headrace.serialization.rows import to_json
from headrace.workflows.persistence.reconciler import Reconciler
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.journal import START, CallKind, JournalEntry, RunRecord, count_bytes
from headrace.workflows.policy.scopes import RUN_SCOPE

SELECT_FINISH_TIMES: Final = """
SELECT j.id, j.finished_at FROM bulk(:r, id int) CROSS JOIN headrace_jobs j WHERE j.id = r.id
"""
SELECT_FAILED_CALLS: Final = f"""
SELECT id FROM headrace_jobs WHERE run_id = :id AND id < :job_id AND step <= :number
AND state = {STATE_CODES[State.FAILED]}
"""
SELECT_OLDEST_CALL: Final = """
SELECT step FROM headrace_jobs WHERE run_id = :id AND step IS NOT NULL ORDER BY id LIMIT 1
"""
# Keep the values of the generation that made the call `:number`, and those of later generations.
DELETE_UNUSED_VALUES: Final = """
DELETE FROM headrace_shared_values WHERE run_id = :id AND first_call_number < (
    SELECT max(first_call_number) FROM headrace_shared_values
    WHERE run_id = :id AND first_call_number <= :number
)
"""


def end_generation(reconciler: Reconciler, record: RunRecord, next_input: str) -> None:
    """Start the run's cleanups. `start_generations` continues once they and its steps are done."""
    record.next_input = next_input
    reconciler.repository.mark_dirty(record)
    if record.scopes:
        reconciler.unwinder.end_scope(record, RUN_SCOPE, has_failed=False)


def start_generations(reconciler: Reconciler) -> None:
    """Restart each loaded run whose ended generation has no work left."""
    records = reconciler.repository.records.values()
    for record in [record for record in records if record.next_input is not None]:
        if not record.is_unwinding:
            _start_generation(reconciler, record)


def _start_generation(reconciler: Reconciler, record: RunRecord) -> None:
    repository, now = reconciler.repository, reconciler.transaction.now
    input_json, record.next_input = record.next_input, None
    assert input_json is not None
    if record.scopes:
        reconciler.unwinder.skip_compensations(record, RUN_SCOPE)
    repository.delete_journal(record)
    reconciler.unjoined_ids |= record.unjoined_failures  # No later generation can join them.
    record.unjoined_failures, record.patches, record.budget_history = set(), [], []
    record.progress, record.consecutive_refusals, record.interrupted_calls = None, 0, []
    # No activation is running, and a cached body is matched by its generation too.
    record.generation, record.epoch = record.generation + 1, 0
    record.generation_started_at, record.first_call_number = now, record.last_call_number + 1
    record.seen_position, record.unseen_results = START - 1, {START: START}
    reconciler.accounting.reset_usage(record, count_bytes(input_json))
    entry = JournalEntry(START, CallKind.INPUT, "", now, ended_at=now, position=START)
    entry.value, entry.spent = Raw(input_json), record.spent.copy()
    repository.mark_dirty(record, entry)
    note = to_json({"generation": record.generation})
    command = Command(CallKind.CONTINUE_AS_NEW, "", note=note, number=record.first_call_number)
    reconciler.journal.add_note(record, command).cause = None  # No replay has to match it.
    reconciler.journal.updated_run_ids.add(record.id)


def select_retired_jobs(reconciler: Reconciler, rows: Sequence[JobRow]) -> set[int]:
    """Return those of the finished `rows` that their runs' current generations cannot need."""
    repository = reconciler.repository
    repository.load_rows({row.run_id for row in rows if row.run_id})
    owners = {
        row.id: record
        for row in rows
        if (record := repository.records.get(row.run_id or 0)) and record.generation
    }
    detached = [(row.id,) for row in rows if row.id in owners and not row.step]
    finish_times = repository.tx.fetch_rows(SELECT_FINISH_TIMES, r=detached) if detached else []
    return {id for id, at in finish_times if at < owners[id].generation_started_at} | {
        row.id
        for row in rows
        if row.id in owners and row.step and row.step < owners[row.id].first_call_number
    }


def delete_retired_rows(reconciler: Reconciler, deleted: Sequence[JobRow]) -> None:
    """Delete the failed calls that are older than `deleted`, and the values that nothing uses.

    The body has handled those failures, and pruning by itself keeps every failed job.
    """
    transaction, tx = reconciler.transaction, reconciler.transaction.tx
    retired_ids = select_retired_jobs(reconciler, [row for row in deleted if row.step])
    retired = sorted((row for row in deleted if row.id in retired_ids), key=lambda row: row.id)
    for id, latest in {row.run_id or 0: row for row in retired}.items():
        failed = tx.fetch_rows(SELECT_FAILED_CALLS, id=id, job_id=latest.id, number=latest.step)
        transaction.jobs.delete(transaction.jobs.load_rows(row[0] for row in failed), pruning=True)
        oldest = tx.fetch_rows(SELECT_OLDEST_CALL, id=id)
        numbers = [reconciler.repository.records[id].first_call_number, *[n for (n,) in oldest]]
        tx.execute(DELETE_UNUSED_VALUES, id=id, number=min(numbers))
