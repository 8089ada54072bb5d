"""State machines: declaring them, and sending events to their runs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Self

from headrace.database.transaction import Transaction
from headrace.domain.errors import InvalidEvent, InvalidState, InvalidValue, NotFound
from headrace.domain.units import Duration, parse_duration
from headrace.domain.validation import format_value, validate_name
from headrace.engine.lock import run_locked
from headrace.engine.repositories import jobs, unique_keys
from headrace.serialization import decode_json
from headrace.serialization.emit import validate_machine_data
from headrace.serialization.rows import parse_id
from headrace.tasks.app_core import AppCore, make_async
from headrace.tasks.task import Task
from headrace.workflows.definition import (
    Definition,
    encode_dict_argument,
    prepare_json_job,
    validate_callee,
)
from headrace.workflows.execution.runner import MachineRunner
from headrace.workflows.persistence import machines, signals
from headrace.workflows.persistence.signals import Signal
from headrace.workflows.policy.activation import Activation
from headrace.workflows.policy.job_kind import RUN_KIND
from headrace.workflows.policy.journal import Event
from headrace.workflows.policy.machine_definition import (
    Action,
    Data,
    MachineDefinition,
    StateDefinition,
    Transition,
)
from headrace.workflows.policy.machine_interpreter import MachineInterpreter
from headrace.workflows.run import Run, build_signal

type Target = str | Transition | Sequence[str | Transition]


class MachineRun(Run[Data]):
    """A handle on a machine's run. Its result is the machine's final data."""

    __slots__ = ("_definition",)

    def __init__(
        self, app: AppCore, run_id: int, definition: MachineDefinition, created: bool = True
    ) -> None:
        super().__init__(app, run_id, None, created)
        self._definition = definition

    def send(
        self,
        event: str,
        data: Mapping[str, Any] | None = None,
        event_id: str | None = None,
        *,
        connection: Any = None,
    ) -> None:
        """Apply `event` and merge `data`, or raise `InvalidEvent` and change nothing."""
        client = self._app.client
        signal = build_signal(self._job_id, event, validate_machine_data(data), event_id)
        if connection is not None:
            client.write_on_connection(connection, self._post_event, signal)
            return
        # Optimistic concurrency: guards are user code, so they run outside the admission lock.
        while snapshot := client.run_read(machines.read_machine, signal.run_id, signal.event_id):
            activation, inbox_events = snapshot
            if inbox_events:
                run_locked(client, signals.deliver_inbox)
                continue
            progress = self._interpret_event(activation, [], signal).finish_progress(
                starts_action=False
            )
            if run_locked(
                client, machines.commit_progress, activation.record, progress, signal.event_id
            ):
                return

    async def asend(
        self,
        event: str,
        data: Mapping[str, Any] | None = None,
        event_id: str | None = None,
        *,
        connection: Any = None,
    ) -> None:
        if connection is None:
            await make_async(MachineRun.send)(self, event, data, event_id)
        else:
            signal = build_signal(self._job_id, event, validate_machine_data(data), event_id)
            await self._app.client.awrite_on_connection(connection, self._post_event, signal)

    def why(self) -> str:
        status = self.status()
        if status.current and status.finished_at is None:
            try:
                self._definition.get_state(status.current)
            except InvalidState as error:
                return str(error)
        return super().why()

    def _post_event(self, tx: Transaction, signal: Signal) -> None:
        """Validate `signal` against the machine's state, then store it in the inbox."""
        if snapshot := machines.read_machine(tx, signal.run_id, signal.event_id):
            self._interpret_event(*snapshot, signal)
            signals.post_signal(tx, signal)

    def _interpret_event(
        self, activation: Activation, inbox_events: Sequence[Event], signal: Signal
    ) -> MachineInterpreter:
        """Apply unseen results, `inbox_events` and `signal` in memory, or raise `InvalidEvent`."""
        assert activation.record.machine_state is not None
        self._definition.get_state(activation.record.machine_state.current)
        interpreter = MachineInterpreter(self._definition, activation)
        interpreter.apply_results()
        if problem := interpreter.progress.problem:
            raise InvalidState(
                f"The {activation.record} takes no more events, as it fails: {problem.failure}"
            )
        for inbox_event in inbox_events:
            with suppress(InvalidEvent):
                interpreter.send_event(inbox_event)
        interpreter.send_event(Event(signal.name, decode_json(signal.body)))
        return interpreter


