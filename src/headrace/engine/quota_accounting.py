"""Records what attempts cost in their quotas, and keeps that through changes of settings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from headrace.domain.limit_key import LimitKey, is_pattern
from headrace.domain.records import JobTransition, Meters, Partition, add_meters
from headrace.engine.hooks import AttemptHook, LateChargeHook, PastUsage, UsageHistoryHook
from headrace.engine.producer_limits import clear_cached_scopes
from headrace.engine.repositories.lost_attempts import LostAttempt
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.calendar import MAX_PERIOD_SECONDS
from headrace.policy.limits.manifest import AppManifest, match_patterns
from headrace.policy.limits.quota import QuotaCap, record_spend, select_quotas
from headrace.policy.limits.quota_scopes import select_scoped_keys
from headrace.policy.limits.rules import LimitRules
from headrace.policy.limits.settings import Settings, list_caps
from headrace.policy.limits.state import Limit


class QuotaHooks(AttemptHook, LateChargeHook):
    """Runs in the transaction that releases the attempts' reservations, so nothing is uncounted."""

    def __init__(self, transaction: AdmissionTransaction) -> None:
        self.transaction = transaction

    def on_attempts_ended(self, transitions: Sequence[JobTransition]) -> None:
        if self.transaction.supervisors.global_state.quota_scopes:
            costs: dict[Partition, Meters] = defaultdict(dict)
            for transition in transitions:
                partition = transition.job.spec.partition
                if partition.alternatives:
                    partition = partition.resolve_alternatives(transition.job.groups)
                add_meters(costs[partition], transition.billed_cost)
            record_costs(self.transaction, costs.items())

    def on_late_charge(self, attempt: LostAttempt, excess: Meters) -> None:
        record_costs(self.transaction, [(attempt.partition, excess)])


def record_costs(
    transaction: AdmissionTransaction, costs: Iterable[tuple[Partition, Meters]]
) -> None:
    """Count each cost as spent in the quotas of its partition's limits."""
    scopes, limits = transaction.supervisors.global_state.quota_scopes, transaction.limits
    entries = [
        (key, cost)
        for partition, cost in costs
        if cost
        for key in select_scoped_keys(partition.limit_keys, scopes)
    ]
    if entries:
        limits.load_records(key for key, _ in entries)
    for key, cost in entries:
        limit = limits[key]
        record_spend(limit.caps, limit, cost, transaction.now)


def add_quota_scope(transaction: AdmissionTransaction, key: str) -> None:
    """Note that `key` may have a quota. Its pattern stands for it, which bounds the scopes."""
    state = transaction.supervisors.global_state
    scope = next(iter(match_patterns(key, transaction.limits.rules.patterns)), key)
    if scope not in state.quota_scopes:
        state.quota_scopes = (*state.quota_scopes, scope)
        clear_cached_scopes()


def restore_declared_quotas(
    transaction: AdmissionTransaction, old_manifests: Sequence[AppManifest]
) -> None:
    """Count earlier spend in the quotas whose periods differ from those of `old_manifests`."""
    old, new = LimitRules(old_manifests), transaction.limits.rules
    changed = set()
    for key in sorted(old.declared_keys | new.declared_keys):
        settings = new.get_declared_settings(key)
        if _has_periods(settings):
            add_quota_scope(transaction, key)
        if _describe_periods(settings) != _describe_periods(old.get_declared_settings(key)):
            changed.add(key)
    scopes = transaction.supervisors.global_state.quota_scopes
    if any(
        _describe_periods(old.plans.get(name, {})) != _describe_periods(new.plans.get(name, {}))
        for name in old.plans | new.plans
    ):
        changed.update(scopes)
    for key in select_scoped_keys(sorted(changed), scopes):
        _restore_quotas(transaction, key)


def restore_changed_quotas(
    transaction: AdmissionTransaction, key: str, old_settings: Settings
) -> None:
    """Count earlier spend in the quotas of `key`, if `old_settings` had other periods."""
    limits = transaction.limits
    settings = limits.rules.resolve_settings(key, limits.records)
    if _has_periods(settings):
        add_quota_scope(transaction, key)
    if _describe_periods(settings) != _describe_periods(old_settings):
        _restore_quotas(transaction, key)


def _has_periods(settings: Settings) -> bool:
    """An anchor with no quota still sets where usage reports can be cut exactly."""
    return bool(settings.get("quota") or settings.get("quota_anchor"))


def _describe_periods(settings: Settings) -> object:
    return {cap.key for cap in select_quotas(list_caps(settings))}, settings.get("quota_anchor")


def _restore_quotas(transaction: AdmissionTransaction, key: str) -> None:
    """Restore the quotas of `key`, or of each group that matches it, from the usage history."""
    limits, now, keys = transaction.limits, transaction.now, {key}
    if is_pattern(key):
        recent = _load_usage(transaction, key, now - MAX_PERIOD_SECONDS)
        keys = {entry.limit_key for entry in recent if match_patterns(entry.limit_key, (key,))}
    limits.load_records(keys)
    rules = LimitRules(limits.rules.manifests)  # `limits` may have cached the previous caps.
    by_start: dict[int, list[tuple[Limit, QuotaCap]]] = defaultdict(list)
    for limit_key in keys:
        limit = rules.build_limit(LimitKey(limit_key), limits.records, {}, {})
        for cap in select_quotas(limit.caps):
            by_start[cap.get_period(now)[0]].append((limit, cap))
    for start, quotas in by_start.items():
        totals: dict[str, Meters] = defaultdict(dict)
        for entry in _load_usage(transaction, key if quotas[1:] else quotas[0][0].key, start):
            add_meters(totals[entry.limit_key], entry.usage)
        for limit, cap in quotas:
            cap.restore_spend(limit, totals[limit.key].get(cap.meter, 0), now)


def _load_usage(transaction: AdmissionTransaction, key: str, since: float) -> list[PastUsage]:
    return [
        entry
        for hook in transaction.hooks.select_hooks(UsageHistoryHook)
        for entry in hook.load_past_usage(key, since, MAX_PERIOD_SECONDS)
    ]
