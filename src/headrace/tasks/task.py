"""A task: a function whose calls can become jobs."""

import re
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import update_wrapper
from itertools import chain
from typing import Any, Final, Self, Unpack

from headrace.database.transaction import EnqueueResult
from headrace.domain.errors import InvalidState, InvalidValue
from headrace.domain.limit_key import make_group_key, make_queue_key
from headrace.domain.records import (
    ANY_CODE,
    CodeRequirements,
    GroupEntry,
    JobSpec,
    NewJob,
    Partition,
)
from headrace.domain.validation import format_value, validate_name, validate_options
from headrace.policy.limits.settings import parse_settings
from headrace.tasks.app_core import AppCore
from headrace.tasks.current_job import get_workflow_context
from headrace.tasks.declaration import Declaration, add_call_options
from headrace.tasks.group_template import render_entries
from headrace.tasks.job import Job
from headrace.tasks.options import Arguments, CallOptions, JobOptions, SharedOptions, TaskOptions
from headrace.tasks.runner import TaskRunner
from headrace.tasks.submit import asubmit_jobs, submit_jobs

TASK_OPTIONS: Final = sorted(TaskOptions.__optional_keys__)
CALL_OPTIONS: Final = sorted(CallOptions.__optional_keys__)
SPEC_OPTIONS: Final = SharedOptions.__optional_keys__

type Call = tuple[Any, ...] | Mapping[str, Any]


