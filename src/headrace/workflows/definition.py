"""The base of workflows, pipelines and machines: options, budgets, and dispatch."""

import logging
from collections.abc import Mapping, Sequence
from copy import copy
from datetime import datetime
from typing import Any, Final, Self, Unpack

from headrace.domain.errors import InvalidValue
from headrace.domain.limit_key import make_queue_key
from headrace.domain.permits import CALL_METERS
from headrace.domain.records import ANY_CODE, CodeRequirements, JobSpec, NewJob, NewRun, Partition
from headrace.domain.units import Duration, parse_duration
from headrace.domain.validation import format_value, suggest_name, validate_name, validate_options
from headrace.serialization import Codec
from headrace.serialization.patched_json import PatchedJson
from headrace.serialization.rows import to_json
from headrace.tasks.app_core import AppCore
from headrace.tasks.current_job import job_context
from headrace.tasks.declaration import Declaration, add_call_options
from headrace.tasks.options import Arguments, JobOptions, StoreOptions
from headrace.tasks.submit import asubmit_jobs, submit_jobs
from headrace.tasks.task import Task
from headrace.workflows.execution.replay import Replay
from headrace.workflows.execution.runner import RunRunner
from headrace.workflows.persistence import FEATURE
from headrace.workflows.policy import budget
from headrace.workflows.policy.job_kind import RUN_KIND
from headrace.workflows.policy.journal import count_bytes
from headrace.workflows.run import BudgetOptions, Run, encode_signal
from headrace.workflows.step_groups import StepGroups

MAX_TAGS: Final = 32
MAX_ACTIVATIONS: Final = 1 << 30  # A run's `max_attempts`, which it must never exhaust.


class RunOptions(BudgetOptions, total=False):
    queue: str
    priority: int
    timeout: Duration | None
    step_groups: str | Sequence[str] | None


class DefinitionOptions(RunOptions, total=False):
    stall_timeout: Duration


class WorkflowOptions(DefinitionOptions, total=False):
    name: str
    match_arguments: bool


class DispatchOptions(RunOptions, StoreOptions, total=False):
    delay: Duration | None
    run_at: datetime | None
    tags: Mapping[str, str]


