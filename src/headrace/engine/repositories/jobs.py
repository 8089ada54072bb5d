"""Read-only queries on jobs: filters, statuses, results and counts."""

from collections.abc import Iterable
from typing import Any, Final

import msgspec
from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.errors import NotFound
from headrace.domain.events import JobProgress
from headrace.domain.failure import Failure
from headrace.domain.records import JobKind, JobStatus, State
from headrace.domain.units import to_datetime
from headrace.engine.repositories.chunked_args import expand_chunked_args
from headrace.engine.repositories.sql_fragments import ALL_ENQUEUE_LOG_ROWS, JOB_ARGS, JOB_ARGS_SIZE
from headrace.engine.repositories.supervisors import SupervisorRecord, SupervisorRegistry
from headrace.policy.limits.claims import Claim
from headrace.serialization import decode_json
from headrace.serialization.rows import STORED_STATES, decode_spec, to_json

SELECT_STATUSES: Final = f"""
SELECT j.id, j.spec, {JOB_ARGS}, j.run_id, j.state, j.attempts, j.retry_base_attempts,
       j.interruptions, j.error, j.errors, j.enqueued_at, j.due_at, j.started_at, j.finished_at,
       j.throttles, j.throttle_reason,
       (SELECT p.progress FROM headrace_publishers p WHERE p.job_id = j.id)
FROM bulk(:r, id int) CROSS JOIN headrace_jobs j WHERE j.id = r.id
"""
SELECT_TRUNCATED_STATUSES: Final = SELECT_STATUSES.replace("j.errors", "NULL").replace(
    JOB_ARGS, f"""CASE WHEN {JOB_ARGS_SIZE} > 20000 THEN '"…"' ELSE {JOB_ARGS} END"""
)
SELECT_RESULTS: Final = """
SELECT r.id, j.state, j.result, CASE WHEN j.state = 2 THEN j.errors END
FROM bulk(:r, id int) LEFT JOIN headrace_jobs j ON j.id = r.id WHERE coalesce(j.state, 1) > 0
"""
SELECT_COUNTERS: Final = f"""
SELECT queue, sum(unfinished), sum(succeeded), sum(failed), sum(cancelled)
FROM headrace_job_counters
WHERE kind = :kind GROUP BY queue
UNION ALL
SELECT queue, sum(added), 0, 0, 0 FROM {ALL_ENQUEUE_LOG_ROWS} AND kind = :kind GROUP BY queue
"""

type RunningJobs = dict[int, tuple[SupervisorRecord, Claim]]


class JobFilter(Struct, kw_only=True):
    kind: JobKind = "job"
    state: State | None = None
    queue: str | None = None
    task: str | None = None
    group: str | None = None
    error: str | None = None  # A substring of the last attempt's error, ignoring case.
    since: float | None = None  # The earliest enqueue time.
    run_id: int | None = None
    min_id: int | None = None  # Exclusive.

    @property
    def states(self) -> set[State]:
        """The states that can match. The error of a running job is not its last attempt's."""
        states = set(State) if self.state is None else {self.state}
        if self.error is not None:
            states -= {State.SUCCEEDED} if self.state else {State.SUCCEEDED, State.RUNNING}
        return states


class JobResult(Struct):
    """The result of a finished job. `state` is `None` if the job does not exist."""

    state: State | None
    result: str | None
    failure: Failure | None


def build_not_found_error(id: int) -> NotFound:
    return NotFound(f'No job or run has the id "{id}". It may have been deleted or pruned.')


def select_ids(
    tx: Transaction,
    job_filter: JobFilter,
    running: RunningJobs,
    limit: int,
    after: int | None,
    reverse: bool = False,
) -> list[int]:
    """Return up to `limit` matching ids that follow the id `after`, descending if `reverse`.

    A running job is stored as waiting, so `running` distinguishes the two states.
    """
    source, conditions = "headrace_jobs j", ["j.kind = :kind"]
    params: dict[str, Any] = msgspec.structs.asdict(job_filter)
    if job_filter.state is State.RUNNING:
        source = "bulk(:r, id int) CROSS JOIN headrace_jobs j"
        conditions.append("j.id = r.id")
        params["r"] = [(id,) for id in running]
    elif job_filter.state is State.FAILED:
        conditions.append("j.failed IS NOT NULL")
    elif job_filter.state is not None:
        conditions.append(f"j.state = {STORED_STATES.index(job_filter.state)}")
    conditions += [
        f"j.{name} = :{name}" for name in ("queue", "task", "run_id") if params[name] is not None
    ]
    # `replace` tests for a substring, because SQLite and PostgreSQL share no function that does.
    if job_filter.group is not None:
        conditions.append("replace(j.group_names, :group, '') <> j.group_names")
        params["group"] = to_json(job_filter.group)
    if job_filter.error is not None:
        conditions.append("replace(lower(j.error), lower(:error), '') <> lower(j.error)")
        conditions.append(f"j.state <> {STORED_STATES.index(State.SUCCEEDED)}")
    if job_filter.since is not None:
        conditions.append("j.enqueued_at >= :since")
    if job_filter.min_id is not None:
        conditions.append("j.id > :min_id")
    if after is not None:
        conditions.append("j.id < :after" if reverse else "j.id > :after")
    sql = f"SELECT j.id FROM {source} WHERE {' AND '.join(conditions)}"
    # With ORDER BY, PostgreSQL would scan the whole id index instead of sorting the running jobs.
    if job_filter.state is not State.RUNNING:
        sql += f" ORDER BY j.id {'DESC' if reverse else 'ASC'} LIMIT :limit"
    states = job_filter.states
    excluded_ids = running if State.WAITING in states and State.RUNNING not in states else {}
    rows = tx.fetch_rows(sql, **params, after=after, limit=limit + len(excluded_ids))
    return sorted((id for (id,) in rows if id not in excluded_ids), reverse=reverse)[:limit]


