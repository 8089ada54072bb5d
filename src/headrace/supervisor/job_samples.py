"""Records the durations and memory use of ended jobs, which later allocations depend on."""

from collections.abc import Iterable, Mapping

from headrace.domain.records import ExitReason, Outcome, Partition
from headrace.engine.outcomes import EndedAttempt
from headrace.policy.resources.footprint import JobType
from headrace.policy.resources.runnable_profile import RunnableProfile
from headrace.supervisor.memory_monitor import MemoryMonitor
from headrace.supervisor.worker_handles import Worker

type Profiles = Mapping[str, RunnableProfile]  # By runnable key.


def record_samples(
    worker: Worker, ended: Iterable[EndedAttempt], monitor: MemoryMonitor, profiles: Profiles
) -> None:
    """Add the `ended` attempts of `worker` to `monitor` and `profiles`, one sample a job type."""
    for job_type, outcomes in _group_by_job_type(ended, profiles).items():
        if durations := monitor.record_outcomes(worker, job_type, outcomes):
            profiles[job_type.runnable_key].record_durations(sum(durations), len(durations))
        if len(durations) < len(outcomes):
            worker.accepted_count -= sum(
                outcome.exit_reason is ExitReason.UNSTARTED for outcome in outcomes
            )


def _group_by_job_type(
    ended: Iterable[EndedAttempt], profiles: Profiles
) -> dict[JobType, list[Outcome]]:
    groups: dict[JobType, list[Outcome]] = {}
    partition: Partition | None = None
    for job, outcome in ended:
        if job.spec.partition is not partition:  # Consecutive jobs usually share it.
            partition = job.spec.partition
            group = groups.setdefault(profiles[partition.runnable_key].get_job_type(partition), [])
        group.append(outcome)
    return groups
