"""`signal_or_dispatch`: signals that carry the job of a new run, in case theirs does not read them.

The sender acquires the unique key as any dispatch does, and posts the signal to the inbox of the
key's holder. So it takes no admission lock, and a holder that ends meanwhile is found at delivery.
"""

from typing import Final

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from headrace.database.transaction import Transaction
from headrace.domain.records import NewJob
from headrace.engine.repositories import unique_keys
from headrace.engine.transaction import AdmissionTransaction
from headrace.serialization.rows import to_json
from headrace.workflows.policy.journal import RunRecord

INSERT_INBOX_SIGNAL: Final = (
    "INSERT INTO headrace_signal_inbox VALUES (:id, :run_id, :name, :body, :event_id, :dispatch)"
)
DELETE_UNREAD_SIGNALS: Final = """
DELETE FROM headrace_signals WHERE run_id = :run AND dispatch <> '' RETURNING name, body, dispatch
"""


class Dispatch(Struct, array_like=True):
    """What a signal needs to reach another run. Stored by position."""

    job: NewJob
    inbox_id: int  # Which keeps the signal's order when it is posted again.
    started_run_id: int = 0  # The run that was started for it.


decode_dispatch: Final = msgspec.json.Decoder(Dispatch).decode


def post_dispatch_signal(tx: Transaction, job: NewJob, run_id: int, created: bool) -> None:
    """Post the signal in `job` to `run_id`, which holds the job's unique key."""
    assert job.new_run is not None and job.new_run.signal is not None
    # A later run belongs to no step, whose run may have ended by then.
    next_job = replace(job, run_id=None, new_run=replace(job.new_run, signal=None))
    dispatch = Dispatch(next_job, tx.allocate_ids(1)[0], run_id if created else 0)
    post_to_inbox(tx, run_id, *job.new_run.signal, dispatch)
    tx.notify_supervisors()


def post_to_inbox(tx: Transaction, run_id: int, name: str, body: str, dispatch: Dispatch) -> None:
    row = {"id": dispatch.inbox_id, "run_id": run_id, "name": name, "body": body, "event_id": None}
    tx.execute(INSERT_INBOX_SIGNAL, **row, dispatch=to_json(dispatch))


def is_ignored(dispatch: Dispatch, run_id: int, record: RunRecord | None) -> bool:
    """Return whether a run that was started for the signal read none, as its successor would."""
    return dispatch.started_run_id == run_id and not (record and record.read_signal_count)


def repost_unread_signals(tx: Transaction, record: RunRecord) -> bool:
    """Return the succeeded run's dispatching signals to the inbox. Return whether it had any."""
    rows = tx.fetch_rows(DELETE_UNREAD_SIGNALS, run=record.id)
    for name, body, dispatch in rows:
        post_to_inbox(tx, record.id, name, body, decode_dispatch(dispatch))
    record.buffered_signal_count -= len(rows)
    return bool(rows)


def find_or_start_run(transaction: AdmissionTransaction, dispatch: Dispatch) -> int | None:
    """Return the unfinished run with the key of `dispatch`, or `None` while the key is locked."""
    if (key := unique_keys.try_lock_key(transaction.tx, dispatch.job)) is None:
        return None
    key_name, owner_id = key
    if transaction.jobs.load_unfinished([owner_id]):
        return owner_id
    [dispatch.started_run_id] = transaction.jobs.add([dispatch.job])
    unique_keys.set_owner(transaction.tx, key_name, dispatch.started_run_id)
    return dispatch.started_run_id
