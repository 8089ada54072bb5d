"""`debounce` and `on_conflict="cancel"`: a call supersedes the job that has its unique key.

Both change an existing job, so unlike any other enqueue they take the admission lock. A job that
must wait for earlier ones is stored as waiting, but is not queued until they have finished.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Final

from msgspec.structs import replace

from headrace.database.transaction import Connection, EnqueueResult, Transaction
from headrace.domain.records import JobKind, JobTransition, NewJob, State, StoredJob
from headrace.engine.features import get_insert_hook
from headrace.engine.hooks import CostHook, FinishHook, ReplaceHook
from headrace.engine.repositories import predecessors, unique_keys
from headrace.engine.transaction import AdmissionTransaction
from headrace.serialization.rows import to_json

UPDATE_CALL: Final = """
UPDATE headrace_jobs SET args = :args, spec = :spec, deadline = :deadline WHERE id = :id
"""


def enqueue_replacements(tx: Transaction, jobs: Sequence[NewJob]) -> list[EnqueueResult]:
    """Store `jobs`, which have one unique key, in order. `tx` must not hold the admission lock."""
    assert isinstance(tx, Connection)
    # First, because an external transaction may hold the key, and the lock must not wait for that.
    key_name, owner_id = unique_keys.lock_key(tx, jobs[0])
    tx.acquire_admission_lock()
    return AdmissionTransaction(tx).run_operation(_store_calls, key_name, owner_id, jobs)


def _store_calls(
    transaction: AdmissionTransaction, key_name: str, owner_id: int, jobs: Sequence[NewJob]
) -> list[EnqueueResult]:
    results = []
    for job in jobs:
        job_id = _store_call(transaction, key_name, owner_id, job)
        results.append((job_id, job_id != owner_id))
        if job_id != owner_id:
            unique_keys.set_owner(transaction.tx, key_name, owner_id := job_id)
        transaction.flush_hooks()
    return results


def _store_call(
    transaction: AdmissionTransaction, key_name: str, owner_id: int, job: NewJob
) -> int:
    """Return the id of the job that will run the call `job`."""
    tx, jobs, replacement = transaction.tx, transaction.jobs, job.replacement
    assert replacement is not None
    stored = predecessors.load_by_key(tx, key_name)
    predecessor_ids = set(stored)
    due_at = tx.now + job.delay if job.delay else job.run_at or tx.now
    for owner in jobs.load_unfinished([owner_id]):
        is_held = owner_id in stored.values()
        latest_at = due_at
        if replacement.max_debounce is not None:
            latest_at = min(due_at, owner.enqueued_at + replacement.max_debounce)
        if replacement.debounces and _replace_call(transaction, owner, job, latest_at):
            if is_held:
                predecessors.save_predecessors(tx, key_name, stored, owner_id, latest_at)
            else:
                _queue_job(transaction, owner, latest_at)
            return owner_id
        if replacement.cancels or is_held:
            predecessor_ids |= _cancel_job(transaction, owner_id)
        else:
            predecessor_ids.add(owner_id)
    unfinished_ids = {earlier.id for earlier in jobs.load_unfinished(predecessor_ids)}
    finished_ids = {*predecessor_ids, owner_id} - unfinished_ids - {0}
    predecessor_ids = unfinished_ids | _select_unwinding(
        transaction, dict.fromkeys(finished_ids, job.spec.partition.kind)
    )
    if not predecessor_ids:
        return jobs.add([job])[0]
    [job_id] = jobs.add([replace(job, delay=None, run_at=None)])
    jobs.dequeue(jobs.load_unfinished([job_id]))
    predecessors.save_predecessors(tx, key_name, predecessor_ids, job_id, due_at)
    _count_predecessors(transaction, key_name, len(predecessor_ids - stored.keys()))
    return job_id


def _replace_call(
    transaction: AdmissionTransaction, owner: StoredJob, job: NewJob, due_at: float
) -> bool:
    """Dequeue `owner` and give it the call `job`. Return false if it has started."""
    hooks, old = transaction.hooks, owner.spec.partition
    if owner.attempts or owner.id in transaction.supervisors.get_running_jobs():
        return False
    # The run that paid for `owner` keeps it, and must be able to pay for the new call.
    if job.spec.cost != owner.spec.cost and any(
        hook.on_cost_change([(owner, job.spec.cost)]) for hook in hooks.select_hooks(CostHook)
    ):
        return False
    owner.deadline = None if job.deadline is None else transaction.now + job.deadline
    if not all(hook.replace_input(owner, job, due_at) for hook in hooks.select_hooks(ReplaceHook)):
        return False
    transaction.jobs.dequeue([owner])
    owner.spec = job.spec.replace_partition(budgeted=old.budgeted)
    args = "{}" if get_insert_hook(old.kind) else job.args
    owner.args_size = len(args)
    transaction.tx.execute(
        UPDATE_CALL, id=owner.id, args=args, spec=to_json(owner.spec), deadline=owner.deadline
    )
    transaction.jobs.record_moves([(owner, old)])
    return True


def _cancel_job(transaction: AdmissionTransaction, job_id: int) -> set[int]:
    """Cancel a job, and return the ids that may still be running: its own, and its steps'."""
    stopping = transaction.supervisors.global_state.stopping
    already_stopping = set(stopping)
    transaction.jobs.cancel([job_id])
    transaction.flush_hooks()
    return {job_id, *stopping.keys() - already_stopping}


def _queue_job(transaction: AdmissionTransaction, job: StoredJob, due_at: float) -> None:
    job.due_at = due_at if due_at > transaction.now else None
    transaction.jobs.requeue([job])


def _count_predecessors(transaction: AdmissionTransaction, key_name: str, delta: int) -> None:
    counts = transaction.supervisors.global_state.predecessor_counts
    task = unique_keys.get_task_name(key_name)
    if count := counts.pop(task, 0) + delta:
        counts[task] = count


def _select_unwinding(transaction: AdmissionTransaction, kinds: Mapping[int, JobKind]) -> set[int]:
    hooks = transaction.hooks.select_hooks(ReplaceHook)
    return {job_id for hook in hooks for job_id in hook.select_unwinding(kinds)}


def release_successors(transaction: AdmissionTransaction, ended_ids: Collection[int]) -> bool:
    """Queue the jobs whose last predecessor is among `ended_ids`. Return whether there were any."""
    due_times = {}
    for key_name, successor_id, due_at in (
        predecessors.remove_jobs(transaction.tx, ended_ids) if ended_ids else ()
    ):
        _count_predecessors(transaction, key_name, -1)
        if successor_id and not predecessors.list_ids(transaction.tx, successor_id):
            due_times[successor_id] = due_at
    for job in transaction.jobs.load_unfinished(due_times):
        _queue_job(transaction, job, due_times[job.id])
    return bool(due_times)


class SuccessorHooks(FinishHook):
    """Queues a job when its last predecessor finishes."""

    def __init__(self, transaction: AdmissionTransaction) -> None:
        self._transaction = transaction

    def on_finish(self, transitions: Sequence[JobTransition]) -> None:
        transaction = self._transaction
        if not (counts := transaction.supervisors.global_state.predecessor_counts):
            return
        # A predecessor has its successor's task, or is a step that was cancelled with its run.
        kinds = {
            transition.job.id: transition.job.spec.partition.kind
            for transition in transitions
            if transition.job.spec.partition.task in counts or transition.state is State.CANCELLED
        }
        if kinds:
            predecessors.clear_successors(transaction.tx, kinds)
            release_successors(transaction, kinds.keys() - _select_unwinding(transaction, kinds))
