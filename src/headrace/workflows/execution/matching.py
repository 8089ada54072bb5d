"""Matches a body's calls to its run's journal. It does not depend on how the body is scheduled.

A call matches the entry with its cause and ordinal (see `policy.journal`), if the kind, name and
size are equal and `policy.arguments` accepts the arguments.
"""

from collections.abc import Container, Iterable

from msgspec import Raw
from msgspec.structs import replace

from headrace.domain.failure import Failure
from headrace.serialization.rows import to_json
from headrace.workflows.execution.errors import BodyChanged
from headrace.workflows.policy.activation import Command, Mismatch, Progress
from headrace.workflows.policy.arguments import (
    ArgumentChecker,
    ArgumentMismatch,
    ItemOrder,
    NondeterministicArguments,
    find_item_order,
)
from headrace.workflows.policy.journal import (
    START,
    CallKind,
    CallStatus,
    JournalEntry,
    RunRecord,
    decode_items,
)


class CallMatcher:
    """The matching state of one execution of a body.

    An activation calls `start_activation`; then, for each result that resumes the body,
    `start_position`, `match_command` for each call, and `finish_position`; then
    `finish_activation`. The last three raise `BodyChanged`.
    """

    def __init__(
        self, record: RunRecord, source_digest: str | None, known_patches: Container[str]
    ) -> None:
        """With no `source_digest`, arguments are neither recorded nor checked."""
        self._known_patches = known_patches
        self.position = START - 1  # Of the latest result that the body has received.
        self.last_call_number = START - 1
        self._checker = None if source_digest is None else ArgumentChecker(source_digest)
        self._patches: dict[str, bool] = {}
        self._item_orders: dict[int, ItemOrder] = {}  # By call number.
        self._ordinal = 0
        # Reset by each activation.
        self._record = record
        self._progress = Progress(record.epoch, record.seen_position)
        self._recorded: dict[tuple[int, int], JournalEntry] = {}  # By cause and ordinal.
        self._reissued_commands: list[Command] = []

    def start_activation(self, record: RunRecord, entries: Iterable[JournalEntry]) -> Progress:
        """Expect the calls in `entries` that the body has not made. Return the progress to fill."""
        self._record, self._progress = record, Progress(record.epoch, record.position)
        for entry in entries:
            if entry.cause is not None and entry.number > self.last_call_number:
                self._recorded[entry.cause, entry.ordinal] = entry
        self.last_call_number = record.last_call_number
        return self._progress

    def start_position(self, position: int) -> None:
        self.position, self._ordinal = position, 0

    def match_command(self, command: Command) -> None:
        """Give `command` the number of its entry, or add it to the progress as a new call."""
        command.cause, command.ordinal = key = self.position, self._ordinal
        self._ordinal += 1
        entry = self._recorded.pop(key, None)
        if self._checker:
            self._checker.add_digests(command)
        try:
            if entry and _get_shape(entry) == _get_shape(command):
                self._replay_command(command, entry)
            elif self.is_replaying and not (entry and entry.is_void):
                raise self._build_call_error(str(command), entry)
            else:
                self._add_command(command, entry)
        except ArgumentMismatch as mismatch:
            error = self._build_error(
                f"{mismatch}, then retry the run. Nothing is lost. "
                "@app.workflow(match_arguments=False) turns this check off."
            )
            if isinstance(mismatch, NondeterministicArguments):
                error.mismatch = Mismatch.BROKEN
            raise error from None

    def finish_position(self, error: BaseException | None) -> None:
        """Check that the body has made every recorded call that the latest result caused.

        `error` is what the body has ended with, if any.
        """
        omitted = self._recorded.get((self.position, self._ordinal))
        if omitted and self.is_replaying and not omitted.is_void:
            actual = f"the error {Failure.from_exception(error)}" if error else "no call"
            raise self._build_call_error(actual.removesuffix("."), omitted) from error

    def finish_activation(self, awaited_numbers: Container[int]) -> None:
        """Drop the entries that a retry made obsolete, and reissue the awaited void ones."""
        self.position = self._record.position
        for (cause, _), entry in self._recorded.items():
            if cause <= self._record.seen_position and not entry.is_void:
                raise self._build_call_error("no such call", entry)
            self._progress.dropped_calls.append(entry.number)
        self._progress.commands += [
            command for command in self._reissued_commands if command.number in awaited_numbers
        ]
        self._recorded, self._reissued_commands = {}, []

    def abandon_command(self, command: Command) -> None:
        self._item_orders.pop(command.number, None)
        if not self.is_replaying:
            self._progress.abandoned_calls.append(command.number)

    def reorder_result(self, entry: JournalEntry) -> JournalEntry:
        """Return the ended `entry` with its items in the order in which the body passed them."""
        if (order := self._item_orders.pop(entry.number, None)) is None or entry.problem:
            return entry
        items = decode_items(entry.value)
        return replace(entry, value=Raw(to_json([items[index] for index in order])))

    def add_event(self, value: str) -> None:
        if not self.is_replaying:
            self._progress.events.append(value)

    def is_patched(self, name: str) -> bool:
        """Return whether the patch `name` applies: it is recorded, or this code is not a replay."""
        if name not in self._patches:
            is_new = name not in self._record.patches
            self._patches[name] = not is_new or not self.is_replaying
            if is_new and self._patches[name]:
                self._progress.patches.append(name)
        return self._patches[name]

    def list_unknown_patches(self) -> list[str]:
        """Return the run's patches that are not in this code's source, nor asked about by it."""
        return [
            name
            for name in self._record.patches
            if name not in self._patches and name not in self._known_patches
        ]

    @property
    def is_replaying(self) -> bool:
        """Whether the calls that the latest result causes are journaled already."""
        return self.position <= self._record.seen_position

    def _add_command(self, command: Command, obsolete_entry: JournalEntry | None) -> None:
        if obsolete_entry:
            self._progress.dropped_calls.append(obsolete_entry.number)
        self.last_call_number = command.number = self.last_call_number + 1
        if self._checker:
            self._checker.check_new_call(command)
        self._progress.commands.append(command)

    def _replay_command(self, command: Command, entry: JournalEntry) -> None:
        """Match `command` to `entry`. Its digests become those that the entry is to have."""
        command.number, order = entry.number, None
        if command.kind is CallKind.JOIN:
            if command.joined_run_ids != entry.job_ids:
                order = find_item_order(command.joined_run_ids, entry.job_ids)
        elif self._checker and _has_no_outcome(entry):
            self._checker.check_new_call(command)
        elif self._checker:
            is_strict = bool(self._record.patches and self.list_unknown_patches())
            order = self._checker.check_replayed_call(command, entry, is_strict)
        # A reissued step runs with its new arguments. Other calls keep recorded jobs or results.
        if not (entry.is_void and (entry.kind is CallKind.STEP or not entry.job_id_ranges)):
            command.digests, command.item_digests = entry.digests, ""
        if order is not None:
            self._item_orders[entry.number] = order
            jobs_by_index = dict(zip(order, command.jobs, strict=False))
            command.jobs = [jobs_by_index[index] for index in range(len(jobs_by_index))]
        if entry.is_void:
            self._reissued_commands.append(command)
        else:
            command.release_arguments()

    def _build_call_error(self, actual: str, expected: JournalEntry | None) -> BodyChanged:
        return self._build_error(
            f"expected {expected or 'no call'}, found {actual}. Nothing is lost. "
            "Put the code back, or guard the change with wf.patched, then retry the run."
        )

    def _build_error(self, detail: str) -> BodyChanged:
        return BodyChanged(
            f'The body of "{self._record.workflow}" no longer matches the record of this run: '
            f"{detail}"
        )


def is_same_call(command: Command, entry: JournalEntry) -> bool:
    """Return whether `entry` journals the matched `command`, and not another worker's call."""
    return (_get_shape(command), command.cause, command.digests) == (
        _get_shape(entry),
        entry.cause,
        entry.digests,
    )


def _get_shape(call: Command | JournalEntry) -> tuple[CallKind, str, int]:
    return call.kind, call.name, call.size


def _has_no_outcome(entry: JournalEntry) -> bool:
    """Return whether reissuing `entry` starts it afresh: it was refused, or is a failed step."""
    has_failed = entry.problem is not None and entry.problem.status is CallStatus.FAILED
    return entry.is_void and (
        not entry.job_id_ranges or (entry.kind is CallKind.STEP and has_failed)
    )
