"""Buffers what a worker's jobs report, and sends it to the supervisor in batches."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Final

from headrace.domain.records import Meters, Outcome, Spend
from headrace.policy.limits.reported import CapacityReport
from headrace.tasks.capacity_reports import parse_report
from headrace.tasks.charges import charge_lock
from headrace.tasks.current_job import JobContext
from headrace.tasks.registry import Registry
from headrace.worker.attempt import Attempt
from headrace.worker.permit_channel import START_REPORT_DELAY, SupervisorChannel
from headrace.worker.protocol import Report, WorkerMessage
from headrace.worker.spend_log import append_spend

REPORT_INTERVAL: Final = 0.003  # Outcomes are batched this long while more jobs are queued.


class Reporter:
    """Thread-safe. Code that runs inside a job only buffers, and calls `request_report`.

    On the job's thread, `Stopped` could interrupt a partial write to the socket.
    """

    def __init__(
        self,
        registry: Registry,
        send_message: Callable[[WorkerMessage], None],
        spend_log_directory: str,
        is_running: Callable[[JobContext], bool],
        request_report: Callable[[], None],
    ) -> None:
        """`request_report` makes another thread call `send_report` soon."""
        self.outcomes: deque[Outcome] = deque()
        self.rate_limited_starts: deque[Attempt] = deque()
        self.next_report_at = 0.0  # From this monotonic time, a new outcome is sent at once.
        self.is_loop_blocked = False
        self._charged_jobs: deque[JobContext] = deque()
        self._capacity_reports: deque[CapacityReport] = deque()
        self._registry, self._spend_log_directory = registry, spend_log_directory
        self._send_message, self._send_lock = send_message, threading.Lock()
        self._is_running, self._request_report = is_running, request_report
        self.permit_channel = SupervisorChannel(registry, self.send_report)

    @property
    def has_unsent_items(self) -> bool:
        return bool(
            self.outcomes
            or self.rate_limited_starts
            or self._charged_jobs
            or self._capacity_reports
        )

    def record_spend(self, job: JobContext, acked_ids: list[int]) -> None:
        """Append to the attempt's spend log, and buffer a report of any new charge."""
        assert isinstance(job, Attempt)
        if self._spend_log_directory:
            spend = Spend(job.job_id, job.claimed_at, job.charged or {}, acked_ids)
            append_spend(self._spend_log_directory, spend)
        if not acked_ids:
            self._charged_jobs.append(job)
            self._request_report()

    def add_capacity_report(self, *arguments: Any) -> None:
        """`arguments` are those of `CurrentJob.report_capacity`."""
        self._capacity_reports.append(parse_report(self._registry, *arguments))
        self._request_report()

    def send_message(self, message: WorkerMessage) -> None:
        with self._send_lock:
            self._send_message(message)

    def send_report(self, timed_job_ids: list[int] | None = None, force: bool = False) -> None:
        """Send what is buffered. An empty report is sent only with `force`."""
        with self._send_lock:
            now = time.monotonic()
            self.next_report_at = now + REPORT_INTERVAL
            outcomes = _pop_items(self.outcomes)
            started_ids = self._pop_started_ids(before=now - START_REPORT_DELAY)
            with charge_lock:  # A charge must not be reported before its permit's report is.
                charges = self._pop_charges()
                permit_reports = self.permit_channel.pop_reports()
            capacity_reports = _pop_items(self._capacity_reports)
            has_job_updates = outcomes or timed_job_ids or started_ids or charges
            if has_job_updates or capacity_reports or permit_reports or force:
                report = Report(
                    outcomes,
                    timed_job_ids or [],
                    started_ids,
                    charges,
                    self.is_loop_blocked,
                    time.process_time(),
                    capacity_reports,
                    permit_reports,
                )
                self._send_message(report)

    def _pop_started_ids(self, before: float) -> list[int]:
        """Return the rate-limited jobs that started before the time `before`, and still run."""
        starts, job_ids = self.rate_limited_starts, []
        while starts and starts[0].started_at < before:
            if self._is_running(attempt := starts.popleft()):
                job_ids.append(attempt.job_id)
        return job_ids

    def _pop_charges(self) -> dict[int, Meters]:
        jobs = _pop_items(self._charged_jobs)
        return {job.job_id: job.charged or {} for job in jobs if self._is_running(job)}


def _pop_items[T](items: deque[T]) -> list[T]:
    """Remove and return `items`, without losing one that another thread appends meanwhile."""
    return [items.popleft() for _ in range(len(items))]
