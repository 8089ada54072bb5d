"""Quotas: the most that may be spent in a calendar period, and the credit that extends them.

A running attempt holds its declared cost as a reservation, which is derived from its claim. What it
cost is recorded in the period in which it ends, as in the usage reports, so the two agree.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Final, cast

from headrace.domain.errors import InvalidValue, QuotaExceeded
from headrace.domain.limit_key import format_limit_key
from headrace.domain.records import UNITS, Meters
from headrace.domain.units import to_datetime
from headrace.domain.validation import format_value, validate_integer
from headrace.policy.limits.calendar import DEFAULT_ANCHOR, CalendarUnit, find_period
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.usage import LimitUsage, PeriodSpend

_QUOTA: Final = re.compile(r"([0-9][0-9,_]{0,29})\s*/\s*(day|week|month)")


class QuotaCap(Cap, frozen=True, tag="quota"):
    """The attempts that end in one calendar `unit` cost at most `amount`, plus any credit.

    `period` is 0, because reservations end with their jobs and need no confirmed start.
    """

    unit: CalendarUnit
    anchor: str = DEFAULT_ANCHOR  # `LimitRules` sets it from `quota_anchor`.

    settings = ("quota", "quota")

    @property
    def key(self) -> str:
        return f"{self.meter}/{self.unit}"

    def format_value(self) -> str:
        return f"{self.amount}/{self.unit}"

    def get_required(self, cost: Mapping[str, int]) -> int:
        """A job that omits the meter reserves 0, but may charge it, so some must remain."""
        return cost.get(self.meter, 1)

    def get_usage(self, usage: LimitUsage, now: float) -> int:
        """Return `amount` minus what a new job may reserve. Credit can make it negative."""
        return self.amount - self.get_unspent(usage, now) + self.get_reserved(usage)

    def get_reserved(self, usage: LimitUsage) -> int:
        return usage.running.get(self.meter, 0) + usage.quota_offset.get(self.meter, 0)

    def get_period(self, now: float) -> tuple[int, int]:
        return find_period(self.unit, self.anchor, now)

    def get_spend(self, usage: LimitUsage, now: float) -> PeriodSpend:
        """Return the current period's record, which is new and unstored if nothing was spent."""
        stored = usage.record.spend.get(self.key)
        return stored if stored and now < stored.ends_at else PeriodSpend(self.get_period(now)[1])

    def get_credit(self, usage: LimitUsage) -> int:
        return usage.record.credit.get(self.meter, 0)

    def get_unspent(self, usage: LimitUsage, now: float) -> int:
        """Return what would remain, with credit, if the running jobs reserved nothing."""
        spend = self.get_spend(usage, now)
        spent = spend.amount - spend.from_credit + usage.excess.get(self.meter, 0)
        return self.amount + self.get_credit(usage) - spent

    def restore_spend(self, usage: LimitUsage, period_total: int, now: float) -> None:
        """Adopt this cap's period, in which `period_total` was spent, and forget no spend."""
        spend = self.get_spend(usage, now)
        spend.ends_at, spend.amount = self.get_period(now)[1], max(spend.amount, period_total)
        if spend.amount:
            usage.record.spend[self.key] = spend

    def build_error(
        self,
        key: str,
        usage: LimitUsage,
        required: int,
        now: float,
        subject: str = "the job",
        left: int | None = None,
    ) -> QuotaExceeded:
        """Return the error for work that needs `required` of this quota of the limit `key`."""
        resets_at = to_datetime(self.get_spend(usage, now).ends_at)
        meter = "cost units" if self.meter == UNITS else self.meter
        left = self.get_unspent(usage, now) if left is None else left
        message = (
            f"The {format_limit_key(key)} has {max(left, 0)} {meter} left "
            f"of its quota of {self}, and {subject} needs {max(required, 1)}. "
            f"The quota resets at {resets_at:%Y-%m-%d %H:%M:%S} UTC."
        )
        return QuotaExceeded(key, self.meter, resets_at, message)


def select_quotas(caps: Iterable[Cap]) -> list[QuotaCap]:
    return [cap for cap in caps if isinstance(cap, QuotaCap)]


def record_spend(caps: Iterable[Cap], usage: LimitUsage, cost: Meters, now: float) -> None:
    """Count `cost` in the quotas among `caps`. Credit pays for what exceeds a period's amount."""
    quotas, record = select_quotas(caps), usage.record
    for meter, amount in cost.items():
        spends = [(cap, cap.get_spend(usage, now)) for cap in quotas if cap.meter == meter]
        if not spends or not amount:
            continue
        from_credit = 0
        if credit := record.credit.pop(meter, 0):
            allowance = min([cap.amount - s.amount + s.from_credit for cap, s in spends])
            from_credit = min(max(amount - max(allowance, 0), 0), credit)
            if from_credit < credit:
                record.credit[meter] = credit - from_credit
        for cap, spend in spends:
            spend.amount += amount
            spend.from_credit += from_credit
            record.spend[cap.key] = spend


def parse_quota(meter: str, text: object, label: str) -> QuotaCap:
    """Parse text such as "500/month"."""
    match = _QUOTA.fullmatch(text.strip().lower()) if isinstance(text, str) else None
    if match is None:
        raise InvalidValue(
            f'{label} must be a whole number for a "day", "week" or "month", such as "500/month". '
            f"It is {format_value(text)}."
        )
    amount = validate_integer(int(re.sub("[,_]", "", match[1])), f"{label}: the amount")
    return QuotaCap(meter, 0, amount, cast(CalendarUnit, match[2]))


def parse_quota_action(value: object, label: str) -> str:
    if value not in ("fail", "wait"):
        raise InvalidValue(f'{label} must be "fail" or "wait", not {format_value(value)}.')
    return str(value)
