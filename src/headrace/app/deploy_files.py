"""Applying a deploy file: its overrides replace all those that the same source set before."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from headrace.domain.limit_key import (
    format_limit_key,
    make_queue_key,
    select_names,
    split_limit_key,
)
from headrace.domain.validation import suggest_name
from headrace.engine import limit_operations
from headrace.engine.plans import PLAN, set_plan, validate_plan
from headrace.engine.repositories.limits import list_records_by_source
from headrace.engine.transaction import AdmissionTransaction
from headrace.messaging.persistence.operations import get_repository, set_overrides
from headrace.messaging.policy.dead_letters import require_no_cycle
from headrace.messaging.policy.delivery import get_declared_queues
from headrace.policy.limits.settings import SETTINGS, format_settings, parse_setting

# Validated values, by limit key and setting.
type Overrides = Mapping[str, Mapping[str, Any]]


class Change(Struct, frozen=True):
    """One changed override. None means that there is no override."""

    name: str
    setting: str
    old: Any
    new: Any


class DeployResult(Struct, frozen=True):
    changes: list[Change]
    warnings: list[str]


def apply_deployment(
    transaction: AdmissionTransaction, source: str, requested: Overrides, dry_run: bool
) -> DeployResult:
    """Make `requested` the only overrides from `source`. With `dry_run`, only report changes."""
    settings = _build_removals(transaction, source)
    transaction.limits.load_records([*settings, *requested])
    for name, values in requested.items():
        settings.setdefault(name, {}).update(values)
    _validate_dead_letter_queues(transaction, settings)
    changes = []
    for name, values in sorted(settings.items()):
        owner, old = f"the {format_limit_key(name)}", _load_overrides(transaction, name)
        overrides = {
            key: None if value is None else parse_setting(key, value, owner)
            for key, value in values.items()
            if key in SETTINGS
        }
        if any(overrides[key] is not None and SETTINGS[key].is_declarable for key in overrides):
            limit_operations.require_known_limit(transaction.limits, name, None)
            limit_operations.validate_meters(transaction.limits, name, overrides)
        if values.get(PLAN):
            validate_plan(transaction, name, values[PLAN], None)
        new = values | format_settings(
            {key: value for key, value in overrides.items() if value is not None}
        )
        changes += [
            Change(name, key, old.get(key), new[key]) for key in new if new[key] != old.get(key)
        ]
        if dry_run:
            continue
        if PLAN in values:
            set_plan(transaction, name, values.pop(PLAN), overrides, None, source)
        elif overrides:
            limit_operations.set_overrides(transaction, name, overrides, source)
        if queue_settings := {key: value for key, value in values.items() if key not in overrides}:
            set_overrides(transaction, split_limit_key(name)[1], queue_settings, source)
    if not dry_run:
        _mark_deployed_queues(transaction, settings, requested)
    return DeployResult(changes, _list_warnings(transaction, requested))


def _validate_dead_letter_queues(transaction: AdmissionTransaction, settings: Overrides) -> None:
    """Raise `InvalidValue` if applying `settings` would create a cycle of dead-letter queues."""
    queues = get_repository(transaction)
    targets = {
        split_limit_key(name)[1]: values["dead_letter_queue"]
        for name, values in settings.items()
        if "dead_letter_queue" in values
    }

    def get_target(queue: str) -> str | None:
        if queue in targets:
            return targets[queue] or queues.get_declared_dead_letter_queue(queue)
        return queues.get_dead_letter_queue(queue)

    for queue in targets:
        require_no_cycle(queue, get_target)


def _mark_deployed_queues(
    transaction: AdmissionTransaction, settings: Overrides, requested: Overrides
) -> None:
    """Make the queues in `requested` exist, even those for which the file has no setting."""
    queues = get_repository(transaction)
    for queue in select_names(settings, "queue"):
        queues[queue].deployed = make_queue_key(queue) in requested


def _build_removals(transaction: AdmissionTransaction, source: str) -> dict[str, dict[str, Any]]:
    """Return None, which removes an override, for each setting that `source` has set."""
    queues = get_repository(transaction)
    queues.load_all_records()
    records = list_records_by_source(transaction.tx, source)
    sources = [(name, record.sources) for name, record in records]
    sources += [(make_queue_key(name), record.sources) for name, record in queues.records.items()]
    removals: dict[str, dict[str, Any]] = {}
    for name, by_setting in sources:
        for setting, setting_source in by_setting.items():
            if setting_source == source:
                removals.setdefault(name, {})[setting] = None
    return removals


def _load_overrides(transaction: AdmissionTransaction, name: str) -> dict[str, Any]:
    kind, queue = split_limit_key(name)
    queue_overrides = get_repository(transaction)[queue].overrides if kind == "queue" else {}
    record = transaction.limits.get_record(name)
    return queue_overrides | format_settings(record.overrides) | {PLAN: record.plan or None}


def _list_warnings(transaction: AdmissionTransaction, requested: Overrides) -> list[str]:
    """Warn about undeclared queues, which are either typos or only pulled from."""
    queues, rules = get_repository(transaction), transaction.limits.rules
    consumed = {queue for manifest in queues.manifests for queue in get_declared_queues(manifest)}
    names = select_names(requested, "queue")
    return [
        f'No code declares the queue "{queue}", so until some does, its settings govern only '
        f"pulls over HTTP.{suggest_name(queue, consumed)}"
        for queue in names
        if rules.manifests
        and make_queue_key(queue) not in rules.declared_keys
        and not queues[queue].is_used
    ]
