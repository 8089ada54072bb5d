"""Explains a wait whose cause is which code is running: another app's, or another version's."""

from headrace.database.transaction import Transaction
from headrace.domain.records import Partition
from headrace.domain.units import format_duration
from headrace.engine.hooks import Explanation
from headrace.engine.repositories import declarations
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.policy.limits.manifest import AppManifest


def explain_routing(
    supervisors: SupervisorRegistry, partition: Partition, rejection: str = ""
) -> Explanation | None:
    """Return `None` unless `partition.code` keeps a live supervisor from running the job."""
    router, key, code = supervisors.build_router(), partition.runnable_key, partition.code
    manifests = [s.manifest for s in supervisors.live if key in s.manifest.runnable_keys]
    if not manifests:
        return None
    if not any(router.is_owner(manifest, code) for manifest in manifests):
        return Explanation(describe_stranded_job(code.app, manifests[0].app_name), True)
    if router.is_stale(key, code):
        return Explanation(
            f'the queue, groups or cost of "{partition.task}" have changed, and supervisors are '
            "updating its waiting jobs, oldest first"
        )
    remaining = code.wait_until - supervisors.tx.now
    if remaining > 0 and not router.list_eligible(partition.queue, key, code):
        return Explanation(
            f"no live code can run it, so it waits up to {format_duration(remaining)} for a "
            f"deploy, and then fails{rejection and ': '}{rejection}"
        )
    return None


def describe_stranded_job(owner_name: str, app_name: str) -> str:
    return (
        f'it belongs to the app "{owner_name}", which has no live supervisor for it. If that app '
        f'was renamed to "{app_name}", run a supervisor with App(name="{owner_name}") until its '
        "work is done"
    )


def list_absent_apps(supervisors: SupervisorRegistry, manifest: AppManifest) -> set[str]:
    """Return the registered app names, other than that of `manifest`, with no live supervisor."""
    names = supervisors.global_state.app_retentions.keys() - {manifest.app_name}
    return names and names - {supervisor.manifest.app_name for supervisor in supervisors.live}


def list_stranded_work(tx: Transaction, manifest: AppManifest) -> list[str]:
    """Describe the queued jobs that `manifest` could run if they were not an absent app's."""
    if not (absent_names := list_absent_apps(SupervisorRegistry(tx), manifest)):
        return []
    stranded = {
        (partition.code.app, partition.task)
        for partition in declarations.sample_partitions(tx)
        if partition.code.app in absent_names and partition.runnable_key in manifest.runnable_keys
    }
    return [
        f'Work of "{task}" is waiting: {describe_stranded_job(name, manifest.app_name)}.'
        for name, task in sorted(stranded)
    ]