def list_jobs(
    tx: Transaction, job_filter: JobFilter, limit: int, after: int | None, reverse: bool
) -> list[JobStatus]:
    running = SupervisorRegistry(tx).get_running_jobs(include_successors=False)
    return load_statuses(tx, select_ids(tx, job_filter, running, limit, after, reverse), running)


def get_status(tx: Transaction, id: int) -> JobStatus:
    if not (
        matches := load_statuses(
            tx, [id], SupervisorRegistry(tx).get_running_jobs(include_successors=False)
        )
    ):
        raise build_not_found_error(id)
    return matches[0]


def get_kind_and_task(tx: Transaction, id: int) -> tuple[JobKind, str]:
    """Return the kind of the job `id`, and the name of its task or workflow."""
    for kind, task in tx.fetch_rows("SELECT kind, task FROM headrace_jobs WHERE id = :id", id=id):
        return kind, task
    raise build_not_found_error(id)


def load_statuses(
    tx: Transaction, ids: Iterable[int], running: RunningJobs, truncate: bool = False
) -> list[JobStatus]:
    """Return the statuses of the `ids` that exist. `truncate` omits `errors` and large args."""
    rows = tx.fetch_rows(
        SELECT_TRUNCATED_STATUSES if truncate else SELECT_STATUSES, r=[(id,) for id in ids]
    )
    return [_decode_status(row, running) for row in expand_chunked_args(tx, rows)]


def _decode_status(row: tuple[Any, ...], running: RunningJobs) -> JobStatus:
    id, text, args, run_id, code, attempts, attempt_offset, interruptions, error, errors = row[:10]
    enqueued_at, due_at, started_at, finished_at, throttles, throttle_reason = row[10:16]
    progress = row[16]
    spec, state = decode_spec(text), STORED_STATES[code]
    if id in running:
        state, attempts, started_at = State.RUNNING, attempts + 1, running[id][1].claimed_at
    return JobStatus(
        id=str(id),
        task=spec.partition.task,
        queue=spec.partition.queue,
        priority=spec.partition.priority,
        groups=(running[id][1].partition if id in running else spec.partition).groups,
        cost=dict(spec.cost),
        args=decode_json(args),
        run_id=None if run_id is None else str(run_id),
        state=state,
        attempts=attempts,
        max_attempts=attempt_offset + spec.max_attempts,
        interruptions=interruptions,
        throttles=throttles,
        throttle_reason=throttle_reason,
        error=None if state is State.SUCCEEDED else error,
        errors=decode_failures(errors),
        enqueued_at=to_datetime(enqueued_at),
        due_at=due_at and to_datetime(due_at),
        started_at=started_at and to_datetime(started_at),
        finished_at=finished_at and to_datetime(finished_at),
        progress=progress and JobProgress(**decode_json(progress)),
    )


def decode_failures(errors: str | None) -> list[Failure]:
    """Decode the `errors` column, in which a comma precedes each JSON object."""
    return msgspec.json.decode(f"[{errors[1:]}]", type=list[Failure]) if errors else []


def load_results(tx: Transaction, ids: Iterable[int]) -> dict[int, JobResult]:
    """Return a result for each of `ids` that has finished or does not exist."""
    return {
        id: JobResult(
            code and STORED_STATES[code], result, decode_failures(errors)[-1] if errors else None
        )
        for id, code, result, errors in tx.fetch_rows(SELECT_RESULTS, r=[(id,) for id in ids])
    }


def count_jobs(
    tx: Transaction, kind: JobKind = "job", supervisors: SupervisorRegistry | None = None
) -> dict[str, dict[State, int]]:
    """Count jobs by queue and state, from the job counters and so without a scan."""
    supervisors = supervisors or SupervisorRegistry(tx)
    by_queue: dict[str, dict[State, int]] = {}
    for queue, *values in tx.fetch_rows(SELECT_COUNTERS, kind=kind):
        total = by_queue.setdefault(queue, dict.fromkeys(State, 0))
        for state, value in zip(STORED_STATES, values, strict=True):
            total[state] += value
    for supervisor in supervisors.records.values():
        for claim in supervisor.claims:
            if claim.partition.kind == kind and not claim.is_successor:
                by_queue[claim.partition.queue][State.RUNNING] += len(claim.ids)
                by_queue[claim.partition.queue][State.WAITING] -= len(claim.ids)
    return by_queue
