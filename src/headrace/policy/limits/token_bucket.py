"""Rates as token buckets, which refill continuously."""

import math
from typing import Final

from headrace.domain.errors import InvalidValue
from headrace.domain.units import format_rate, parse_rate
from headrace.domain.validation import format_value, validate_integer
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.sliding_window import merge_histories
from headrace.policy.limits.usage import LimitUsage, TokenDeficit, Window

MAX_MINIMA: Final = 16  # The length of `TokenDeficit.minima`.
DEPLETING_FRACTION: Final = 0.25  # Of the burst. A bucket that keeps up with demand stays full.
TOLERANCE: Final = 1e-6  # Tokens. Absorbs the rounding error of a refill that is exact in theory.


class TokenBucket:
    """A rate, such as `"400000/min"`, that refills continuously and holds at most `burst`.

    `burst` defaults to the rate's amount. `str()` gives the equivalent text.
    """

    __slots__ = ("_text",)

    def __init__(self, rate: str, burst: int | None = None) -> None:
        amount, period = parse_rate(rate, "The rate of a TokenBucket")
        burst = validate_integer(
            amount if burst is None else burst, "The burst of a TokenBucket", 1
        )
        self._text = str(TokenBucketCap("", period, amount, burst))

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        rate, _, burst = self._text.partition(" burst ")
        return f"TokenBucket({rate!r}, burst={burst})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TokenBucket) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


class TokenBucketCap(Cap, frozen=True, tag="bucket"):
    """A bucket of `burst` tokens that gains `amount` in each `period` seconds."""

    burst: int

    settings = ("rate", "cost_rate")

    @property
    def key(self) -> str:
        # A peak rate and a sustained rate may have the same period, and neither implies the other.
        return f"{self.meter}/{self.period:.15g} {self.amount} {self.burst}"

    @property
    def capacity(self) -> int:
        return self.burst

    def format_value(self) -> str:
        return f"{format_rate(self.amount, self.period)} burst {self.burst}"

    def get_usage(self, usage: LimitUsage, now: float) -> int:
        deficit = self._get_deficit(usage.record.deficits.get(self.key), now)
        return usage.pending.get(self.meter, 0) + math.ceil(deficit - TOLERANCE)

    def get_fit_time(self, usage: LimitUsage, required: int, now: float) -> float:
        deficit = self._get_deficit(usage.record.deficits.get(self.key), now)
        shortfall = deficit + usage.pending.get(self.meter, 0) + required - self.burst
        fit_at = now + shortfall * self.period / self.amount
        if self._get_refill(fit_at - now) < shortfall - TOLERANCE:  # The sum was rounded down.
            return math.nextafter(fit_at, math.inf)
        return fit_at

    def get_withheld(self, usage: LimitUsage, required: int, start_at: float, now: float) -> int:
        # Tokens that arrive before `start_at` go to the reserved job, unless the bucket is full.
        return max(required - math.floor(self._get_refill(start_at - now)), 0)

    def is_depleting(self, usage: LimitUsage, now: float) -> bool:
        return self.get_usage(usage, now) >= self.burst * DEPLETING_FRACTION

    def record_usage(self, usage: LimitUsage, amount: int, now: float) -> None:
        stored = usage.record.deficits.get(self.key)
        deficit = self._get_deficit(stored, now)
        minimum = min(deficit, self.burst)
        minima = [entry for entry in stored.minima if entry[1] < minimum] if stored else []
        if minima and minimum - minima[-1][1] < self.burst / MAX_MINIMA:
            minimum = minima.pop()[1]
        self._store_deficit(usage, deficit + amount, now, [*minima, (now, minimum)])

    def refund_usage(self, usage: LimitUsage, amount: int, recorded_at: float, now: float) -> None:
        """Refund at most the lowest deficit since `recorded_at`.

        Had the true cost been recorded, the bucket would have overflowed by the rest.
        """
        if (stored := usage.record.deficits.get(self.key)) is None:
            return
        deficit = self._get_deficit(stored, now)
        later = [(at, minimum) for at, minimum in stored.minima if at > recorded_at]
        refund = min(amount, deficit, *[minimum for _, minimum in later])
        earlier = stored.minima[: len(stored.minima) - len(later)]
        later = [(at, minimum - refund) for at, minimum in later]
        earlier = [entry for entry in earlier if not later or entry[1] < later[0][1]]
        self._store_deficit(usage, deficit - refund, now, earlier + later)

    def restore_usage(self, usage: LimitUsage, history: Window, now: float) -> None:
        deficit, updated_at = 0.0, 0.0
        for bucket in merge_histories(usage, self, history, now):
            deficit = max(deficit - self._get_refill(bucket.last - updated_at), 0) + bucket.amount
            updated_at = bucket.last
        deficit -= self._get_refill(now - updated_at)
        # One period of history cannot show that the previous bucket has been empty for longer.
        for key, stored in usage.record.deficits.items():
            if key.rpartition("/")[0] == self.meter and stored.full_at > now:
                remaining = (stored.full_at - now) / (stored.full_at - stored.updated_at or 1)
                deficit = max(deficit, stored.amount * min(remaining, 1))
        if deficit > 0:
            self._store_deficit(usage, deficit, now, [])

    def _get_refill(self, seconds: float) -> float:
        return max(seconds, 0) * self.amount / self.period

    def _get_deficit(self, stored: TokenDeficit | None, now: float) -> float:
        return max(stored.amount - self._get_refill(now - stored.updated_at), 0) if stored else 0

    def _store_deficit(
        self, usage: LimitUsage, deficit: float, now: float, minima: list[tuple[float, float]]
    ) -> None:
        if stored := usage.record.deficits.get(self.key):
            now = max(now, stored.updated_at)  # A clock that was set back must not refill twice.
        full_at = now + deficit * self.period / self.amount
        usage.record.deficits[self.key] = TokenDeficit(deficit, now, full_at, minima)


def parse_token_bucket(meter: str, text: str, label: str) -> TokenBucketCap:
    """Parse text such as "400000/min burst 100000"."""
    rate, _, burst = text.lower().partition("burst")
    amount, period = parse_rate(rate.strip(), label)
    digits = burst.strip().replace(",", "").replace("_", "")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 30):
        raise InvalidValue(
            f'{label} must have a whole number after "burst", as in "500/min burst 100". '
            f"It is {format_value(text)}."
        )
    return TokenBucketCap(
        meter, period, amount, validate_integer(int(digits), f"{label}: the burst", 1)
    )
