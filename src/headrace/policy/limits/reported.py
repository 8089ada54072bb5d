"""Rates that a provider reported, which a group obeys in addition to its own."""

from typing import Final

from msgspec import Struct

from headrace.policy.limits.token_bucket import TokenBucketCap

RETENTION: Final = 3_600.0  # Seconds for which a report applies after its period has passed.


class CapacityReport(Struct, frozen=True, array_like=True, gc=False):
    """The arguments of one call of `current_job().report_capacity`."""

    group: str
    meter: str
    limit: int | None
    remaining: int | None
    period: float
    requires_adaptive: bool = False  # Whether a group that is not adaptive ignores it.


class ReportedCap(TokenBucketCap, frozen=True, tag="reported"):
    """A provider's token bucket. It is never stored."""

    settings = ("reported_rate", "reported_cost_rate")

    @property
    def key(self) -> str:
        return f"{self.meter}/{self.period:.15g} reported"


class ReportedRate(Struct, array_like=True, gc=False):
    """The latest limit that was reported for a meter and period. Stored by position."""

    meter: str
    period: float
    limit: int
    reported_at: float

    def build_cap(self) -> ReportedCap:
        return ReportedCap(self.meter, self.period, self.limit, self.limit)

    def is_expired(self, now: float) -> bool:
        return now > self.reported_at + self.period + RETENTION