class Task[**P, R]:
    """`R` is the result of a job, which for an `async def` is the awaited value."""

    def __init__(self, app: AppCore, fn: Callable[P, Any], options: Mapping[str, Any]) -> None:
        name = options.get("name", getattr(fn, "__name__", None))
        self.name = validate_name(name, "The name of a task")
        validate_options(options, TASK_OPTIONS, f'The task "{self.name}"')
        self.app = app
        self.runner = TaskRunner(fn, self.name, options)
        self.options = JobOptions().merge_options(
            options, self.runner.signature.parameters, self.name
        )
        self._implicit_groups: list[GroupEntry] = []  # From a `concurrency_limit` with no group.
        self._subject = f'Task "{self.name}"'
        # By registry version, if all calls have one spec. `using` copies share the dict.
        self._spec_cache: dict[int, JobSpec] = {}
        if options.get("concurrency_limit") is not None:
            self._declare_limit(options["concurrency_limit"])
        self._call_options: tuple[str, ...] = ()
        self._declaration = self.runner.declaration = Declaration(
            app.registry.app_name, self.options, self._compute_spec, self.runner.signature
        )
        app.registry.add_runnable(self.runner)
        app.registry.meters.update(self.options.costs)
        self.runner.validators.append(self._validate_limits)
        update_wrapper(self, fn, updated=())  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def using(self, **options: Unpack[CallOptions]) -> Self:
        """Return a copy of this task that applies `options` to its calls."""
        validate_options(options, CALL_OPTIONS, f'using() of "{self.name}"')
        copy = object.__new__(type(self))
        copy.__dict__ = self.__dict__.copy()
        copy.options = self.options.merge_options(
            options, self.runner.signature.parameters, self.name
        )
        if not SPEC_OPTIONS.isdisjoint(options):
            copy._spec_cache = {}
            copy._call_options = add_call_options(self._call_options, options)
        return copy

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Store one job, and return its handle once the job is durable."""
        [(job_id, created)] = submit_jobs(
            self.app, [self.prepare_job(args, kwargs)], self.options.connection
        )
        return Job(self.app, job_id, self.runner.signature.result_codec, created)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        jobs = [self.prepare_job(args, kwargs)]
        return self._build_handles(await asubmit_jobs(self.app, jobs, self.options.connection))[0]

    def enqueue_many(self, calls: Iterable[Call]) -> list[Job[R]]:
        """Store a job per call in one transaction. A call is a tuple or a dict of arguments."""
        return self._build_handles(
            submit_jobs(self.app, self._prepare_many(calls), self.options.connection)
        )

    async def aenqueue_many(self, calls: Iterable[Call]) -> list[Job[R]]:
        jobs = self._prepare_many(calls)
        return self._build_handles(await asubmit_jobs(self.app, jobs, self.options.connection))

    def prepare_job(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NewJob:
        """Validate and encode one call, without storing it."""
        signature = self.runner.signature
        arguments = signature.bind_arguments(args, kwargs)
        return self.build_job(arguments, signature.encode_arguments(arguments))

    def build_job(self, arguments: Arguments, text: str) -> NewJob:
        """Build the job for the bound `arguments`, with `text` as its `args`."""
        if (spec := self._spec_cache.get(self.app.registry.version)) is None:
            spec = self._build_spec(self.runner.signature.apply_defaults(arguments))
        return self.options.build_job(spec, text)

    def _compute_spec(
        self, options: JobOptions, arguments: Arguments, code: CodeRequirements = ANY_CODE
    ) -> JobSpec:
        groups = [*render_entries(options.groups, arguments), *self._implicit_groups]
        at_most_once = options.max_attempts == 1
        partition = Partition(
            self.name,
            options.queue,
            options.priority,
            at_most_once=at_most_once,
            code=code,
        ).replace_groups(groups)
        cost = options.compute_cost(arguments)
        return JobSpec(
            partition, cost, options.max_attempts, options.timeout, call_options=self._call_options
        )

    def _build_spec(self, arguments: Arguments) -> JobSpec:
        options, registry = self.options, self.app.registry
        spec = self._compute_spec(options, arguments, self._declaration.code)
        registry.validate_spec(spec, self._subject)
        if options.is_constant:
            self._spec_cache.clear()
            self._spec_cache[registry.version] = spec
        return spec

    def _prepare_many(self, calls: Iterable[Call]) -> list[NewJob]:
        jobs: list[NewJob] = []
        for call in calls:
            try:
                if isinstance(call, tuple):
                    jobs.append(self.prepare_job(call, {}))
                elif isinstance(call, Mapping):
                    jobs.append(self.prepare_job((), call))
                else:
                    raise InvalidValue(
                        f"It must be a tuple of arguments or a dict of keywords, not "
                        f"{format_value(call)}."
                    )
            except InvalidValue as error:
                raise InvalidValue(f"Call {len(jobs)} of enqueue_many: {error}") from error
        return jobs

    def _build_handles(self, stored: list[EnqueueResult]) -> list[Job[R]]:
        app, codec = self.app, self.runner.signature.result_codec
        return [Job(app, job_id, codec, created) for job_id, created in stored]

    def _declare_limit(self, limit: int) -> None:
        """Declare `concurrency_limit` on the task's group, or on "task:NAME" if it has none."""
        groups = [group for entry in self.options.groups for group in entry]
        if len(groups) > 1:
            raise InvalidValue(
                f'The task "{self.name}" has several groups, so it is unclear which one its '
                "concurrency_limit is for. Declare it with app.group(name, concurrency_limit=…)."
            )
        if groups:
            name = re.sub(r"\{[\w.]+\}", "*", groups[0].text)
        else:
            name = f"task:{self.name}"
            self._implicit_groups = [(name,)]
        settings = parse_settings({"concurrency_limit": limit}, f'"{self.name}"')
        self.app.registry.declare_limit(make_group_key(name), settings)

    def _get_function(self) -> Callable[..., Any]:
        """Return the function for a direct call, which a workflow body must not make."""
        if job := get_workflow_context():
            raise InvalidState(
                f'The body of "{job.task}" calls the task "{self.name}" itself, which would run it '
                "under no limit or budget, and again on every replay. Pass it uncalled, as in "
                f"`await wf.step({self.name}, …)`."
            )
        return self.runner.fn

    def _validate_limits(self) -> None:
        """Check that the queue and the groups with constant names are declared."""
        registry = self.app.registry
        registry.get_settings(make_queue_key(self.options.queue), self._subject)
        for group in chain(*self.options.groups):
            if group.is_constant:
                registry.get_settings(make_group_key(group.render_name({})), self._subject)


class SyncTask[**P, R](Task[P, R]):
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._get_function()(*args, **kwargs)
        return result


class AsyncTask[**P, R](Task[P, R]):
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        call: Coroutine[Any, Any, R] = self._get_function()(*args, **kwargs)
        return call
