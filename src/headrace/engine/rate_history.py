"""Makes the usage from before a rate was added or changed count against it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from headrace.domain.limit_key import LimitKey, is_pattern, make_group_key
from headrace.domain.records import JOBS, Meters, add_meters
from headrace.engine.hooks import PastUsage, UsageHistoryHook
from headrace.engine.permit_status import iter_accounts
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.manifest import AppManifest, match_patterns
from headrace.policy.limits.permits import get_start_usage
from headrace.policy.limits.rules import LimitRules
from headrace.policy.limits.settings import Settings, list_caps
from headrace.policy.limits.sliding_window import BUCKET_COUNT
from headrace.policy.limits.usage import Bucket, Window


def restore_declared_rates(
    transaction: AdmissionTransaction, old_manifests: Sequence[AppManifest]
) -> None:
    """Restore the rates that the current manifests declare and `old_manifests` did not."""
    limits, old_rules = transaction.limits, LimitRules(old_manifests)
    keys = sorted(old_rules.declared_keys | limits.rules.declared_keys)
    limits.load_records(keys)
    for key in keys:
        restore_new_rates(transaction, key, old_rules.resolve_settings(key, limits.records))


def restore_new_rates(transaction: AdmissionTransaction, key: str, old_settings: Settings) -> None:
    """Restore each rate of `key`, which may be a pattern, that `old_settings` lack."""
    limits, old_keys = transaction.limits, {cap.key for cap in list_caps(old_settings)}
    for cap in list_caps(limits.rules.resolve_settings(key, limits.records)):
        if cap.period and cap.key not in old_keys:
            _restore_rate(transaction, key, cap)


def _restore_rate(transaction: AdmissionTransaction, key: str, rate: Cap) -> None:
    limits, now = transaction.limits, transaction.now
    histories: dict[str, Window] = defaultdict(list)
    if not is_pattern(key):
        histories[key] = []  # Its other windows may hold usage that the hooks do not know.
    for limit_key, first, last, usage in _iter_past_usage(transaction, key, rate.period):
        is_selected = limit_key == key or (is_pattern(key) and match_patterns(limit_key, (key,)))
        if is_selected and (amount := usage.get(rate.meter)):
            histories[limit_key].append(Bucket(first, last, amount))
    limits.load_records(histories)
    rules = LimitRules(limits.rules.manifests)  # `limits` may have cached the previous caps.
    for limit_key, history in histories.items():
        limit = rules.build_limit(LimitKey(limit_key), limits.records, {}, {})
        for cap in limit.caps:
            if cap.key == rate.key:
                cap.restore_usage(limit, history, now)


def _iter_past_usage(
    transaction: AdmissionTransaction, key: str, period: float
) -> Iterator[PastUsage]:
    """Yield the usage of the attempts that ended within `period`, and of those still running."""
    for hook in transaction.hooks.select_hooks(UsageHistoryHook):
        yield from hook.load_past_usage(key, transaction.now - period, period / BUCKET_COUNT)
    for supervisor in transaction.supervisors.records.values():
        for claim in supervisor.claims:
            if claim.pending:
                continue  # It counts against every rate already.
            usage: Meters = {JOBS: len(claim.ids)}
            add_meters(usage, claim.cost, len(claim.ids))
            started_at, now = claim.recorded_at or claim.claimed_at, transaction.now
            for limit_key in claim.partition.limit_keys:
                yield PastUsage(limit_key, started_at, started_at, usage)
                for excess in claim.excess_charges.values():
                    yield PastUsage(limit_key, now, now, excess)
    for account in iter_accounts(transaction.supervisors):
        for permit in account.granted:
            if (at := permit.recorded_at) is None:
                continue
            for group in permit.groups:
                usage = get_start_usage(permit, group in account.partition.groups)
                yield PastUsage(make_group_key(group), at, at, usage)
