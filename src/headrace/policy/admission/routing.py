"""Which version of which app may run a job, given the job's `CodeRequirements`."""

from collections.abc import Collection, Sequence
from typing import Final

from msgspec.structs import replace

from headrace.domain.records import CodeRequirements, JobSpec
from headrace.policy.limits.manifest import AppManifest

MAX_CODE_WAIT: Final = 3_600  # Seconds that a rejected job waits for code that accepts it.


class CodeRouter:
    """Routes among the `manifests` of the live supervisors.

    `accepting` omits those of draining supervisors. `app_names` has every name ever registered.
    """

    def __init__(
        self,
        manifests: Sequence[AppManifest],
        accepting: Sequence[AppManifest],
        app_names: Collection[str],
        now: float,
    ) -> None:
        self._manifests, self._accepting, self._now = manifests, accepting, now
        self._app_names = {*app_names, *[manifest.app_name for manifest in manifests]} - {""}

    def is_owner(self, manifest: AppManifest, code: CodeRequirements) -> bool:
        """A job whose app no supervisor has ever registered belongs to any app with its task."""
        return code.app == manifest.app_name or code.app not in self._app_names

    def list_live_declarations(self, runnable_key: str, code: CodeRequirements) -> set[str]:
        """Return what `code.declarations` must equal before the job may start."""
        return {
            identity.version if identity.version in code.declarations else identity.declaration
            for manifest in self._manifests
            if (identity := manifest.code.get(runnable_key))
            and identity.declaration
            and self.is_owner(manifest, code)
        }

    def is_stale(self, runnable_key: str, code: CodeRequirements) -> bool:
        """Whether the job's limits differ from those that the live supervisors declare."""
        live = self.list_live_declarations(runnable_key, code)
        return bool(live) and live != set(code.declarations)

    def must_update(self, manifest: AppManifest, runnable_key: str, code: CodeRequirements) -> bool:
        """Whether the supervisor of `manifest` must apply its declaration to the job."""
        identity = manifest.code.get(runnable_key)
        if not identity or not identity.declaration or not self.is_owner(manifest, code):
            return False
        is_applied = (
            identity.declaration in code.declarations or identity.version in code.declarations
        )
        live = self.list_live_declarations(runnable_key, code)
        return not is_applied or not live.issuperset(code.declarations)

    def can_run(
        self, manifest: AppManifest, queue: str, runnable_key: str, code: CodeRequirements
    ) -> bool:
        """Whether the supervisor of `manifest` may start the job now."""
        if not (manifest.can_run(queue, runnable_key) and self.is_owner(manifest, code)):
            return False
        if self.is_stale(runnable_key, code):
            return False
        if not code.rejected_by and not code.preferences:
            return True
        if eligible := self.list_eligible(queue, runnable_key, code):
            return any(manifest is other or manifest == other for other in eligible)
        return manifest.exits_when_drained or self._now >= code.wait_until

    def list_eligible(
        self, queue: str, runnable_key: str, code: CodeRequirements
    ) -> list[AppManifest]:
        """Return the owners that have not rejected the job, or the preferred ones among them."""
        owners = [
            manifest
            for manifest in self._accepting
            if manifest.can_run(queue, runnable_key)
            and self.is_owner(manifest, code)
            and manifest.get_code(runnable_key).version not in code.rejected_by
        ]
        preferences = set(code.preferences)
        preferred = [
            m for m in owners if preferences.issubset(m.get_code(runnable_key).capabilities)
        ]
        return preferred or owners


def add_rejection(spec: JobSpec, code_version: str, reason: str, now: float) -> JobSpec:
    """Return `spec` with the rejection by `code_version`. The first one starts the wait."""
    code = spec.partition.code
    # Whole minutes, so that the jobs that are rejected together share a partition.
    wait_until = code.wait_until or int(now + MAX_CODE_WAIT) // 60 * 60
    rejected_by = tuple(sorted({*code.rejected_by, code_version}))
    return replace(spec, rejection=reason).replace_code(
        rejected_by=rejected_by, wait_until=wait_until
    )
