"""Assigning plans, and adding credit to quotas."""

from collections.abc import Mapping
from typing import Final

import msgspec

from headrace.domain.errors import InvalidValue
from headrace.domain.limit_key import format_limit_key, split_limit_key
from headrace.domain.permits import CALL_METERS
from headrace.domain.records import JOBS, UNITS, Meters
from headrace.domain.validation import format_value, suggest_name, validate_integer
from headrace.engine import limit_operations
from headrace.engine.quota_accounting import add_quota_scope
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.quota import select_quotas
from headrace.policy.limits.rules import LimitRules
from headrace.policy.limits.settings import SettingValue, list_caps, list_setting_names
from headrace.serialization.rows import to_json

PLAN: Final = "plan"  # Its key in a deploy file, and in `LimitRecord.sources`.

SELECT_CREDIT: Final = """
SELECT amounts FROM headrace_credits WHERE name = :name AND idempotency_key = :key
"""
INSERT_CREDIT: Final = "INSERT INTO headrace_credits VALUES (:name, :key, :amounts, :now)"


def set_plan(
    transaction: AdmissionTransaction,
    key: str,
    plan: str | None,
    overrides: Mapping[str, SettingValue | None],
    local_manifest: AppManifest | None,
    source: str | None = None,
) -> None:
    """Assign `plan` to `key`, or with `None` remove its plan, and set `overrides` with it.

    `source` names a deploy that assigns it.
    """
    limits = transaction.limits
    validate_plan(transaction, key, plan, local_manifest)
    if plan is not None:
        add_quota_scope(transaction, key)  # A later deploy may give the plan a quota.
    old_settings = limits.rules.resolve_settings(key, limits.records)
    record = limits.get_record(key)
    record.plan = plan or ""
    record.sources.pop(PLAN, None)
    if plan and source:
        record.sources[PLAN] = source
    limit_operations.set_overrides(transaction, key, overrides, source, old_settings)


def validate_plan(
    transaction: AdmissionTransaction,
    key: str,
    plan: str | None,
    local_manifest: AppManifest | None,
) -> None:
    """Raise unless `key` exists, and `plan` is `None` or a defined plan that can apply to it."""
    rules = _prepare_change(transaction, key, local_manifest)
    if plan is None:
        return
    if (settings := rules.plans.get(plan)) is None:
        hint = suggest_name(plan, rules.plans) or " Define it with app.define_plan()."
        raise InvalidValue(f"No code defines the plan {format_value(plan)}.{hint}")
    if extra := settings.keys() - list_setting_names(split_limit_key(key)[0]):
        raise InvalidValue(
            f'The plan "{plan}" sets {min(extra)}, which the {format_limit_key(key)} lacks.'
        )
    # A job may omit a plan's meter, so a misspelled one would block nothing.
    known = {UNITS, *CALL_METERS, *(meter for m in rules.manifests for meter in m.meters)}
    known.update(cap.meter for cap in list_caps(rules.get_declared_settings(key)))
    for meter in sorted({cap.meter for cap in list_caps(settings)} - known - {JOBS}):
        if hint := suggest_name(meter, known, limit_operations.NEAR_MISS_SIMILARITY):
            raise InvalidValue(
                f'The plan "{plan}" limits the meter "{meter}", which no task has.{hint}'
            )


def add_credit(
    transaction: AdmissionTransaction,
    key: str,
    amounts: Meters,
    idempotency_key: str | None,
    local_manifest: AppManifest | None,
) -> bool:
    """Add `amounts` to the credit of `key`. Return false if `idempotency_key` already did."""
    tx, limits = transaction.tx, transaction.limits
    rules = _prepare_change(transaction, key, local_manifest)
    if idempotency_key is not None:
        for (stored,) in tx.fetch_rows(SELECT_CREDIT, name=key, key=idempotency_key):
            if msgspec.json.decode(stored) != amounts:
                raise InvalidValue(
                    f"The idempotency_key {format_value(idempotency_key)} has already added "
                    f"{stored} to the {format_limit_key(key)}. Use a new key for other amounts."
                )
            return False
        tx.execute(
            INSERT_CREDIT, name=key, key=idempotency_key, amounts=to_json(amounts), now=tx.now
        )
    # A tenant with no quota today may buy credit for the plan that it has next.
    settings = [rules.resolve_settings(key, limits.records), rules.get_declared_settings(key)]
    meters = {
        cap.meter
        for entry in [*settings, *rules.plans.values()]
        for cap in select_quotas(list_caps(entry))
    }
    credit = limits.get_record(key).credit
    for meter, amount in amounts.items():
        if meter not in meters:
            raise InvalidValue(
                f'The {format_limit_key(key)} has no quota on "{meter}", so it could not spend '
                f"that credit.{suggest_name(meter, meters)}"
            )
        credit[meter] = validate_integer(credit.get(meter, 0) + amount, f"The credit in {meter}")
    transaction.wakeups.request_recheck([key])
    return True


def _prepare_change(
    transaction: AdmissionTransaction, key: str, local_manifest: AppManifest | None
) -> LimitRules:
    """Check that `key` exists. Return the rules with `local_manifest`, which may be newer."""
    limits = transaction.limits
    limits.local_manifest = local_manifest
    limit_operations.require_known_limit(limits, key, local_manifest)
    return LimitRules([*limits.rules.manifests, *([local_manifest] if local_manifest else [])])
