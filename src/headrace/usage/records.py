"""Usage totals, and their price."""

from datetime import datetime
from decimal import Decimal
from typing import Final, Literal

from msgspec import Struct

from headrace.domain.records import add_meters

type UsageDimension = Literal["task", "queue", "group"]

USAGE_DIMENSIONS: tuple[UsageDimension, ...] = ("task", "queue", "group")
SORT_FIELDS: Final = ("invocations", "failures", "wall_seconds", "cpu_seconds", "wait_seconds")
COST_PREFIX: Final = "cost."  # With a meter, as in "cost.cents", it is also a sort key.


class Usage(Struct):
    """The totals of some attempts. Each that started is one invocation, whatever its outcome."""

    invocations: int = 0
    failures: int = 0
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    cost: dict[str, int] = {}
    wait_seconds: float = 0.0  # From enqueue to the first attempt, including any `delay`.
    estimated_cost: dict[str, int] = {}  # The part of `cost` that was declared and never charged.

    def get_value(self, sort: str) -> float:
        """Return the value of `sort`: one of `SORT_FIELDS`, or `COST_PREFIX` and a meter."""
        if sort.startswith(COST_PREFIX):
            return self.cost.get(sort.removeprefix(COST_PREFIX), 0)
        return float(getattr(self, sort))

    def add(self, other: Usage) -> None:
        self.invocations += other.invocations
        self.failures += other.failures
        self.wall_seconds += other.wall_seconds
        self.cpu_seconds += other.cpu_seconds
        self.wait_seconds += other.wait_seconds
        add_meters(self.cost, other.cost)
        add_meters(self.estimated_cost, other.estimated_cost)


class Point(Usage, kw_only=True):
    """The attempts that ended in one step of a series."""

    at: datetime
    backlog: int = 0  # Waiting and running jobs: the mean of the non-zero samples.


class Prices(Struct, frozen=True):
    per_million: Decimal  # Invocations.
    per_cpu_second: Decimal
    per_meter: dict[str, Decimal]

    def compute_bill(self, usage: Usage) -> Decimal:
        """Price `usage` to six decimal places, so that a bill's lines sum exactly to its total."""
        exact = usage.invocations * self.per_million / 1_000_000
        exact += Decimal(f"{usage.cpu_seconds:.6f}") * self.per_cpu_second
        exact += sum([usage.cost.get(meter, 0) * price for meter, price in self.per_meter.items()])
        return Decimal(f"{exact:.6f}")
