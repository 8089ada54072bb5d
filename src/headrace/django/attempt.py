"""Runs one attempt of a Django task, with its `TaskContext` and Django's signals."""

import asyncio
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any, Protocol

from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus
from django.tasks.signals import task_finished, task_started
from django.utils import timezone

from headrace.django.app import DjangoApp
from headrace.django.results import (
    BadResultType,
    build_task_error,
    get_call_signature,
    normalize_value,
)
from headrace.domain.errors import Throttled
from headrace.domain.failure import Failure
from headrace.domain.records import JobStatus
from headrace.tasks.current_job import current_job
from headrace.tasks.runner import BadResult
from headrace.worker.attempt import Attempt


class TaskBackend(Protocol):
    """What an attempt needs of `Backend`."""

    app: DjangoApp

    def load_result(self, result_id: str) -> tuple[TaskResult, JobStatus]: ...


def create_worker_function(backend: TaskBackend, task: Task) -> Callable[..., Any]:
    """Wrap `task.func` in the function that workers call."""
    sender = type(backend)

    def build_context_args(result: TaskResult) -> list[TaskContext]:
        return [TaskContext(task_result=result)] if task.takes_context else []

    def run_sync(*args: Any, **kwargs: Any) -> Any:
        result, is_last_attempt = _load_current_result(backend)
        task_started.send(sender, task_result=result)
        try:
            value = _record_success(result, task.func(*build_context_args(result), *args, **kwargs))
        except BaseException as error:
            if _record_final_failure(backend, result, error, is_last_attempt):
                task_finished.send_robust(sender, task_result=result)
            raise
        # A receiver's error must not cause a retry of completed work.
        task_finished.send_robust(sender, task_result=result)
        return value

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        result, is_last_attempt = await asyncio.to_thread(_load_current_result, backend)
        await task_started.asend(sender, task_result=result)
        try:
            value = _record_success(
                result, await task.func(*build_context_args(result), *args, **kwargs)
            )
        except BaseException as error:
            if _record_final_failure(backend, result, error, is_last_attempt):
                await task_finished.asend_robust(sender, task_result=result)
            raise
        await task_finished.asend_robust(sender, task_result=result)
        return value

    function: Any = run_async if iscoroutinefunction(task.func) else run_sync
    function.__signature__ = get_call_signature(task)
    return function  # type: ignore[no-any-return]


def _load_current_result(backend: TaskBackend) -> tuple[TaskResult, bool]:
    """Return the running job's `TaskResult`, and whether this is its last attempt."""
    result, status = backend.load_result(current_job().id)
    return result, status.attempts >= status.max_attempts


def _record_success(result: TaskResult, value: object) -> Any:
    try:
        value = normalize_value(value)
    except (TypeError, ValueError) as error:
        error_class = BadResultType if isinstance(error, TypeError) else BadResult
        raise error_class(f'The result of "{result.task.name}" is not JSON. {error}') from None
    object.__setattr__(result, "_return_value", value)
    _set_final_status(result, TaskResultStatus.SUCCESSFUL)
    return value


def _record_final_failure(
    backend: TaskBackend, result: TaskResult, error: BaseException, is_last_attempt: bool
) -> bool:
    """Mark `result` as failed and return True, unless the job will run again."""
    job = current_job()
    if isinstance(error, Throttled):
        return False
    if job.cancelled:
        if not (isinstance(job, Attempt) and job.timed_out):
            return False  # A job interrupted by a shutdown runs again.
        error = TimeoutError("The attempt passed its timeout.")
    runner = backend.app.registry.runnables[f"job:{job.task}"]
    if not is_last_attempt and runner.get_retry_delay(error, job.attempt) is not None:
        return False
    result.errors.append(build_task_error(Failure.from_exception(error)))
    _set_final_status(result, TaskResultStatus.FAILED)
    return True


def _set_final_status(result: TaskResult, status: TaskResultStatus) -> None:
    object.__setattr__(result, "status", status)
    object.__setattr__(result, "finished_at", timezone.now())
