"""`Cap`, the interface that admission uses for every type of cap, and `ConcurrencyCap`."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct

from headrace.domain.records import JOBS
from headrace.policy.limits.usage import LimitUsage, Window


class Cap(Struct, frozen=True, array_like=True, order=True, gc=False):
    """An upper bound on one meter. Stored as its type's tag, then its fields by position.

    A cap is stateless: it reads and updates the `LimitUsage` that is passed to it. The defaults
    are those of a cap whose usage ends with the job, and so is derived from claims alone.
    """

    meter: str
    period: float  # Seconds for which usage counts after a start, or 0 if it ends with the job.
    amount: int

    settings: ClassVar[tuple[str, str]]  # The setting for the meter "jobs", and for any other.

    @property
    def setting(self) -> str:
        """The name of the public setting that this cap comes from."""
        return self.settings[self.meter != JOBS]

    @property
    def key(self) -> str:
        """Identifies the cap's usage within its limit. Stored."""
        return f"{self.meter}/{self.period:.15g}"

    @property
    def capacity(self) -> int:
        """The highest usage allowed, and so the highest cost that can ever fit."""
        return self.amount

    def format_value(self) -> int | str:
        """Return the cap as its setting accepts it."""
        return self.amount

    def __str__(self) -> str:
        return str(self.format_value())

    def get_required(self, cost: Mapping[str, int]) -> int:
        """Return the capacity that a job of `cost` needs in order to start.

        A job that omits the meter may still charge it, so it needs a rate that is not exhausted.
        """
        return 1 if self.meter == JOBS else cost.get(self.meter, 1 if self.period else 0)

    def get_usage(self, usage: LimitUsage, now: float) -> int:
        """Return how much of `capacity` is in use at `now`. Charges can take it above that."""
        return usage.running.get(self.meter, 0)

    def get_fit_time(self, usage: LimitUsage, required: int, now: float) -> float | None:
        """Return when `required` is available if nothing starts, or `None` if a job must end."""
        return None

    def get_withheld(self, usage: LimitUsage, required: int, start_at: float, now: float) -> int:
        """Return how much must stay unused now, so that `required` is available at `start_at`."""
        return required

    def is_depleting(self, usage: LimitUsage, now: float) -> bool:
        """Whether the cap will be exhausted if consumption continues at its recent rate."""
        return False

    def record_usage(self, usage: LimitUsage, amount: int, now: float) -> None:
        """Count a confirmed start, or a charge above the declared cost."""

    def refund_usage(self, usage: LimitUsage, amount: int, recorded_at: float, now: float) -> None:
        """Return the unused part of a cost that was recorded at `recorded_at`."""

    def restore_usage(self, usage: LimitUsage, history: Window, now: float) -> None:
        """Count `history`, the usage from before this cap applied. Must be idempotent."""


class ConcurrencyCap(Cap, frozen=True, tag="concurrency"):
    """The running jobs together cost at most `amount`."""

    settings = ("concurrency_limit", "cost_budget")
