"""What a run passes on to the jobs and child runs that it creates: holds and step groups."""

from collections.abc import Iterable

from msgspec.structs import replace

from headrace.domain.records import JobSpec, NewJob
from headrace.workflows.persistence.journal_writer import JournalWriter
from headrace.workflows.policy.job_kind import RUN_KIND
from headrace.workflows.policy.journal import RunRecord
from headrace.workflows.policy.scopes import NO_LENDER


def apply_inheritance(record: RunRecord, jobs: Iterable[NewJob], scope: int | None) -> None:
    """Change `jobs`, which the run calls in `scope`. Detached ones have none, and get no hold."""
    if not (record.scopes or record.inherited_hold_ids or record.step_groups):
        return
    own_holds = record.scopes.list_enclosing_holds(scope) if record.scopes and scope else []
    inherited_ids = () if scope is None else record.inherited_hold_ids
    hold_ids = (*inherited_ids, *[hold.id for hold in own_holds])
    for job in jobs:
        if run := job.new_run:
            groups = tuple(dict.fromkeys([*record.step_groups, *run.step_groups]))
            job.new_run = replace(run, hold_ids=hold_ids, step_groups=groups)
        elif job.spec.partition.acquired_groups and own_holds:
            # A second block in one body stands for a second resource, so it needs its own slot.
            held_groups = {group for hold in own_holds for group in hold.groups}
            lender_ids = (
                inherited_ids if held_groups.isdisjoint(job.spec.partition.acquired_groups) else ()
            )
            job.spec = _build_spec(record, job.spec, (*lender_ids, NO_LENDER))
        else:
            job.spec = _build_spec(record, job.spec, hold_ids)


def _build_spec(record: RunRecord, spec: JobSpec, hold_ids: tuple[int, ...]) -> JobSpec:
    partition = replace(spec.partition, hold_ids=hold_ids, step_groups=record.step_groups)
    return replace(spec, partition=partition.replace_groups(partition.list_group_entries()))


def update_step_groups(
    journal: JournalWriter, record: RunRecord, declared: tuple[str, ...]
) -> None:
    """Give the run the step groups that the code of an activation has `declared`.

    Those that earlier code declared are dropped, unless another version of the code is live.
    """
    if dropped := set(record.declared_step_groups).difference(declared):
        key, supervisors = f"{RUN_KIND}:{record.workflow}", journal.transaction.supervisors
        if len({m.code[key].version for m in supervisors.get_manifests() if key in m.code}) > 1:
            declared, dropped = (*record.declared_step_groups, *declared), set()
        elif record.parent:
            dropped.difference_update(journal.repository.get_record(record.parent).step_groups)
    retained = [group for group in record.step_groups if group not in dropped]
    record.step_groups = tuple(dict.fromkeys([*retained, *declared]))
    record.declared_step_groups = tuple(dict.fromkeys(declared))
