"""Digests of calls' arguments, and the rules for a replayed call whose arguments differ.

| The arguments differ, and                                  | Outcome                |
|------------------------------------------------------------|------------------------|
| they are the same items of a fan-out in another order      | each item's own result |
| the source is unchanged, so the body is not deterministic  | `ArgumentMismatch`     |
| another call has the recorded ones, so results would shift | `ArgumentMismatch`     |
| the run has a patch that this code lacks                   | `ArgumentMismatch`     |
| the source has changed                                     | the recorded result    |
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Final

from headrace.serialization import compute_digest
from headrace.serialization.decoders import split_object
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.journal import (
    WITH_ITEMS,
    ArgumentDigests,
    CallKind,
    JournalEntry,
    compute_content_key,
)

# The source digest of a body that Headrace generates, which is deterministic by construction.
GENERATED_SOURCE: Final = ""
# For a command that matches by name and position alone, whatever its arguments are.
UNCHECKED_ARGUMENTS: Final = ArgumentDigests(GENERATED_SOURCE, {})

# For each item of a replayed call, its index in the recorded call.
type ItemOrder = list[int]
type Call = Command | JournalEntry


class ArgumentMismatch(Exception):
    """A recorded result would reach a call that it does not belong to."""


class NondeterministicArguments(ArgumentMismatch):
    """The code that recorded the call has now made it with other arguments."""


class ArgumentChecker:
    """Compares the calls of one execution of a body with the journal."""

    def __init__(self, source_digest: str) -> None:
        self._source_digest = source_digest
        # Call numbers by job identity: recorded jobs that their own call no longer has, and the
        # body's jobs that their own entry does not have. An identity in both is a shift.
        self._displaced: dict[Hashable, int] = {}
        self._unmatched: dict[Hashable, int] = {}

    def add_digests(self, command: Command) -> None:
        """Set `command.digests` and `command.item_digests`, if it has jobs and no digests."""
        if not command.jobs or command.digests:
            return
        arguments, items_key = command.jobs[0].args, ""
        if command.kind in WITH_ITEMS:
            command.item_digests = " ".join([compute_digest(job.args) for job in command.jobs])
            arguments, items_key = command.shared_args, compute_content_key(command.item_digests)
        parameters = {
            name: compute_digest(bytes(value)) for name, value in split_object(arguments).items()
        }
        command.digests = ArgumentDigests(self._source_digest, parameters, items_key)

    def check_new_call(self, command: Command) -> None:
        """Raise `ArgumentMismatch` if `command` has arguments whose result went to another call."""
        if self._displaced and command.digests:
            for identity in _list_identities(command):
                self._check_shift(command, self._displaced.get(identity), command.number)

    def check_replayed_call(
        self, command: Command, entry: JournalEntry, is_strict: bool
    ) -> ItemOrder | None:
        """Return the order of the items if it has changed. Raises `ArgumentMismatch`.

        `is_strict` refuses changed arguments, for a run with a patch that this code lacks: `entry`
        may be a call that the patch inserted.
        """
        actual, recorded = command.digests, entry.digests
        if actual is None or recorded is None:
            return None
        if (actual.parameters, actual.items_key) == (recorded.parameters, recorded.items_key):
            return None
        items, recorded_items = command.item_digests.split(), entry.item_digests.split()
        order = find_item_order(items, recorded_items)
        if order is not None and actual.parameters == recorded.parameters:
            return order
        if recorded.source == self._source_digest != GENERATED_SOURCE:
            raise NondeterministicArguments(
                f"call {entry.number}, the {entry}, has another value for "
                f"{_describe_difference(command, actual, recorded)} than it was recorded with, "
                "though the source has not changed. Either the body is not deterministic (use "
                "wf.generate_uuid(), wf.random and wf.now(), or move the value into a step), or "
                "configuration that it reads has changed (put that back)"
            )
        if is_strict:
            raise ArgumentMismatch(
                f"call {entry.number}, the {entry}, was recorded with another value for "
                f"{_describe_difference(command, actual, recorded)}, so it may be the patch's own "
                "call. Deploy code that has the patch"
            )
        if order is None:
            changed = [pair for pair in zip(items, recorded_items, strict=True) if len({*pair}) > 1]
            if not {item for item, _ in changed}.isdisjoint(item for _, item in changed):
                raise ArgumentMismatch(
                    f"call {entry.number}, the {entry}, has both other items and recorded items at "
                    "other indexes, so results would shift. Put the code back, or guard the change "
                    "with wf.patched"
                )
        for identity, recorded_identity in zip(
            _list_identities(command), _list_identities(entry), strict=True
        ):
            if identity != recorded_identity:
                self._check_shift(command, self._displaced.get(identity), entry.number)
                self._check_shift(command, entry.number, self._unmatched.get(recorded_identity))
                self._unmatched[identity] = self._displaced[recorded_identity] = entry.number
        return order

    def _check_shift(self, call: Call, recorded_number: int | None, number: int | None) -> None:
        if recorded_number is not None and number is not None:
            raise ArgumentMismatch(
                f"the arguments that call {recorded_number}, the {call}, was recorded with now "
                "belong to another call, so results would shift. A call was inserted, removed or "
                "moved. Put the code back, or guard the change with wf.patched"
            )


def find_item_order(items: Sequence[Hashable], recorded: Sequence[Hashable]) -> ItemOrder | None:
    """Return each item's index in `recorded`, or `None` unless `items` is a permutation of it.

    Equal items keep their relative order.
    """
    indexes: dict[Hashable, list[int]] = {}
    for index in reversed(range(len(recorded))):
        indexes.setdefault(recorded[index], []).append(index)
    try:
        return [indexes[item].pop() for item in items] or None
    except LookupError:
        return None


def _list_identities(call: Call) -> Iterator[Hashable]:
    """Yield for each job of `call` a value that is equal for equal callees and arguments."""
    assert call.digests is not None
    shared = (call.kind, call.name, frozenset(call.digests.parameters.items()))
    for item_digest in call.item_digests.split() or [""]:
        yield shared, item_digest


def _describe_difference(
    command: Command, actual: ArgumentDigests, recorded: ArgumentDigests
) -> str:
    names = sorted({name for name, _ in actual.parameters.items() ^ recorded.parameters.items()})
    if not names and command.kind is CallKind.FOR_EACH:
        return f'its items (the parameter "{next(iter(split_object(command.jobs[0].args)))}")'
    return ", ".join(f'the parameter "{name}"' for name in names) or "its items"
