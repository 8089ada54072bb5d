"""The engine hooks for runs. Imports are deferred until a transaction involves a run."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Final

from headrace.domain.failure import Failure
from headrace.domain.records import JobKind, JobTransition, Meters, NewJob, StoredJob
from headrace.engine.hooks import (
    AttemptHook,
    Budget,
    BudgetHook,
    ClaimHook,
    CostHook,
    CycleHook,
    DeadlineHook,
    DeleteHook,
    FinishHook,
    FlushHook,
    LateChargeHook,
    OperationHook,
    OperationName,
    PrefetchHook,
    ReplaceHook,
    RetryHook,
    RunningJobHook,
)
from headrace.engine.repositories.job_state import JobRow
from headrace.engine.repositories.lost_attempts import LostAttempt
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.manifest import AppManifest
from headrace.workflows.persistence import FEATURE
from headrace.workflows.policy.job_kind import RUN_KIND, is_run

if TYPE_CHECKING:
    from headrace.workflows.persistence.coordinator import RunCoordinator

WATCH_SIGNAL_INBOX: Final = "SELECT min(id) FROM headrace_signal_inbox"


class RunHooks(
    ReplaceHook,
    CycleHook,
    PrefetchHook,
    ClaimHook,
    RunningJobHook,
    LateChargeHook,
    BudgetHook,
    AttemptHook,
    CostHook,
    DeadlineHook,
    FinishHook,
    RetryHook,
    DeleteHook,
    OperationHook,
    FlushHook,
):
    _must_check_inbox = False

    def __init__(self, transaction: AdmissionTransaction) -> None:
        self.transaction = transaction

    @cached_property
    def coordinator(self) -> RunCoordinator:
        from headrace.workflows.persistence.coordinator import RunCoordinator

        return RunCoordinator.for_transaction(self.transaction)

    def on_cycle_start(self, manifest: AppManifest) -> None:
        self._must_check_inbox = FEATURE in manifest.features

    def prefetch_rows(self, ended_jobs: Sequence[StoredJob]) -> None:
        if jobs := [job for job in ended_jobs if job.run_id or job.spec.partition.kind == RUN_KIND]:
            from headrace.workflows.persistence.prefetch import prefetch_runs

            prefetch_runs(self.transaction.tx, jobs)

    def on_attempts_ended(self, transitions: Sequence[JobTransition]) -> None:
        if relevant := _select_run_transitions(transitions):
            self.coordinator.record_attempts(relevant)

    def on_charge(self, charges: Mapping[int, Meters]) -> list[int]:
        return self.coordinator.record_charges(charges)

    def list_budgets(self, run_id: int) -> Sequence[Budget]:
        from headrace.workflows.persistence.permit_budgets import list_budgets

        return list_budgets(self.coordinator, run_id)

    def add_prepayment(self, run_id: int, cost: Meters) -> None:
        from headrace.workflows.persistence.permit_budgets import add_prepayment

        add_prepayment(self.coordinator, run_id, cost)

    def on_late_charge(self, attempt: LostAttempt, excess: Meters) -> None:
        if attempt.run_id:
            self.coordinator.record_late_charge(attempt.run_id, excess)

    def on_cost_change(self, changes: Sequence[tuple[StoredJob, Meters]]) -> dict[int, Failure]:
        steps = [(job, cost) for job, cost in changes if job.run_id]
        return self.coordinator.record_cost_changes(steps) if steps else {}

    def get_deadline_failures(self, jobs: Sequence[StoredJob]) -> dict[int, Failure]:
        runs = [job.id for job in jobs if is_run(job.spec.partition.kind)]
        return self.coordinator.get_timeout_failures(runs) if runs else {}

    def replace_input(self, job: StoredJob, call: NewJob, due_at: float) -> bool:
        from headrace.workflows.persistence.replacement import replace_input

        return not is_run(job.spec.partition.kind) or replace_input(
            self.coordinator, job, call, due_at
        )

    def select_unwinding(self, kinds: Mapping[int, JobKind]) -> set[int]:
        ids = [id for id, kind in kinds.items() if is_run(kind)]
        return self.coordinator.select_unwinding(ids) if ids else set()

    def on_finish(self, transitions: Sequence[JobTransition]) -> None:
        if relevant := _select_run_transitions(transitions):
            self.coordinator.record_finished_jobs(relevant)

    def on_claim(self, jobs: Sequence[StoredJob]) -> None:
        if runs := [job for job in jobs if job.spec.partition.kind == RUN_KIND]:
            self.coordinator.prepare_activations(runs)
        if self.transaction.find_feature_state(FEATURE):
            self.coordinator.continuations.attach_to_steps(jobs)

    def on_stop_requested(self, jobs: Sequence[StoredJob]) -> None:
        if runs := [job.id for job in jobs if is_run(job.spec.partition.kind)]:
            self.coordinator.record_stop_requests(runs)

    def find_skip_reasons(self, operation: OperationName, rows: Sequence[JobRow]) -> dict[int, str]:
        if not any(row.run_id or is_run(row.kind) for row in rows):
            return {}
        from headrace.workflows.persistence.skip_reasons import find_skip_reasons

        return find_skip_reasons(self.coordinator, operation, rows)

    def select_retryable(self, jobs: list[StoredJob]) -> list[StoredJob]:
        if not any(job.run_id or is_run(job.spec.partition.kind) for job in jobs):
            return jobs
        from headrace.workflows.persistence.retrying import charge_retries

        return charge_retries(self.coordinator, jobs)

    def on_retry(self, jobs: Sequence[StoredJob]) -> None:
        if relevant := [job for job in jobs if job.run_id or is_run(job.spec.partition.kind)]:
            from headrace.workflows.persistence.retrying import record_retries

            record_retries(self.coordinator, relevant)

    def select_retained(self, rows: Sequence[JobRow], pruning: bool) -> set[int]:
        relevant = [row for row in rows if row.run_id or is_run(row.kind)]
        if not relevant or self.coordinator.is_deleting:
            return set()
        from headrace.workflows.persistence.pruning import defer_deletions, select_retained

        retained_ids = select_retained(self.coordinator, relevant, pruning)
        ids = [row.id for row in relevant if is_run(row.kind) and row.id not in retained_ids]
        return retained_ids | defer_deletions(self.coordinator, ids)

    def on_delete(self, rows: Sequence[JobRow]) -> None:
        if (
            runs := [row.id for row in rows if is_run(row.kind)]
        ) and not self.coordinator.is_deleting:
            from headrace.workflows.persistence.pruning import delete_trees

            delete_trees(self.coordinator, runs)
        if any(row.step for row in rows) and not self.coordinator.is_deleting:
            from headrace.workflows.persistence.generations import delete_retired_rows

            delete_retired_rows(self.coordinator.reconciler, rows)

    def flush_writes(self) -> bool:
        must_check_inbox, self._must_check_inbox = self._must_check_inbox, False
        if (must_check_inbox and self.transaction.tx.submit_watch(WATCH_SIGNAL_INBOX)()) or (
            self.transaction.find_feature_state(FEATURE)
            and self.coordinator.reconciler.has_reposted_signals
        ):
            from headrace.workflows.persistence.signals import deliver_inbox

            self.coordinator.reconciler.process_pending()
            deliver_inbox(self.transaction)
        if not self.transaction.find_feature_state(FEATURE):
            return False
        if not (has_changed := self.coordinator.flush_events()):
            self.coordinator.repository.send_changes()
        return has_changed


def _select_run_transitions(transitions: Sequence[JobTransition]) -> list[JobTransition]:
    """Return the transitions of runs, and of jobs that belong to a run."""
    return [
        transition
        for transition in transitions
        if transition.job.run_id or transition.job.spec.partition.kind == RUN_KIND
    ]
