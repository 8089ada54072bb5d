"""An operator's commands on jobs. Each reports how many jobs it changed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import batched
from typing import Final, NoReturn

from msgspec import Struct

from headrace.database.client import Client
from headrace.database.transaction import Transaction
from headrace.domain.errors import BudgetExceeded
from headrace.domain.records import State
from headrace.engine.hooks import OperationHook, OperationName
from headrace.engine.lock import run_locked
from headrace.engine.repositories.job_state import select_owned_ids
from headrace.engine.repositories.jobs import JobFilter, select_ids
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.engine.transaction import AdmissionTransaction

BATCH_SIZE: Final = 2_000  # Jobs per transaction, so that supervisors get the lock in between.

OVER_BUDGET: Final = "part of a run whose budget cannot pay for another attempt"

type SkipReasons = dict[int, str]  # By job id.
type BatchResult = tuple[int, SkipReasons]  # The number of changed jobs, and the skipped ones.
type BatchAction = Callable[[AdmissionTransaction, Sequence[int]], BatchResult]


def find_skip_reasons(
    transaction: AdmissionTransaction, name: OperationName, ids: Sequence[int]
) -> SkipReasons:
    """Return why features forbid the bulk operation `name` on some of `ids`."""
    rows = transaction.jobs.load_rows(ids)
    return {
        job_id: reason
        for hook in transaction.hooks.select_hooks(OperationHook)
        for job_id, reason in hook.find_skip_reasons(name, rows).items()
    }


def retry_jobs(transaction: AdmissionTransaction, ids: Sequence[int]) -> int:
    return len(transaction.jobs.retry(ids))


def cancel_jobs(transaction: AdmissionTransaction, ids: Sequence[int]) -> int:
    count = sum(row.state is State.WAITING for row in transaction.jobs.load_rows(ids))
    transaction.jobs.cancel(ids)
    return count


def delete_jobs(transaction: AdmissionTransaction, ids: Sequence[int]) -> int:
    """Cancel and delete `ids`. A running job is deleted once its code has stopped."""
    return _delete_batch(transaction, ids)[0]


def _retry_batch(transaction: AdmissionTransaction, ids: Sequence[int]) -> BatchResult:
    skipped = find_skip_reasons(transaction, "retry", ids)
    eligible_ids, retried_ids = [job_id for job_id in ids if job_id not in skipped], set()
    with suppress(BudgetExceeded):  # Raised, before any change, only if there is a single job.
        retried_ids = {job.id for job in transaction.jobs.retry(eligible_ids)}
    skipped |= {job_id: OVER_BUDGET for job_id in eligible_ids if job_id not in retried_ids}
    return len(retried_ids), skipped


def _cancel_batch(transaction: AdmissionTransaction, ids: Sequence[int]) -> BatchResult:
    skipped = find_skip_reasons(transaction, "cancel", ids)
    return cancel_jobs(transaction, [job_id for job_id in ids if job_id not in skipped]), skipped


def _delete_batch(transaction: AdmissionTransaction, ids: Sequence[int]) -> BatchResult:
    skipped = find_skip_reasons(transaction, "delete", ids)
    ids = [job_id for job_id in ids if job_id not in skipped]
    running_ids = {job.id for job in transaction.jobs.cancel(ids, then_delete=True)}
    transaction.flush_hooks()
    rows = transaction.jobs.load_rows(job_id for job_id in ids if job_id not in running_ids)
    transaction.jobs.delete(rows)  # A hook that retains one now deletes it later.
    return len(running_ids) + len(rows), skipped


class _Operation(Struct):
    action: BatchAction
    allowed_states: set[State]
    default_states: set[State]  # Used if the filter has no state.


_UNFINISHED: Final = {State.WAITING, State.RUNNING}
_OPERATIONS: Final = {
    "retry": _Operation(_retry_batch, {State.FAILED, State.CANCELLED}, {State.FAILED}),
    "cancel": _Operation(_cancel_batch, _UNFINISHED, _UNFINISHED),
    "delete": _Operation(_delete_batch, set(State), set(State)),
}


def _get_states(name: OperationName, job_filter: JobFilter) -> set[State]:
    operation = _OPERATIONS[name]
    return job_filter.states & (
        operation.default_states if job_filter.state is None else operation.allowed_states
    )


def select_matching_ids(tx: Transaction, name: OperationName, job_filter: JobFilter) -> list[int]:
    """Return the jobs that match `job_filter`, and are in a state that the operation changes."""
    running, states = SupervisorRegistry(tx).get_running_jobs(), _get_states(name, job_filter)
    filters = [job_filter]
    if states != job_filter.states:
        filters = [job_filter.__replace__(state=state) for state in State if state in states]
    no_limit = 1 << 53
    return [id for each in filters for id in select_ids(tx, each, running, no_limit, None)]


def apply_operation(
    client: Client, name: OperationName, job_filter: JobFilter, job_ids: list[int], dry_run: bool
) -> BatchResult:
    """Apply an operation to those `job_ids` that are still in a state that `job_filter` matches."""
    operation, states = _OPERATIONS[name], _get_states(name, job_filter)

    def apply_to_batch(transaction: AdmissionTransaction, ids: Sequence[int]) -> BatchResult:
        if states != set(State):
            # The ids were selected without the lock, so their states may have changed since.
            running = transaction.supervisors.get_running_jobs()
            ids = [
                row.id
                for row in transaction.jobs.load_rows(ids)
                if (State.RUNNING if row.id in running else row.state) in states
            ]
        return operation.action(transaction, ids)

    total, all_skipped = 0, {}
    for ids in batched(job_ids, BATCH_SIZE, strict=False):
        count, skipped = (
            _simulate_batch(client, apply_to_batch, ids)
            if dry_run
            else run_locked(client, apply_to_batch, ids)
        )
        total += count
        all_skipped.update(skipped)
    return total, all_skipped


def _simulate_batch(client: Client, action: BatchAction, ids: Sequence[int]) -> BatchResult:
    """Return the result that `action` would have, and change nothing.

    A hook may veto the change of a job that has an owner, so those are tried and rolled back.
    """
    if not (owned_ids := client.run_read(select_owned_ids, ids)):
        return len(ids), {}

    def apply_and_roll_back(transaction: AdmissionTransaction) -> NoReturn:
        raise _DryRunRollback(*action(transaction, owned_ids))

    try:
        run_locked(client, apply_and_roll_back)
    except _DryRunRollback as rollback:
        count, skipped = rollback.args
        return len(ids) - len(owned_ids) + count, skipped


class _DryRunRollback(Exception):
    """Rolls the transaction back. Its arguments are the action's `BatchResult`."""
