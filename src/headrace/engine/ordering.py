"""Gives the turn of each ordered group to its first job, which keeps it until it finishes."""

from collections.abc import Collection, Iterable, Sequence
from typing import Final

from headrace.domain.limit_key import LimitKey
from headrace.domain.records import JobTransition, Partition, StoredJob
from headrace.engine import enqueue
from headrace.engine.hooks import (
    EnqueueLogHook,
    FinishHook,
    FlushHook,
    MoveHook,
    RequeueHook,
    RetryHook,
    SettingsHook,
)
from headrace.engine.repositories import declarations, ordered_jobs
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.admission.ordering import select_ordered_limits
from headrace.serialization.rows import compute_partition_id

SCAN_CURSOR: Final = "ordered_partitions"


class OrderingHooks(
    SettingsHook, EnqueueLogHook, RequeueHook, MoveHook, RetryHook, FinishHook, FlushHook
):
    """In a database that has never had an ordered group, each hook returns at once."""

    def __init__(self, transaction: AdmissionTransaction) -> None:
        self._transaction, self._tx = transaction, transaction.tx
        self._joining: dict[int, tuple[Partition, float]] = {}  # By job id, with `joined_at`.
        self._changed_keys: set[str] = set()  # The groups whose first job may have changed.
        self._is_passing_turns = self._has_scanned = self._has_read_log = False

    @property
    def _is_enabled(self) -> bool:
        return self._transaction.supervisors.global_state.has_ordered_groups

    def on_settings_change(self, limit_key: str, names: Collection[str]) -> None:
        """Start a scan of the partitions, since the group may have a backlog."""
        if "ordered" in names:
            state = self._transaction.supervisors.global_state
            state.has_ordered_groups, state.cursors[SCAN_CURSOR] = True, -1
            self._has_scanned = False

    def on_log_entries(self, entries: Sequence[tuple[int, Partition, int]]) -> None:
        if not self._is_enabled:
            return
        self._has_read_log = True
        entries = [entry for entry in entries if entry[1].groups and not entry[1].turn_keys]
        self._load_limits(partition for _, partition, _ in entries)
        min_job_ids: dict[Partition, int] = {}
        for job_id, partition, added_count in entries:
            self._changed_keys.update(self._list_ordered_keys(partition))
            if added_count or self._has_scanned:  # A scan does not see the log's partitions.
                min_job_ids[partition] = min(job_id, min_job_ids.get(partition, job_id))
        self._add_queued_jobs(min_job_ids)
        if self._pass_turns():
            self._transaction.wakeups.schedule_wakeup(self._tx.now)

    def on_due(self, jobs: Sequence[StoredJob]) -> None:
        for job in jobs if self._is_enabled else ():
            if job.spec.partition.groups:
                self._joining[job.id] = job.spec.partition, job.due_at or job.enqueued_at

    def on_requeue(self, jobs: Sequence[StoredJob]) -> None:
        if self._is_passing_turns or not self._is_enabled:
            return
        postponed = []
        for job in jobs:
            partition = job.spec.partition
            if job.due_at is None and partition.groups:
                _, joined_at = self._joining.get(job.id, (partition, job.enqueued_at))
                self._joining[job.id] = partition, joined_at
            elif not partition.turn_keys:  # With the turn, it holds its groups until its retry.
                postponed.append(job)
        self._remove_jobs([job for job in postponed if job.spec.partition.groups])

    def on_move(self, moves: Sequence[tuple[StoredJob, Partition]]) -> None:
        if self._is_enabled:
            entries = [
                (job.id, key)
                for job, old in moves
                for key in set(old.limit_keys).difference(job.spec.partition.limit_keys)
            ]
            ordered_jobs.delete_entries(self._tx, entries)
            self._changed_keys.update(key for _, key in entries)

    def select_retryable(self, jobs: list[StoredJob]) -> list[StoredJob]:
        return jobs

    def on_retry(self, jobs: Sequence[StoredJob]) -> None:
        for job in jobs:
            if job.id in self._joining:
                self._joining[job.id] = job.spec.partition, self._tx.now

    def on_finish(self, transitions: Sequence[JobTransition]) -> None:
        if self._is_enabled:
            self._remove_jobs([t.job for t in transitions if t.job.spec.partition.groups])

    def flush_writes(self) -> bool:
        if not self._is_enabled:
            return False
        self._scan_partitions()
        self._save_joining_jobs()
        return self._pass_turns()

    def _load_limits(self, partitions: Iterable[Partition]) -> None:
        self._transaction.limits.load_records(
            key for partition in set(partitions) for key in partition.limit_keys
        )

    def _list_ordered_keys(self, partition: Partition) -> tuple[LimitKey, ...]:
        limits = [self._transaction.limits[key] for key in partition.limit_keys]
        return tuple([limit.key for limit in select_ordered_limits(partition, limits)])

    def _add_queued_jobs(self, min_job_ids: dict[Partition, int]) -> None:
        rows = [
            (compute_partition_id(partition), min_job_id, key)
            for partition, min_job_id in min_job_ids.items()
            for key in self._list_ordered_keys(partition)
        ]
        ordered_jobs.add_queued_jobs(self._tx, rows)
        self._changed_keys.update(key for _, _, key in rows)

    def _remove_jobs(self, jobs: Sequence[StoredJob]) -> None:
        if not jobs:
            return
        # Also where no group is ordered now, since a position outlasts the setting.
        ordered_jobs.delete_jobs(self._tx, [job.id for job in jobs])
        self._load_limits(partitions := {job.spec.partition for job in jobs})
        for partition in partitions:
            self._changed_keys.update(self._list_ordered_keys(partition))
        if self._has_read_log and self._changed_keys:  # Too late for this cycle's plan.
            self._transaction.wakeups.schedule_wakeup(self._tx.now)
        for job in jobs if self._joining else ():
            self._joining.pop(job.id, None)

    def _scan_partitions(self) -> None:
        """Add the jobs of one batch of partitions, if a scan was requested."""
        transaction = self._transaction
        cursors = transaction.supervisors.global_state.cursors
        # Only in a cycle, which plans with the current manifests.
        if SCAN_CURSOR not in cursors or self._has_scanned or not transaction.supervisor_id:
            return
        self._has_scanned = True
        rows = declarations.scan_partitions(self._tx, cursors.pop(SCAN_CURSOR))
        self._load_limits(partition for *_, partition in rows)
        self._add_queued_jobs({partition: min_job_id for _, min_job_id, _, partition in rows})
        if len(rows) == declarations.SCAN_BATCH_SIZE:
            cursors[SCAN_CURSOR] = rows[-1][0]
            transaction.wakeups.schedule_wakeup(self._tx.now)

    def _save_joining_jobs(self) -> None:
        if not self._joining:
            return
        joining, self._joining = self._joining, {}
        self._load_limits(partition for partition, _ in joining.values())
        rows = [
            (job_id, key, joined_at)
            for job_id, (partition, joined_at) in joining.items()
            for key in self._list_ordered_keys(partition)
        ]
        ordered_jobs.add_jobs(self._tx, rows)
        self._changed_keys.update(key for _, key, _ in rows)

    def _pass_turns(self) -> bool:
        """Give their turns to the jobs that are first in all their groups. Return whether any."""
        if not self._changed_keys:
            return False
        transaction, tx = self._transaction, self._tx
        keys, self._changed_keys = self._changed_keys, set()
        positions = ordered_jobs.load_first_positions(tx, keys)
        running = transaction.supervisors.get_running_jobs()
        jobs = transaction.jobs.load_unfinished({job_id for _, job_id in positions.values()})
        # These are considered again when they are requeued.
        jobs = [job for job in jobs if job.id not in running and job.due_at is None]
        self._load_limits(job.spec.partition for job in jobs)
        keys_by_id = {job.id: self._list_ordered_keys(job.spec.partition) for job in jobs}
        if other_keys := {key for job_keys in keys_by_id.values() for key in job_keys} - keys:
            positions |= ordered_jobs.load_first_positions(tx, other_keys)
        jobs = [
            job
            for job in jobs
            if not set(job_keys := keys_by_id[job.id]).issubset(job.spec.partition.turn_keys)
            and all(key in positions and positions[key][1] == job.id for key in job_keys)
        ]
        if not jobs:
            return False
        # An earlier job may be in the enqueue log, or in a partition that the scan has not reached.
        is_scanning = SCAN_CURSOR in transaction.supervisors.global_state.cursors or (
            self._has_scanned and not self._has_read_log
        )
        logged = ordered_jobs.load_first_logged_position(tx)
        deferred = {
            job.id: job.spec.partition
            for job in jobs
            if is_scanning or (logged and logged <= positions[keys_by_id[job.id][0]])
        }
        enqueue.announce_partitions(tx, deferred.items())
        self._assign_turns([job for job in jobs if job.id not in deferred], keys_by_id)
        transaction.wakeups.request_notification()
        return True

    def _assign_turns(
        self, jobs: Sequence[StoredJob], keys_by_id: dict[int, tuple[LimitKey, ...]]
    ) -> None:
        if not jobs:
            return
        self._transaction.jobs.dequeue(jobs)
        for job in jobs:
            job.spec = job.spec.replace_partition(turn_keys=keys_by_id[job.id])
        self._is_passing_turns = True
        self._transaction.jobs.requeue(jobs)
        self._is_passing_turns = False
        ordered_jobs.move_to_front(self._tx, [job.id for job in jobs])
