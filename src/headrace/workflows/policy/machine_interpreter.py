"""Applies events, action results and timers to a machine's state, with no I/O."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial

import msgspec

from headrace.domain.errors import InvalidEvent, InvalidValue
from headrace.domain.validation import format_value
from headrace.serialization import decode_json
from headrace.serialization.emit import Emit
from headrace.serialization.rows import to_json
from headrace.workflows.policy.activation import Activation, Command, Progress
from headrace.workflows.policy.budget import Spending, find_overrun
from headrace.workflows.policy.journal import (
    CallKind,
    CallStatus,
    Event,
    JournalEntry,
    MachineState,
    Problem,
)
from headrace.workflows.policy.machine_definition import MachineDefinition

ERROR_EVENT = "error"  # Sent to the machine when an action fails.


class MachineInterpreter:
    """Computes the `progress` that one activation, or one `send`, makes on a machine."""

    def __init__(self, definition: MachineDefinition, activation: Activation) -> None:
        assert activation.record.machine_state is not None
        self._definition, self._activation, self._record = definition, activation, activation.record
        self._now = self._record.created_at
        self._transition_count = self._record.spent.transitions
        self.machine: MachineState = msgspec.structs.replace(activation.record.machine_state)
        self.progress = Progress(
            self._record.epoch, self._record.seen_position, machine_state=self.machine
        )

    def apply_results(self) -> None:
        """Apply the unseen results and the expired timer, in order. An error fails the run."""
        try:
            if not self.machine.entered:
                self._enter_state(self.machine.current)
            for entry in self._activation.results:
                assert entry.position is not None and entry.ended_at is not None
                self._advance_clock(entry.ended_at)
                self._apply_atomically(partial(self._apply_entry, entry))
                self.progress.seen_position = entry.position
            self.progress.seen_position = self._record.position
            self._advance_clock(self._activation.now)
        except Exception as error:
            self.progress.problem = Problem.from_exception(error)

    def send_event(self, event: Event) -> None:
        """Accept or defer `event`, or raise `InvalidEvent`."""
        if not self._offer_event(event):
            raise self._build_invalid_event(event)

    def finish_progress(self, *, starts_action: bool) -> Progress:
        """Return `progress`, after starting the due action or ending the run in a final state."""
        machine, progress = self.machine, self.progress
        if progress.problem:
            return progress
        state = self._definition.get_state(machine.current)
        # A new action waits for the previous one to stop. A retried action reuses its call number.
        has_stopped = not self._record.stopping_job_ids and not progress.abandoned_calls
        should_start = (
            self._record.resuming if machine.action_number else machine.action_due and has_stopped
        )
        if state.action is None:
            machine.action_due = False
        elif should_start and starts_action:
            job = state.action.prepare_job(machine.data)
            command = self._add_command(Command(CallKind.ACTION, state.action.name, [job]))
            machine.action_number = command.number = machine.action_number or command.number
            machine.action_due = False
        if state.final and not machine.action_due and not machine.action_number:
            progress.result = to_json(machine.data)
        return progress

    def _apply_atomically(self, change: Callable[[], None]) -> None:
        """Call `change`, and undo it if it raises, so that a retry finds no partial change."""
        snapshot = msgspec.structs.replace(self.machine)
        command_count = len(self.progress.commands)
        abandoned_count = len(self.progress.abandoned_calls)
        try:
            change()
        except Exception:
            self.machine = self.progress.machine_state = snapshot
            del self.progress.commands[command_count:]
            del self.progress.abandoned_calls[abandoned_count:]
            raise

    def _advance_clock(self, timestamp: float) -> None:
        """Advance the clock to `timestamp`, and take the `after` transition if it is due."""
        self._now = max(self._now, timestamp)
        after = self._definition.get_state(self.machine.current).after
        if self.machine.deadline is not None and self.machine.deadline <= self._now:
            if after is None:
                self.machine.deadline = None
            else:
                self._apply_atomically(lambda: self._transition_to(after[1], "after"))

    def _apply_entry(self, entry: JournalEntry) -> None:
        if entry.kind is CallKind.EVENT:
            event = Event(entry.name, decode_json(bytes(entry.value)))
            if not self._offer_event(event):
                self._record_rejection(event)
        # The result of an action from an earlier visit changes nothing.
        elif entry.kind is CallKind.ACTION and entry.number == self.machine.action_number:
            self.machine.action_number = 0
            if entry.problem is None:
                self._apply_action_result(entry.name, decode_json(bytes(entry.value)))
            elif entry.problem.status is CallStatus.REFUSED or not self._offer_event(
                Event(ERROR_EVENT, {})
            ):
                raise entry.problem.to_exception()

    def _apply_action_result(self, action: str, result: object) -> None:
        """Emit the event, or merge the dict, that `action` returned."""
        if emit := Emit.from_result(result):
            event = Event(emit.event, emit.data)
            if self._offer_event(event):
                return
            if event.name not in self._definition.get_state(self.machine.current).on:
                raise self._build_invalid_event(event)
            self._record_rejection(event)
        elif isinstance(result, dict):
            self.machine.data = self.machine.data | result
            self._check_size()
        elif result is not None:
            raise InvalidValue(
                f'The action "{action}" must return None, a dict or an Emit, not '
                f"{format_value(result)}."
            )

    def _offer_event(self, event: Event) -> bool:
        """Accept or defer `event`. Return `False` if the current state does neither."""
        if target := self._select_target(event):
            self.machine.data = self.machine.data | event.data
            self._transition_to(target, event.name)
        elif event.name in self._definition.get_state(self.machine.current).defer:
            self.machine.deferred = [*self.machine.deferred, event]
            self._add_note(CallKind.DEFERRED, event.name, state=self.machine.current)
        else:
            return False
        self._check_size()
        return True

    def _select_target(self, event: Event) -> str | None:
        """Return the first target for `event` whose guard passes, or `None`."""
        for transition in self._definition.get_state(self.machine.current).on.get(event.name, ()):
            # A copy, so that a guard cannot modify the data.
            if transition.guard is None or transition.guard(
                deepcopy(self.machine.data | event.data)
            ):
                return transition.target
        return None

    def _transition_to(self, target: str | None, event: str) -> None:
        """Transition to `target`, then replay the deferred events, which may transition further."""
        machine = self.machine
        while target is not None:
            self._check_budgets(f'The move from "{machine.current}" to "{target}"', transitions=1)
            self._add_note(CallKind.TRANSITION, event, source=machine.current, target=target)
            self._enter_state(target)
            remaining, still_deferred, target = iter(machine.deferred), [], None
            for deferred_event in remaining:
                if target := self._select_target(deferred_event):
                    machine.data, event = machine.data | deferred_event.data, deferred_event.name
                    break
                if deferred_event.name in self._definition.get_state(machine.current).defer:
                    still_deferred.append(deferred_event)
                else:
                    self._record_rejection(deferred_event)
            machine.deferred = [*still_deferred, *remaining]

    def _enter_state(self, name: str) -> None:
        machine, state = self.machine, self._definition.get_state(name)
        if machine.action_number:
            self.progress.abandoned_calls.append(machine.action_number)
        machine.current, machine.entered, machine.accepted_events = name, True, list(state.on)
        machine.action_number, machine.action_due = 0, state.action is not None
        machine.deadline = self._now + state.after[0] if state.after else None

    def _check_size(self) -> None:
        self._check_budgets("The machine's data", state_bytes=self.machine.size)

    def _check_budgets(self, subject: str, transitions: int = 0, state_bytes: int = 0) -> None:
        """Count `transitions`. Raise `BudgetExceeded` if they or `state_bytes` do not fit."""
        requested = Spending(transitions, state_bytes=state_bytes)
        if exceeded := find_overrun(
            self._record.budgets, Spending(self._transition_count), requested
        ):
            raise exceeded.build_error(subject, str(self._record), self._record.id)
        self._transition_count += transitions

    def _record_rejection(self, event: Event) -> None:
        reason = str(self._build_invalid_event(event))
        self._add_note(CallKind.REJECTED, event.name, state=self.machine.current, reason=reason)

    def _add_note(self, kind: CallKind, name: str, **details: str) -> None:
        """Add an informational journal entry whose value is `details`."""
        self._add_command(Command(kind, name, note=to_json(details)))

    def _add_command(self, command: Command) -> Command:
        command.number = self._record.last_call_number + len(self.progress.commands) + 1
        self.progress.commands.append(command)
        return command

    def _build_invalid_event(self, event: Event) -> InvalidEvent:
        current = self.machine.current
        on = self._definition.get_state(current).on
        prefix = f'The machine "{self._definition.name}" is in the state "{current}"'
        if event.name in on:
            return InvalidEvent(current, f'{prefix}, whose guard refuses "{event.name}".')
        return InvalidEvent(
            current, f'{prefix}, which does not take "{event.name}". {_format_accepted_events(on)}'
        )


def _format_accepted_events(events: Iterable[str]) -> str:
    names = ", ".join(f'"{name}"' for name in events)
    return f"It takes {names}." if names else "It takes no event."
