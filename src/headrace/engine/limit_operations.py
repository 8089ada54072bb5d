"""Overriding and pausing limits at run time."""

from collections.abc import Mapping
from typing import Final

from headrace.domain.errors import InvalidValue, NotFound
from headrace.domain.limit_key import format_limit_key, is_pattern, split_limit_key
from headrace.domain.permits import CALL_METERS
from headrace.domain.records import JOBS, UNITS
from headrace.domain.validation import format_value, suggest_name
from headrace.engine.quota_accounting import restore_changed_quotas
from headrace.engine.rate_history import restore_new_rates
from headrace.engine.repositories.group_search import has_had_work
from headrace.engine.repositories.limits import LimitRepository
from headrace.engine.setting_changes import report_changes
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.manifest import AppManifest, match_patterns
from headrace.policy.limits.rules import LimitRules
from headrace.policy.limits.settings import Settings, SettingValue, list_caps

# "unit" is 0.89 similar to "units". "cents" is 0.6, and "input_tokens" is 0.67 to "tokens".
NEAR_MISS_SIMILARITY: Final = 0.75

SELECT_IF_IN_USE: Final = """
SELECT 1 FROM headrace_wait_lists WHERE name = :name
UNION ALL SELECT 1 FROM headrace_queues WHERE 'queue:' || name = :name LIMIT 1
"""


def require_known_limit(
    limits: LimitRepository, key: str, local_manifest: AppManifest | None
) -> None:
    """Raise `NotFound` for a `key` that is a likely typo. With no manifest, accept any key."""
    rules = LimitRules([*limits.rules.manifests, *([local_manifest] if local_manifest else [])])
    record = limits.get_record(key)
    if key in rules.declared_keys or record.is_configured or not rules.manifests:
        return
    if not is_pattern(key) and match_patterns(key, rules.patterns):
        return
    # Jobs may wait on a key that the running code no longer declares, or does not declare yet.
    if limits.supervisors.tx.fetch_rows(SELECT_IF_IN_USE, name=key):
        return
    # The group may be retired, or have a literal `*` in its name.
    kind, name = split_limit_key(key)
    if kind == "group" and has_had_work(limits.supervisors, name):
        return
    raise NotFound(
        f"No code declares the {format_limit_key(key)}.{suggest_name(key, rules.declared_keys)}"
    )


def validate_meters(
    limits: LimitRepository, key: str, overrides: Mapping[str, SettingValue | None]
) -> None:
    """Reject an override of a misspelled meter, which would look like a limit but block nothing."""
    known = {UNITS, JOBS, *CALL_METERS} | {
        cap.meter for cap in list_caps(limits.get_record(key).overrides)
    }
    for manifest in limits.rules.manifests:
        known.update(manifest.meters)
        entries = [*manifest.limits.values(), *manifest.plans.values()]
        known.update(cap.meter for entry in entries for cap in list_caps(entry))
    for meter in {cap.meter for cap in list_caps(overrides)} - known:
        if hint := suggest_name(meter, known - {JOBS}, min_similarity=NEAR_MISS_SIMILARITY):
            raise InvalidValue(
                f"No limit or task has the meter {format_value(meter)}, which the override of the "
                f"{format_limit_key(key)} names.{hint}"
            )


def set_overrides(
    transaction: AdmissionTransaction,
    key: str,
    settings: Mapping[str, SettingValue | None],
    source: str | None = None,
    old_settings: Settings | None = None,
) -> None:
    """Set overrides, or remove those given as `None`. `source` names a deploy that sets them.

    A caller that has already changed the record passes the `old_settings` from before that.
    """
    limits = transaction.limits
    record = limits.get_record(key)
    if old_settings is None:
        old_settings = limits.rules.resolve_settings(key, limits.records)
    for setting, value in settings.items():
        record.sources.pop(setting, None)
        if value is None:
            record.overrides.pop(setting, None)
            continue
        record.overrides[setting] = value
        if source is not None:
            record.sources[setting] = source
    restore_new_rates(transaction, key, old_settings)
    restore_changed_quotas(transaction, key, old_settings)
    new_settings = limits.rules.resolve_settings(key, limits.records)
    report_changes(
        transaction, key, [name for name, _ in new_settings.items() - old_settings.items()]
    )
    _request_recheck(transaction, key)


def set_paused(transaction: AdmissionTransaction, key: str, paused: bool) -> None:
    transaction.limits.get_record(key).paused = paused
    _request_recheck(transaction, key)


def _request_recheck(transaction: AdmissionTransaction, key: str) -> None:
    if is_pattern(key):
        transaction.wakeups.request_full_recheck()
    else:
        transaction.wakeups.request_recheck([key])
