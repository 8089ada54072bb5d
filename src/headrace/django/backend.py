"""The Django task backend. Each task is declared on the backend's app under its dotted path."""

import threading
from dataclasses import dataclass, field, fields, replace
from importlib import import_module
from typing import Any, Final, Self

from django.conf import settings
from django.core import checks
from django.db import connections
from django.tasks import DEFAULT_TASK_BACKEND_ALIAS, TaskResult, task_backends
from django.tasks import Task as BaseTask
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, InvalidTaskBackend, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone
from django.utils.module_loading import autodiscover_modules, import_string

from headrace.django import results
from headrace.django.app import DjangoApp
from headrace.django.attempt import create_worker_function
from headrace.domain.errors import InvalidValue, NotFound
from headrace.domain.limit_key import make_queue_key
from headrace.domain.records import JobStatus
from headrace.domain.validation import validate_options
from headrace.serialization.rows import parse_id
from headrace.tasks.submit import submit_jobs
from headrace.tasks.task import Task as NativeTask

OPTIONS: Final = (
    *("database", "queues", "groups", "plans"),
    *("imports", "keep_finished", "schema", "name"),
)
TASK_OPTIONS: Final = (
    *("concurrency_group", "concurrency_limit", "cost_units", "memory"),
    *("timeout", "max_attempts", "retry_delay", "retry_on"),
)
DJANGO_CALL_OPTIONS: Final = ("priority", "queue_name", "run_after", "backend")
CALL_OPTIONS: Final = (
    *("unique_key", "unique_for", "debounce", "max_debounce", "on_conflict", "delay", "deadline"),
    *("concurrency_group", "cost_units", "timeout", "max_attempts"),
)

# Django creates a backend per thread. Those of one alias share an app and its tasks.
_apps_by_alias: Final[
    dict[str, tuple[DjangoApp, dict[str, tuple[BaseTask, NativeTask[..., Any]]]]]
] = {}
_declaration_lock: Final = threading.RLock()


