"""Deterministic replay: runs one body over its run's journal."""

import asyncio
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from headrace.domain.errors import InvalidState
from headrace.domain.failure import list_error_chain
from headrace.domain.units import MAX_SECONDS
from headrace.workflows.execution.anyio_threads import reject_anyio_threads
from headrace.workflows.execution.errors import BrokenBody, ForeignAwait
from headrace.workflows.execution.event_loop import BodyLoop, Timer
from headrace.workflows.execution.futures import Body
from headrace.workflows.execution.matching import CallMatcher, is_same_call
from headrace.workflows.execution.ordered_sets import install_ordered_sets
from headrace.workflows.policy.activation import Command, Mismatch, Progress
from headrace.workflows.policy.budget import Spending, build_budget_report
from headrace.workflows.policy.journal import (
    START,
    CallKind,
    CallStatus,
    JournalEntry,
    Problem,
    RunRecord,
    count_bytes,
)

_ORIGIN_ATTRIBUTE = "_headrace_origin"
# The scopes that the current task, or the one that created it, has entered.
_entered_scopes: ContextVar[tuple[int, ...]] = ContextVar("entered_scopes", default=())

install_ordered_sets()


class _CallFuture(asyncio.Future[JournalEntry]):
    """The result of `command`. Cancelling it cancels the call."""

    __slots__ = ("command", "on_cancel")
    command: Command
    on_cancel: Callable[[Command], None]

    def cancel(self, msg: Any = None) -> bool:
        if is_cancelled := super().cancel(msg):
            self.on_cancel(self.command)
        return is_cancelled


