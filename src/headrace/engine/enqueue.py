"""Insertion of new jobs. It takes no admission lock, so it is safe in an external transaction."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Final

from headrace.database.bulk_insert import Row, insert_rows
from headrace.database.transaction import EnqueueResult, Transaction
from headrace.domain.records import JobSpec, NewJob, Partition
from headrace.engine.features import get_insert_hook, get_signal_hook
from headrace.engine.hooks import InsertHook
from headrace.engine.repositories import unique_keys
from headrace.engine.repositories.job_tables import ENQUEUE_LOG_TABLE, JOBS_TABLE, READY_TABLE
from headrace.serialization.rows import compute_partition_id, to_json

# PostgreSQL inserts one chunk while the next is being encoded.
MAX_CHUNK_JOBS: Final = 1_000
MAX_CHUNK_BYTES: Final = 8 << 20
MAX_CHUNK_READY_ROWS: Final = 4_000
MAX_ANNOUNCED_SIZE: Final = 1_900  # Characters of arguments or cost. See `announcements.py`.


# A job's id, spec and args size, and whether it is due.
type PartitionEntry = tuple[int, JobSpec, int, bool]


def enqueue_jobs(tx: Transaction, jobs: Sequence[NewJob]) -> list[EnqueueResult]:
    """Insert the jobs whose unique keys are free, and notify the supervisors.

    On PostgreSQL a key can wait for an external transaction, so never pass one under the
    admission lock.
    """
    if not jobs:
        return []
    ids = tx.allocate_ids(len(jobs))
    owner_ids = unique_keys.acquire_keys(tx, jobs, ids)
    if jobs[0].new_run and jobs[0].new_run.signal:  # Such a job is enqueued alone.
        get_signal_hook()(tx, jobs[0], owner_ids[0], owner_ids == ids)
    new_ids = ids
    if owner_ids != ids:
        indexes = [index for index, job_id in enumerate(ids) if job_id == owner_ids[index]]
        jobs, new_ids = [jobs[index] for index in indexes], [ids[index] for index in indexes]
    if insert_jobs(tx, jobs, new_ids):
        tx.notify_supervisors()
    return [(owner_id, owner_id == job_id) for owner_id, job_id in zip(owner_ids, ids, strict=True)]


def submit_enqueue(tx: Transaction, jobs: Sequence[NewJob]) -> Callable[[], list[EnqueueResult]]:
    """`enqueue_jobs` for a transaction that commits next. Call the returned function afterwards.

    A single job that needs neither its id nor the time before it is inserted shares the round trip
    of the COMMIT.
    """
    if len(jobs) != 1 or _needs_id_or_time(jobs[0]):
        results = enqueue_jobs(tx, jobs)
        return lambda: results
    job_id, now, get_id = tx.allocate_deferred_id()
    _insert_job_rows(tx, jobs, [job_id], now)
    spec, is_small = jobs[0].spec, len(jobs[0].args) <= MAX_ANNOUNCED_SIZE
    if is_small and len(cost := to_json(spec.cost)) <= MAX_ANNOUNCED_SIZE:
        tx.announce_deferred_id(f",{compute_partition_id(spec.partition)},{cost}")
    else:
        tx.notify_supervisors()
    return lambda: [(get_id(), True)]


def _needs_id_or_time(job: NewJob) -> bool:
    return (
        bool(job.delay or job.run_at)
        or job.unique_key is not None
        or job.deadline is not None
        or get_insert_hook(job.spec.partition.kind) is not None
    )


def insert_jobs(tx: Transaction, jobs: Sequence[NewJob], ids: list[int] | None = None) -> list[int]:
    """Insert `jobs` and return their ids, which are allocated unless `ids` is given."""
    if not jobs:
        return []
    ids = ids or tx.allocate_ids(len(jobs))
    _insert_job_rows(tx, jobs, ids, tx.now)
    return ids


def _insert_job_rows(tx: Transaction, jobs: Sequence[NewJob], ids: list[int], now: float) -> None:
    chunk_bytes = 0
    job_rows: list[Row] = []
    entries: list[PartitionEntry] = []
    jobs_by_hook: dict[InsertHook, list[tuple[int, NewJob, float]]] = {}
    spec: JobSpec | None = None
    for job_id, job in zip(ids, jobs, strict=True):
        if job.spec is not spec:  # Consecutive jobs usually share a spec.
            spec = job.spec
            spec_columns = (*_encode_job_columns(spec.partition), to_json(spec))
            hook = get_insert_hook(spec.partition.kind)
        due_time = now + job.delay if job.delay else job.run_at or now
        due_at = due_time if due_time is not now and due_time > now else None
        deadline = None if job.deadline is None else now + job.deadline
        args = job.args
        if hook:  # The hook stores the arguments, so that claiming the job does not read them.
            args = "{}"
            jobs_by_hook.setdefault(hook, []).append((job_id, job, max(due_time, now)))
        job_rows.append((job_id, now, due_at, deadline, job.run_id, job.step, args, *spec_columns))
        entries.append((job_id, spec, len(args) + job.shared_args_size, due_at is None))
        chunk_bytes += len(args)
        if len(job_rows) == MAX_CHUNK_JOBS or chunk_bytes > MAX_CHUNK_BYTES:
            insert_rows(tx, {JOBS_TABLE: job_rows})
            job_rows, chunk_bytes = [], 0
    add_to_partitions(tx, entries, job_rows)
    for hook, hook_jobs in jobs_by_hook.items():
        hook(tx, hook_jobs)


def add_to_partitions(
    tx: Transaction, entries: Iterable[PartitionEntry], job_rows: Sequence[Row] | None = None
) -> None:
    """Insert a ready row for each due job, and an enqueue log entry for each partition.

    `job_rows` is given only for new jobs, which the log entries count. Those rows are inserted
    with the same statement.
    """
    ready_rows: list[Row] = []
    # The lowest job id, 1 if any job is due, and the job count.
    log: dict[Partition, list[int]] = {}
    spec: JobSpec | None = None
    for job_id, job_spec, args_size, is_due in entries:
        if job_spec is not spec:
            spec = job_spec
            partition_id, cost = compute_partition_id(spec.partition), to_json(spec.cost)
            log_entry = log.setdefault(spec.partition, [job_id, 0, 0])
        if job_id is not log_entry[0] and job_id < log_entry[0]:  # A deferred id has no order.
            log_entry[0] = job_id
        log_entry[2] += job_rows is not None
        if is_due:
            log_entry[1] = 1
            ready_rows.append((partition_id, job_id, args_size, cost))
            if len(ready_rows) == MAX_CHUNK_READY_ROWS:
                insert_rows(tx, {READY_TABLE: ready_rows})
                ready_rows = []
    log_rows = [(*entry, *_encode_log_columns(partition)) for partition, entry in log.items()]
    insert_rows(
        tx, {JOBS_TABLE: job_rows or (), READY_TABLE: ready_rows, ENQUEUE_LOG_TABLE: log_rows}
    )


def announce_partitions(tx: Transaction, entries: Iterable[tuple[int, Partition]]) -> None:
    """Have a cycle add each partition to its ready list. An entry starts with its lowest job id."""
    rows = [(job_id, 1, 0, *_encode_log_columns(partition)) for job_id, partition in entries]
    insert_rows(tx, {ENQUEUE_LOG_TABLE: rows})


@lru_cache(maxsize=4096)
def _encode_job_columns(partition: Partition) -> Row:
    return partition.kind, partition.queue, partition.task, to_json(partition.groups)


@lru_cache(maxsize=4096)
def _encode_log_columns(partition: Partition) -> Row:
    return (
        compute_partition_id(partition),
        partition.kind,
        partition.queue,
        partition.task,
        to_json(partition),
    )
