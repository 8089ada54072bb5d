"""Carries the permit reports of a worker's jobs to its supervisor, and the decisions back."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Final

from headrace.domain.permits import PermitDecision, PermitReport
from headrace.tasks.registry import Registry

START_REPORT_DELAY: Final = 0.01  # So that a rate's timestamp follows the block's first statements.


class PendingDecisions:
    """The requests that jobs are waiting on. A subclass completes `PermitChannel`."""

    def __init__(self, registry: Registry) -> None:
        self.validate_request = registry.validate_permit
        self.futures: dict[int, Future[PermitDecision]] = {}  # By permit id.
        self.reports: deque[PermitReport] = deque()

    def submit_report(self, report: PermitReport, decision: Future[PermitDecision] | None) -> None:
        if decision:
            self.futures[report.permit_id] = decision
        elif report.is_released:
            self.futures.pop(report.permit_id, None)
        self.reports.append(report)

    def pop_reports(self) -> list[PermitReport]:
        return [self.reports.popleft() for _ in range(len(self.reports))]

    def resolve_requests(self, decisions: Iterable[PermitDecision]) -> None:
        for decision in decisions:
            if future := self.futures.pop(decision.permit_id, None):
                with suppress(InvalidStateError):  # The job has just stopped waiting.
                    future.set_result(decision)


class SupervisorChannel(PendingDecisions):
    """Sends on its own thread: on a job's, `Stopped` could interrupt a partial write."""

    def __init__(self, registry: Registry, send_reports: Callable[[], None]) -> None:
        super().__init__(registry)
        self._send_reports = send_reports
        self._starts: deque[tuple[float, Callable[[], None]]] = deque()
        self._wakeup, self._is_closed = threading.Event(), False
        threading.Thread(target=self._run_sender, name="headrace-permits", daemon=True).start()

    def flush_reports(self) -> None:
        self._wakeup.set()

    def schedule_start_report(self, report_start: Callable[[], None]) -> None:
        self._starts.append((time.monotonic() + START_REPORT_DELAY, report_start))
        self._wakeup.set()

    def close(self) -> None:
        self._is_closed = True
        self._wakeup.set()

    def _run_sender(self) -> None:
        starts = self._starts
        while not self._is_closed:
            self._wakeup.wait(starts[0][0] - time.monotonic() if starts else None)
            self._wakeup.clear()
            while starts and starts[0][0] <= time.monotonic():
                starts.popleft()[1]()
            if self.reports:
                self._send_reports()
