"""Validates changes to a limit, so that several can commit together or not at all."""

from collections.abc import Callable, Mapping
from typing import Any

from headrace.domain.errors import InvalidValue
from headrace.domain.limit_key import (
    LimitKey,
    format_limit_key,
    is_pattern,
    parse_limit_key,
    split_limit_key,
)
from headrace.domain.records import UNITS
from headrace.domain.validation import validate_integer, validate_name, validate_options
from headrace.engine import limit_operations, plans
from headrace.engine.lock import run_locked
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.caps import validate_meter
from headrace.policy.limits.settings import SettingValue, list_setting_names, parse_setting
from headrace.tasks.app_core import AppCore

type Change[T] = Callable[[AdmissionTransaction], T]


def apply_changes(app: AppCore, changes: list[Change[object]]) -> None:
    run_locked(app.client, lambda transaction: [change(transaction) for change in changes])


def prepare_overrides(app: AppCore, name: str, values: Mapping[str, Any]) -> Change[None]:
    key, manifest = parse_limit_key(name), app.registry.get_local_manifest()
    settings = list_setting_names(split_limit_key(key)[0])
    validate_options(values, settings, f"The {format_limit_key(key)}")
    if not values:
        raise InvalidValue(
            f"Name a limit to set on the {format_limit_key(key)}: {', '.join(settings)}."
        )
    overrides = _parse_overrides(key, values)

    def set_overrides(transaction: AdmissionTransaction) -> None:
        limit_operations.require_known_limit(transaction.limits, key, manifest)
        limit_operations.validate_meters(transaction.limits, key, overrides)
        limit_operations.set_overrides(transaction, key, overrides)

    return set_overrides


def prepare_plan(
    app: AppCore, name: str, plan: str | None, values: Mapping[str, Any]
) -> Change[None]:
    """`values` are overrides to set with the plan."""
    key, manifest = parse_limit_key(name), app.registry.get_local_manifest()
    plan = None if plan is None else validate_name(plan, "The name of a plan")
    overrides = _parse_overrides(key, values)
    return lambda transaction: plans.set_plan(transaction, key, plan, overrides, manifest)


def prepare_credit(
    app: AppCore, name: str, amounts: int | Mapping[str, int], idempotency_key: str | None
) -> Change[bool]:
    key, manifest = parse_exact_key(name), app.registry.get_local_manifest()
    by_meter = amounts if isinstance(amounts, Mapping) else {UNITS: amounts}
    credit = {
        validate_meter(meter, "the credit"): validate_integer(amount, f"A credit of {meter}", 1)
        for meter, amount in by_meter.items()
    }
    if not credit:
        raise InvalidValue('The credit is empty. Name a meter, as in {"cents": 1000}.')
    if idempotency_key is not None:
        validate_name(idempotency_key, "The idempotency_key")
    return lambda transaction: plans.add_credit(transaction, key, credit, idempotency_key, manifest)


def _parse_overrides(key: LimitKey, values: Mapping[str, Any]) -> dict[str, SettingValue | None]:
    owner = f"the {format_limit_key(key)}"
    return {
        setting: None if value is None else parse_setting(setting, value, owner)
        for setting, value in values.items()
    }


def parse_exact_key(name: str) -> LimitKey:
    if is_pattern(key := parse_limit_key(name)):
        raise InvalidValue(
            f"The {format_limit_key(key)} is a pattern, and each group that matches it has its own "
            "quota and credit. Name one of those groups."
        )
    return key
