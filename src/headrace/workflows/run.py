"""A handle on one run."""

from typing import TYPE_CHECKING, Any, Final, TypedDict, Unpack

from headrace.domain.failure import Failure
from headrace.domain.records import State
from headrace.domain.validation import validate_integer, validate_name
from headrace.engine.hooks import Explanation
from headrace.engine.lock import run_locked
from headrace.serialization.value import get_class_codec
from headrace.tasks.app_core import make_async
from headrace.tasks.current_job import require_outside_workflow
from headrace.tasks.job import Handle
from headrace.workflows.persistence import commands, run_history, run_status, signals, views
from headrace.workflows.persistence.explain import explain_run
from headrace.workflows.persistence.signals import Signal
from headrace.workflows.policy.journal import Problem

if TYPE_CHECKING:
    from collections.abc import Mapping

    from headrace.domain.units import Size

NO_LIMIT: Final = 1 << 53


class BudgetOptions(TypedDict, total=False):
    max_transitions: int
    max_for_each_items: int
    max_state_bytes: Size
    max_cost_units: int | Mapping[str, int] | None
    max_started_workflows: int


def encode_signal(name: str, value: Any) -> tuple[str, str]:
    """Return the validated `name`, and `value` as JSON."""
    require_outside_workflow()
    name = validate_name(name, "The name of a signal or an event")
    # The `type` of the `wait_for` is not known here, so encode by the value's type.
    value_type: type = type(value)
    return name, get_class_codec(value_type).encode(value, f'The value of "{name}"')


def build_signal(run_id: int, name: str, value: Any, event_id: str | None) -> Signal:
    name, body = encode_signal(name, value)
    event_id = None if event_id is None else validate_name(event_id, "The event_id")
    return Signal(run_id, name, body, event_id)


class Run[R](Handle[R]):
    """`result` raises `BudgetExceeded`, `RunFailed`, `Cancelled` or `TimeoutError`."""

    __slots__ = ()
    noun = "run"

    def status(self) -> views.RunStatus:
        return self._app.client.run_read(run_status.load_status, self._job_id)

    def _explain_state(self) -> Explanation:
        """Explain what the run waits for, recursively through its jobs and children."""
        return self._app.client.run_read(
            explain_run, self._job_id, self._app.registry.get_local_manifest()
        )

    def history(self, *, limit: int | None = None, after: int = 0) -> list[views.Call]:
        """Return the calls in order. For the next page, pass the last `number` as `after`."""
        count = NO_LIMIT if limit is None else validate_integer(limit, "The limit", 1)
        return self._app.client.run_read(
            run_history.load_history, self._job_id, count, validate_integer(after, "after")
        )

    def tree(self, *, calls: int = 50, runs: int = 50) -> views.RunTree:
        """Return the run and its descendants, up to `runs` in all, each with its latest `calls`."""
        bounds = validate_integer(calls, "calls", 1), validate_integer(runs, "runs", 1)
        return self._app.client.run_read(run_history.load_tree, self._job_id, *bounds)

    def signal(
        self, name: str, value: Any = True, event_id: str | None = None, *, connection: Any = None
    ) -> None:
        """Deliver `value` to the body's `wait_for(name)`, buffering it until that call is made."""
        signal = build_signal(self._job_id, name, value, event_id)
        if connection is None:
            run_locked(self._app.client, signals.send_signal, signal)
        else:
            self._app.client.write_on_connection(connection, signals.post_signal, signal)

    async def asignal(
        self, name: str, value: Any = True, event_id: str | None = None, *, connection: Any = None
    ) -> None:
        if connection is None:
            await make_async(Run.signal)(self, name, value, event_id)
        else:
            signal = build_signal(self._job_id, name, value, event_id)
            await self._app.client.awrite_on_connection(connection, signals.post_signal, signal)

    def cancel(self) -> bool:
        """Cancel the run with its steps and descendants. Return whether it was unfinished."""
        return run_locked(self._app.client, commands.cancel_run, self._job_id)

    def retry(self, *, from_call: int | None = None, **budgets: Unpack[BudgetOptions]) -> None:
        """Resume a failed or cancelled run, with `budgets` replacing its current ones.

        The call with the number `from_call` in `history()`, and all later ones, are made again.
        """
        if from_call is not None:
            from_call = validate_integer(from_call, "from_call", 1)
        run_locked(self._app.client, commands.retry_run, self._job_id, budgets, from_call)

    def delete(self) -> None:
        """Cancel the run, and delete it with its jobs and descendants."""
        run_locked(self._app.client, commands.delete_run, self._job_id)

    def _build_error(self, failure: Failure) -> Exception:
        return Problem.from_final_state(
            State.FAILED, failure, self._job_id, of_run=True
        ).to_exception()

    astatus = make_async(status)
    ahistory = make_async(history)
    atree = make_async(tree)
    acancel = make_async(cancel)
    aretry = make_async(retry)
    adelete = make_async(delete)
