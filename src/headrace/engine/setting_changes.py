"""Detects changed declarations, and tells the `SettingsHook`s which settings have changed."""

from collections.abc import Callable, Collection, Sequence

from headrace.engine import redeclaration
from headrace.engine.hooks import SettingsHook
from headrace.engine.quota_accounting import restore_declared_quotas
from headrace.engine.rate_history import restore_declared_rates
from headrace.engine.repositories.manifests import load_manifest
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.manifest import AppManifest


def report_changes(transaction: AdmissionTransaction, key: str, names: Collection[str]) -> None:
    for hook in transaction.hooks.select_hooks(SettingsHook):
        hook.on_settings_change(key, names)


def detect_manifest_changes(transaction: AdmissionTransaction) -> None:
    """Recheck every blocked partition if the declared limits, queues or tasks have changed."""
    shared = transaction.supervisors.global_state
    if (digests := transaction.supervisors.list_digests()) == shared.manifest_digests:
        return

    old_manifests = [load_manifest(transaction.tx, digest) for digest in shared.manifest_digests]
    new_manifests = [load_manifest(transaction.tx, digest) for digest in digests]

    def has_changed(select: Callable[[AppManifest], object]) -> bool:
        old, new = [*map(select, old_manifests)], [*map(select, new_manifests)]
        return any(item not in old for item in new) or any(item not in new for item in old)

    if has_changed(lambda m: (m.limits, m.plans, m.queues, m.runnable_keys, m.app_name)):
        transaction.wakeups.request_full_recheck()
        restore_declared_rates(transaction, old_manifests)
        restore_declared_quotas(transaction, old_manifests)
        _report_declared_changes(transaction, old_manifests)
    if has_changed(lambda m: (m.app_name, {key: code.declaration for key, code in m.code.items()})):
        redeclaration.request_partition_scan(transaction)
    redeclaration.record_manifests(transaction, new_manifests)
    shared.manifest_digests, shared.maintenance_owners = digests, {}


def _report_declared_changes(
    transaction: AdmissionTransaction, old_manifests: Sequence[AppManifest]
) -> None:
    """Report the settings that the live manifests declare and `old_manifests` did not."""
    planned_keys = transaction.supervisors.global_state.quota_scopes
    old = _list_declared_settings(old_manifests, planned_keys)
    live = _list_declared_settings(transaction.limits.rules.manifests, planned_keys)
    for key, name, _ in sorted(live - old, key=lambda setting: setting[:2]):
        report_changes(transaction, key, [name])


def _list_declared_settings(
    manifests: Sequence[AppManifest], planned_keys: Collection[str]
) -> set[tuple[str, str, object]]:
    """Return each (limit key, name, value). Any of `planned_keys` may have any plan."""
    return {
        (key, name, value)
        for manifest in manifests
        for key, settings in (
            *manifest.limits.items(),
            *[(key, plan) for key in planned_keys for plan in manifest.plans.values()],
        )
        for name, value in settings.items()
    }
