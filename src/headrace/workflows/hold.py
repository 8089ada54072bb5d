"""`wf.hold_limits`: the block in a body, and the job that waits for admission.

That job does nothing. It is admitted like any other, and the transaction that records its success
turns its claim into the run's hold, so the capacity is never free in between.
"""

from collections.abc import Mapping, Sequence
from typing import Final

from msgspec.structs import replace

from headrace.domain.errors import InvalidState, InvalidValue
from headrace.domain.records import CodeRequirements, JobSpec, NewJob, Partition
from headrace.serialization import decode_json
from headrace.tasks.current_job import JobContext
from headrace.tasks.group_template import AnyOf, parse_entry
from headrace.tasks.options import MAX_GROUPS, JobOptions
from headrace.tasks.registry import Registry, Runnable
from headrace.workflows.execution.replay import Replay
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.journal import CallKind

MAX_ATTEMPTS: Final = 1_000  # Only a lost worker or supervisor ends one without success.


def make_task_name(workflow: str) -> str:
    return f"{workflow}.hold_limits"


class AcquisitionRunner(Runnable):
    is_async = True
    uses_middleware = False

    def __init__(self, workflow: str) -> None:
        super().__init__(f"job:{make_task_name(workflow)}")

    async def execute_job(self, job: JobContext, args: str) -> str:
        return "null"


def prepare_acquisition(
    registry: Registry,
    workflow: str,
    groups: Sequence[str | AnyOf],
    cost_units: int | Mapping[str, int],
) -> NewJob:
    """Validate the arguments of `hold_limits`. The job gets the run's queue when it is stored."""
    if not 0 < len(groups) <= MAX_GROUPS:
        raise InvalidValue(
            f"wf.hold_limits takes from 1 to {MAX_GROUPS} groups, but it has {len(groups)}."
        )
    entries = [parse_entry(group, "A group to hold") for group in groups]
    options = JobOptions().merge_options({"cost_units": cost_units}, (), "wf.hold_limits")
    partition = Partition(make_task_name(workflow), code=CodeRequirements(registry.app_name))
    partition = partition.replace_groups(entries)
    partition = replace(partition, acquired_groups=partition.groups)
    spec = JobSpec(partition, options.compute_cost({}), MAX_ATTEMPTS)
    registry.validate_spec(spec, "wf.hold_limits")
    return NewJob(spec, "{}")


class HoldBlock:
    """The return value of `wf.hold_limits`. Entering it returns the names of the held groups."""

    def __init__(self, replay: Replay, job: NewJob) -> None:
        self._replay, self._job = replay, job
        self._name = ", ".join(map(" or ".join, job.spec.partition.list_group_entries()))
        self._number = 0

    async def __aenter__(self) -> tuple[str, ...]:
        if self._number:
            raise InvalidState("This hold was entered already. Call wf.hold_limits each time.")
        command = Command(CallKind.HOLD, self._name, [self._job])
        call = self._replay.start_call(command)
        self._number = command.number
        try:
            entry = await call
        except BaseException:
            if not call.cancelled():  # The task was cancelled after the hold had been granted.
                self._replay.start_call(self._build_release(CallKind.ABORT))
            raise
        if entry.problem:
            raise entry.problem.to_exception()
        self._replay.enter_scope(self._number)
        return tuple(decode_json(bytes(entry.value)))

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._replay.exit_scope(self._number)
        kind = CallKind.ABORT if error_type else CallKind.RELEASE
        await self._replay.start_call(self._build_release(kind))

    def _build_release(self, kind: CallKind) -> Command:
        return Command(kind, self._name, scope=self._number)
