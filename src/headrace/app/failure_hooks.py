"""Adds the jobs of the `on_failure` handlers, in the transaction that stores the failure."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from headrace.app.failures import FEATURE, TASK_PREFIX
from headrace.domain.records import (
    UNITS,
    CodeRequirements,
    JobSpec,
    JobTransition,
    NewJob,
    Partition,
    State,
    StoredJob,
)
from headrace.engine.hooks import FinishHook, FlushHook
from headrace.engine.repositories import jobs
from headrace.engine.transaction import AdmissionTransaction
from headrace.serialization.rows import to_json
from headrace.workflows.persistence import FEATURE as RUNS_FEATURE
from headrace.workflows.policy.job_kind import is_run

if TYPE_CHECKING:
    from headrace.workflows.persistence.coordinator import RunCoordinator

STATUS_BATCH_SIZE: Final = 100  # Bounds the arguments that are in memory at once.


class FailureHooks(FinishHook, FlushHook):
    """Register it after `RunHooks`, whose flush stores the state that a run's status shows."""

    def __init__(self, transaction: AdmissionTransaction) -> None:
        self._transaction = transaction
        self._failed_jobs: list[StoredJob] = []

    def on_finish(self, transitions: Sequence[JobTransition]) -> None:
        failed = State.FAILED
        for job in [t.job for t in transitions if t.state is failed]:
            partition = job.spec.partition
            # A step's failure goes to its run, and a batch's to its queue's dead letters.
            is_reported = job.step is not None or job.spec.is_joinable or partition.kind == "batch"
            if not is_reported and not partition.task.startswith(TASK_PREFIX):
                self._add_failure(job)

    def flush_writes(self) -> bool:
        transaction = self._transaction
        coordinator: RunCoordinator | None = transaction.find_feature_state(RUNS_FEATURE)
        if coordinator and (unjoined_ids := coordinator.reconciler.unjoined_ids):
            for job in transaction.jobs.load_retryable(unjoined_ids):
                self._add_failure(job)
            unjoined_ids.clear()
        failed_jobs, self._failed_jobs = self._failed_jobs, []
        for batch in batched(failed_jobs, STATUS_BATCH_SIZE, strict=False):
            statuses = self._encode_statuses(batch)
            transaction.jobs.add(
                [
                    NewJob(spec, to_json({"kind": job.spec.partition.kind, "status": status}))
                    for job in batch
                    if (status := statuses.get(job.id))
                    for spec in self._build_handler_specs(job.spec.partition)
                ]
            )
        return bool(failed_jobs)

    def _add_failure(self, job: StoredJob) -> None:
        if any(self._build_handler_specs(job.spec.partition)):
            self._failed_jobs.append(job)
            self._transaction.wakeups.schedule_wakeup(self._transaction.now)

    def _encode_statuses(self, failed_jobs: Sequence[StoredJob]) -> dict[int, str]:
        from headrace.workflows.persistence import run_status

        tx = self._transaction.tx
        run_ids = [job.id for job in failed_jobs if is_run(job.spec.partition.kind)]
        job_ids = [job.id for job in failed_jobs if job.id not in run_ids]
        job_statuses = jobs.load_statuses(tx, job_ids, {}) if job_ids else []
        run_statuses = run_status.load_statuses(tx, run_ids, {}) if run_ids else []
        return {int(s.id): to_json(replace(s, args=None)) for s in job_statuses} | {
            int(s.id): to_json(s) for s in run_statuses if s.state is State.FAILED
        }

    def _build_handler_specs(self, failed: Partition) -> Iterator[JobSpec]:
        """Yield a spec for each handler of the app that owns the partition `failed`."""
        transaction, seen = self._transaction, set[str]()
        has_owner = failed.code.app in transaction.supervisors.global_state.app_retentions
        for manifest in transaction.limits.rules.manifests:
            if FEATURE not in manifest.features or not (
                manifest.app_name == failed.code.app
                if has_owner
                else failed.runnable_key in manifest.runnable_keys
            ):
                continue
            for task, (queue, max_attempts, timeout) in manifest.features[FEATURE].items():
                if task not in seen:
                    seen.add(task)
                    digest = manifest.get_code(f"job:{task}").declaration
                    partition = Partition(
                        task,
                        queue,
                        at_most_once=max_attempts == 1,
                        code=CodeRequirements(manifest.app_name, (digest,)),
                        ignores_quotas=True,
                    )
                    yield JobSpec(partition, {UNITS: 1}, max_attempts, timeout)
