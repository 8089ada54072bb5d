"""Lets a notification describe one new job, so that a cycle can claim it in one round trip.

Any role in the database can read or send a notification. So an announcement has no arguments and no
names, and the commit verifies it. The job's row is read in the round trip of the commit.
"""

from typing import Any, Final

import msgspec
from msgspec.structs import astuple

from headrace.database.transaction import Transaction
from headrace.domain.records import JobSpec, Meters, StoredJob
from headrace.engine.cache.transaction import AdmissionCache, CachingTransaction
from headrace.engine.enqueue import MAX_ANNOUNCED_SIZE
from headrace.engine.repositories.job_cache import SELECT_JOBS_IN_RANGES, JobCache
from headrace.engine.repositories.partitions import PartitionCache
from headrace.engine.repositories.ready_queue import ReadyQueue
from headrace.engine.repositories.supervisors import SupervisorCache
from headrace.policy.admission.wait_lists import HeadJob
from headrace.serialization.rows import decode_jobs, decode_partition, to_json

# With the watch on the log's lowest id, this proves that the log has this entry and no other.
IS_ONLY_NEW_JOB: Final = f"""
(SELECT max(id) FROM headrace_enqueue_log) = :id AND EXISTS (
    SELECT FROM headrace_enqueue_log l CROSS JOIN headrace_ready q CROSS JOIN headrace_jobs j
    WHERE l.id = :id AND l.partition_id = :partition_id AND l.added = 1
      AND q.partition_id = :partition_id AND q.id = :id AND q.cost = :cost
      AND q.size <= {MAX_ANNOUNCED_SIZE} AND j.id = :id AND j.run_id IS NULL)
"""

_decode_announcement: Final = msgspec.json.Decoder(tuple[int, int, Meters]).decode


def create_admission_cache() -> AdmissionCache:
    return AdmissionCache(apply_notification=_apply_announcement)


def _apply_announcement(tx: CachingTransaction, payload: str) -> bool:
    """Add the job that `payload` announces to the caches, and return whether that was possible."""
    try:
        job_id, partition_id, cost = _decode_announcement(f"[{payload}]")
    except msgspec.DecodeError:
        return False
    ready_queue, partition_cache = tx.get_cache(ReadyQueue), tx.get_cache(PartitionCache)
    if (
        (body := ready_queue.partition_bodies.get(partition_id)) is None
        or not ready_queue.max_logged_id < job_id < 1 << 63
        or not partition_cache.is_complete
        or partition_id in partition_cache.rows
        # Every supervisor gets the notification, and all but one of them would be aborted.
        or len(tx.get_cache(SupervisorCache).rows) != 1
    ):
        return False
    tx.submit_assertion(IS_ONLY_NEW_JOB, id=job_id, partition_id=partition_id, cost=to_json(cost))
    ready_queue.add_announced_job(partition_id, HeadJob(job_id, 0, cost))
    spec = to_json(JobSpec(decode_partition(body), cost))
    tx.get_cache(JobCache).add_placeholder(job_id, spec)
    return True


def fill_placeholders(jobs: list[StoredJob], cache: AdmissionCache) -> list[StoredJob]:
    """Fill in the placeholders among the claimed `jobs`. Return those whose rows were lost."""
    placeholders = [job for job in jobs if not job.args]
    for job in placeholders:
        if row := cache.caches[JobCache].rows.get(job.id):
            _copy_row(row, job)
    return [job for job in placeholders if not job.args]


def load_placeholders(tx: Transaction, jobs: list[StoredJob]) -> None:
    """A row is missing only if this supervisor was reaped, and then it starts no job."""
    for job in jobs:
        for row in tx.fetch_rows(SELECT_JOBS_IN_RANGES, r=[(job.id, job.id)]):
            _copy_row(row, job)


def _copy_row(row: tuple[Any, ...], job: StoredJob) -> None:
    values = astuple(decode_jobs([row])[0])[: len(row)]
    for name, value in zip(StoredJob.__struct_fields__, values, strict=False):
        setattr(job, name, value)
