"""Routes a run's activations to code that can continue it, while versions of an app overlap."""

from headrace.domain.records import JobSpec
from headrace.engine.outcomes import reject_job
from headrace.engine.transaction import AdmissionTransaction
from headrace.workflows.policy.activation import Mismatch, Progress, make_patch_capability


def reroute_run(
    transaction: AdmissionTransaction, spec: JobSpec, progress: Progress
) -> JobSpec | None:
    """Return the spec that sends the run to other code, or `None` if `progress` is to stand."""
    if progress.problem is None or progress.mismatch < Mismatch.DIVERGED:
        return None
    may_wait = progress.mismatch is Mismatch.UNSUPPORTED
    return reject_job(transaction, spec, progress.problem.failure.message, may_wait)


def update_requirements(spec: JobSpec, progress: Progress) -> JobSpec:
    """Return the spec for the activation after `progress`: `spec` itself if nothing changes."""
    code = spec.partition.code
    if code.rejected_by:
        spec = spec.clear_rejections()
    if progress.continues_as_new:  # The next generation has no patches yet.
        return spec.replace_code(preferences=()) if code.preferences else spec
    if progress.patches:
        preferences = {*code.preferences, *map(make_patch_capability, progress.patches)}
        spec = spec.replace_code(preferences=tuple(sorted(preferences)))
    return spec
