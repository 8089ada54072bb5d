"""The `App` methods that declare workflows, pipelines and machines, and look up runs.

Imports are deferred, so that a program that only enqueues does not load the workflow code.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, Unpack, overload

from headrace.app.jobs import parse_page, parse_state
from headrace.domain.errors import NotFound
from headrace.domain.records import State
from headrace.domain.validation import validate_name
from headrace.engine.repositories import jobs
from headrace.engine.repositories.listing import Glance
from headrace.serialization.rows import parse_id
from headrace.tasks.app_core import AppCore, make_async
from headrace.workflows.policy.job_kind import is_run

if TYPE_CHECKING:
    from headrace.workflows.definition import DefinitionOptions, WorkflowOptions
    from headrace.workflows.machine import Machine
    from headrace.workflows.persistence.run_listing import RunFilter
    from headrace.workflows.persistence.views import RunStatus
    from headrace.workflows.pipeline import Pipeline
    from headrace.workflows.run import Run
    from headrace.workflows.workflow_definition import Function, WorkflowDefinition


class WorkflowDecorator(Protocol):
    def __call__[**P, R](self, fn: Function[P, R], /) -> WorkflowDefinition[P, R]: ...


class Runs(AppCore):
    @overload
    def workflow[**P, R](
        self, fn: Function[P, R], /, **options: Unpack[WorkflowOptions]
    ) -> WorkflowDefinition[P, R]: ...
    @overload
    def workflow(self, /, **options: Unpack[WorkflowOptions]) -> WorkflowDecorator: ...

    def workflow(self, fn: Any = None, /, **options: Unpack[WorkflowOptions]) -> Any:
        """Make an `async def (wf, …)` a workflow. Use it bare or with options."""
        from headrace.workflows.workflow_definition import WorkflowDefinition

        if fn is None:
            return lambda fn: self.workflow(fn, **options)
        return WorkflowDefinition(self, fn, options)

    def pipeline(self, name: str, **options: Unpack[DefinitionOptions]) -> Pipeline:
        """Declare a workflow whose stages are added with the returned builder."""
        from headrace.workflows.pipeline import Pipeline

        return Pipeline(self, name, options)

    def machine(self, name: str, initial: str, **options: Unpack[DefinitionOptions]) -> Machine:
        """Declare a state machine that starts in `initial`. Add its states with `state()`."""
        from headrace.workflows.machine import Machine

        return Machine(self, name, initial, options)

    def run(self, id: str) -> Run[Any]:
        """Return a handle on the run `id`. Raise `NotFound` if there is none."""
        from headrace.workflows.execution.runner import RunRunner
        from headrace.workflows.run import Run

        run_id = parse_id(id, "run")
        kind, name = self.client.run_read(jobs.get_kind_and_task, run_id)
        if not is_run(kind):
            raise NotFound(f'"{id}" is the id of a {kind}, not of a run.')
        runner = self.registry.runnables.get(f"run:{name}")
        return (
            runner.make_handle(run_id) if isinstance(runner, RunRunner) else Run(self, run_id, None)
        )

    def runs(
        self,
        *,
        workflow: str | None = None,
        state: State | str | None = None,
        tags: Mapping[str, str] | None = None,
        parent_id: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> list[RunStatus]:
        """Return a page of runs, newest first. For the next page, pass the last id as `after`."""
        from headrace.workflows.persistence.run_listing import list_runs

        run_filter = _parse_filters(workflow, state, tags, parent_id)
        return self.client.run_read(list_runs, run_filter, *parse_page(limit, after, "run"))

    def glance_runs(
        self,
        *,
        workflow: str | None = None,
        state: State | str | None = None,
        tags: Mapping[str, str] | None = None,
        parent_id: str | None = None,
        limit: int = 50,
        after: str | None = None,
        thorough: bool = False,
    ) -> Glance[RunStatus]:
        """Like `runs`, but with bounded cost: unless `thorough`, search only recent runs."""
        from headrace.workflows.persistence.run_listing import list_recent_runs

        run_filter = _parse_filters(workflow, state, tags, parent_id)
        page = parse_page(limit, after, "run")
        return self.client.run_read(list_recent_runs, run_filter, *page, thorough)

    arun = make_async(run)
    aruns = make_async(runs)
    aglance_runs = make_async(glance_runs)


def _parse_filters(
    workflow: str | None,
    state: State | str | None,
    tags: Mapping[str, str] | None,
    parent_id: str | None,
) -> RunFilter:
    from headrace.workflows.definition import validate_tags
    from headrace.workflows.persistence.run_listing import RunFilter

    return RunFilter(
        None if workflow is None else validate_name(workflow, "The workflow to filter by"),
        None if state is None else parse_state(state),
        {} if tags is None else validate_tags(tags),
        None if parent_id is None else parse_id(parent_id, "run"),
    )
