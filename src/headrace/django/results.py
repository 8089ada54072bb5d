"""Converts a stored job to Django's `TaskResult`."""

import json
from dataclasses import replace
from datetime import datetime
from inspect import Parameter, Signature
from typing import Any, Final, NamedTuple

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone
from django.utils.json import normalize_json
from msgspec import structs

from headrace.database.transaction import Transaction
from headrace.domain.errors import Cancelled, InvalidValue
from headrace.domain.failure import Failure
from headrace.domain.records import OUT_OF_MEMORY, JobSpec, JobStatus, State
from headrace.domain.units import to_datetime
from headrace.engine.repositories import jobs
from headrace.serialization import Codec, decode_json
from headrace.serialization.annotations import get_signature
from headrace.serialization.rows import decode_spec
from headrace.tasks.runner import BadResult

STATUSES: Final = {
    State.WAITING: TaskResultStatus.READY,
    State.RUNNING: TaskResultStatus.RUNNING,
    State.SUCCEEDED: TaskResultStatus.SUCCESSFUL,
    State.FAILED: TaskResultStatus.FAILED,
    State.CANCELLED: TaskResultStatus.FAILED,
}
ENGINE_ERRORS: Final = {
    "TimeoutError": "builtins.TimeoutError",
    "DeadlineExceeded": "builtins.TimeoutError",
    OUT_OF_MEMORY: "builtins.MemoryError",
    "WorkerLost": "headrace.WorkerLost",
}
_TIME_CODEC: Final = Codec(datetime)


class BadResultType(BadResult):
    """A result has a type that JSON does not support."""


# `BadResult` prevents a retry. Django's own backends report the exception of `normalize_json`.
RESULT_ERRORS: Final = {
    f"{BadResultType.__module__}.{BadResultType.__name__}": "builtins.TypeError",
    f"{BadResult.__module__}.{BadResult.__name__}": "builtins.ValueError",
}


class JobDetails(NamedTuple):
    status: JobStatus
    spec: JobSpec
    result: str | None


def read_job(tx: Transaction, id: int) -> JobDetails:
    status = jobs.get_status(tx, id)
    for spec, result in tx.fetch_rows(
        "SELECT spec, result FROM headrace_jobs WHERE id = :id", id=id
    ):
        return JobDetails(status, decode_spec(spec), result)
    raise jobs.build_not_found_error(id)


def add_call_details(spec: JobSpec, task: Task, positional_count: int) -> JobSpec:
    """Return `spec` with the details of the call that only a `TaskResult` needs."""
    run_after = task.run_after and _encode_time(task.run_after)
    return structs.replace(spec, positional_count=positional_count, run_after=run_after)


def _encode_time(time: datetime) -> str:
    try:
        return _TIME_CODEC.encode(time, "run_after")
    except InvalidValue:  # Django accepts any subclass and any zone. Keep the UTC offset.
        return json.dumps(time.isoformat())


def read_enqueue_time(tx: Transaction, id: int) -> datetime:
    """Return the stored time, which is the database's, so that a fetched result is equal."""
    rows = tx.fetch_rows("SELECT enqueued_at FROM headrace_jobs WHERE id = :id", id=id)
    return to_datetime(rows[0][0] if rows else tx.now)  # The job may already have been deleted.


def normalize_value(value: object) -> Any:
    """Round-trip through JSON: `normalize_json` keeps numeric keys and subclasses of `str`."""
    return json.loads(json.dumps(normalize_json(value)))


def get_call_signature(task: Task) -> Signature:
    """Return the signature without `context` and annotations, as Django passes plain JSON."""
    parameters = list(get_signature(task.func).parameters.values())[task.takes_context :]
    return Signature([parameter.replace(annotation=Parameter.empty) for parameter in parameters])


def build_enqueued_result(
    task: Task, id: str, enqueued_at: datetime, args: list[Any], kwargs: dict[str, Any]
) -> TaskResult:
    return TaskResult(
        task=task,
        id=id,
        status=TaskResultStatus.READY,
        enqueued_at=_to_django_time(enqueued_at),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def build_task_result(task: Task, stored: JobDetails) -> TaskResult:
    job = stored.status
    if (task.priority, task.queue_name) != (job.priority, job.queue):
        task = task.using(priority=job.priority, queue_name=job.queue)
    if (run_after := stored.spec.run_after) is not None:
        task = task.using(run_after=_TIME_CODEC.decode(run_after, "run_after"))
    failures = job.errors
    if job.state is State.CANCELLED:
        failures = [
            *failures,
            Failure.from_exception(Cancelled(f"The job {job.id} was cancelled.")),
        ]
    args, kwargs = _split_arguments(task, job.args, stored.spec.positional_count)
    result: TaskResult = replace(
        build_enqueued_result(task, job.id, job.enqueued_at, args, kwargs),
        status=STATUSES[job.state],
        started_at=_to_django_time(job.started_at),
        last_attempted_at=_to_django_time(job.started_at),
        finished_at=_to_django_time(job.finished_at),
        errors=[build_task_error(failure) for failure in failures],
        worker_ids=["headrace"] * job.attempts,
    )
    if job.state is State.SUCCEEDED:
        object.__setattr__(result, "_return_value", decode_json(stored.result or "null"))
    return result


def build_task_error(failure: Failure) -> TaskError:
    # A failure that the engine records, such as a lost worker, was never an exception.
    fallback_path = ENGINE_ERRORS.get(failure.type, "headrace.JobFailed")
    return TaskError(
        exception_class_path=RESULT_ERRORS.get(failure.path, failure.path) or fallback_path,
        traceback=failure.traceback or str(failure),
    )


def _split_arguments(
    task: Task, named: dict[str, Any], positional_count: int
) -> tuple[list[Any], dict[str, Any]]:
    """Rebuild the original (args, kwargs) from the stored arguments, which are all `named`."""
    args: list[Any] = []
    kwargs = dict(named)
    for name, parameter in get_call_signature(task).parameters.items():
        if name not in named:
            continue
        if parameter.kind is Parameter.VAR_POSITIONAL:
            args += kwargs.pop(name)
        elif parameter.kind is Parameter.VAR_KEYWORD:
            extra_kwargs = kwargs.pop(name)
            kwargs |= extra_kwargs
        elif len(args) < positional_count:
            args.append(kwargs.pop(name))
    return args, kwargs


def _to_django_time(time: datetime | None) -> datetime | None:
    return time if time is None or settings.USE_TZ else timezone.make_naive(time)
