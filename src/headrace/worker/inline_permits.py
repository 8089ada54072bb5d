"""The permits of the sandbox, where one job runs at a time and the clock is manual."""

from collections.abc import Callable
from concurrent.futures import Future

from headrace.domain.errors import InvalidState
from headrace.domain.failure import Failure
from headrace.domain.permits import PermitDecision, PermitReport
from headrace.tasks.registry import Registry
from headrace.worker.permit_channel import PendingDecisions


class InlineChannel(PendingDecisions):
    """Implements `PermitChannel` by running an admission cycle for each report.

    `run_cycle` returns the decisions, and `advance_clock` whether a permit waited for a time.
    """

    def __init__(
        self,
        registry: Registry,
        run_cycle: Callable[[list[PermitReport]], list[PermitDecision]],
        advance_clock: Callable[[], bool],
        explain_wait: Callable[[int], str],
    ) -> None:
        super().__init__(registry)
        self._run_cycle, self._advance_clock = run_cycle, advance_clock
        self._explain_wait = explain_wait
        self._requests: dict[int, PermitReport] = {}  # The unreleased ones, by permit id.

    def submit_report(self, report: PermitReport, decision: Future[PermitDecision] | None) -> None:
        super().submit_report(report, decision)
        if report.request and not report.is_query:
            self._requests[report.permit_id] = report
        elif report.is_released:
            self._requests.pop(report.permit_id, None)
        self.resolve_requests(self._run_cycle(self.pop_reports()))
        while self.futures and self._advance_clock():
            self.resolve_requests(self._run_cycle([]))
        if self.futures and not self._expects_release():
            message = (
                "In a sandbox no other job runs meanwhile, so this permit would wait forever: "
                f"{self._explain_wait(report.job_id)}."
            )
            refusal = Failure.from_exception(InvalidState(message))
            self.resolve_requests([PermitDecision(next(iter(self.futures)), refusal=refusal)])

    def _expects_release(self) -> bool:
        """Whether a permit is decided, and encloses none that waits."""
        waiting = [r.request for id, r in self._requests.items() if id in self.futures]
        enclosing_ids = {id for request in waiting if request for id in request.enclosing_ids}
        return bool(self._requests.keys() - self.futures.keys() - enclosing_ids)

    def flush_reports(self) -> None:
        pass

    def schedule_start_report(self, report_start: Callable[[], None]) -> None:
        report_start()