@dataclass(frozen=True, slots=True, kw_only=True)
class Task(BaseTask):
    concurrency_group: Any = field(default=None, hash=False)
    concurrency_limit: int | None = None
    cost_units: Any = field(default=None, hash=False)
    memory: Any = None
    timeout: Any = None
    max_attempts: int | None = None
    retry_delay: Any = None
    retry_on: Any = field(default=None, hash=False)
    # Not compared, because the task of a fetched result does not have them.
    call_options: dict[str, Any] = field(default_factory=dict, compare=False)

    def using(self, **options: Any) -> Self:
        validate_options(options, DJANGO_CALL_OPTIONS + CALL_OPTIONS, f'using() of "{self.name}"')
        call_options = {name: options.pop(name) for name in CALL_OPTIONS if name in options}
        task: Self = BaseTask.using(self, **options)
        return (
            replace(task, call_options=self.call_options | call_options) if call_options else task
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A declared option may be a lambda, so those come from the import, as the function does.
        names = {task_field.name for task_field in fields(self)} - {"func", *TASK_OPTIONS}
        return _unpickle_task, (self.module_path, {name: getattr(self, name) for name in names})


def _unpickle_task(path: str, changes: dict[str, Any]) -> Any:
    declared = import_string(path)
    options = {"func": declared.func} | _get_task_options(declared)
    return Task(**options, **changes)


class Backend(BaseTaskBackend):
    task_class = Task
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        with _declaration_lock:
            if alias not in _apps_by_alias:
                _apps_by_alias[alias] = (self._make_app(), {})
        self.app, self._tasks = _apps_by_alias[alias]

    def _make_app(self) -> DjangoApp:
        options = self.options
        validate_options(options, OPTIONS, f'OPTIONS of the task backend "{self.alias}"')
        project_package = (getattr(settings, "SETTINGS_MODULE", None) or "").partition(".")[0]
        app = DjangoApp(
            options.get("database", "default"),
            options.get("name", project_package or "django"),
            options.get("keep_finished", "7d"),
            options.get("schema"),
        )
        queues = options.get("queues", {})
        if self.queues:
            validate_options(queues, self.queues, f'QUEUES of the task backend "{self.alias}"')
        for name in {*self.queues, *queues}:
            app.queue(name, **queues.get(name, {}))
        for name, limits in options.get("groups", {}).items():
            app.group(name, **limits)
        for name, limits in options.get("plans", {}).items():
            app.define_plan(name, **limits)
        return app

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        connection = connections[self.app.alias]
        mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
        if connection.vendor != "sqlite" or mode.upper() != "DEFERRED":
            return []
        return [
            checks.Warning(
                "Workers write to this SQLite file too, so a transaction that reads before it "
                'writes may fail with "database is locked".',
                hint=f'Set "transaction_mode": "IMMEDIATE" in DATABASES["{connection.alias}"]'
                '["OPTIONS"].',
                id="headrace.W001",
            )
        ]

    def validate_task(self, task: BaseTask) -> None:
        super().validate_task(task)
        try:
            self.get_native_task(task)
        except InvalidValue as error:
            raise InvalidTask(str(error)) from error

    def get_native_task(self, task: BaseTask) -> NativeTask[..., Any]:
        """Return the Headrace task for `task`, with its call options. Declare it on first use."""
        name, app = task.module_path, self.app
        with _declaration_lock:
            if make_queue_key(task.queue_name) not in app.registry.limits:
                app.queue(task.queue_name)  # With no QUEUES, Django allows any.
            if name not in self._tasks:
                task_options = _get_task_options(task) | _get_routing_options(task)
                function = create_worker_function(self, task)
                self._tasks[name] = (task, app.task(function, name=name, **task_options))
        original, declared = self._tasks[name]
        if (
            task is not original
            and task.func is original.func
            and _get_task_options(task) != _get_task_options(original)
        ):
            raise InvalidValue(
                f'"{name}" is made a task twice, with different options. Workers know it by that '
                "name alone, so keep one, and vary it with using()."
            )
        routing = _get_routing_options(task)
        options = {} if routing == _get_routing_options(original) else routing
        if (run_after := task.run_after) is not None:
            aware = timezone.is_aware(run_after)
            options["run_at"] = run_after if aware else timezone.make_aware(run_after)
        options |= getattr(task, "call_options", {})
        return declared.using(**options) if options else declared

    def enqueue(self, task: BaseTask, args: Any, kwargs: Any) -> TaskResult:
        super().validate_task(task)
        args, kwargs = results.normalize_value(args), results.normalize_value(kwargs)
        new_job = self.get_native_task(task).prepare_job(args, kwargs)
        new_job.spec = results.add_call_details(new_job.spec, task, len(args))
        connection = connections[self.app.alias]
        if new_job.replacement and _is_in_transaction(connection):
            raise InvalidValue(
                f'"{task.module_path}" cannot be enqueued with debounce or on_conflict inside a '
                "transaction, which would stop every supervisor until it ends. Use "
                "transaction.on_commit()."
            )
        [(id, created)] = submit_jobs(
            self.app, [new_job], None if new_job.replacement else connection
        )
        if not created:
            return self.get_result(str(id))
        enqueued_at = self.app.client.read_on_connection(connection, results.read_enqueue_time, id)
        result = results.build_enqueued_result(task, str(id), enqueued_at, args, kwargs)
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult:
        # On Django's connection, which sees the jobs of its own open transaction.
        return self.load_result(result_id, connections[self.app.alias])[0]

    def load_result(
        self, result_id: str, connection: object = None
    ) -> tuple[TaskResult, JobStatus]:
        try:
            stored = self.app.client.read_on_connection(
                connection, results.read_job, parse_id(result_id)
            )
        except NotFound:
            raise TaskResultDoesNotExist(result_id) from None
        if (name := stored.status.task) not in self._tasks:
            self.import_tasks()
        if name not in self._tasks:
            raise TaskResultDoesNotExist(f'{result_id} is a job of "{name}", not of a Django task.')
        return results.build_task_result(self._tasks[name][0], stored), stored.status

    def import_tasks(self) -> None:
        """Import every module that may declare a task."""
        autodiscover_modules("tasks")
        if isinstance(urls := getattr(settings, "ROOT_URLCONF", None), str):
            import_module(urls)  # Imports the views, and so the tasks that they enqueue.
        for module in self.options.get("imports", ()):
            import_module(module)


def _is_in_transaction(connection: Any) -> bool:
    """Like `atomic(durable=True)`, ignore the blocks that `TestCase` wraps around a test."""
    if connection.in_atomic_block:
        return not connection.atomic_blocks[-1]._from_testcase
    return not connection.get_autocommit()


def _get_routing_options(task: BaseTask) -> dict[str, Any]:
    return {"queue": task.queue_name, "priority": int(task.priority)}  # It may be an enum's member.


def _get_task_options(task: BaseTask) -> dict[str, Any]:
    return {
        name: value for name in TASK_OPTIONS if (value := getattr(task, name, None)) is not None
    }


def get_backend(alias: str) -> Backend:
    if not isinstance(backend := task_backends[alias], Backend):
        raise InvalidTaskBackend(f'TASKS["{alias}"]["BACKEND"] is not "headrace.django.Backend".')
    return backend


def get_app(alias: str = DEFAULT_TASK_BACKEND_ALIAS) -> DjangoApp:
    """The app behind one of `TASKS`."""
    return get_backend(alias).app


def native(task: BaseTask) -> NativeTask[..., Any]:
    """The Headrace task behind a Django task, for a schedule, a step or a stub."""
    return get_backend(task.backend).get_native_task(task)
