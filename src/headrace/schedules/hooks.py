"""The engine hooks that fire schedules. A firing adds its job and advances `next_at` atomically."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from headrace.domain.records import JobSpec
from headrace.engine.hooks import CycleHook, FlushHook, MaintenanceHook
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.manifest import AppManifest
from headrace.schedules import repository
from headrace.schedules.records import (
    FEATURE,
    Schedule,
    compute_format_1_id,
    decode_schedule,
    get_app_name,
)
from headrace.schedules.repository import ScheduleRow

if TYPE_CHECKING:
    from headrace.schedules.triggers import Trigger


class ScheduleHooks(CycleHook, MaintenanceHook, FlushHook):
    _declared: dict[str, str]  # `Schedule` JSON by id.
    _is_check_pending = False
    # Set by maintenance, so that newly declared schedules get their rows.
    _checks_all_schedules = False

    def __init__(self, transaction: AdmissionTransaction) -> None:
        self.transaction = transaction

    def on_cycle_start(self, manifest: AppManifest) -> None:
        self._declared = manifest.features.get(FEATURE, {})
        self._is_check_pending = bool(self._declared)

    def flush_writes(self) -> bool:
        # Fire on flush, not before admission, so that schedules fire while every worker is busy.
        if not self._is_check_pending:
            return False
        transaction, self._is_check_pending = self.transaction, False
        supervisor = transaction.supervisors.records.get(transaction.supervisor_id)
        if supervisor is None or supervisor.metadata.draining:
            return False
        next_at = transaction.tx.submit_watch(repository.WATCH_NEXT_FIRING)()
        if next_at is not None and next_at > transaction.now and not self._checks_all_schedules:
            transaction.wakeups.schedule_wakeup(next_at)
            return False
        return self._advance_schedules()

    def _advance_schedules(self) -> bool:
        """Insert new schedules and fire due ones. Return whether any row changed."""
        transaction, changed, replaced_ids = self.transaction, [], []
        stored = {
            row.id: (row.next_at, row.last_job_id)
            for row in repository.load_schedules(transaction.tx)
        }
        for schedule_id, schedule_json in self._declared.items():
            row_id = schedule_id
            if row_id not in stored:
                # Take over the row of format 1, to keep its missed firing and its last job.
                old_id = compute_format_1_id(schedule_json)
                if old_id in stored and old_id not in self._declared:
                    replaced_ids.append(row_id := old_id)
            next_at, last_id = stored.get(row_id, (None, None))
            if next_at is None or next_at <= transaction.now or row_id != schedule_id:
                schedule = decode_schedule(schedule_json)
                if next_at is not None and next_at <= transaction.now:
                    last_id = self._fire_schedule(schedule, next_at, last_id)
                next_at = schedule.trigger.get_next_time(transaction.now)
                runnable = schedule.job.spec.partition.runnable_key
                changed.append(
                    ScheduleRow(schedule_id, runnable, str(schedule.trigger), next_at, last_id)
                )
            transaction.wakeups.schedule_wakeup(next_at)
        repository.delete_schedules(transaction.tx, replaced_ids)
        repository.save_schedules(transaction.tx, changed)
        return bool(changed)

    def _fire_schedule(
        self, schedule: Schedule[Trigger], due_at: float, last_id: int | None
    ) -> int:
        """Enqueue one job for the latest missed firing, and return its id.

        If overlap is not allowed and the job `last_id` is unfinished, skip it and return `last_id`.
        """
        transaction, job = self.transaction, schedule.job
        if (
            not schedule.allows_overlap
            and last_id is not None
            and transaction.jobs.load_unfinished([last_id])
        ):
            return last_id
        spec = replace(
            job.spec, scheduled_for=schedule.trigger.get_latest_time(due_at, transaction.now)
        )
        return transaction.jobs.add([replace(job, spec=spec)])[0]

    def run_maintenance(self) -> bool:
        """Delete the schedules that no app manifest declares.

        If no live app owns its task, a schedule may belong to a stopped program that needs its
        catch-up firing. Such a schedule is kept for `keep_finished` seconds.
        """
        transaction, self._checks_all_schedules = self.transaction, True
        if rows := repository.load_schedules(transaction.tx):
            manifests = transaction.supervisors.get_manifests()
            declared = _merge_declarations(manifests)
            stored_ids = {row.id for row in rows}
            kept_ids = {
                schedule_id if schedule_id in stored_ids else compute_format_1_id(schedule_json)
                for schedule_id, schedule_json in declared.items()
            }
            cutoff = transaction.now - transaction.supervisors.keep_finished
            obsolete_ids = [
                row.id
                for row in rows
                if row.id not in kept_ids
                and (
                    row.next_at < cutoff or any(_is_owner(manifest, row) for manifest in manifests)
                )
            ]
            repository.delete_schedules(transaction.tx, obsolete_ids)
        return False


def _is_owner(manifest: AppManifest, row: ScheduleRow) -> bool:
    is_same_app = get_app_name(row.id) in ("", manifest.app_name)
    return is_same_app and row.runnable_key in manifest.runnable_keys


def _merge_declarations(manifests: Iterable[AppManifest]) -> dict[str, str]:
    """Return the JSON of each declared schedule by its id."""
    return dict(
        item for manifest in manifests for item in manifest.features.get(FEATURE, {}).items()
    )


def list_due_firings(supervisors: SupervisorRegistry) -> Iterable[tuple[JobSpec, int]]:
    """Yield a spec and a count of 1 for each schedule that is due but has no job yet."""
    declared = _merge_declarations(supervisors.get_manifests())
    for row in repository.load_schedules(supervisors.tx) if declared else ():
        if row.next_at <= supervisors.tx.now and row.id in declared:
            yield decode_schedule(declared[row.id]).job.spec, 1