class Machine(Definition[MachineRun]):
    def __init__(self, app: AppCore, name: str, initial: str, options: Mapping[str, Any]) -> None:
        name = validate_name(name, "A machine's name")
        self._definition = MachineDefinition(
            name, validate_name(initial, f'The initial state of "{name}"'), {}
        )
        super().__init__(app, name, options, MachineRunner(self._definition))

    def state(
        self,
        name: str,
        *,
        on: Mapping[str, Target] | None = None,
        action: Task[..., Any] | None = None,
        after: tuple[Duration, str] | None = None,
        defer: Iterable[str] = (),
        final: bool = False,
    ) -> Self:
        """Declare a state. Its targets may be declared later."""
        label = f'The state "{validate_name(name, "The name of a state")}" of "{self.name}"'
        if name in self._definition.states:
            raise InvalidValue(f"{label} is declared twice.")
        if not isinstance(on, Mapping | None):
            raise InvalidValue(f"{label}: `on` must be a dict of targets, not {format_value(on)}.")
        names = [defer] if isinstance(defer, str) else defer
        deferred = frozenset(validate_name(event, f"{label}: an event") for event in names)
        if final and (on or after or deferred):
            raise InvalidValue(f"{label} is final, so it can have no `on`, `after` or `defer`.")
        entry_action = None
        if action is not None:
            validate_callee(self.app, action, Task, f"{label}: `action`")
            action.runner.signature.bind_arguments([{}], {})
            entry_action = Action(action.name, partial(prepare_json_job, action))
        targets = {
            validate_name(event, f"{label}: an event"): _parse_transitions(target, label)
            for event, target in (on or {}).items()
        }
        self._definition.states[name] = StateDefinition(
            targets, entry_action, _parse_after(after, label), deferred, final
        )
        return self

    def dispatch(self, data: Mapping[str, Any] | None = None) -> MachineRun:
        """Start a run in the initial state, and return its handle once it is durable."""
        return self._dispatch_run([data], {})

    async def adispatch(self, data: Mapping[str, Any] | None = None) -> MachineRun:
        return await self._adispatch_run([data], {})

    def get(self, id: str | None = None, *, unique_key: str | None = None) -> MachineRun:
        """Return a run of this machine: by `id`, or the latest one with `unique_key`."""
        if (id is None) == (unique_key is None):
            raise InvalidValue("get() takes an id or a unique_key.")
        self._validate_references()
        client = self.app.client
        if unique_key is not None:
            key = validate_name(unique_key, "The unique_key")
            find_owner = unique_keys.find_key_owner
            run_id = client.run_read(find_owner, self.app.name, RUN_KIND, self.name, key)
            if run_id is None:
                raise NotFound(f'No run of "{self.name}" has the unique_key {format_value(key)}.')
        else:
            run_id = parse_id(id, "run")
            if client.run_read(jobs.get_kind_and_task, run_id) != (RUN_KIND, self.name):
                raise NotFound(f'"{id}" is not the id of a run of "{self.name}".')
        return self._make_handle(run_id)

    aget = make_async(get)

    def _encode_input(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, str]:
        input_json = encode_dict_argument(args, kwargs, f'The data of "{self.name}"')
        validate_machine_data(args[0] if args else None)
        return input_json, self._definition.initial

    def _make_handle(self, id: int, created: bool = True) -> MachineRun:
        return MachineRun(self.app, id, self._definition, created)

    def _validate_references(self) -> None:
        super()._validate_references()
        self._definition.validate_targets()


def _parse_transitions(target: Target, label: str) -> tuple[Transition, ...]:
    targets: Sequence[Any] = target if isinstance(target, list | tuple) else [target]
    transitions = [item if isinstance(item, Transition) else Transition(item) for item in targets]
    for transition in transitions:
        validate_name(transition.target, f"{label}: a target")
        guard = transition.guard
        if guard is not None and (not callable(guard) or iscoroutinefunction(guard)):
            raise InvalidValue(
                f"{label}: a guard must be a plain function, not {format_value(guard)}."
            )
    return tuple(transitions)


def _parse_after(after: object, label: str) -> tuple[float, str] | None:
    if after is None:
        return None
    if not isinstance(after, tuple | list) or len(after) != 2:
        raise InvalidValue(
            f"{label}: `after` must be (duration, target), not {format_value(after)}."
        )
    duration = parse_duration(after[0], f"{label}: `after`")
    return duration, validate_name(after[1], f"{label}: a target")
