"""Acquires the permit of one model call."""

from collections.abc import Sequence

from headrace.domain.errors import BudgetExceeded, QuotaExceeded
from headrace.llm.pricing import ModelPricing
from headrace.llm.reservation import (
    DEFAULT_MAX_OUTPUT_TOKENS,
    CallBounds,
    Reservation,
    plan_reservation,
)
from headrace.tasks.current_job import JobContext
from headrace.tasks.permits import Permit


async def admit_call(
    job: JobContext,
    groups: Sequence[str],
    bounds: CallBounds,
    pricing: ModelPricing | None,
    default_max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS,
    *,
    is_blocking: bool = False,
    defers_start: bool = False,
) -> tuple[Permit, Reservation]:
    """Return a granted permit, which the caller releases. With `is_blocking`, it never suspends.

    A ceiling includes what open permits may refund. If they spend it instead, the call is planned
    again with a lower maximum output, until that no longer helps.
    """
    refused: tuple[Reservation, Exception] | None = None
    while True:
        if is_blocking:
            ceilings = job.get_cost_ceilings(*groups)
        else:
            ceilings = await job.aget_cost_ceilings(*groups)
        reservation = plan_reservation(bounds, pricing, ceilings, default_max_output_tokens)
        if refused and sum(reservation.cost.values()) >= sum(refused[0].cost.values()):
            raise refused[1]
        permit = job.acquire_limits(*groups, cost_units=reservation.cost)
        if defers_start:
            permit.defer_start()
        try:
            if is_blocking:
                permit.acquire()
            else:
                await permit.aacquire()
        except (BudgetExceeded, QuotaExceeded) as error:
            refused = reservation, error
        else:
            return permit, reservation
