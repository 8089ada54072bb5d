"""Pipelines: workflows that are a linear sequence of stages over one state dict."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from headrace.domain.errors import InvalidValue
from headrace.domain.units import Size
from headrace.domain.validation import format_value, suggest_name, validate_name
from headrace.serialization import Codec
from headrace.serialization.patched_json import PatchedJson
from headrace.tasks.app_core import AppCore
from headrace.tasks.task import Task
from headrace.workflows.body import Data, execute_command, execute_for_each
from headrace.workflows.definition import (
    Definition,
    encode_dict_argument,
    prepare_json_job,
    validate_callee,
)
from headrace.workflows.execution.replay import Replay
from headrace.workflows.execution.runner import BodyRunner
from headrace.workflows.fan_out import build_thresholds
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.journal import CallKind
from headrace.workflows.run import Run

type _Thresholds = tuple[int | None, int | None]  # `max_failures` and `min_successes`.


class Pipeline(Definition[Run[Data]]):
    """A builder: each method that adds a stage or sets a budget modifies and returns `self`."""

    def __init__(self, app: AppCore, name: str, options: Mapping[str, Any]) -> None:
        name = validate_name(name, "A pipeline's name")
        super().__init__(app, name, options, BodyRunner(app, name, self._run_stages))
        self._stages: list[Callable[[Replay, PatchedJson], Awaitable[None]]] = []

    def max_transitions(self, count: int) -> Self:
        return self._set_budgets(max_transitions=count)

    def max_for_each_items(self, count: int) -> Self:
        return self._set_budgets(max_for_each_items=count)

    def max_state_bytes(self, size: Size) -> Self:
        return self._set_budgets(max_state_bytes=size)

    def max_cost_units(self, cost: int | Mapping[str, int] | None) -> Self:
        return self._set_budgets(max_cost_units=cost)

    def max_started_workflows(self, count: int) -> Self:
        return self._set_budgets(max_started_workflows=count)

    def then(self, task: Task[..., Any]) -> Self:
        """`task(state)` returns a dict to merge into the state, or `None`."""
        self._stages.append(partial(self._run_step, validate_callee(self.app, task, Task, "then")))
        return self

    def for_each(
        self,
        key: str,
        task: Task[..., Any],
        into: str,
        *,
        max_failures: int | None = None,
        min_successes: int | None = None,
    ) -> Self:
        """`task(item)` for each item of `state[key]`, with the results in `state[into]`."""
        validate_callee(self.app, task, Task, "for_each")
        return self._add_fan_out(CallKind.FOR_EACH, key, task, into, (max_failures, min_successes))

    def start_workflows(
        self,
        key: str,
        workflow: Definition[Any],
        into: str,
        *,
        max_failures: int | None = None,
        min_successes: int | None = None,
    ) -> Self:
        """A child run for each item of `state[key]`, with the results in `state[into]`."""
        validate_callee(self.app, workflow, Definition, "start_workflows")
        return self._add_fan_out(
            CallKind.START_WORKFLOWS, key, workflow, into, (max_failures, min_successes)
        )

    def dispatch(self, state: Mapping[str, Any] | None = None) -> Run[Data]:
        """Start a run, and return its handle once it is durable. Its result is the final state."""
        return self._dispatch_run([state], {})

    async def adispatch(self, state: Mapping[str, Any] | None = None) -> Run[Data]:
        return await self._adispatch_run([state], {})

    def _set_budgets(self, **budgets: object) -> Self:
        self._apply_options(budgets)
        return self

    def _add_fan_out(
        self,
        kind: CallKind,
        key: str,
        callee: Task[..., Any] | Definition[Any],
        into: str,
        thresholds: _Thresholds,
    ) -> Self:
        key, into = (validate_name(name, f"A key of {kind}") for name in (key, into))
        build_thresholds(None, *thresholds)
        self._stages.append(partial(self._run_fan_out, kind, callee, key, into, thresholds))
        return self

    def _encode_input(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, None]:
        return encode_dict_argument(args, kwargs, f'The state of "{self.name}"'), None

    def _make_handle(self, id: int, created: bool = True) -> Run[Data]:
        return Run(self.app, id, None, created)

    async def _run_stages(self, replay: Replay, input_json: str) -> str:
        state = PatchedJson.decode(input_json)
        self._declare_step_groups(replay, [state.value], {})
        for stage in self._stages:
            await stage(replay, state)
        return Codec().encode(state.value, f'The state of "{self.name}"')

    async def _run_step(self, task: Task[..., Any], replay: Replay, state: PatchedJson) -> None:
        job = prepare_json_job(task, state)
        entry = await execute_command(replay, Command(CallKind.STEP, task.name, [job]))
        result = PatchedJson.decode(bytes(entry.value))
        if not isinstance(result.value, dict | None):
            raise InvalidValue(
                f'In the pipeline "{self.name}", "{task.name}" must return a dict or None, '
                f"not {format_value(result.value)}."
            )
        if result.value:
            state.update(result)

    async def _run_fan_out(
        self,
        kind: CallKind,
        callee: Task[..., Any] | Definition[Any],
        key: str,
        into: str,
        thresholds: _Thresholds,
        replay: Replay,
        state: PatchedJson,
    ) -> None:
        prefix = f'In the pipeline "{self.name}", {kind} "{callee.name}"'
        if key not in state.value:
            hint = suggest_name(key, state.value)
            raise InvalidValue(f'{prefix} finds no key "{key}".{hint}')
        source = state.get_item(key)
        if not isinstance(values := source.value, list):
            raise InvalidValue(f'{prefix} needs "{key}" to be a list, not {format_value(values)}.')
        items = list(map(source.get_item, range(len(values))))
        command = Command(kind, callee.name, thresholds=build_thresholds(len(items), *thresholds))
        results = await execute_for_each(replay, command, items, partial(prepare_json_job, callee))
        state.set_item(
            into,
            PatchedJson.from_items([PatchedJson.decode(bytes(item.value)) for item in results]),
        )
