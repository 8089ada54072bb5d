"""Converts between a worker's handle and the allocator's view of it."""

import time
from collections.abc import Container, Sequence

from headrace.domain.records import StoredJob
from headrace.policy.resources.memory import UNLIMITED, MemoryAdmission
from headrace.policy.resources.worker_allocation import Assignment, WorkerSnapshot
from headrace.supervisor.worker_handles import Worker
from headrace.worker.protocol import JobBatch, JobRequest


def snapshot_worker(
    worker: Worker, memory: MemoryAdmission, max_jobs: int | None
) -> WorkerSnapshot:
    return WorkerSnapshot(
        worker.id,
        len(worker.jobs),
        worker.is_async,
        worker.footprint.slot_count,
        closed=worker.loop_blocked
        or worker.paused
        or bool(worker.unstoppable_ids)
        or (worker.isolated and bool(worker.jobs)),
        has_slow_job=bool(worker.slow_jobs),
        remaining_jobs=(max_jobs or UNLIMITED) - worker.accepted_count,
        available_bytes=memory.get_worker_available_bytes(worker.footprint),
    )


def assign_jobs(
    worker: Worker,
    jobs: Sequence[StoredJob],
    assignment: Assignment,
    rate_limited_ids: Container[int],
    batches: list[JobBatch],
) -> None:
    """Add `jobs` to `worker`, and append them to `batches`, which the caller must send to it."""
    count, requirements, now = len(jobs), assignment.requirements, time.monotonic()
    worker.is_async, worker.isolated = requirements.is_async, requirements.isolated
    worker.accepted_count += count
    worker.sent_count += count
    worker.footprint.add_jobs(requirements.job_type, count, requirements.slot_count)
    for job in jobs:
        if not batches or batches[-1].spec is not job.spec or job.chosen_groups:
            rate_limited = job.id in rate_limited_ids
            batches.append(JobBatch(job.spec, rate_limited, job.claimed_at, [], job.chosen_groups))
        batches[-1].requests.append(
            JobRequest(job.id, job.args, job.attempts + 1, job.attempt_offset, job.run_id, job.step)
        )
        if following := job.continuation:
            key = following.spec.partition.runnable_key
            batches[-1].requests[-1].continuation, following.args = (key, following.args), ""
        job.args = ""  # Only the worker needs them, so free the supervisor's copy.
        worker.jobs[job.id] = job
        if not assignment.prefetchable:
            worker.slow_jobs[job.id] = now
