"""Passes permit reports from workers to admission cycles, and each decision to its worker."""

from collections.abc import Iterable

from headrace.domain.permits import PermitDecision, PermitReport
from headrace.supervisor.worker_handles import Worker
from headrace.worker.protocol import PermitDecisions


class PermitRelay:
    def __init__(self) -> None:
        self.reports: list[PermitReport] = []  # A cycle removes those that it records.
        self.waiting: dict[int, Worker] = {}  # By permit id.

    def add_reports(self, worker: Worker, reports: Iterable[PermitReport]) -> None:
        for report in reports:
            if report.job_id not in worker.jobs:
                continue
            self.reports.append(report)
            if report.request:
                self.waiting[report.permit_id] = worker
            elif report.is_released:
                self.waiting.pop(report.permit_id, None)

    def send_decisions(self, decisions: Iterable[PermitDecision]) -> None:
        """Send those of `decisions` that are still awaited."""
        by_worker: dict[Worker, list[PermitDecision]] = {}
        for decision in decisions:
            if worker := self.waiting.pop(decision.permit_id, None):
                by_worker.setdefault(worker, []).append(decision)
        for worker, batch in by_worker.items():
            worker.send_command(PermitDecisions(batch))

    def remove_worker(self, worker: Worker) -> None:
        self.waiting = {id: owner for id, owner in self.waiting.items() if owner is not worker}
