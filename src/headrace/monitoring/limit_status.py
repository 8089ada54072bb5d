"""The status of a limit."""

from collections import ChainMap
from datetime import datetime
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import asdict, replace

from headrace.database.transaction import Transaction
from headrace.domain.limit_key import LimitKey, is_pattern
from headrace.domain.records import Meters
from headrace.domain.units import to_datetime
from headrace.engine.explain import list_holder_ids
from headrace.engine.limit_operations import require_known_limit
from headrace.engine.permit_status import list_blocked
from headrace.monitoring.backlog import SELECT_BLOCKED_JOBS, Backlog
from headrace.monitoring.quota_status import QuotaStatus, describe_quota
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.settings import format_settings
from headrace.policy.limits.state import Limit, LimitRecord
from headrace.policy.limits.token_bucket import TokenBucketCap

MAX_LISTED_JOBS: Final = 20


class CapStatus(Struct, frozen=True):
    setting: str
    meter: str
    period: float | None
    used: int
    allowed: int  # For a token bucket, its burst.
    refill: int | None = None  # For a token bucket, the tokens that it gains in each `period`.
    # For a quota. `used` then includes reservations, and `allowed` includes credit.
    quota: QuotaStatus | None = None

    @property
    def share(self) -> float:
        """The utilization, where 1 is full. A quota of 0 is full."""
        return self.used / self.allowed if self.allowed else 1


class LimitStatus(Struct, frozen=True, kw_only=True):
    name: str
    is_pattern: bool  # False for a group that only has a `*` in its name.
    declared: dict[str, Any]
    inherited: dict[str, Any]  # `declared`, with its plan and the overrides of its pattern.
    override: dict[str, Any]
    in_use: Meters  # The total cost of the running jobs, with their count as "jobs".
    caps: list[CapStatus]  # The caps in effect.
    attributes: dict[str, Any]  # The other settings in effect, such as "weight".
    plan: str | None
    paused: bool
    throttled_until: datetime | None
    holders: list[str]  # The ids of the first runs and running jobs that hold it, or a permit.
    waiters: list[str]  # The ids of some blocked jobs.
    waiting: int  # The number of blocked jobs and permits.
    more_waiting: bool  # Whether `waiting` was truncated.
    # For an adaptive group: when its concurrency limit last changed and to what, oldest first.
    adaptive_history: list[tuple[datetime, int]] = []

    @property
    def share(self) -> float:
        """The utilization of the most utilized cap, where 1 is full."""
        return max((cap.share for cap in self.caps), default=0)


def get_limit_status(
    tx: Transaction, key: LimitKey, local_manifest: AppManifest | None
) -> LimitStatus:
    backlog = Backlog(tx, local_manifest)
    require_known_limit(backlog.limits, key, local_manifest)
    return describe_limit(backlog, key)


def describe_limit(backlog: Backlog, key: LimitKey) -> LimitStatus:
    tx, limit, rules = backlog.tx, backlog.limits[key], backlog.limits.rules
    count = backlog.count_blocked_jobs(key)
    rows = (
        tx.fetch_rows(SELECT_BLOCKED_JOBS, name=key, max_count=MAX_LISTED_JOBS)
        if count.jobs
        else []
    )
    holder_ids = limit.record.list_run_ids() + list_holder_ids(backlog.supervisors, key)
    permits = list_blocked(backlog.supervisors, key)
    waiter_ids = {id for (id,) in rows} | {account.job_id for account, _ in permits}
    throttled_until, controller = limit.record.throttled_until, limit.record.controller
    history = controller.history if controller and limit.attributes.adaptive else []
    records = ChainMap[str, LimitRecord](
        {key: replace(limit.record, overrides={})}, backlog.limits.records
    )
    return LimitStatus(
        name=key,
        is_pattern=is_pattern(key) and (key in rules.patterns or not rules.manifests),
        declared=format_settings(rules.get_declared_settings(key)),
        inherited=format_settings(rules.resolve_settings(key, records)),
        override=format_settings(limit.record.overrides),
        in_use={"jobs": 0, "units": 0} | limit.running,
        caps=[_describe_cap(limit, cap, tx.now) for cap in limit.caps],
        plan=rules.find_plan_name(key, backlog.limits.records) or None,
        attributes=format_settings(asdict(limit.attributes)),
        paused=limit.paused,
        throttled_until=to_datetime(throttled_until) if throttled_until > tx.now else None,
        holders=[str(id) for id in holder_ids[:MAX_LISTED_JOBS]],
        waiters=[str(id) for id in sorted(waiter_ids)[:MAX_LISTED_JOBS]],
        waiting=count.jobs + len(permits),
        more_waiting=count.truncated,
        adaptive_history=[(to_datetime(at), ceiling) for at, ceiling in history],
    )


def _describe_cap(limit: Limit, cap: Cap, now: float) -> CapStatus:
    if isinstance(cap, QuotaCap):
        quota = describe_quota(limit, cap, now)
        used, allowed = quota.used + quota.reserved, quota.used + cap.get_unspent(limit, now)
        return CapStatus(cap.setting, cap.meter, None, used, allowed, quota=quota)
    refill = cap.amount if isinstance(cap, TokenBucketCap) else None
    used = cap.get_usage(limit, now)
    return CapStatus(cap.setting, cap.meter, cap.period or None, used, cap.capacity, refill)
