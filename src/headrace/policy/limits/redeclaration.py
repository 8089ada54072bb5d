"""How a waiting job's queue, groups and cost follow its task's declaration."""

from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.domain.limit_key import LimitKey, make_queue_key, select_names
from headrace.domain.records import GroupEntry, JobSpec, compute_max_meters
from headrace.policy.limits.manifest import DeclaredNames

DEFAULT_QUEUE_KEY: Final = make_queue_key("default")


class Declarations(Struct, frozen=True):
    live_digests: set[str]  # Of the job's task.
    live_limits: DeclaredNames
    history: DeclaredNames  # Whatever any supervisor has ever declared.


def apply_declaration(
    spec: JobSpec, declared: JobSpec, digest: str, declarations: Declarations
) -> JobSpec:
    """Return `spec` with the declaration `digest`, which gives the job's arguments `declared`.

    It is added to the job's other declarations if all of them are live, and else replaces them.
    """
    applied = spec.partition.code.declarations
    if applied and declarations.live_digests.issuperset(applied):
        return _add_declaration(spec, declared).replace_code(
            declarations=tuple(sorted({*applied, digest}))
        )
    return _replace_declarations(spec, declared, declarations).replace_code(declarations=(digest,))


def move_to_extra_queue(spec: JobSpec, queue: str) -> JobSpec:
    """Return `spec` waiting in `queue`, if that is an extra one. It still counts in the others."""
    partition = spec.partition
    if queue not in partition.extra_queues:
        return spec
    queues = [partition.queue, *partition.extra_queues]
    return _replace_limits(spec, queue, queues, partition.list_group_entries())


def _add_declaration(spec: JobSpec, declared: JobSpec) -> JobSpec:
    partition, cost = spec.partition, spec.cost
    queues = [*partition.extra_queues]
    if "queue" not in spec.call_options:
        queues.append(declared.partition.queue)
    if "cost_units" not in spec.call_options:
        cost = compute_max_meters(cost, declared.cost)
    groups = [*partition.list_group_entries(), *declared.partition.list_group_entries()]
    return _replace_limits(replace(spec, cost=cost), partition.queue, queues, groups)


def _replace_declarations(spec: JobSpec, declared: JobSpec, declarations: Declarations) -> JobSpec:
    partition, call_options = spec.partition, spec.call_options
    is_format_1 = not partition.code.declarations
    declared_keys = declared.partition.limit_keys
    retained_keys = tuple(
        key for key in _select_retained_keys(spec, declarations) if key not in declared_keys
    )
    retained_queues = select_names(retained_keys, "queue")
    queue, queues = declared.partition.queue, retained_queues
    if "queue" in call_options:
        queue, queues = partition.queue, []
    elif partition.queue in retained_queues:
        queue, queues = partition.queue, queues if is_format_1 else [*queues, queue]
    entries, retained_groups = partition.list_group_entries(), select_names(retained_keys, "group")
    groups = declared.partition.list_group_entries()
    groups += [entry for entry in entries if any(group in retained_groups for group in entry)]
    if "concurrency_group" in call_options:
        implicit_entry = (f"task:{partition.task}",)
        groups = [*[entry for entry in entries if entry != implicit_entry], *groups]
    elif is_format_1:  # `using` may have chosen the first group, which a bare `Throttled` means.
        groups = [*[entry for entry in entries if entry in groups], *groups]
    cost = declared.cost
    if "cost_units" in call_options:
        cost = spec.cost
    elif is_format_1 and (cost := cost | spec.cost) != declared.cost:
        call_options = (*call_options, "cost_units")
    spec = replace(spec, cost=cost, call_options=call_options, retained_keys=retained_keys)
    return _replace_limits(spec, queue, queues, groups)


def _select_retained_keys(spec: JobSpec, declarations: Declarations) -> list[LimitKey]:
    """Return the job's limits that no known declaration accounts for, and that still apply.

    They come from code that no supervisor has run, such as a producer that is deployed first, or
    from format 1, which does not record what `using` set.
    """
    applied, keys = spec.partition.code.declarations, spec.partition.limit_keys
    live_limits, history = declarations.live_limits, declarations.history
    if not applied:
        return [key for key in keys if key in live_limits]
    if all(digest in history for digest in applied):
        keys = list(spec.retained_keys)
    else:
        keys = [key for key in keys if key != DEFAULT_QUEUE_KEY]
    return [key for key in keys if key in live_limits or key not in history]


def _replace_limits(
    spec: JobSpec, queue: str, queues: list[str], groups: list[GroupEntry]
) -> JobSpec:
    partition = replace(
        spec.partition.replace_groups(groups),
        queue=queue,
        extra_queues=tuple(sorted(set(queues) - {queue})),
        oversized_cost="",
    )
    return replace(spec, partition=partition)
