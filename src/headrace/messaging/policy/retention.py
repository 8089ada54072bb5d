"""Forecasting whether a backlog will outlast its queue's retention."""

import math

from msgspec import Struct, field

HORIZON_SECONDS = 60.0


class FlowMeter(Struct):
    """Exponentially weighted counts of the messages that entered and left a queue."""

    entered: float = 0.0
    left: float = 0.0
    weight: float = 0.0  # The seconds that the counts cover, decayed in the same way.
    updated_at: float = field(default=0.0, name="at")

    def record_messages(self, now: float, entered: int = 0, left: int = 0) -> None:
        decay = math.exp(-max(0.0, now - (self.updated_at or now)) / HORIZON_SECONDS)
        self.entered = self.entered * decay + entered
        self.left = self.left * decay + left
        self.weight = self.weight * decay + HORIZON_SECONDS * (1 - decay)
        self.updated_at = now

    def compute_rates(self, now: float) -> tuple[float, float]:
        """Return the messages per second entering and leaving."""
        self.record_messages(now)
        return self.entered / max(self.weight, 1.0), self.left / max(self.weight, 1.0)


def forecast_expiry(
    retention: float, backlog: int, oldest_age: float, arrival_rate: float, drain_rate: float
) -> float | None:
    """Return the seconds until the first message expires at these rates, or None if none will."""
    if not backlog:
        return None
    if oldest_age >= retention:
        return 0.0
    if backlog >= drain_rate * retention:
        # The head's age changes linearly until the newest message becomes the head.
        growth = 1 - oldest_age * drain_rate / backlog
        return (retention - oldest_age) / growth
    if arrival_rate > drain_rate:
        return (drain_rate * retention - backlog) / (arrival_rate - drain_rate) + retention
    return None
