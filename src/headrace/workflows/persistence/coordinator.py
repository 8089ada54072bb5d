"""The entry point for all changes to runs in one admission transaction.

Hooks fire in the middle of the engine's own changes, so they only buffer events. `flush_events`
then processes the events in bulk, until they have no further effect.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from headrace.domain.errors import BudgetExceeded
from headrace.domain.failure import Failure
from headrace.domain.records import JobSpec, JobTransition, Meters, State, StoredJob
from headrace.engine.replacement import release_successors
from headrace.engine.transaction import AdmissionTransaction
from headrace.serialization.rows import to_json
from headrace.workflows.persistence import FEATURE
from headrace.workflows.persistence.budget_accounting import BudgetAccounting
from headrace.workflows.persistence.calls import Calls
from headrace.workflows.persistence.continuation import Continuations
from headrace.workflows.persistence.generations import end_generation, start_generations
from headrace.workflows.persistence.journal_writer import JournalWriter
from headrace.workflows.persistence.progress import ProgressWriter
from headrace.workflows.persistence.reconciler import Reconciler
from headrace.workflows.persistence.repository import RunRepository
from headrace.workflows.persistence.routing import reroute_run, update_requirements
from headrace.workflows.persistence.suspension import schedule_runs
from headrace.workflows.persistence.waits import Waits
from headrace.workflows.policy.activation import Activation, Progress, decode_progress
from headrace.workflows.policy.job_kind import is_run
from headrace.workflows.policy.journal import CallKind, Problem


class RunCoordinator:
    def __init__(self, transaction: AdmissionTransaction) -> None:
        self.transaction = transaction
        self.repository = RunRepository(transaction.tx)
        self.accounting = BudgetAccounting(self.repository)
        self.journal = JournalWriter(transaction, self.repository, self.accounting)
        self.waits = Waits(self.journal)
        self.calls = Calls(self.journal, self.waits)
        self.reconciler = Reconciler(self.calls)
        self.progress_writer = ProgressWriter(self.reconciler)
        self.continuations = Continuations(transaction, self.repository)
        # Runs that need an activation even with no new result.
        self.forced_run_ids: set[int] = set()
        self.from_calls: dict[int, int] = {}  # The `from_call` of a retry, by run id.
        self.is_deleting = False  # Set while a tree is deleted, to disable the delete hooks.
        self._pending_progress: dict[int, Progress] = {}
        # The jobs of runs whose activation has ended.
        self._deactivated_jobs: dict[int, StoredJob] = {}
        self._rerouted_ids: set[int] = set()  # Those among them whose spec has changed.

    @staticmethod
    def for_transaction(transaction: AdmissionTransaction) -> RunCoordinator:
        """Return the coordinator of `transaction`, creating it at first use."""
        return transaction.get_feature_state(FEATURE, RunCoordinator)

    def record_attempts(self, transitions: Sequence[JobTransition]) -> None:
        """Buffer the progress of ended activations, and charge runs for ended attempts."""
        steps = []
        for transition in transitions:
            job = transition.job
            if not is_run(job.spec.partition.kind):
                steps.append(transition)
            elif transition.state is State.SUCCEEDED:
                self._pending_progress[job.id] = _propagate_context(
                    job.spec, decode_progress(transition.result or "")
                )
                self._deactivated_jobs[job.id] = job
                self.continuations.record_activation(transition)
                transition.state = None
        call_keys = [(transition.job.run_id or 0, transition.job.step or 0) for transition in steps]
        self.repository.load_rows(
            [*self._pending_progress, *[id for id, _ in call_keys]],
            [key for key in call_keys if key[1]],
        )
        # A success with no reported charge changes no ancestor's usage.
        self.repository.load_ancestors(
            record
            for transition in steps
            if transition.state is not State.SUCCEEDED
            or (transition.outcome and transition.outcome.charged)
            if (record := self.repository.records.get(transition.job.run_id or 0))
        )
        for transition, (id, _) in zip(steps, call_keys, strict=True):
            if record := self.repository.records.get(id):
                self.accounting.record_attempt(record, transition)
                self.continuations.record_step_attempt(record, transition)

    def record_charges(self, charges: Mapping[int, Meters]) -> list[int]:
        """Charge runs for the `charges` of running jobs. Return those that overdrew a budget."""
        jobs = [job for job in self.transaction.jobs.load_unfinished(charges) if job.run_id]
        self.repository.load_rows(job.run_id or 0 for job in jobs)
        overdrawing_ids = []
        for job in jobs:
            if record := self.repository.records.get(job.run_id or 0):
                self.accounting.record_running_charge(record, job, charges[job.id])
                if job.id in record.overdrafts:
                    overdrawing_ids.append(job.id)
        return overdrawing_ids

    def record_late_charge(self, run_id: int, excess: Meters) -> None:
        if record := self.repository.find_record(run_id):
            self.accounting.record_late_charge(record, excess)

    def record_cost_changes(
        self, changes: Sequence[tuple[StoredJob, Meters]]
    ) -> dict[int, Failure]:
        """Charge runs for the new costs of their waiting jobs. Return the refusals, by job id."""
        self.repository.load_rows({job.run_id or 0 for job, _ in changes})
        failures = {}
        for job, cost in changes:
            if record := self.repository.records.get(job.run_id or 0):
                try:
                    self.accounting.charge_cost_change(record, job, cost)
                except BudgetExceeded as error:
                    failures[job.id] = Failure.from_exception(error)
        return failures

    def record_finished_jobs(self, transitions: Sequence[JobTransition]) -> None:
        """Buffer finished jobs. A finished run's unapplied progress is discarded."""
        self.reconciler.finished_jobs += transitions
        for transition in transitions if self._pending_progress or self._deactivated_jobs else ():
            self._pending_progress.pop(transition.job.id, None)
            self._deactivated_jobs.pop(transition.job.id, None)

    def get_timeout_failures(self, ids: Sequence[int]) -> dict[int, Failure]:
        self.repository.load_rows(ids)
        records, now = self.repository.records, self.transaction.now
        return {id: failure for id in ids if (failure := records[id].get_timeout_failure(now))}

    def select_unwinding(self, ids: Sequence[int]) -> set[int]:
        """Return those of the finished runs `ids` that have cleanups or steps to wait for.

        That is not known of one whose end is still buffered, so it is returned too.
        """
        self.repository.load_rows(ids)
        records = filter(None, map(self.repository.records.get, ids))
        return {record.id for record in records if not record.ended or record.is_unwinding}

    def _release_successors(self) -> bool:
        """Queue the runs that waited for a loaded run with their unique key to finish unwinding."""
        state = self.transaction.supervisors.global_state
        ids = [
            record.id
            for record in (self.repository.records.values() if state.predecessor_counts else ())
            if record.workflow in state.predecessor_counts
            and record.ended
            and not (record.is_unwinding or record.id in state.stopping)
        ]
        return bool(ids) and release_successors(self.transaction, ids)

    def record_stop_requests(self, ids: Sequence[int]) -> None:
        """Buffer runs that were cancelled during an activation."""
        self.reconciler.stopped_run_ids += ids

    def prepare_activations(self, jobs: Sequence[StoredJob]) -> None:
        """Fire the due timers of claimed runs, and set each job's `args` to its `Activation`."""
        repository, waits = self.repository, self.waits
        repository.load_rows([job.id for job in jobs])
        records = [repository.records[job.id] for job in jobs]
        repository.load_rows(
            (),
            [
                (record.id, number)
                for record in records
                for number in (*record.unseen_results, *waits.list_due_timers(record))
            ],
        )
        for job, record in zip(jobs, records, strict=True):
            if record.suspended_partition:
                record.suspended_partition, record.is_delayed = None, False
                repository.mark_dirty(record)
            if record.timers:
                waits.fire_timers(record)
            job.args = to_json(
                Activation(self.transaction.now, record, repository.load_unseen_results(record))
            )

    def flush_events(self) -> bool:
        """Process all buffered events and save the records. Return whether there were any."""
        changed = self.reconciler.process_pending()
        self.continuations.confirm_predictions()
        if self._pending_progress:
            changed = True
            self._apply_pending_progress()
            self.reconciler.process_pending()
        start_generations(self.reconciler)
        deactivated = self._deactivated_jobs
        updated_ids = self.journal.updated_run_ids
        forced_ids = self.forced_run_ids
        self._deactivated_jobs, self.journal.updated_run_ids, self.forced_run_ids = {}, set(), set()
        changed |= schedule_runs(
            self.transaction,
            self.repository,
            {*deactivated, *updated_ids, *forced_ids},
            deactivated,
            forced_ids,
            self._rerouted_ids,
        )
        self._rerouted_ids = set()
        self.repository.save_changes()
        changed |= self._release_successors()
        unwinder = self.reconciler.unwinder
        if ids := unwinder.deletable_run_ids:
            unwinder.deletable_run_ids, changed = set(), True
            self.transaction.jobs.delete(self.transaction.jobs.load_rows(ids))
        return changed

    def _route_next_activation(self, id: int, progress: Progress) -> bool:
        """Update which code may run the run `id`. Return whether that replaces `progress`."""
        job = self._deactivated_jobs[id]
        rerouted = reroute_run(self.transaction, job.spec, progress)
        if (spec := rerouted or update_requirements(job.spec, progress)) is not job.spec:
            job.spec = spec
            self._rerouted_ids.add(id)
        return rerouted is not None

    def _apply_pending_progress(self) -> None:
        """Apply each run's buffered progress, and finish the runs whose bodies have ended."""
        progress_by_run, records = dict(self._pending_progress), self.repository.records
        keys = [
            (id, number)
            for id, progress in progress_by_run.items()
            for number in (
                *progress.abandoned_calls,
                *progress.dropped_calls,
                *[command.number for command in progress.commands],
            )
            if number <= records[id].last_call_number
        ]
        self.repository.load_rows((), keys)
        self.repository.load_ancestors(
            records[id] for id, progress in progress_by_run.items() if progress.commands
        )
        count = sum(
            len(command.jobs)
            for progress in progress_by_run.values()
            for command in progress.commands
        )
        ids = iter(self.transaction.tx.allocate_ids(count) if count else ())
        ended = []
        for id, progress in progress_by_run.items():
            # The progress of an earlier run may have cancelled this run.
            if self._pending_progress.pop(id, None) is None:
                continue
            record = records[id]
            if progress.epoch != record.epoch:
                self.forced_run_ids.add(id)
                continue
            if record.is_restoring or self._route_next_activation(id, progress):
                continue
            record.resuming = False
            # The engine expires no running job, and a retry may have moved the deadline meanwhile.
            self._deactivated_jobs[id].deadline = record.timeout_at
            failure = record.scopes.restore_failure if record.scopes else None
            if progress.result is None or progress.continues_as_new:
                failure = failure or record.get_timeout_failure(self.transaction.now)
            if failure:
                progress = Progress(record.epoch, record.seen_position, progress.list_cleanups())
                progress.problem = Problem.from_final_state(State.FAILED, failure)
                progress_by_run[id] = progress
            self.progress_writer.record_progress(record, progress, ids)
            if progress.result is not None and progress.continues_as_new and not progress.problem:
                end_generation(self.reconciler, record, progress.result)
            elif progress.problem or progress.result is not None:
                ended.append(id)
        jobs = [self._deactivated_jobs[id] for id in ended if id in self._deactivated_jobs]
        self.reconciler.finish_runs(
            [
                self.progress_writer.build_final_transition(job, progress_by_run[job.id])
                for job in jobs
            ]
        )


def _propagate_context(spec: JobSpec, progress: Progress) -> Progress:
    """Copy the run's trace headers and `scheduled_for` to the new jobs in `progress`.

    A hold waits in the run's queue, at the run's priority.
    """
    for command in progress.commands:
        if command.kind is CallKind.HOLD:
            [job], run = command.jobs, spec.partition
            job.spec = job.spec.replace_partition(queue=run.queue, priority=run.priority)
    for command in progress.commands if spec.headers or spec.scheduled_for else ():
        for job in command.jobs:
            job.spec = replace(job.spec, headers=spec.headers, scheduled_for=spec.scheduled_for)
    return progress
