"""Replays unfinished runs against this process's code, to find those that it would break."""

from collections.abc import Iterator, Sequence
from typing import Final

from headrace.database.transaction import Transaction
from headrace.domain.failure import Failure
from headrace.domain.records import StoredJob
from headrace.tasks.app_core import AppCore
from headrace.tasks.current_job import JobContext
from headrace.workflows.execution.runner import RunRunner
from headrace.workflows.persistence.repository import RunRepository, load_missed_entries
from headrace.workflows.policy.activation import decode_progress
from headrace.workflows.policy.job_kind import is_run
from headrace.workflows.policy.journal import START, JournalEntry, RunRecord

MAX_BATCH_BYTES: Final = 8 << 20
BYTES_PER_CALL: Final = 500  # About the size of a journal entry, apart from its value.


def find_broken_runs(
    app: AppCore, jobs: Sequence[StoredJob]
) -> Iterator[tuple[StoredJob, Failure]]:
    """Yield each run among `jobs` that `app` cannot continue. `app` must declare them all."""
    runs = {job.id: job for job in jobs if is_run(job.spec.partition.kind)}
    for records in _split_batches(app.client.run_read(_load_records, list(runs)) if runs else []):
        journals = app.client.run_read(_load_journals, records)
        checks = []
        for record, entries in journals:
            job = runs[record.id]
            runner = app.registry.runnables[job.spec.partition.runnable_key]
            assert isinstance(runner, RunRunner)
            context = JobContext(job.id, job.spec, 1, job.run_id, job.step, lambda *_: None)
            checks.append((job, runner.check_run(record, entries, context)))
        for job, check in checks:
            if problem := decode_progress(check.result()).problem:
                yield job, problem.failure


def _split_batches(records: Sequence[RunRecord]) -> Iterator[list[RunRecord]]:
    """Yield `records` in batches whose journals take about `MAX_BATCH_BYTES` at most."""
    batch: list[RunRecord] = []
    total_bytes = 0
    for record in records:
        batch.append(record)
        total_bytes += (
            record.spent.state_bytes
            + (record.last_call_number - record.first_call_number) * BYTES_PER_CALL
        )
        if total_bytes > MAX_BATCH_BYTES:
            yield batch
            batch, total_bytes = [], 0
    if batch:
        yield batch


def _load_records(tx: Transaction, ids: Sequence[int]) -> list[RunRecord]:
    repository = RunRepository(tx)
    repository.load_rows(ids)
    return [repository.records[id] for id in ids if id in repository.records]


def _load_journals(
    tx: Transaction, records: Sequence[RunRecord]
) -> list[tuple[RunRecord, list[JournalEntry]]]:
    """Return each record with its journal as of that record, though the run may have moved on."""
    journals = load_missed_entries(tx, [(record.id, START - 1, ()) for record in records])
    # A retry rewrites earlier entries, and ending voids them. `continue_as_new` deletes them.
    latest = _load_records(tx, [record.id for record in records])
    versions = {record.id: record.journal_version for record in latest if not record.ended}
    return [
        (record, [entry for entry in entries if entry.number <= record.last_call_number])
        for record, entries in zip(records, journals, strict=True)
        if record.machine_state or versions.get(record.id) == record.journal_version
    ]
