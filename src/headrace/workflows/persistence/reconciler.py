"""Keeps jobs and journals consistent: stores and cancels calls' jobs, and handles finished jobs.

Each of these can cause the others, as when a failed item cancels its siblings.
"""

from collections.abc import Sequence
from itertools import pairwise

from headrace.domain.errors import BudgetExceeded
from headrace.domain.failure import Failure
from headrace.domain.records import JobTransition, NewJob, State, StoredJob
from headrace.engine.repositories import timers
from headrace.workflows.persistence.budget_accounting import compute_cost, is_cleanup
from headrace.workflows.persistence.calls import Calls
from headrace.workflows.persistence.repository import load_descendants
from headrace.workflows.persistence.signal_dispatch import repost_unread_signals
from headrace.workflows.persistence.unwinding import Unwinder
from headrace.workflows.policy.job_kind import is_run
from headrace.workflows.policy.journal import (
    CallKind,
    JournalEntry,
    Problem,
    RunRecord,
    count_bytes,
)
from headrace.workflows.policy.scopes import FinalOutcome


class Reconciler:
    def __init__(self, calls: Calls) -> None:
        self.transaction = calls.transaction
        self.repository = calls.repository
        self.accounting = calls.accounting
        self.calls, self.journal = calls, calls.journal
        self.unwinder = Unwinder(calls)
        self.finished_jobs: list[JobTransition] = []
        self.stopped_run_ids: list[int] = []
        self.unjoined_ids: set[int] = set()  # Failed children whose parent ended with no join.
        self.has_reposted_signals = False  # Whether this transaction must deliver the inbox again.
        self.cascaded_run_ids: set[int] = set()  # Runs whose descendants are already cancelled.

    def process_pending(self) -> bool:
        """Process buffered work until none is left. Return whether there was any."""
        calls, journal, changed = self.calls, self.journal, False
        while True:
            if calls.new_jobs:
                new_jobs, calls.new_jobs = calls.new_jobs, {}
                self.transaction.jobs.add(_intern_specs(list(new_jobs.values())), list(new_jobs))
            elif self.finished_jobs or self.stopped_run_ids:
                self._process_finished_jobs()
            elif journal.job_ids_to_cancel:
                ids, journal.job_ids_to_cancel = journal.job_ids_to_cancel, []
                self._cancel_jobs(ids)
            elif self.accounting.overcharged_run_ids:
                for id, error in self.accounting.pop_overdrawn_runs().items():
                    self._end_waiting_jobs(id, error)
            elif self.unwinder.pending_run_ids:
                self.unwinder.advance_runs()
            else:
                return changed
            changed = True

    def _process_finished_jobs(self) -> None:
        """Close the finished runs, and report each finished job to the run that owns it."""
        transitions, self.finished_jobs = self.finished_jobs, []
        stopped, self.stopped_run_ids = self.stopped_run_ids, []
        repository = self.repository
        runs = [
            transition for transition in transitions if is_run(transition.job.spec.partition.kind)
        ]
        owned = [transition for transition in transitions if transition.job.run_id]
        repository.load_rows(
            [
                *stopped,
                *[transition.job.id for transition in runs],
                *[transition.job.run_id or 0 for transition in owned],
            ],
            [
                (transition.job.run_id or 0, transition.job.step)
                for transition in owned
                if transition.job.step
            ],
        )
        for id in stopped:
            self._close_run(id, State.CANCELLED, None)
        for transition in runs:
            self._close_run(transition.job.id, transition.state, transition.failure)
            record = repository.records.get(transition.job.id)
            if record and record.buffered_signal_count and transition.state is State.SUCCEEDED:
                self.has_reposted_signals |= repost_unread_signals(self.transaction.tx, record)
                repository.mark_dirty(record)
        self.cancel_descendants(
            [
                *stopped,
                *[transition.job.id for transition in runs if self._cancels_work(transition)],
            ]
        )
        for transition in owned:
            if record := repository.records.get(transition.job.run_id or 0):
                self._report_finished_job(record, transition)

    def finish_runs(self, transitions: Sequence[JobTransition]) -> None:
        """Apply the final `transitions` of ended bodies. A run with scopes first unwinds them."""
        immediate = []
        for transition in transitions:
            record = self.repository.records[transition.job.id]
            if record.scopes is None or record.scopes.is_empty:
                immediate.append(transition)
                continue
            self._close_run(record.id, transition.state, transition.failure)
            record.scopes.outcome = FinalOutcome(transition.result, transition.failure)
            if record.timeout_at is not None:
                timers.suspend_deadlines(self.transaction.tx, [record.id])
            if self._cancels_work(transition):
                self.cancel_descendants([record.id])
        self.transaction.jobs.apply_transitions(immediate)

    def _cancels_work(self, transition: JobTransition) -> bool:
        """Return whether a run was cancelled or timed out, which also ends its detached jobs."""
        record = self.repository.records.get(transition.job.id)
        timeout_failure = record and record.get_timeout_failure(self.transaction.now)
        return transition.state is State.CANCELLED or (
            timeout_failure is not None and transition.failure == timeout_failure
        )

    def _close_run(self, id: int, state: State | None, failure: Failure | None) -> None:
        """Mark the run `id` as ended, and void its open calls."""
        if (record := self.repository.records.get(id)) is None:
            return
        if record.scopes and record.scopes.outcome:  # It was cancelled while it was unwinding.
            record.scopes.outcome = None
        elif record.ended:
            return
        self.unwinder.close_run(record, state, failure)
        record.ended, record.suspended_partition, record.is_delayed = True, None, False
        record.epoch, record.next_input = record.epoch + 1, None
        self.unjoined_ids |= record.unjoined_failures
        record.unjoined_failures = set()
        if state is State.FAILED:
            record.problem = Problem.from_final_state(state, failure, id, of_run=True)
        self.repository.mark_dirty(record)
        for entry in self.repository.load_open_entries(record) if record.open_call_count else ():
            self.journal.void_entry(record, entry)
            record.interrupted_calls += [entry.number] if entry.kind is CallKind.CALL else []

    def cancel_descendants(self, ids: Sequence[int]) -> None:
        """Queue all unfinished descendants of the runs `ids` for cancellation."""
        ids = [
            id for id in ids if id in self.repository.records and id not in self.cascaded_run_ids
        ]
        if not ids:
            return
        descendants = load_descendants(self.transaction.tx, ids)
        self.cascaded_run_ids.update(
            ids, [descendant.id for descendant in descendants if is_run(descendant.kind)]
        )
        self._unwind_failed_runs([*ids, *[d.id for d in descendants if is_run(d.kind) and d.state]])
        unfinished = [descendant for descendant in descendants if descendant.state == 0]
        detached = self.transaction.jobs.load_unfinished(d.id for d in unfinished if d.step is None)
        cleanup_ids = {job.id for job in detached if is_cleanup(job)}
        unfinished = [descendant for descendant in unfinished if descendant.id not in cleanup_ids]
        for descendant in unfinished:
            if descendant.step is None:
                root = self.repository.records[descendant.root]
                root.cancelled_detached_ids.append(descendant.id)
                self.repository.mark_dirty(root)
        self.journal.job_ids_to_cancel += [descendant.id for descendant in unfinished]

    def _unwind_failed_runs(self, ids: Sequence[int]) -> None:
        """End the scopes that any of the runs `ids` kept when it failed with `BodyChanged`."""
        self.repository.load_rows(ids)
        for record in [record for id in ids if (record := self.repository.records.get(id))]:
            if record.problem and record.scopes and not record.scopes.is_empty:
                self.unwinder.close_run(record, State.CANCELLED, None)

    def _cancel_jobs(self, ids: Sequence[int]) -> None:
        """Cancel the jobs `ids`. Add those that still run to their run's `stopping_job_ids`."""
        running = self.transaction.jobs.cancel(set(ids))
        self.repository.load_rows(job.run_id or 0 for job in running)
        for job in running:
            record = self.repository.records.get(job.run_id or 0)
            if record and job.id not in record.stopping_job_ids:
                record.stopping_job_ids.append(job.id)
                self.repository.mark_dirty(record)

    def _report_finished_job(self, record: RunRecord, transition: JobTransition) -> None:
        """Update the run's usage for a finished job, and report it to the calls that await it."""
        job, repository = transition.job, self.repository
        numbers = [job.step] if job.step and not job.spec.partition.acquired_groups else []
        if record.scopes or record.ended or job.spec.partition.acquired_groups:
            self.unwinder.record_finished_job(record, transition)
        if not is_run(job.spec.partition.kind):
            if transition.outcome is None:
                self.accounting.refund_usage(record, compute_cost([job]))
        elif (child := repository.records.get(job.id)) and child.waiting_joins:
            numbers, child.waiting_joins = numbers + child.waiting_joins, []
            repository.mark_dirty(child)
            repository.load_rows((), [(record.id, number) for number in numbers])
        if transition.result and job.step in numbers and not record.machine_state:
            self.accounting.add_usage(record, state_bytes=count_bytes(transition.result))
        numbers = [number for number in numbers if number >= record.first_call_number]
        entries = [
            entry for number in numbers if (entry := repository.entries[record.id, number]).is_open
        ]
        if job.spec.is_joinable and transition.state is State.FAILED and not entries:
            (self.unjoined_ids if record.ended else record.unjoined_failures).add(job.id)
            repository.mark_dirty(record)
        if job.id in record.stopping_job_ids:
            record.stopping_job_ids.remove(job.id)
            repository.mark_dirty(record)
            self.journal.updated_run_ids.add(record.id)
            is_requested = entries and transition.state is State.CANCELLED
            if is_requested and self._restart_job(record, entries, job):
                return
        for entry in entries:
            self.calls.record_finished_job(record, entry, transition)

    def _restart_job(
        self, record: RunRecord, entries: Sequence[JournalEntry], job: StoredJob
    ) -> bool:
        """Restart a job that a retry requested while it was stopping. Return whether handled."""
        try:
            self.accounting.charge_shared(record, compute_cost([job]), entries[0])
        except BudgetExceeded as error:
            for entry in entries:
                self.journal.fail_entry(record, entry, Problem.from_exception(error))
            return True
        if child := self.repository.records.get(job.id):
            child.waiting_joins = [entry.number for entry in entries if entry.number != job.step]
        return bool(self.calls.retry_prepaid_jobs([job.id]))

    def _end_waiting_jobs(self, id: int, error: BudgetExceeded) -> None:
        """End the waiting jobs below the run `id`, whose budget a charge has overdrawn."""
        running = self.transaction.supervisors.get_running_jobs()
        jobs = self.transaction.jobs.load_unfinished(
            descendant.id
            for descendant in load_descendants(self.transaction.tx, [id])
            if not is_run(descendant.kind)
            and descendant.state == 0
            and descendant.id not in running
        )
        jobs = [job for job in jobs if not is_cleanup(job)]
        self.transaction.jobs.dequeue(jobs)
        failure = Failure.from_exception(error)
        # No call reports a detached job, so it fails, which keeps it for a retry.
        self.transaction.jobs.apply_transitions(
            [
                JobTransition(job, State.CANCELLED if job.step else State.FAILED, failure=failure)
                for job in jobs
            ]
        )


def _intern_specs(jobs: list[NewJob]) -> list[NewJob]:
    """Make adjacent equal specs one object, because the encoder deduplicates by identity."""
    for previous, job in pairwise(jobs):
        if job.spec == previous.spec:
            job.spec = previous.spec
    return jobs
