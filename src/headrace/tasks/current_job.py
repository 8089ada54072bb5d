"""The context of the attempt that the calling code runs in."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Protocol, SupportsFloat

from headrace.domain.errors import InvalidState
from headrace.domain.permits import PermitRequest
from headrace.domain.records import UNITS, JobSpec, Meters
from headrace.domain.units import Duration, to_datetime
from headrace.tasks.charges import Amount, add_amounts, apply_charge, charge_lock
from headrace.tasks.group_template import AnyOf
from headrace.tasks.permits import (
    AttemptPermits,
    MeterCeiling,
    Permit,
    PermitChannel,
    parse_request,
)

# Called before `charge` or `ack` returns, with the ids of any newly acknowledged messages.
type SpendHandler = Callable[[JobContext, list[int]], None]


class CurrentJob(Protocol):
    """One attempt, as task code and middleware see it."""

    @property
    def id(self) -> str: ...
    @property
    def task(self) -> str: ...
    @property
    def queue(self) -> str: ...
    @property
    def run_id(self) -> str | None: ...
    @property
    def scheduled_for(self) -> datetime | None: ...

    @property
    def groups(self) -> tuple[str, ...]:
        """The attempt's groups in the task's order, with the chosen member of each `AnyOf`."""

    @property
    def attempt(self) -> int:
        """The attempt number, starting at 1."""

    @property
    def cancelled(self) -> bool:
        """Whether cancellation has been requested."""

    def charge(self, units: SupportsFloat | None = None, **meters: SupportsFloat | None) -> None:
        """Report actual cost. Charges accumulate, and replace the meter's declared cost.

        Each meter's total is rounded up. An amount of `None` is ignored.
        """

    def acquire_limits(
        self, *groups: str | AnyOf, cost_units: int | Mapping[str, int] | None = None
    ) -> Permit:
        """Admit one call. In `with` or `async with`, wait for `groups` and hold them.

        `cost_units` is also reserved in the job's own quotas and cost rates, and in its run's
        budget. Entering the block raises `QuotaExceeded` or `BudgetExceeded` if it cannot be paid.
        """

    def publish_event(self, value: object) -> None:
        """Append `value` to the event stream of this job, or of its run. It does not block."""

    def set_progress(self, done: int, total: int) -> None:
        """Set `status().progress`, and publish it as an event. It does not block."""

    def report_capacity(
        self,
        group: str,
        meter: str,
        *,
        limit: int | str | None = None,
        remaining: int | str | None = None,
        period: Duration = "1m",
    ) -> None:
        """Make `group` obey a provider's token bucket: `limit` of `meter` in each `period`.

        The amounts may be a header's text. Without a `limit`, the last one reported applies.
        """


class JobContext:
    """The implementation of `CurrentJob`, with the fields that the worker needs."""

    __slots__ = (
        "_exact_charges",
        "attempt",
        "cancelled",
        "charged",
        "chosen_groups",
        "has_events",
        "job_id",
        "on_capacity_report",
        "on_spend",
        "partial_result",
        "permit_channel",
        "permits",
        "run_job_id",
        "spec",
        "step",
    )

    _exact_charges: dict[str, Amount]  # Set only once `charged` is.
    permit_channel: PermitChannel
    on_capacity_report: Callable[..., None]  # Takes the arguments of `report_capacity`.

    def __init__(
        self,
        job_id: int,
        spec: JobSpec,
        attempt: int,
        run_job_id: int | None,
        step: int | None,
        on_spend: SpendHandler,
    ) -> None:
        self.job_id, self.spec, self.attempt = job_id, spec, attempt
        self.run_job_id, self.step, self.on_spend = run_job_id, step, on_spend
        self.cancelled = self.has_events = False
        self.chosen_groups: tuple[str, ...] = ()  # See `StoredJob`.
        self.charged: Meters | None = None
        self.permits: AttemptPermits | None = None
        self.partial_result: str | None = None  # JSON. It is reported even if the attempt raises.

    def __repr__(self) -> str:
        return f"<CurrentJob {self.id} of {self.task}, attempt {self.attempt}>"

    @property
    def id(self) -> str:
        return str(self.job_id)

    @property
    def task(self) -> str:
        return self.spec.partition.task

    @property
    def queue(self) -> str:
        return self.spec.partition.queue

    @property
    def groups(self) -> tuple[str, ...]:
        return self.chosen_groups or self.spec.partition.groups

    @property
    def run_id(self) -> str | None:
        return None if self.run_job_id is None else str(self.run_job_id)

    @property
    def scheduled_for(self) -> datetime | None:
        return None if self.spec.scheduled_for is None else to_datetime(self.spec.scheduled_for)

    def charge(self, units: SupportsFloat | None = None, **meters: SupportsFloat | None) -> None:
        apply_charge({UNITS: units} | meters, self._record_charge)

    def acquire_limits(
        self, *groups: str | AnyOf, cost_units: int | Mapping[str, int] | None = None
    ) -> Permit:
        require_outside_workflow()
        return Permit(self._get_permits(), parse_request(groups, cost_units, self))

    def get_cost_ceilings(self, *groups: str) -> dict[str, MeterCeiling]:
        """Return the highest cost that a permit on `groups` could get, for each limited meter."""
        return self._create_query(groups).query_ceilings()

    async def aget_cost_ceilings(self, *groups: str) -> dict[str, MeterCeiling]:
        return await self._create_query(groups).aquery_ceilings()

    def _create_query(self, groups: tuple[str, ...]) -> Permit:
        require_outside_workflow()
        return Permit(self._get_permits(), PermitRequest(tuple([(group,) for group in groups]), {}))

    def _get_permits(self) -> AttemptPermits:
        with charge_lock:
            self.permits = self.permits or AttemptPermits(self)
            return self.permits

    def report_capacity(
        self,
        group: str,
        meter: str,
        *,
        limit: int | str | None = None,
        remaining: int | str | None = None,
        period: Duration = "1m",
    ) -> None:
        require_outside_workflow()
        self.on_capacity_report(group, meter, limit, remaining, period)

    def publish_event(self, value: object) -> None:
        raise NotImplementedError  # A worker's `Attempt` has the writer.

    def set_progress(self, done: int, total: int) -> None:
        raise NotImplementedError

    def _record_charge(self, amounts: dict[str, Amount]) -> None:
        self.add_charges(amounts)
        self.record_spend()

    def add_charges(self, amounts: Mapping[str, Amount]) -> None:
        with charge_lock:
            self._exact_charges = self._exact_charges if self.charged else {}
            self.charged = add_amounts(self._exact_charges, amounts)

    def record_spend(self) -> None:
        self.on_spend(self, [])


job_context: ContextVar[JobContext | None] = ContextVar("headrace_job", default=None)


def current_job() -> CurrentJob:
    """Return the attempt that the calling code runs in. Raises `InvalidState` outside a job."""
    if (job := job_context.get()) is None:
        raise InvalidState("current_job() is only for code that a worker runs as a job.")
    return job


def get_workflow_context() -> JobContext | None:
    """Return the job context if the caller is in a workflow body, else `None`."""
    job = job_context.get()
    return job if job is not None and job.spec.partition.kind == "run" else None


def require_outside_workflow() -> JobContext | None:
    """Return the job context, if any. Raises `InvalidState` in a workflow body."""
    if job := get_workflow_context():
        raise InvalidState(
            f'The body of "{job.task}" uses the queue directly, and would do so again on every '
            "replay. Use wf.step, wf.call or wf.start, or move this into a step."
        )
    return job_context.get()