class Replay:
    """A body that has received its results up to `position`, and can receive more."""

    def __init__(
        self,
        record: RunRecord,
        create_body: Callable[[Replay, str], Body],
        source_digest: str | None,
        known_patches: Container[str],
    ) -> None:
        """`create_body` builds the body's coroutine from the JSON of its input."""
        reject_anyio_threads()
        self.run_id, started_at = record.id, record.generation_started_at or record.created_at
        self.matcher = CallMatcher(record, source_digest, known_patches)
        self.loop = BodyLoop(started_at, self.tag_error)  # type: ignore[abstract]
        self.metadata: str | None = None  # The JSON that the body last set.
        self.step_groups: tuple[str, ...] | None = None  # `None` if the dispatch chose them.
        self.continues_as_new = False  # Whether the body's result is its next input.
        self.progress_counter = 0  # Read by the stall watchdog.
        self._has_diverged = False  # Whether it raised where the recorded body did not.
        self.record = record
        self._spent = record.spent
        self._create_body = create_body
        self._open_scopes: set[int] = set()
        self._waiting: dict[int, _CallFuture] = {}  # By call number.

    @property
    def position(self) -> int:
        return self.matcher.position

    # Called by the runner

    def is_consistent_with(self, record: RunRecord) -> bool:
        """Return whether `record` includes all that this body has done, so that it can continue."""
        is_journaled = (
            self.position <= record.seen_position
            and self.matcher.last_call_number <= record.last_call_number
        )
        return record.journal_version == self.record.journal_version and is_journaled

    def has_uncommitted_call(self, entries: Iterable[JournalEntry]) -> bool:
        """Return whether one of `entries` has the number of another call that this body awaits."""
        return any(
            not is_same_call(self._waiting[entry.number].command, entry)
            for entry in entries
            if entry.number in self._waiting
        )

    @property
    def awaited_calls(self) -> list[int]:
        """The numbers of the body's calls that have no result yet."""
        return list(self._waiting)

    def deliver_results(self, record: RunRecord, entries: Sequence[JournalEntry]) -> Progress:
        """Deliver the results up to `record.position`, and return the body's progress.

        `entries` has each call that this body has not made yet, and each result that it has not
        received. Raises `BrokenBody`.
        """
        self.record = record
        progress = self.matcher.start_activation(record, entries)
        results = [
            entry
            for entry in entries
            if entry.position is not None and self.position < entry.position <= record.position
        ]
        results.sort(key=lambda result: result.position or 0)
        loop = self.loop
        with loop:
            if self.position < START:
                start = results.pop(0)
                input_json = bytes(start.value).decode()
                self._spent = start.spent or Spending(state_bytes=count_bytes(input_json))
                loop.start_body(self._create_body(self, input_json))
                self._run_position(START)
            for entry in results:
                if not loop.has_ended:
                    self._deliver_result(entry)
        self.matcher.finish_activation(self._waiting)
        if not loop.has_ended:
            if not self._waiting:
                raise ForeignAwait("a future or lock that no `wf` call or timer can complete")
        elif loop.error is not None:
            progress = self._build_failed_progress(loop.error, progress)
            numbers = [command.number for command in progress.commands]
            self.matcher.last_call_number = max([record.last_call_number, *numbers])
        else:
            progress.result, progress.continues_as_new = loop.result, self.continues_as_new
        progress.step_groups = self.step_groups
        if self.metadata not in (None, record.metadata):
            number = self.matcher.last_call_number = self.matcher.last_call_number + 1
            command = Command(CallKind.METADATA, "", note=self.metadata, number=number)
            progress.commands.append(command)
        return progress

    def close(self) -> None:
        """Discard the body. Its `finally` blocks run, but their calls start nothing."""
        self._waiting = {}
        with self.loop:
            self.loop.close()

    # Called by the body

    def start_call(self, command: Command) -> asyncio.Future[JournalEntry]:
        """Return the future of the entry that resolves `command`."""
        call = _CallFuture(loop=self.loop)
        call.command, call.on_cancel = command, self._abandon_command
        if self.post_command(command):
            self.progress_counter += 1
            self._waiting[command.number] = call
        return call

    def post_command(self, command: Command) -> bool:
        """Journal `command` with no wait for a result. Return whether the body may continue."""
        if not self.loop.check_open():
            return False
        if (active_error := sys.exception()) is not None:
            self.tag_error(active_error)
        if self._open_scopes and not command.scope:
            command.scope = max(self._list_scopes(), default=command.scope)
        try:
            self.matcher.match_command(command)
        except BrokenBody as error:
            self.loop.abort(error)  # The body stays suspended, and cannot catch it.
            return False
        return True

    def enter_scope(self, scope: int) -> None:
        """Make the calls of the current task, and of the tasks that it creates, part of `scope`."""
        _entered_scopes.set((*self._list_scopes(), scope))
        self._open_scopes.add(scope)

    def exit_scope(self, scope: int) -> None:
        self._open_scopes.remove(scope)

    def _list_scopes(self) -> list[int]:
        return [scope for scope in _entered_scopes.get() if scope in self._open_scopes]

    def validate_restart(self) -> None:
        """Raise `InvalidState` if `wf.continue_as_new` would lose a hold or a call."""
        if self._open_scopes:
            raise InvalidState(
                "wf.continue_as_new cannot be called inside wf.hold_limits. Leave the block first."
            )
        for call in self._waiting.values():
            if call.command.kind is not CallKind.TIMEOUT:
                raise InvalidState(
                    f"wf.continue_as_new cannot be called while the {call.command} is unfinished. "
                    "Await that call first, or cancel its task."
                )

    def tag_error(self, error: BaseException) -> None:
        """Tag `error` with the current position, where a retry resumes if `error` ends the run."""
        with suppress(AttributeError):
            if vars(error).get(_ORIGIN_ATTRIBUTE, (None,))[0] != self.run_id:
                vars(error)[_ORIGIN_ATTRIBUTE] = (self.run_id, self.position)

    def get_time(self) -> float:
        return self.loop.now

    def get_budget_report(self) -> dict[str, dict[str, Any]]:
        return build_budget_report(self.record.get_budgets_at(self.position), self._spent)

    # Between the loop and the matcher

    def _deliver_result(self, entry: JournalEntry) -> None:
        """Resume the task that awaits `entry`, and run the body until it suspends again."""
        assert entry.position is not None and entry.ended_at is not None and entry.spent
        if (call := self._waiting.pop(entry.number, None)) is None:
            return  # The body abandoned this call, or has not made it since a retry.
        self._spent, self.loop.now = entry.spent, max(self.loop.now, entry.ended_at)
        call.set_result(self.matcher.reorder_result(entry))
        self._run_position(entry.position)

    def _run_position(self, position: int) -> None:
        loop = self.loop
        self.progress_counter += 1
        self.matcher.start_position(position)
        loop.run_ready()
        # Timers are journaled last, so one that is cancelled before the body suspends is free.
        while loop.new_timers and not loop.has_ended:
            timers, loop.new_timers = loop.new_timers, []
            for timer in timers:
                self._start_timer(timer)
            loop.run_ready()
        if isinstance(loop.fatal_error, BrokenBody):
            raise loop.fatal_error
        error = None
        if loop.has_ended:
            error = loop.error
            for call in list(self._waiting.values()):
                self._abandon_command(call.command)
        self.matcher.finish_position(error)
        self._has_diverged = error is not None and self.matcher.is_replaying

    def _start_timer(self, timer: Timer) -> None:
        seconds = timer.when() - self.loop.now
        if timer.cancelled() or seconds > MAX_SECONDS:
            return
        if seconds > 0:
            kind = CallKind.SLEEP if timer.is_sleep else CallKind.TIMEOUT
            timer.call = self.start_call(Command(kind, "", seconds=seconds))
            timer.call.add_done_callback(partial(self._finish_timer, timer))
        else:
            self.loop.call_soon(timer.fire)

    def _finish_timer(self, timer: Timer, call: asyncio.Future[JournalEntry]) -> None:
        if call.cancelled():
            return
        if (problem := call.result().problem) and problem.status is not CallStatus.TIMED_OUT:
            # A budget refused it. A timer has no caller to raise in, so the run fails.
            self.tag_error(error := problem.to_exception())
            self.loop.abort(error)
        else:
            timer.fire()

    def _abandon_command(self, command: Command) -> None:
        if self._waiting.pop(command.number, None) is not None:
            self.progress_counter -= 1  # A loop that cancels each call that it makes has stalled.
            self.matcher.abandon_command(command)

    def _build_failed_progress(self, error: BaseException, progress: Progress) -> Progress:
        """Build the progress that fails the run. It starts no call, so a retry repeats them."""
        record = self.record
        positions = [
            position
            for linked in _list_linked_errors(error)
            for run_id, position in [vars(linked).get(_ORIGIN_ATTRIBUTE, (None, START))]
            if run_id == self.run_id
        ]
        return Progress(
            record.epoch,
            record.seen_position,
            progress.list_cleanups(),
            abandoned_calls=[
                number for number in progress.abandoned_calls if number <= record.last_call_number
            ],
            problem=Problem.from_exception(error),
            problem_position=min(positions, default=None),
            mismatch=Mismatch.DIVERGED if self._has_diverged else Mismatch.NONE,
        )


def _list_linked_errors(error: BaseException) -> list[BaseException]:
    """Return `error`, its chain, and likewise the members of the exception groups among them."""
    errors, pending = {}, [error]
    while pending:
        for linked in list_error_chain(pending.pop()):
            if id(linked) not in errors:
                errors[id(linked)] = linked
                pending += linked.exceptions if isinstance(linked, BaseExceptionGroup) else ()
    return list(errors.values())
