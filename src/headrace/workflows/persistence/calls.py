"""Starting a call, collecting the results of its jobs, and retrying those jobs."""

from collections.abc import Iterator, Sequence
from typing import Final

from msgspec import Raw
from msgspec.structs import replace

from headrace.domain.errors import BudgetExceeded, InvalidValue
from headrace.domain.events import JobProgress
from headrace.domain.records import JobTransition, NewJob, State, StoredJob
from headrace.engine.repositories import jobs
from headrace.serialization.rows import to_json
from headrace.workflows.persistence.budget_accounting import compute_cost
from headrace.workflows.persistence.inheritance import apply_inheritance
from headrace.workflows.persistence.journal_writer import JournalWriter
from headrace.workflows.persistence.waits import Waits
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.job_kind import is_run
from headrace.workflows.policy.journal import (
    NULL,
    WITH_ITEMS,
    CallKind,
    CallStatus,
    ItemResult,
    JournalEntry,
    Problem,
    RunRecord,
    compress_ids,
)

UPDATE_JOB_SPECS: Final = """
UPDATE headrace_jobs SET queue = r.queue, group_names = r.names, spec = r.spec, args = r.args
FROM bulk(:r, id int, queue text, names text, spec text, args text) WHERE headrace_jobs.id = r.id
"""

UNCOUNTED: Final = frozenset({CallKind.JOIN, CallKind.ACTION})  # Not charged as transitions.


