"""Declaring schedules."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from headrace.domain.errors import InvalidValue
from headrace.domain.records import NewJob
from headrace.domain.units import Duration
from headrace.domain.validation import format_value
from headrace.serialization.rows import to_json
from headrace.tasks.app_core import AppCore, make_async

if TYPE_CHECKING:
    from zoneinfo import ZoneInfo

    from headrace.schedules.records import ScheduleStatus


@runtime_checkable
class Schedulable(Protocol):
    app: AppCore
    name: str

    def prepare_job(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NewJob: ...


class Schedules(AppCore):
    def schedule(
        self,
        task: Schedulable,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str | ZoneInfo | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        overlap: Literal["skip", "allow"] = "skip",
    ) -> None:
        """Enqueue a task or dispatch a workflow at set times, once across all machines."""
        from headrace.schedules.records import FEATURE, Schedule, compute_schedule_id
        from headrace.schedules.triggers import parse_trigger

        if not isinstance(task, Schedulable):
            raise InvalidValue(f"A schedule needs a task or a workflow, not {format_value(task)}.")
        subject = f'The schedule of "{task.name}"'
        trigger = parse_trigger(cron, every, timezone, subject)
        if overlap not in ("skip", "allow"):
            raise InvalidValue(
                f'{subject}: overlap must be "skip" or "allow", not {format_value(overlap)}.'
            )
        if not isinstance(args, tuple | list):
            raise InvalidValue(f"{subject}: args must be a tuple, not {format_value(args)}.")
        if not isinstance(kwargs, Mapping | None):
            raise InvalidValue(f"{subject}: kwargs must be a dict, not {format_value(kwargs)}.")
        job = task.prepare_job(args, kwargs or {})
        if task.app is not self:
            raise InvalidValue(f'{subject} must be on the app that "{task.name}" belongs to.')
        if job.unique_key is not None or job.run_at is not None:
            raise InvalidValue(
                f"{subject} cannot have a unique_key or a run_at. "
                'Use overlap="skip" to keep its jobs from overlapping.'
            )
        schedule_id = compute_schedule_id(trigger, job)
        declared = self.registry.features.setdefault(FEATURE, {})
        if schedule_id in declared:
            raise InvalidValue(f"{subject}, {trigger}, is declared twice with the same arguments.")
        declared[schedule_id] = to_json(Schedule(trigger, job, overlap == "allow"))

    def schedules(self) -> list[ScheduleStatus]:
        """Return the schedules that supervisors have published, ordered by `next_at`."""
        from headrace.schedules.repository import list_statuses

        return self.client.run_read(list_statuses)

    aschedules = make_async(schedules)
