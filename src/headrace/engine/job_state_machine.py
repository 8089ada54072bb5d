"""Every change of a job's state, with its effects on partitions, job counters and hooks."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec.structs import replace

from headrace.domain.records import JobTransition, NewJob, Partition, State, StoredJob
from headrace.engine import enqueue
from headrace.engine.cache.transaction import CachingTransaction
from headrace.engine.features import HookDispatcher
from headrace.engine.hooks import (
    DeleteHook,
    FinishHook,
    MoveHook,
    RequeueHook,
    RetryHook,
    RunningJobHook,
)
from headrace.engine.repositories import declarations, job_state, partitions
from headrace.engine.repositories.job_cache import JobCache
from headrace.engine.repositories.job_counters import JobCounters
from headrace.engine.repositories.job_state import JobRow
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.engine.wakeups import Wakeups
from headrace.serialization.rows import compute_partition_id


class JobStateMachine:
    """Available as `AdmissionTransaction.jobs`.

    A job is *queued* while it has a row in its partition. A running job is stored as waiting and
    is not queued: only a supervisor's claim marks it as running.
    """

    def __init__(
        self,
        tx: CachingTransaction,
        supervisors: SupervisorRegistry,
        counters: JobCounters,
        wakeups: Wakeups,
        hooks: HookDispatcher,
    ) -> None:
        self._tx = tx
        self._supervisors = supervisors
        self._counters = counters
        self._wakeups = wakeups
        self._hooks = hooks
        self._requeued_overdue = False

    @property
    def requeued_overdue(self) -> bool:
        """Whether this transaction has requeued a job whose deadline has passed."""
        return self._requeued_overdue

    def add(self, jobs: Sequence[NewJob], ids: list[int] | None = None) -> list[int]:
        """Insert `jobs`, ignoring unique keys, and return their ids: `ids`, or else new ones."""
        self._wakeups.request_notification()
        return enqueue.insert_jobs(self._tx, jobs, ids)

    def load_unfinished(self, ids: Iterable[int]) -> list[StoredJob]:
        """Return the waiting and running jobs among `ids`, without their `args`."""
        return job_state.load_jobs(self._tx, ids, State.WAITING, State.WAITING)

    def load_retryable(self, ids: Iterable[int]) -> list[StoredJob]:
        """Return the failed and cancelled jobs among `ids`, without their `args`."""
        return job_state.load_jobs(self._tx, ids, State.FAILED, State.CANCELLED)

    def load_rows(self, ids: Iterable[int]) -> list[JobRow]:
        return job_state.load_rows(self._tx, ids)

    def dequeue(self, jobs: Sequence[StoredJob]) -> None:
        """Remove `jobs` from their partitions, if they are queued."""
        if jobs:
            partitions.dequeue_jobs(
                self._tx, [(compute_partition_id(job.spec.partition), job.id) for job in jobs]
            )
            # The next job in each partition may fit a limit that the removed one did not.
            affected = {job.spec.partition for job in jobs}
            self._wakeups.request_recheck(
                key for partition in affected for key in partition.limit_keys
            )
            # A rate or a quota has a wait list for each cost.
            job_ids = {job.spec.partition: job.id for job in jobs}
            enqueue.announce_partitions(self._tx, [(id, p) for p, id in job_ids.items()])

    def requeue(self, jobs: Iterable[StoredJob]) -> None:
        """Store unqueued `jobs` as waiting, and queue those that have no `due_at`."""
        self.apply_transitions([JobTransition(job, State.WAITING) for job in jobs])

    def record_moves(self, moves: Sequence[tuple[StoredJob, Partition]]) -> None:
        """Account for unqueued jobs that have a new spec, each given with its old partition."""
        moves = [
            (job, old)
            for job, old in moves
            if (old.queue, old.groups) != (job.spec.partition.queue, job.spec.partition.groups)
        ]
        for job, old in moves:
            new = job.spec.partition
            self._counters.add_jobs((old.kind, old.queue, old.task), State.WAITING, -1)
            self._counters.add_jobs((new.kind, new.queue, new.task), State.WAITING, 1)
        declarations.save_limit_columns(self._tx, [job for job, _ in moves])
        for hook in self._hooks.select_hooks(MoveHook) if moves else ():
            hook.on_move(moves)

    def apply_transitions(self, transitions: Sequence[JobTransition]) -> None:
        """Store the new states of jobs that are neither queued nor running."""
        if not transitions:
            return
        self._tx.get_cache(JobCache).evict_rows(t.job.id for t in transitions if t.state)
        if job_state.save_transitions(self._tx, transitions):
            self._wakeups.request_notification()
        requeued, ready, finished = [], [], []
        waiting = State.WAITING
        for transition in transitions:
            if transition.state is waiting:
                requeued.append(job := transition.job)
                if job.deadline is not None and job.deadline <= self._tx.now:
                    self._requeued_overdue = True
                if job.due_at is None:
                    ready.append((job.id, job.spec, job.args_size, True))
            elif transition.state is not None:
                finished.append(transition)
        enqueue.add_to_partitions(self._tx, ready)
        for requeue_hook in self._hooks.select_hooks(RequeueHook) if requeued else ():
            requeue_hook.on_requeue(requeued)
        if finished:
            self._count_finished(finished)
            for hook in self._hooks.select_hooks(FinishHook):
                hook.on_finish(finished)

    def _count_finished(self, transitions: Sequence[JobTransition]) -> None:
        for (partition, state), group in groupby(
            [(t.job.spec.partition, t.state) for t in transitions]
        ):
            assert state is not None
            key = (partition.kind, partition.queue, partition.task)
            self._counters.move_jobs(key, State.WAITING, state, len(list(group)))

    def cancel(self, ids: Iterable[int], then_delete: bool = False) -> list[StoredJob]:
        """Cancel the unfinished jobs among `ids`, and return those that are running.

        Those finish once their code has stopped, and with `then_delete` are then deleted.
        """
        if not (jobs := self.load_unfinished(ids)):
            return []
        claims, stopping = (
            self._supervisors.get_running_jobs(),
            self._supervisors.global_state.stopping,
        )
        running = [job for job in jobs if job.id in claims]
        newly_stopping = [job for job in running if job.id not in stopping]
        for job in running:
            stopping[job.id] = then_delete or stopping.get(job.id, False)
        waiting = [job for job in jobs if job.id not in claims]
        self.dequeue(waiting)
        self.apply_transitions([JobTransition(job, State.CANCELLED) for job in waiting])
        if newly_stopping:
            self._wakeups.recipient_ids.update(claims[job.id][0].id for job in newly_stopping)
            for hook in self._hooks.select_hooks(RunningJobHook):
                hook.on_stop_requested(newly_stopping)
        return running

    def retry(self, ids: Iterable[int]) -> list[StoredJob]:
        """Requeue and return the failed and cancelled jobs among `ids`, with new attempts."""
        rows = {row.id: row for row in self.load_rows(ids)}
        jobs = self.load_retryable(rows)
        hooks = self._hooks.select_hooks(RetryHook)
        for hook in hooks:
            jobs = hook.select_retryable(jobs)
        if not jobs:
            return []
        for job in jobs:
            row = rows[job.id]
            self._counters.move_jobs((row.kind, row.queue, row.task), row.state, State.WAITING)
            job.attempt_offset, job.crash_count = job.attempts, 0
            partition = replace(job.spec.partition, isolated=False, memory=0, turn_keys=())
            job.spec = replace(job.spec, partition=partition).clear_rejections()
        self.requeue(jobs)
        for hook in hooks:
            hook.on_retry(jobs)
        return jobs

    def delete(self, rows: Sequence[JobRow], pruning: bool = False) -> int:
        """Delete unqueued, idle jobs, except those that a hook retains. Return the count."""
        hooks = self._hooks.select_hooks(DeleteHook)
        retained = {job_id for hook in hooks for job_id in hook.select_retained(rows, pruning)}
        if rows := [row for row in rows if row.id not in retained]:
            job_state.delete_jobs(self._tx, [row.id for row in rows])
            for row in rows:
                self._counters.add_jobs((row.kind, row.queue, row.task), row.state, -1)
            for hook in hooks:
                hook.on_delete(rows)
        return len(rows)
