"""Revokes the prefetched jobs of a stalled worker, without that worker's cooperation."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Final

from headrace.domain.records import Outcome
from headrace.supervisor.worker_handles import Worker

CHECK_INTERVAL: Final = 0.2
REVOKE_DELAY: Final = 0.01  # After a pause, for the shared state to show every earlier dequeue.


class StallDetector:
    """Pauses a worker in which a job stays queued across two checks, and revokes its queue.

    The worker receives no jobs until it has a free slot and has reported the revoked ones.
    """

    def __init__(
        self, workers: Mapping[int, Worker], on_revoked: Callable[[Worker, list[int]], None]
    ) -> None:
        self._workers, self._on_revoked = workers, on_revoked
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._queued_ids: dict[Worker, set[int]] = {}

    def schedule_check(self) -> None:
        self._timer = self._timer or self._loop.call_later(CHECK_INTERVAL, self._check_workers)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def discard_revoked(self, worker: Worker, outcomes: list[Outcome]) -> list[Outcome]:
        """Return `outcomes` without those of revoked jobs. Unpause `worker` after the last one."""
        if not worker.revoked_ids:
            return outcomes
        remaining = [outcome for outcome in outcomes if outcome.id not in worker.revoked_ids]
        worker.revoked_ids -= {outcome.id for outcome in outcomes}
        worker.paused = bool(worker.revoked_ids)
        return remaining

    def _check_workers(self) -> None:
        previous, self._timer = self._queued_ids, None
        self._queued_ids = {
            worker: job_ids
            for worker in self._workers.values()
            if (job_ids := set(worker.get_queued_job_ids()))
        }
        for worker, job_ids in self._queued_ids.items():
            if not worker.paused and not job_ids.isdisjoint(previous.get(worker, ())):
                worker.paused = True
                self._loop.call_later(REVOKE_DELAY, self._revoke_jobs, worker)
        if self._queued_ids:
            self.schedule_check()

    def _revoke_jobs(self, worker: Worker) -> None:
        job_ids = worker.get_queued_job_ids()
        worker.revoked_ids, worker.paused = set(job_ids), bool(job_ids)
        self._on_revoked(worker, job_ids)