class Definition[H: Run[Any]]:
    """A dispatchable definition whose runs have handles of type `H`."""

    def __init__(
        self, app: AppCore, name: str, overrides: Mapping[str, Any], runner: RunRunner
    ) -> None:
        self.app, self.name, self.runner = app, name, runner
        self._label = f'The workflow "{name}"'
        validate_options(overrides, sorted(DefinitionOptions.__optional_keys__), self._label)
        self.options, self.budgets, self._tags = JobOptions(), budget.Budgets(), dict[str, str]()
        self._step_groups = StepGroups(None, runner.signature, name)
        self._apply_options(overrides)
        self._call_options: tuple[str, ...] = ()
        self._declaration = runner.declaration = Declaration(
            app.registry.app_name, self.options, self._compute_spec
        )
        if "stall_timeout" in overrides:
            runner.stall_timeout = parse_duration(
                overrides["stall_timeout"], f'The stall_timeout of "{name}"'
            )
        app.registry.add_runnable(runner)
        app.registry.features[FEATURE] = True
        runner.validators += [self._validate_references, self._warn_unknown_meters]
        runner.make_handle = self._make_handle

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def using(self, **options: Unpack[DispatchOptions]) -> Self:
        """Return a copy with `options` applied. Tags are added to the existing ones."""
        known_options = sorted(DispatchOptions.__optional_keys__)
        validate_options(options, known_options, f'using() of "{self.name}"')
        configured = copy(self)
        configured._apply_options(options)
        configured._call_options = add_call_options(self._call_options, options)
        return configured

    def prepare_job(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NewJob:
        """Validate and encode the job of one run, without storing it."""
        self._validate_references()
        input_json, initial_state = self._encode_input(args, kwargs)
        requested = budget.Spending(state_bytes=count_bytes(input_json))
        if exceeded := budget.find_overrun(self.budgets, budget.Spending(), requested):
            raise exceeded.build_error("The input", f'a run of "{self.name}"', None)
        spec = self._compute_spec(self.options, {}, self._declaration.code)
        job = self.options.build_job(spec, input_json)
        job.deadline = self.options.timeout
        job.new_run = NewRun(to_json(self.budgets), self._tags, initial_state)
        job.new_run.step_groups = self._step_groups.render_names(self.app.registry, args, kwargs)
        return job

    def _declare_step_groups(
        self, replay: Replay, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Call it as a body starts, so that its run follows a deploy or a new input."""
        job = job_context.get()
        assert job is not None
        if "step_groups" not in job.spec.call_options:
            replay.step_groups = self._step_groups.render_names(self.app.registry, args, kwargs)

    def _compute_spec(
        self, options: JobOptions, arguments: Arguments, code: CodeRequirements = ANY_CODE
    ) -> JobSpec:
        partition = Partition(self.name, options.queue, options.priority, kind=RUN_KIND, code=code)
        return JobSpec(partition, {}, MAX_ACTIVATIONS, call_options=self._call_options)

    def _prepare_dispatch(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], signal: tuple[str, Any] | None
    ) -> list[NewJob]:
        """`signal` is the name and the value of a signal for the holder of the unique key."""
        job = self.prepare_job(args, kwargs)
        if signal is not None:
            label = f'signal_or_dispatch of "{self.name}"'
            if job.unique_key is None:
                raise InvalidValue(f"{label} finds the run by its key. Add .using(unique_key=...).")
            if job.unique_for or job.replacement:
                raise InvalidValue(
                    f"{label} cannot take unique_for, debounce or on_conflict, which would "
                    "discard signals."
                )
            assert job.new_run is not None
            job.new_run.signal = encode_signal(*signal)
        return [job]

    def _dispatch_run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], signal: tuple[str, Any] | None = None
    ) -> H:
        jobs = self._prepare_dispatch(args, kwargs, signal)
        [stored] = submit_jobs(self.app, jobs, self.options.connection)
        return self._make_handle(*stored)

    async def _adispatch_run(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], signal: tuple[str, Any] | None = None
    ) -> H:
        jobs = self._prepare_dispatch(args, kwargs, signal)
        [stored] = await asubmit_jobs(self.app, jobs, self.options.connection)
        return self._make_handle(*stored)

    def _encode_input(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[str, str | None]:
        """Return the input as JSON, and the initial state if this is a machine."""
        raise NotImplementedError

    def _make_handle(self, id: int, created: bool = True) -> H:
        raise NotImplementedError

    def _apply_options(self, overrides: Mapping[str, Any]) -> None:
        self.options = self.options.merge_options(overrides, (), self.name)
        budgets = {name: value for name, value in overrides.items() if name in budget.BUDGET_NAMES}
        self.budgets = self.budgets.apply_overrides(budgets, self._label)
        if "step_groups" in overrides:
            signature = self.runner.signature
            self._step_groups = StepGroups(overrides["step_groups"], signature, self.name)
        if "tags" in overrides:
            self._tags = validate_tags(self._tags | validate_tags(overrides["tags"]))

    def _validate_references(self) -> None:
        """Raise `InvalidValue` for an unknown queue, or a meter name that looks misspelt."""
        self.app.registry.get_settings(make_queue_key(self.options.queue), self._label)
        self._step_groups.validate_constants(self.app.registry)
        for meter in self._list_unknown_meters():
            # A typo must never mean "unlimited". The cutoff is high, as "cents" is near "units".
            candidates = self.app.registry.meters - self.budgets.meters.keys()
            if hint := suggest_name(meter, candidates, min_similarity=0.82):
                raise InvalidValue(
                    f'{self._label} has a budget for the meter "{meter}", which no task names.'
                    f"{hint} A task that only charges it can name it with a cost of 0."
                )

    def _warn_unknown_meters(self) -> None:
        for meter in self._list_unknown_meters():
            logging.getLogger("headrace").warning(
                '%s has a budget for the meter "%s", which no task names in its cost_units. '
                "It counts only permits and charges, so it cannot stop a job before it starts.",
                *(self._label, meter),
                extra={"event": "budget.unknown_meter"},
            )

    def _list_unknown_meters(self) -> list[str]:
        return sorted(self.budgets.meters.keys() - self.app.registry.meters - CALL_METERS)


def validate_tags(tags: object) -> dict[str, str]:
    if not isinstance(tags, Mapping):
        raise InvalidValue(f"Tags must be a dict of text, not {format_value(tags)}.")
    if len(tags) > MAX_TAGS:
        raise InvalidValue(f"A run may have {MAX_TAGS} tags, not {len(tags):,}.")
    return {
        validate_name(name, "The name of a tag"): validate_name(
            value, f"The tag {format_value(name)}"
        )
        for name, value in tags.items()
    }


def encode_dict_argument(args: Sequence[Any], kwargs: Mapping[str, Any], label: str) -> str:
    """Encode the single dict argument of a pipeline or a machine. `label` is for errors."""
    if kwargs or len(args) > 1 or not isinstance(args[0] if args else None, Mapping | None):
        actual = format_value(args[0] if len(args) == 1 and not kwargs else (*args, *kwargs))
        raise InvalidValue(f"{label} must be one dict, not {actual}.")
    return Codec().encode(dict(args[0] or {}) if args else {}, label)


def validate_callee[T](app: AppCore, callee: T, expected_type: type, label: str) -> T:
    """Return `callee`. Raise `InvalidValue` unless it is an `expected_type` that a run can call."""
    if not isinstance(callee, expected_type) or not isinstance(callee, Task | Definition):
        noun = "task" if expected_type is Task else "workflow, a pipeline or a machine"
        hint = ""
        if isinstance(callee, Task | Definition):
            hint = " A task goes to wf.step, and a workflow to wf.call."
        raise InvalidValue(f"{label} takes a {noun}, not {format_value(callee)}.{hint}")
    if callee.app is not app:
        raise InvalidValue(f'{label} cannot take "{callee.name}", which belongs to another app.')
    if callee.options.unique_key is not None or callee.options.connection is not None:
        raise InvalidValue(
            f'{label} cannot take "{callee.name}" with a unique_key or a connection. '
            "A run makes each of its calls once."
        )
    return callee


def prepare_json_job(callee: Task[..., Any] | Definition[Any], value: object) -> NewJob:
    """Prepare a job whose one argument is the JSON `value`, decoded by the callee's annotation.

    `value` may be a `PatchedJson`.
    """
    argument = value if isinstance(value, PatchedJson) else PatchedJson(value)
    if (signature := callee.runner.signature) is None:
        return callee.prepare_job([argument.value], {})
    return callee.prepare_job(*signature.convert_json_argument(argument))
