"""The statements that load and change jobs under the admission lock."""

from collections.abc import Iterable, Sequence
from typing import Any, Final

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.records import ExitReason, JobKind, JobTransition, State, StoredJob
from headrace.engine.cache.transaction import CachingTransaction
from headrace.engine.repositories.sql_fragments import JOB_COLUMNS
from headrace.serialization.rows import STORED_STATES, decode_jobs, to_json

SCAN_BATCH_SIZE: Final = 2_000
STATE_CODES: Final = {state: code for code, state in enumerate(STORED_STATES)}

SELECT_JOBS: Final = f"""
SELECT j.id, j.spec, '', {JOB_COLUMNS} FROM bulk(:r, id int) CROSS JOIN headrace_jobs j
WHERE j.id = r.id AND j.state BETWEEN :low AND :high
"""
SELECT_ROWS: Final = """
SELECT j.id, j.kind, j.queue, j.task, j.run_id, j.step, j.state
FROM bulk(:r, id int) CROSS JOIN headrace_jobs j WHERE j.id = r.id
"""
SELECT_OWNED_JOBS: Final = """
SELECT j.id FROM bulk(:r, id int) CROSS JOIN headrace_jobs j
WHERE j.id = r.id AND coalesce(j.run_id, 0) > 0
"""
# A scan by id needs no index on `finished_at`, which every job would have to maintain.
SCAN_JOBS: Final = f"""
SELECT id, kind, queue, task, run_id, step, state, enqueued_at, finished_at,
       CASE WHEN state > 0 THEN spec END
FROM headrace_jobs
WHERE id > :after ORDER BY id LIMIT {SCAN_BATCH_SIZE}
"""
# The common transition. It sends four columns a job; UPDATE_JOBS sends all that can change.
MARK_SUCCEEDED: Final = """
UPDATE headrace_jobs
SET state = 1, attempts = r.attempts, result = r.result, finished_at = :now,
    started_at = CAST(r.started AS double precision) / 1000000
FROM bulk(:r, id int, attempts int, result text, started int) WHERE headrace_jobs.id = r.id
"""
UPDATE_JOBS: Final = """
UPDATE headrace_jobs
SET state = r.state, failed = CASE WHEN r.state = 2 THEN 1 END, spec = r.spec, result = r.result,
    attempts = r.attempts, retry_base_attempts = r.retry_base_attempts, crash_count = r.crash_count,
    interruptions = interruptions + r.interrupted, due_at = r.due_at, deadline = r.deadline,
    started_at = coalesce(r.started_at, headrace_jobs.started_at),
    finished_at = CASE WHEN r.state > 0 THEN :now END,
    error = coalesce(r.error, headrace_jobs.error),
    errors = coalesce(coalesce(errors, '') || ',' || r.failure, errors),
    throttles = throttles + CASE WHEN r.throttle_reason IS NULL THEN 0 ELSE 1 END,
    throttle_reason = coalesce(r.throttle_reason, headrace_jobs.throttle_reason)
FROM bulk(:r, id int, state int, spec text, result text, attempts int, retry_base_attempts int,
          crash_count int, interrupted int, due_at float, deadline float, started_at float,
          error text, failure text, throttle_reason text)
WHERE headrace_jobs.id = r.id
"""
DELETE_JOBS: Final = "DELETE FROM headrace_jobs WHERE id IN (SELECT id FROM bulk(:r, id int))"


class JobRow(Struct, gc=False):
    """The identifying columns of a job in any state."""

    id: int
    kind: JobKind
    queue: str
    task: str
    run_id: int | None
    step: int | None
    state: State  # `WAITING` for any unfinished job.


def load_jobs(
    tx: Transaction, ids: Iterable[int], first_state: State, last_state: State
) -> list[StoredJob]:
    """Return the jobs among `ids` whose state code is in the inclusive range, without `args`."""
    if not (keys := [(job_id,) for job_id in ids]):
        return []
    low, high = STATE_CODES[first_state], STATE_CODES[last_state]
    return decode_jobs(tx.fetch_rows(SELECT_JOBS, r=keys, low=low, high=high))


def load_rows(tx: Transaction, ids: Iterable[int]) -> list[JobRow]:
    rows = tx.fetch_rows(SELECT_ROWS, r=[(job_id,) for job_id in ids])
    return [_decode_row(row) for row in rows]


def scan_jobs(tx: Transaction, after_id: int) -> list[tuple[JobRow, float, Any, Any]]:
    """Return the next jobs by id, with `enqueued_at`, and if finished `finished_at` and `spec`."""
    rows = tx.fetch_rows(SCAN_JOBS, after=after_id)
    return [(_decode_row(row), row[7], row[8], row[9]) for row in rows]


def _decode_row(row: tuple[Any, ...]) -> JobRow:
    return JobRow(row[0], row[1], row[2], row[3], row[4], row[5], STORED_STATES[row[6]])


def select_owned_ids(tx: Transaction, ids: Iterable[int]) -> list[int]:
    """Return those of `ids` that have a `run_id`."""
    return [
        job_id for (job_id,) in tx.fetch_rows(SELECT_OWNED_JOBS, r=[(job_id,) for job_id in ids])
    ]


def save_transitions(tx: CachingTransaction, transitions: Sequence[JobTransition]) -> bool:
    """Store the transitions that have a `state`. Return whether any was not a plain success."""
    succeeded, updated = [], []
    success = State.SUCCEEDED
    for transition in transitions:
        job, state, started_at = transition.job, transition.state, transition.started_at
        if state is success and started_at and job.deadline is None:
            succeeded.append((job.id, job.attempts, transition.result, int(started_at * 1e6)))
        elif state is not None:
            updated.append(_encode_transition(transition, state))
    if succeeded:
        # It changes no timer, and the caller evicts these jobs from the cache.
        tx.direct.execute(MARK_SUCCEEDED, r=succeeded, now=tx.now)
    if updated:
        tx.execute(UPDATE_JOBS, r=updated, now=tx.now)
    return bool(updated)


def _encode_transition(transition: JobTransition, state: State) -> tuple[object, ...]:
    """Return a row for `UPDATE_JOBS`."""
    job, failure, outcome = transition.job, transition.failure, transition.outcome
    interrupted = outcome is not None and outcome.exit_reason in (
        ExitReason.INTERRUPTED,
        ExitReason.CRASHED,
    )
    throttle_reason = None
    if outcome is not None and outcome.exit_reason is ExitReason.THROTTLED:
        throttle_reason = outcome.failure.message if outcome.failure else ""
    return (
        *(job.id, STATE_CODES[state], to_json(job.spec), transition.result),
        *(job.attempts, job.attempt_offset, job.crash_count, int(interrupted)),
        *((job.due_at, job.deadline) if state is State.WAITING else (None, None)),
        transition.started_at,
        *((str(failure), to_json(failure)) if failure else (None, None)),
        throttle_reason,
    )


def delete_jobs(tx: Transaction, ids: Iterable[int]) -> None:
    tx.execute(DELETE_JOBS, r=[(job_id,) for job_id in ids])
