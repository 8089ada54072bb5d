"""The definition of a workflow, which dispatches its runs and creates their bodies."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import update_wrapper
from inspect import iscoroutinefunction
from typing import Any, Concatenate

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value, validate_name, validate_options
from headrace.serialization import Signature
from headrace.serialization.annotations import reject_unbound_method
from headrace.tasks.app_core import AppCore
from headrace.workflows.body import TypedDefinition, Workflow
from headrace.workflows.definition import WorkflowOptions
from headrace.workflows.execution.errors import ContinueAsNew
from headrace.workflows.execution.futures import Body
from headrace.workflows.execution.replay import Replay
from headrace.workflows.execution.runner import BodyRunner
from headrace.workflows.hold import AcquisitionRunner
from headrace.workflows.run import Run

type Function[**P, R] = Callable[Concatenate[Workflow, P], Coroutine[Any, Any, R]]


class WorkflowDefinition[**P, R](TypedDefinition[P, R]):
    """The return value of `@app.workflow`."""

    def __init__(
        self, app: AppCore, fn: Function[P, R], declared_options: Mapping[str, Any]
    ) -> None:
        options = dict(declared_options)
        name = validate_name(
            options.pop("name", getattr(fn, "__name__", None)), "A workflow's name"
        )
        validate_options(
            options, sorted(WorkflowOptions.__optional_keys__), f'The workflow "{name}"'
        )
        if not iscoroutinefunction(fn):
            raise InvalidValue(f'The workflow "{name}" must be an `async def` with no `yield`.')
        reject_unbound_method(fn, f'The workflow "{name}"')
        self._fn, self._signature = fn, Signature(fn, name, skip=1)
        runner = BodyRunner(app, name, self._create_body, fn)
        runner.matches_arguments = options.pop("match_arguments", True)
        if not isinstance(runner.matches_arguments, bool):
            raise InvalidValue(
                f'The match_arguments of "{name}" must be True or False, not '
                f"{format_value(runner.matches_arguments)}."
            )
        runner.signature = self._signature
        super().__init__(app, name, options, runner)
        app.registry.add_runnable(AcquisitionRunner(name))
        update_wrapper(self, fn, updated=())  # type: ignore[arg-type]

    def dispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> Run[R]:
        """Start a run, and return its handle once it is durable."""
        return self._dispatch_run(args, kwargs)

    async def adispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> Run[R]:
        return await self._adispatch_run(args, kwargs)

    def signal_or_dispatch(
        self, name: str, value: Any, /, *args: P.args, **kwargs: P.kwargs
    ) -> Run[R]:
        """Signal the unfinished run that has the `unique_key`, starting it if there is none."""
        return self._dispatch_run(args, kwargs, (name, value))

    async def asignal_or_dispatch(
        self, name: str, value: Any, /, *args: P.args, **kwargs: P.kwargs
    ) -> Run[R]:
        return await self._adispatch_run(args, kwargs, (name, value))

    def _encode_input(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, None]:
        return self._signature.encode_arguments(self._signature.bind_arguments(args, kwargs)), None

    def _make_handle(self, id: int, created: bool = True) -> Run[R]:
        return Run(self.app, id, self._signature.result_codec, created)

    def _create_body(self, replay: Replay, input_json: str) -> Body:
        """Raises `BadArguments` here, to distinguish it from an error of the body."""
        return self._run_body(replay, *self._signature.decode_arguments(input_json))

    async def _run_body(
        self, replay: Replay, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> str:
        self._declare_step_groups(replay, args, kwargs)
        try:
            result = await self._fn(Workflow(self.app, replay, self._signature), *args, **kwargs)
            return self._signature.result_codec.encode(result, f'The result of "{self.name}"')
        except* ContinueAsNew as group:  # A `TaskGroup` wraps it.
            request: BaseException = group
            while isinstance(request, BaseExceptionGroup):
                request = request.exceptions[0]
        assert isinstance(request, ContinueAsNew)
        replay.continues_as_new = True
        return request.input_json
