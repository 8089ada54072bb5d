"""`Permit`, the handle that `current_job().acquire_limits` returns."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from itertools import count
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Protocol, Self, SupportsFloat

from msgspec.structs import replace

from headrace.domain.errors import (
    BudgetExceeded,
    Cancelled,
    Fail,
    HeadraceError,
    InvalidState,
    InvalidValue,
    Throttled,
)
from headrace.domain.failure import Failure
from headrace.domain.permits import PermitDecision, PermitReport, PermitRequest
from headrace.domain.records import UNITS, Meters
from headrace.domain.units import Duration, parse_duration
from headrace.domain.validation import format_value, suggest_name, validate_integer
from headrace.policy.limits.caps import validate_meter
from headrace.tasks.charges import Amount, add_amounts, apply_charge, charge_lock
from headrace.tasks.group_template import AnyOf, parse_entry
from headrace.tasks.options import MAX_GROUPS

if TYPE_CHECKING:
    from concurrent.futures import Future

CANCELLATION_POLL_INTERVAL: Final = 0.1  # Only the main thread can be interrupted while it waits.

_enclosing_ids: ContextVar[tuple[int, ...]] = ContextVar("headrace_permits", default=())


class InvalidPermit(InvalidValue, Fail):
    """The job is not retried, since that would repeat its earlier calls and then fail again."""


class QuotaWait(Throttled):
    """A quota with `on_quota_exceeded="wait"` refused a permit. It holds back no group."""


class MeterCeiling(NamedTuple):
    amount: int  # The highest cost for which a permit would not be refused now.
    error: HeadraceError  # What a higher cost would raise.
    is_awaited: bool = False  # See `CostCeiling`.


class PermitChannel(Protocol):
    """A worker's connection to the admission cycle."""

    def validate_request(self, request: PermitRequest, subject: str) -> None:
        """Raise `InvalidValue` for a group or meter that is probably misspelled."""

    def submit_report(self, report: PermitReport, decision: Future[PermitDecision] | None) -> None:
        """Queue `report`. The caller holds `charge_lock`. A request comes with its `decision`."""

    def flush_reports(self) -> None:
        """Send the queued reports without delay."""

    def schedule_start_report(self, report_start: Callable[[], None]) -> None:
        """Call `report_start` once the first statements of a permit's block have run."""


class PermitOwner(Protocol):
    """The attempt that a permit belongs to."""

    job_id: int
    run_job_id: int | None
    cancelled: bool
    charged: Meters | None
    permit_channel: PermitChannel

    def add_charges(self, amounts: Mapping[str, Amount]) -> None: ...

    def record_spend(self) -> None: ...


class AttemptPermits:
    """The permits of one attempt."""

    def __init__(self, job: PermitOwner) -> None:
        self.job = job
        self.unreleased: dict[int, Permit] = {}
        self.groups: set[str] = set()  # Every group that one has held.
        self.is_closed = False
        # A system call for each id would release the GIL, and so split a release and the next
        # request between two admission cycles.
        self.ids = count(int.from_bytes(os.urandom(7)))

    def close(self) -> None:
        """Release the permits that background work of the ended attempt still holds."""
        with charge_lock:
            self.is_closed = True
        for permit in list(self.unreleased.values()):
            permit.release(has_succeeded=False)


def parse_request(
    groups: Sequence[str | AnyOf], cost_units: int | Mapping[str, int] | None, job: PermitOwner
) -> PermitRequest:
    """Validate the arguments of `acquire_limits`. Raises `InvalidPermit`."""
    label = "The cost_units of acquire_limits"
    try:
        if len(groups) > MAX_GROUPS:
            raise InvalidValue(
                f"acquire_limits has {len(groups)} groups, but may have {MAX_GROUPS}."
            )
        entries = [parse_entry(group, "Each group of acquire_limits") for group in groups]
        by_meter = cost_units if isinstance(cost_units, Mapping) else {UNITS: cost_units}
        cost = {
            validate_meter(meter, label): validate_integer(amount, label)
            for meter, amount in ({} if cost_units is None else by_meter).items()
        }
        request = PermitRequest(tuple(entries), cost)
        job.permit_channel.validate_request(request, "A permit")
    except InvalidValue as error:
        raise InvalidPermit(str(error)) from None
    return request


