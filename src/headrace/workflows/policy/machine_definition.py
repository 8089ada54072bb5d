"""A state machine's definition: its states, transitions and actions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.domain.errors import InvalidState, InvalidValue
from headrace.domain.records import NewJob
from headrace.domain.validation import suggest_name

type Data = dict[str, Any]


@dataclass(frozen=True)
class Transition:
    """A target state, taken only if `guard(data)` is true. The data includes the event's."""

    target: str
    guard: Callable[[Data], object] | None = None


@dataclass(frozen=True)
class Action:
    name: str
    prepare_job: Callable[[Data], NewJob]


@dataclass(frozen=True)
class StateDefinition:
    on: Mapping[str, tuple[Transition, ...]]
    action: Action | None
    after: tuple[float, str] | None
    defer: frozenset[str]
    final: bool


@dataclass(frozen=True)
class MachineDefinition:
    name: str
    initial: str
    states: dict[str, StateDefinition]

    def validate_targets(self) -> None:
        """Raise `InvalidValue` if the initial state or a target is not declared."""
        references = [("starts in", self.initial)]
        for name, state in self.states.items():
            targets = [
                transition.target for transitions in state.on.values() for transition in transitions
            ]
            targets += [state.after[1]] if state.after else []
            references += [(f'goes from "{name}" to', target) for target in targets]
        for description, target in references:
            if target not in self.states:
                raise InvalidValue(
                    f'The machine "{self.name}" {description} "{target}", which is not one of its '
                    f"states.{suggest_name(target, self.states)}"
                )

    def get_state(self, name: str) -> StateDefinition:
        """Return the state `name`. Raise `InvalidState` if the code no longer declares it."""
        if name not in self.states:
            raise InvalidState(
                f'This run is in the state "{name}", which the machine "{self.name}" no longer '
                "has. Its data is kept. Put the state back in the code to continue."
            )
        return self.states[name]
