"""Logs why jobs are deferred, at most once per `LOG_INTERVAL` for each task and cause."""

import logging
import time
from typing import Final

from headrace.policy.resources.worker_allocation import WorkerAllocator

log = logging.getLogger("headrace")

LOG_INTERVAL: Final = 60.0


class DeferralLog:
    def __init__(self) -> None:
        self._logged_at: dict[tuple[str, str], float] = {}

    def log_deferrals(self, allocator: WorkerAllocator) -> None:
        memory, reasons = allocator.memory, allocator.refusal_reasons
        for key, job_type in allocator.blocked_on_time.items():
            self._log_deferral(job_type.name, "time", reasons[key])
        for key, job_type in allocator.blocked_on_memory.items():
            required = memory.get_required_bytes(job_type)
            if required > memory.max_job_bytes:
                self._log_deferral(job_type.name, "too_big", reasons[key])
            elif required > memory.available:
                self._log_deferral(job_type.name, "memory", reasons[key])

    def _log_deferral(self, task: str, cause: str, reason: str) -> None:
        now = time.monotonic()
        if now - self._logged_at.get((task, cause), -LOG_INTERVAL) >= LOG_INTERVAL:
            self._logged_at[task, cause] = now
            log.log(
                logging.WARNING if cause == "too_big" else logging.INFO,
                'A job of "%s" is deferred: %s.',
                *(task, reason),
                extra={"event": f"deferred.{cause}"},
            )
