"""The status of a limit's quotas."""

from datetime import datetime

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.limit_key import LimitKey
from headrace.domain.units import to_datetime
from headrace.engine.limit_operations import require_known_limit
from headrace.engine.repositories.limits import LimitRepository
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.policy.limits.calendar import CalendarUnit
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.quota import QuotaCap, select_quotas
from headrace.policy.limits.state import Limit


class QuotaStatus(Struct, frozen=True, kw_only=True):
    """One meter's quota in its current period."""

    limit: int  # The period's amount.
    credit: int  # The balance that has not been spent.
    used: int  # Spent in this period, including what credit paid for.
    reserved: int  # The declared cost of the running jobs.
    remaining: int  # What new jobs may still reserve, including `credit`.
    period: CalendarUnit
    started_at: datetime
    resets_at: datetime


def get_quota_status(
    tx: Transaction, key: LimitKey, local_manifest: AppManifest | None
) -> dict[str, QuotaStatus]:
    """Return the quotas of `key` by meter. Of a meter's several, the one with the least left."""
    limits = LimitRepository(SupervisorRegistry(tx), local_manifest)
    require_known_limit(limits, key, local_manifest)
    limit = limits[key]
    caps = sorted(select_quotas(limit.caps), key=lambda cap: -cap.get_unspent(limit, tx.now))
    return dict(sorted({cap.meter: describe_quota(limit, cap, tx.now) for cap in caps}.items()))


def describe_quota(limit: Limit, cap: QuotaCap, now: float) -> QuotaStatus:
    spend, reserved = cap.get_spend(limit, now), cap.get_reserved(limit)
    return QuotaStatus(
        limit=cap.amount,
        credit=cap.get_credit(limit),
        used=spend.amount + limit.excess.get(cap.meter, 0),
        reserved=reserved,
        remaining=max(cap.get_unspent(limit, now) - reserved, 0),
        period=cap.unit,
        started_at=to_datetime(cap.get_period(spend.ends_at - 1)[0]),
        resets_at=to_datetime(spend.ends_at),
    )
