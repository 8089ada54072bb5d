"""What a job and the engine tell each other about permits."""

from typing import Final

from msgspec import Struct

from headrace.domain.failure import Failure
from headrace.domain.records import UNITS, GroupEntry, Meters

MICRODOLLARS: Final = "microdollars"
# A job may omit these from its cost although a limit has them, because its permits declare them.
CALL_METERS: Final = frozenset({"input_tokens", "output_tokens", "tokens", MICRODOLLARS})


class PermitRequest(Struct, frozen=True, array_like=True, gc=False):
    """The arguments of `acquire_limits`. Stored by position."""

    groups: tuple[GroupEntry, ...]
    cost: Meters  # Only the meters that the caller named. They count as the job's cost too.
    enclosing_ids: tuple[int, ...] = ()  # The permits in whose blocks it was requested.

    @property
    def group_cost(self) -> Meters:
        """The cost in the groups that it names, where it has 1 unit by default, as a job does."""
        return {UNITS: 1} | self.cost


class PermitReport(Struct, array_like=True, gc=False):
    """One event of a permit. A job's reports are recorded in order, each exactly once."""

    permit_id: int
    job_id: int
    run_id: int | None
    job_charged: Meters  # The attempt's cumulative charges, which include the permit's.
    request: PermitRequest | None = None  # Only in the first report.
    is_query: bool = False  # Whether `request` only asks for its `CostCeiling`s.
    charged: Meters | None = None  # Cumulative. `None` until the job has entered the block.
    is_released: bool = False
    has_succeeded: bool = False  # With `is_released`: whether the block ended without raising.
    throttle: tuple[str, float] | None = None  # A group to hold back, and for how many seconds.
    retained: Meters = {}  # With `is_released`: what the rates of its groups must not refund.


class CostCeiling(Struct, array_like=True, gc=False):
    """The highest cost in one meter for which a permit would not be refused."""

    amount: int
    refusal: Failure  # What a higher cost would raise.
    is_awaited: bool = False  # Whether it is a quota's, with `on_quota_exceeded="wait"`.


class PermitDecision(Struct, array_like=True, gc=False):
    """The engine's answer to a request: a grant, unless it has a `refusal`."""

    permit_id: int
    groups: tuple[str, ...] = ()
    has_rate: bool = False  # If so, the job reports when it has entered the block.
    refusal: Failure | None = None
    retry_after: float | None = None  # With a `refusal`: the job is requeued for these seconds.
    ceilings: dict[str, CostCeiling] = {}  # By meter. The answer to a query.