class Permit:
    """The admission of one call inside a job. Use it once, in a `with` or `async with` block.

    Code whose call outlives a block, as a streamed response does, uses `acquire` and `release`.
    """

    def __init__(self, permits: AttemptPermits, request: PermitRequest) -> None:
        self.groups: tuple[str, ...] = ()  # Once granted: with the chosen member of each `AnyOf`.
        self._permits, self._job, self._request = permits, permits.job, request
        self._id = next(permits.ids)
        self._decision: Future[PermitDecision] | None = None
        self._charges: dict[str, Amount] = {}
        self._charged: Meters | None = None  # Set once it is granted.
        self._is_throttled = False
        self._is_start_deferred = self._has_unreported_start = False

    def __repr__(self) -> str:
        return f"<Permit of job {self._job.job_id} for {self.groups or self._request.groups}>"

    def __enter__(self) -> Self:
        self.acquire()
        _enclosing_ids.set((*self._request.enclosing_ids, self._id))
        return self

    async def __aenter__(self) -> Self:
        await self.aacquire()
        _enclosing_ids.set((*self._request.enclosing_ids, self._id))
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        _enclosing_ids.set(self._request.enclosing_ids)
        try:
            if isinstance(error, Throttled) and not isinstance(error, QuotaWait):
                error.group = error.group or next(iter(self.groups), None)
                if error.group is None or error.group in self.groups:
                    self.throttle(error.retry_after, error.group)
        finally:
            self.release(has_succeeded=error is None)

    async def __aexit__(self, *exception_info: Any) -> None:
        self.__exit__(*exception_info)

    def acquire(self) -> None:
        self._begin_use(self._wait_for_decision(is_query=False))

    async def aacquire(self) -> None:
        self._begin_use(await self._await_decision(is_query=False))

    def defer_start(self) -> None:
        """Before acquiring: keep the permit pending in its rates until `report_start`.

        A provider counts a request when it arrives, which may be long after the grant.
        """
        self._is_start_deferred = True

    def report_start(self) -> None:
        if self._has_unreported_start:
            self._has_unreported_start = False
            self._job.permit_channel.schedule_start_report(self._submit_report)

    def query_ceilings(self) -> dict[str, MeterCeiling]:
        return self._read_ceilings(self._wait_for_decision(is_query=True))

    async def aquery_ceilings(self) -> dict[str, MeterCeiling]:
        return self._read_ceilings(await self._await_decision(is_query=True))

    def charge(self, units: SupportsFloat | None = None, **meters: SupportsFloat | None) -> None:
        """Report the call's actual cost, which is the job's charge too.

        Charges accumulate, and replace the reservation. A meter with none costs its reservation.
        """
        self._require_granted("charge")
        apply_charge({UNITS: units} | meters, self._record_charge)

    def throttle(self, retry_after: Duration = 20, group: str | None = None) -> None:
        """Report a 429: nothing starts in `group`, by default the first, for `retry_after`.

        The job continues. The permit then costs only what it has charged.
        """
        self._require_granted("throttle")
        seconds = parse_duration(retry_after, "The retry_after of a throttled permit")
        group = group or next(iter(self.groups), None)
        if group is not None and group not in self.groups:
            raise InvalidValue(
                f"throttle() names the group {format_value(group)}, which this permit is not in."
                + suggest_name(group, self.groups)
            )
        self._is_throttled = True
        if group is not None:
            self._submit_report(throttle=(group, seconds))
            self._job.permit_channel.flush_reports()

    def release(self, has_succeeded: bool = True, retained: Meters | None = None) -> None:
        """End the permit, or the wait for it. A second call does nothing.

        `retained` is the part of the reservation that the provider's rate limit does not refund.
        """
        with charge_lock:
            if self._id not in self._permits.unreleased:
                return
            uncharged = {
                meter: 0 if self._is_throttled else amount
                for meter, amount in self._request.cost.items()
                if self._charged is not None and meter not in self._charged
            }
            self._add_charges(uncharged)
            self._submit_report(
                is_released=True, has_succeeded=has_succeeded, retained=retained or {}
            )
            del self._permits.unreleased[self._id]
        if uncharged:
            self._job.record_spend()
        if self._decision:
            self._decision.cancel()
        self._job.permit_channel.flush_reports()

    def _wait_for_decision(self, is_query: bool) -> PermitDecision:
        from concurrent.futures import CancelledError

        if (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop():
            raise InvalidPermit(
                "Waiting for a permit would block this event loop, on which other permits are "
                "released. Use `async with current_job().acquire_limits(...)`, or an async client."
            )
        try:
            decision = self._submit_request(is_query)
            while True:
                try:
                    return decision.result(CANCELLATION_POLL_INTERVAL)
                except CancelledError:
                    raise self._build_ended_error() from None
                except TimeoutError:
                    if self._job.cancelled:
                        raise self._build_ended_error() from None
        except BaseException:
            self._abandon_request()
            raise

    async def _await_decision(self, is_query: bool) -> PermitDecision:
        import asyncio

        try:
            return await asyncio.wrap_future(self._submit_request(is_query))
        except BaseException:
            self._abandon_request()
            raise

    def _abandon_request(self) -> None:
        if self._charged is None:  # Otherwise this was a second use, and the first continues.
            self.release(has_succeeded=False)

    def _submit_request(self, is_query: bool) -> Future[PermitDecision]:
        from concurrent.futures import Future

        with charge_lock:
            if self._decision is not None:
                raise InvalidState("A permit is for one block. Call acquire_limits() for each.")
            if self._permits.is_closed:
                raise self._build_ended_error()
            decision = self._decision = Future()
            self._request = replace(self._request, enclosing_ids=_enclosing_ids.get())
            self._permits.unreleased[self._id] = self
            self._submit_report(request=self._request, is_query=is_query)
        self._job.permit_channel.flush_reports()
        return decision

    def _begin_use(self, decision: PermitDecision) -> None:
        if decision.refusal:
            self.release(has_succeeded=False)
            error = _build_error(decision.refusal)
            if decision.retry_after is None:
                raise error
            raise QuotaWait(decision.retry_after) from error
        if self._id not in self._permits.unreleased:
            raise self._build_ended_error()
        self.groups, self._charged = decision.groups, {}
        self._permits.groups.update(decision.groups)
        self._has_unreported_start = decision.has_rate
        if not self._is_start_deferred:
            self.report_start()

    def _read_ceilings(self, decision: PermitDecision) -> dict[str, MeterCeiling]:
        self._permits.unreleased.pop(self._id, None)  # The engine stores nothing for a query.
        return {
            meter: MeterCeiling(ceiling.amount, _build_error(ceiling.refusal), ceiling.is_awaited)
            for meter, ceiling in decision.ceilings.items()
        }

    def _require_granted(self, method: str) -> None:
        if self._charged is None or self._id not in self._permits.unreleased:
            raise InvalidPermit(f"permit.{method}() must be called inside the permit's block.")

    def _record_charge(self, amounts: dict[str, Amount]) -> None:
        with charge_lock:
            self._add_charges(amounts)
            self._submit_report()
        self._job.record_spend()

    def _add_charges(self, amounts: Mapping[str, Amount]) -> None:
        if amounts:
            self._charged = add_amounts(self._charges, amounts)
            self._job.add_charges(amounts)

    def _submit_report(self, **fields: Any) -> None:
        """The lock keeps the job's charges from being reported apart from the permit's."""
        job = self._job
        with charge_lock:
            if self._id in self._permits.unreleased:
                identity = (self._id, job.job_id, job.run_job_id)
                report = PermitReport(*identity, job.charged or {}, charged=self._charged, **fields)
                job.permit_channel.submit_report(report, self._decision if report.request else None)

    def _build_ended_error(self) -> Cancelled:
        return Cancelled(
            f"This attempt of job {self._job.job_id} has stopped, so it gets no permit."
        )


def _build_error(refusal: Failure) -> HeadraceError:
    if refusal.budget:
        return BudgetExceeded(refusal.budget, refusal.message, refusal.budget_run_id)
    if refusal.type == InvalidState.__name__:
        return InvalidState(refusal.message)
    return refusal.to_quota_error() or InvalidPermit(refusal.message)
