"""A schedule's declaration, its id and its status."""

from datetime import datetime
from functools import lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Final

import msgspec
from msgspec import Struct, field

from headrace.domain.records import NewJob
from headrace.serialization import decode_json
from headrace.serialization.canonical import canonicalize_json
from headrace.serialization.rows import to_json

if TYPE_CHECKING:
    from headrace.schedules.triggers import Trigger

# The key in the app manifest's `features`. Its value maps each schedule id to `Schedule` JSON.
FEATURE: Final = "schedules"


class Schedule[T](Struct):
    """A trigger of type `T`, and the job that each firing enqueues."""

    trigger: T = field(name="timetable")
    job: NewJob
    allows_overlap: bool = field(name="overlaps")


class ScheduleStatus(Struct, frozen=True):
    task: str  # The name of the task or the workflow.
    when: str
    next_at: datetime
    last_id: str | None  # The job or run that the last firing created.


def compute_schedule_id(trigger: Trigger, job: NewJob) -> str:
    """Return an id that is equal in all processes, whatever the order of sets and dicts."""
    digest = _hash_declaration(trigger, job, canonicalize_json(job.args).decode())
    return f"{digest} {job.spec.partition.code.app}"


def get_app_name(schedule_id: str) -> str:
    """Return the name of the app that declared a schedule, or "" for an id of format 1."""
    return schedule_id.partition(" ")[2]


def compute_format_1_id(schedule_json: str) -> str:
    """Return the id that format 1 stored, whose arguments have no patches and unsorted keys."""
    schedule = decode_schedule(schedule_json)
    return _hash_declaration(
        schedule.trigger, schedule.job, to_json(decode_json(schedule.job.args))
    )


def _hash_declaration(trigger: Trigger, job: NewJob, args_json: str) -> str:
    """Hash the runnable, trigger and arguments. The id is stored, so this JSON must not change."""
    identity = to_json((job.spec.partition.runnable_key, trigger, args_json))
    return blake2b(identity.encode(), digest_size=12).hexdigest()


@lru_cache(maxsize=4096)
def decode_schedule(schedule_json: str) -> Schedule[Trigger]:
    from headrace.schedules.triggers import CronTrigger, IntervalTrigger

    return msgspec.json.decode(schedule_json, type=Schedule[CronTrigger | IntervalTrigger])
