"""Kills the worker of a job that does not stop, once the other jobs in it have ended."""

import logging
import time
from typing import Final

from headrace.supervisor.worker_handles import Worker
from headrace.worker.protocol import RecallJobs

log = logging.getLogger("headrace")

# Seconds for which a draining worker may be unresponsive, so that its other jobs cannot progress.
STALL_TIMEOUT: Final = 3.0
AT_MOST_ONCE_STALL_TIMEOUT: Final = 30.0  # If a kill would fail one of them.


def drain_worker(worker: Worker, job_id: int) -> None:
    """Mark `job_id` as unstoppable. `worker` gets no new job for as long as that one runs."""
    worker.unstoppable_ids.add(job_id)
    worker.send_command(RecallJobs())
    kill_if_drained(worker)
    if not worker.kill_reason:
        log.warning(
            "Job %s did not stop. Worker %s will be killed when its other jobs have ended.",
            *(job_id, worker.pid),
            extra={"event": "worker.draining"},
        )


def kill_if_drained(worker: Worker) -> None:
    """Kill a draining `worker` if only unstoppable jobs remain, or if it has stalled."""
    worker.unstoppable_ids = {job_id for job_id in worker.unstoppable_ids if job_id in worker.jobs}
    if not worker.unstoppable_ids:
        return
    other_jobs = [job for job in worker.jobs.values() if job.id not in worker.unstoppable_ids]
    has_at_most_once = any(job.spec.partition.at_most_once for job in other_jobs)
    timeout = AT_MOST_ONCE_STALL_TIMEOUT if has_at_most_once else STALL_TIMEOUT
    if not other_jobs or time.monotonic() - worker.responsive_at > timeout:
        worker.kill()
