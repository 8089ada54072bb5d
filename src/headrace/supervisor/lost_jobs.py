"""Builds the outcomes of the jobs that a worker still held when it exited."""

import time

from msgspec.structs import replace

from headrace.domain.failure import Failure
from headrace.domain.records import OUT_OF_MEMORY, ExitReason, Outcome
from headrace.supervisor.worker_handles import Worker
from headrace.worker.shared_state import get_running_job_ids


def build_lost_outcomes(worker: Worker, exit_description: str, was_killed: bool) -> list[Outcome]:
    """`was_killed` means by the supervisor or the watchdog. Otherwise the running jobs crashed.

    Queued jobs are unstarted. Jobs that ended without being reported count as interrupted.
    """
    now, queued_ids = time.monotonic(), set(worker.get_queued_job_ids())
    running_ids = get_running_job_ids(worker.shared_state) & worker.jobs.keys()
    if not running_ids and not was_killed:
        # Attribute the crash to the nearest job. One that crashes its worker just before or after
        # its own code would otherwise be retried indefinitely.
        dequeued_ids = [job_id for job_id in worker.jobs if job_id not in queued_ids]
        running_ids = set(dequeued_ids[-1:] or list(worker.jobs)[:1])
    message = f"Its worker {worker.kill_reason or exit_description}"
    outcomes = []
    for job_id in worker.jobs:
        outcome, was_running = Outcome(job_id, ExitReason.UNSTARTED), job_id in running_ids
        if was_running or job_id not in queued_ids:
            error_type = OUT_OF_MEMORY if worker.killed_for_memory and was_running else "WorkerLost"
            outcome.exit_reason = (
                ExitReason.CRASHED if was_running and not was_killed else ExitReason.INTERRUPTED
            )
            outcome.failure = Failure(error_type, message)
            outcome.started_monotonic = worker.slow_jobs.get(job_id, now)
            outcome.wall_seconds = now - outcome.started_monotonic
        if was_running:
            outcome.cpu_seconds = max(0.0, worker.cpu_at_exit - worker.reported_cpu) / len(
                running_ids
            )
        if lingering := worker.lingering_outcomes.get(job_id):
            outcome = replace(
                lingering,
                wall_seconds=outcome.wall_seconds,
                started_monotonic=outcome.started_monotonic,
            )
        outcomes.append(outcome)
    return outcomes