class Calls:
    """Buffers the jobs that calls create in `new_jobs`, for the `Reconciler` to store in bulk."""

    def __init__(self, journal: JournalWriter, waits: Waits) -> None:
        self.transaction = journal.transaction
        self.repository = journal.repository
        self.journal = journal
        self.accounting, self.waits = journal.accounting, waits
        self.new_jobs: dict[int, NewJob] = {}
        self.prepaid_job_ids: set[int] = set()  # The retry hooks must not charge these jobs again.

    def start_call(
        self, record: RunRecord, entry: JournalEntry, command: Command, ids: Iterator[int]
    ) -> None:
        """Charge the run for `command` and start it, or fail `entry` if a budget refuses it."""
        requested = compute_cost(command.jobs)
        requested.transitions = int(not entry.counted and command.kind not in UNCOUNTED)
        requested.for_each_items = command.size if command.kind is CallKind.FOR_EACH else 0
        try:
            if command.jobs:
                self.accounting.validate_meters(record, command.jobs)
            self.accounting.charge_call(record, requested, entry, starts_jobs=bool(command.jobs))
        except (BudgetExceeded, InvalidValue) as error:
            self.journal.fail_entry(record, entry, Problem.from_exception(error))
            return
        # A sleep that is reissued after a retry keeps its original expiry.
        if not (entry.counted and command.kind is CallKind.SLEEP):
            entry.called_at = self.transaction.now
        entry.counted = True
        if command.jobs:
            self._add_jobs(record, entry, command.jobs, ids)
        elif command.joined_run_ids:
            self._join_children(record, entry, command.joined_run_ids)
        elif command.kind in WITH_ITEMS:
            self.journal.resolve_entry(record, entry, Raw(b"[]"))
        else:
            entry.signal_schema = command.signal_schema
            self.waits.start_wait(record, entry, command.seconds)

    def _add_jobs(
        self, record: RunRecord, entry: JournalEntry, new_jobs: Sequence[NewJob], ids: Iterator[int]
    ) -> None:
        """Buffer `new_jobs` under the next `ids`. A `wf.start` resolves at once, with the id."""
        awaited = entry.kind is not CallKind.START
        self.accounting.mark_budgeted(record, new_jobs)
        apply_inheritance(record, new_jobs, entry.scope if awaited else None)
        job_ids = [next(ids) for _ in new_jobs]
        entry.job_id_ranges, entry.pending = compress_ids(job_ids), len(job_ids)
        if entry.kind is CallKind.FOR_EACH:
            record.progress = JobProgress(0, entry.size)
        for id, job in zip(job_ids, new_jobs, strict=True):
            job.run_id, job.step = record.id, entry.number if awaited else None
            if not awaited:
                job.spec = replace(job.spec, is_joinable=True)
            self.new_jobs[id] = job
        if not awaited:
            self.journal.resolve_entry(record, entry, Raw(f'"{job_ids[0]}"'))

    def _join_children(self, record: RunRecord, entry: JournalEntry, ids: Sequence[int]) -> None:
        """Make `entry` await the child runs `ids`."""
        self.repository.load_rows(ids)
        for id in ids:
            child = self.repository.records.get(id)
            if child is None or child.parent != record.id:
                error = InvalidValue(f"wf.join takes this run's own children, and {id} is not one.")
                self.journal.fail_entry(record, entry, Problem.from_exception(error))
                return
        entry.job_id_ranges = compress_ids(ids)
        self._await_jobs(record, entry)

    def retry_call(
        self, record: RunRecord, entry: JournalEntry, replacements: Sequence[NewJob] = ()
    ) -> None:
        """Retry the failed and cancelled jobs of `entry`, as `replacements` now specifies them."""
        ids = entry.job_ids
        retryable = self.transaction.jobs.load_retryable(set(ids))
        replacement_by_id = dict(zip(ids, replacements, strict=False))
        steps = {
            job.id: replacement
            for job in retryable
            if (replacement := replacement_by_id.get(job.id)) and not replacement.new_run
        }
        requested = compute_cost(steps.get(job.id, job) for job in retryable)
        try:
            self.accounting.validate_meters(record, steps.values())
            # With no job to retry, this still withholds a result while a budget is overdrawn.
            self.accounting.charge_call(record, requested, entry)
        except (BudgetExceeded, InvalidValue) as error:
            self.journal.fail_entry(record, entry, Problem.from_exception(error))
            return
        self.accounting.mark_budgeted(record, steps.values())
        apply_inheritance(record, steps.values(), entry.scope)
        self._replace_specs(steps)
        delayed = []
        for job in self.retry_prepaid_jobs([job.id for job in retryable]):
            if (replacement := replacement_by_id.get(job.id)) and not job.attempts:
                job.due_at = (
                    job.enqueued_at + replacement.delay if replacement.delay else replacement.run_at
                )
                delayed += [job] if (job.due_at or 0) > self.transaction.now else []
        self.transaction.jobs.dequeue(delayed)
        self.transaction.jobs.requeue(delayed)
        self._await_jobs(record, entry)

    def retry_prepaid_jobs(self, ids: Sequence[int]) -> list[StoredJob]:
        """Retry the jobs `ids`, whose next attempts the caller has already charged."""
        self.prepaid_job_ids.update(ids)
        retried = self.transaction.jobs.retry(ids) if ids else []
        self.prepaid_job_ids.difference_update(ids)
        return retried

    def _replace_specs(self, steps: dict[int, NewJob]) -> None:
        """Overwrite the spec and arguments of the stored jobs with those of `steps`, by job id."""
        changes = []
        for row in self.transaction.jobs.load_rows(steps) if steps else ():
            job = steps[row.id]
            partition = job.spec.partition
            self.transaction.counters.add_jobs((row.kind, row.queue, row.task), row.state, -1)
            self.transaction.counters.add_jobs((row.kind, partition.queue, row.task), row.state, 1)
            changes.append(
                (row.id, partition.queue, to_json(partition.groups), to_json(job.spec), job.args)
            )
        if changes:
            self.transaction.tx.execute(UPDATE_JOB_SPECS, r=changes)

    def _await_jobs(self, record: RunRecord, entry: JournalEntry) -> None:
        """Make `entry` await its jobs, some of which may have finished already."""
        ids = dict.fromkeys(entry.job_ids)
        finished = jobs.load_results(self.transaction.tx, ids)
        record.unjoined_failures.difference_update(ids)
        for id in ids:
            if (job_result := finished.get(id)) and job_result.state is not State.SUCCEEDED:
                problem = Problem.from_final_state(
                    job_result.state, job_result.failure, id, of_run=True
                )
                self.journal.fail_entry(record, entry, problem)
                return
        unfinished_ids = [id for id in ids if id not in finished]
        entry.pending = len(unfinished_ids)
        entry.success_count = len(finished) if entry.thresholds else 0
        self.repository.mark_dirty(record, entry)
        if entry.kind is CallKind.JOIN:
            self.repository.load_rows(unfinished_ids)
            for child in map(self.repository.records.__getitem__, unfinished_ids):
                child.waiting_joins = sorted({*child.waiting_joins, entry.number})
                self.repository.mark_dirty(child)
        if not unfinished_ids or entry.has_enough_successes:
            self._resolve_with_results(record, entry, finished)

    def record_finished_job(
        self, record: RunRecord, entry: JournalEntry, transition: JobTransition
    ) -> None:
        """Decrement `entry.pending`. Resolve `entry` after its last job, or fail it."""
        job = transition.job
        entry.pending -= 1
        if entry.kind is CallKind.FOR_EACH:
            record.progress = JobProgress(entry.size - entry.pending, entry.size)
        self.repository.mark_dirty(record, entry)
        if transition.state is not State.SUCCEEDED:
            of_run = is_run(job.spec.partition.kind)
            problem = Problem.from_final_state(transition.state, transition.failure, job.id, of_run)
            if not entry.tolerates_failures or problem.status is CallStatus.REFUSED:
                self.journal.fail_entry(record, entry, problem)
                return
        elif overdraft := self.accounting.withheld_results.pop(job.id, None):
            problem = Problem.from_final_state(State.FAILED, overdraft, job.id)
            self.journal.fail_entry(record, entry, problem)
            return
        elif entry.kind not in UNCOUNTED and not self.journal.try_charge_result(record, entry, 0):
            return
        elif entry.thresholds:
            entry.success_count += 1
        if entry.kind not in WITH_ITEMS:
            self.journal.resolve_entry(record, entry, Raw(transition.result or "null"))
        elif not entry.pending or entry.has_enough_successes:
            self._resolve_with_results(
                record, entry, jobs.load_results(self.transaction.tx, set(entry.job_ids))
            )

    def _resolve_with_results(
        self, record: RunRecord, entry: JournalEntry, finished: dict[int, jobs.JobResult]
    ) -> None:
        """Resolve `entry` with its jobs' results, in item order. Cancel the unfinished jobs."""
        items = []
        for id in entry.job_ids:
            job_result = finished.get(id)
            if job_result is None or id in self.accounting.withheld_results:
                self.journal.job_ids_to_cancel.append(id)
                items.append(ItemResult(NULL, Problem.from_final_state(State.CANCELLED, None, id)))
            elif job_result.state is State.SUCCEEDED:
                items.append(ItemResult(Raw(job_result.result or "null")))
            else:
                problem = Problem.from_final_state(job_result.state, job_result.failure, id)
                items.append(ItemResult(NULL, problem))
        # Except in a join, each result was charged when its job finished.
        size = sum(len(item.value) for item in items) if entry.kind is CallKind.JOIN else 0
        if self.journal.try_charge_result(record, entry, size):
            value = Raw(to_json(items)) if entry.kind in WITH_ITEMS else items[0].value
            self.journal.resolve_entry(record, entry, value)
