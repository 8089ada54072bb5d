"""The messages between the database and a worker in one activation of a run."""

from enum import IntEnum
from typing import Final

import msgspec
from msgspec import Struct

from headrace.domain.records import NewJob
from headrace.workflows.policy.journal import (
    CLEANUP_KINDS,
    START,
    ArgumentDigests,
    CallKind,
    ItemThresholds,
    JournalEntry,
    MachineState,
    Problem,
    RunRecord,
    format_call,
)
from headrace.workflows.policy.scopes import RUN_SCOPE


class Command(Struct, array_like=True):
    """A request from a body or a machine, which becomes one journal entry."""

    kind: CallKind
    name: str
    jobs: list[NewJob] = []
    size: int = 0  # The item count. If it exceeds the budget, `jobs` is empty.
    joined_run_ids: list[int] = []
    seconds: float | None = None
    collects_errors: bool = False
    note: str | None = None  # The value of an informational entry, which starts nothing.
    number: int = 0
    cause: int = START
    ordinal: int = 0
    shared_args: str = "{}"  # The arguments that all `jobs` have in addition to their own.
    digests: ArgumentDigests | None = None
    item_digests: str = ""  # Of each job's own arguments, separated by spaces.
    thresholds: ItemThresholds | None = None
    scope: int = RUN_SCOPE  # See `JournalEntry`.
    signal_schema: str = ""

    def __str__(self) -> str:
        return format_call(self.kind, self.name, self.size)

    def release_arguments(self) -> None:
        """Free what only starting the call needs, since a suspended body keeps its commands."""
        self.jobs, self.shared_args, self.item_digests = [], "{}", ""


class Activation(Struct, array_like=True):
    """The input of an activation: the run's record, and the results that its body has not seen."""

    now: float
    record: RunRecord
    results: list[JournalEntry]


class Mismatch(IntEnum):
    """Whether an activation's problem lies in the code that ran it, rather than in the run."""

    NONE = 0
    BROKEN = 1  # The body broke a rule of replay. Another version could only hide that.
    DIVERGED = 2  # Another live version may continue the run.
    UNSUPPORTED = 3  # The code lacks a patch or a parameter of the run, which waits for a deploy.


def make_patch_capability(name: str) -> str:
    return f"patch:{name}"


class Progress(Struct, array_like=True):
    """The output of an activation. A `result` or a `problem` ends the run."""

    epoch: int
    seen_position: int
    commands: list[Command] = []
    abandoned_calls: list[int] = []  # Calls that the body no longer awaits.
    dropped_calls: list[int] = []  # Journaled calls that the body omits after a retry.
    patches: list[str] = []
    machine_state: MachineState | None = None
    result: str | None = None
    problem: Problem | None = None
    problem_position: int | None = None  # The position at which `problem` was raised.
    mismatch: Mismatch = Mismatch.NONE
    events: list[str] = []  # The JSON of what the body has published.
    continues_as_new: bool = False  # If so, `result` is the input of the next generation.
    step_groups: tuple[str, ...] | None = None  # What this code declares for the body's input.

    def list_cleanups(self) -> list[Command]:
        """Return the commands that take effect even if the run fails in this activation."""
        return [command for command in self.commands if command.kind in CLEANUP_KINDS]


decode_progress: Final = msgspec.json.Decoder(Progress).decode
decode_activation: Final = msgspec.json.Decoder(Activation).decode
