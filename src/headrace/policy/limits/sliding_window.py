"""Rates as sliding windows. Usage is bucketed so that it expires late, never early."""

from collections.abc import Sequence
from typing import Final

from headrace.domain.units import format_rate
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.usage import Bucket, LimitUsage, Window

BUCKET_COUNT: Final = 60
# A consumption rate is measured over at least this part of the period, to ignore small bursts.
MIN_SAMPLE_FRACTION: Final = 0.1


class SlidingWindowCap(Cap, frozen=True, tag="window"):
    """The starts in any `period` seconds together cost at most `amount`."""

    settings = ("rate", "cost_rate")

    def format_value(self) -> str:
        return format_rate(self.amount, self.period)

    def get_usage(self, usage: LimitUsage, now: float) -> int:
        window = usage.record.windows.get(self.key, [])
        return usage.pending.get(self.meter, 0) + sum_usage(window, self.period, now)

    def get_fit_time(self, usage: LimitUsage, required: int, now: float) -> float:
        shortfall = self.get_usage(usage, now) + required - self.amount
        for bucket in self._list_unexpired(usage, now):
            shortfall -= bucket.amount
            if shortfall <= 0:
                return bucket.last + self.period
        return now + self.period

    def get_withheld(self, usage: LimitUsage, required: int, start_at: float, now: float) -> int:
        if now + self.period < start_at:
            return 0  # A job that starts now will have left the window by then.
        expiring = self.get_usage(usage, now)
        if start_at < now + self.period:  # Otherwise the job waits for pending usage too.
            expiring -= self.get_usage(usage, max(start_at, now))
        return max(required - expiring, 0)

    def is_depleting(self, usage: LimitUsage, now: float) -> bool:
        if (used := self.get_usage(usage, now)) < self.amount * MIN_SAMPLE_FRACTION:
            return False
        window = self._list_unexpired(usage, now)
        return not window or used * self.period >= self.amount * (now - window[0].first)

    def record_usage(self, usage: LimitUsage, amount: int, now: float) -> None:
        window = usage.record.windows[self.key] = self._list_unexpired(usage, now)
        if (
            window
            and now - window[-1].first < self.period / BUCKET_COUNT
            # Extending a bucket postpones its expiry, which a reserved job may be waiting for.
            and not window[-1].last + self.period <= usage.reserved_start_at < now + self.period
        ):
            window[-1].last = max(window[-1].last, now)
            window[-1].amount += amount
        else:
            window.append(Bucket(now, now, amount))

    def refund_usage(self, usage: LimitUsage, amount: int, recorded_at: float, now: float) -> None:
        for bucket in usage.record.windows.get(self.key, []):
            if bucket.first <= recorded_at <= bucket.last:
                bucket.amount = max(bucket.amount - amount, 0)
                return

    def restore_usage(self, usage: LimitUsage, history: Window, now: float) -> None:
        if window := merge_histories(usage, self, history, now):
            usage.record.windows[self.key] = window

    def _list_unexpired(self, usage: LimitUsage, now: float) -> Window:
        window = usage.record.windows.get(self.key, [])
        return [bucket for bucket in window if bucket.last + self.period > now]


def sum_usage(window: Window, period: float, now: float) -> int:
    return sum([bucket.amount for bucket in window if bucket.last + period > now])


def merge_histories(usage: LimitUsage, cap: Cap, history: Window, now: float) -> Window:
    """Merge `history` with the stored windows of `cap.meter`, over the last `cap.period`.

    They are incomplete records of the same starts. So the usage since any time is the maximum of
    what they report, not the sum.
    """
    sources: Sequence[Window] = [history] + [
        window
        for key, window in usage.record.windows.items()
        if key.rpartition("/")[0] == cap.meter
    ]
    buckets = [(bucket, index) for index, source in enumerate(sources) for bucket in source]
    totals = [0] * len(sources)
    merged: Window = []  # Newest first.
    for bucket, index in sorted(buckets, key=lambda entry: -entry[0].last):
        if bucket.last + cap.period <= now:
            break
        previous_total = max(totals)
        totals[index] += bucket.amount
        if not (increase := max(totals) - previous_total):
            continue
        if merged and merged[-1].last - bucket.first < cap.period / BUCKET_COUNT:
            merged[-1].first = min(merged[-1].first, bucket.first)
            merged[-1].amount += increase
        else:
            merged.append(Bucket(bucket.first, bucket.last, increase))
    return merged[::-1]
