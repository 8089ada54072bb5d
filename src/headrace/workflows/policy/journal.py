"""A run's stored state: a record, and a journal of calls.

A call is identified by its *cause*, the position of the result that resumed the body before the
call, and by its ordinal among the calls with that cause. Results are delivered in position order,
so a replay makes the same calls however its branches raced. A retry can also remove one failure:
the calls that it caused are dropped, and all others remain.
"""

from collections.abc import Iterable
from enum import StrEnum
from hashlib import sha256
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct

from headrace.domain.errors import BudgetExceeded, Cancelled, InvalidState, JobFailed, RunFailed
from headrace.domain.events import JobProgress
from headrace.domain.failure import ErrorCode, Failure
from headrace.domain.records import Meters, Partition, State
from headrace.domain.units import format_duration
from headrace.workflows.policy.budget import Budgets, Spending, is_refusal
from headrace.workflows.policy.scopes import RUN_SCOPE, Scopes

# The number and the position of the entry that holds a run's input, and causes its first calls.
START: Final = 0
NULL: Final = Raw(b"null")


class CallKind(StrEnum):
    INPUT = "input"
    STEP = "step"
    FOR_EACH = "for_each"
    CALL = "call"
    START_WORKFLOWS = "start_workflows"
    START = "start"
    JOIN = "join"
    SLEEP = "sleep"
    TIMEOUT = "timeout"  # An asyncio timer. It ends as timed out, so that a retry restarts it.
    WAIT_FOR = "wait_for"
    HOLD = "hold"
    RELEASE = "release"
    ABORT = "abort"  # The release of a hold whose block raised.
    # The body does not await these. Their value is the job to start.
    CLEANUP = "cleanup"
    COMPENSATION = "compensation"
    METADATA = "metadata"
    CONTINUE_AS_NEW = "continue_as_new"  # The first entry of each later generation.
    # Entries of state machines.
    ACTION = "action"
    EVENT = "event"
    TRANSITION = "transition"
    DEFERRED = "deferred"
    REJECTED = "rejected"
    # Recorded when an operator retries the run.
    RETRY = "retry"


# The value of these is a list of `ItemResult`.
WITH_ITEMS: Final = frozenset({CallKind.FOR_EACH, CallKind.START_WORKFLOWS, CallKind.JOIN})
RELEASE_KINDS: Final = frozenset({CallKind.RELEASE, CallKind.ABORT})
CLEANUP_KINDS: Final = frozenset({CallKind.CLEANUP, CallKind.COMPENSATION})


class CallStatus(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REFUSED = "refused"
    TIMED_OUT = "timed out"


class Problem(Struct, frozen=True, omit_defaults=True, rename={"status": "verdict"}):
    """The reason why a call or a run has no result."""

    failure: Failure
    status: CallStatus = CallStatus.FAILED
    job_id: str = ""
    of_run: bool = False

    @classmethod
    def from_exception(cls, error: BaseException) -> Problem:
        return cls.from_final_state(State.FAILED, Failure.from_exception(error))

    @classmethod
    def from_final_state(
        cls, state: State | None, failure: Failure | None, id: int = 0, of_run: bool = False
    ) -> Problem:
        """Build the problem of the job or run `id`, which ended in `state` without succeeding."""
        status = CallStatus.FAILED
        if failure and is_refusal(failure):
            status = CallStatus.REFUSED
        elif state is not State.FAILED or failure is None:
            message = f"The {'run' if of_run else 'job'} {id} was cancelled."
            status, failure = CallStatus.CANCELLED, Failure("Cancelled", message)
        return cls(failure, status, str(id or ""), of_run)

    def to_exception(self) -> Exception:
        """Build the exception that the caller of the call, or of `Run.result`, receives."""
        match self.status:
            case CallStatus.REFUSED:
                failure = self.failure
                error = BudgetExceeded(failure.budget or "", failure.message, failure.budget_run_id)
                error.shortfall = failure.shortfall
                return error
            case CallStatus.CANCELLED:
                return Cancelled(self.failure.message)
            case CallStatus.TIMED_OUT:
                return TimeoutError(self.failure.message)
        if not self.job_id and self.failure.type == InvalidState.__name__:
            return InvalidState(self.failure.message)  # The call was rejected, and no job failed.
        return self.failure.to_quota_error() or self.to_job_failed()

    def to_job_failed(self) -> JobFailed:
        error_type, failure = RunFailed if self.of_run else JobFailed, self.failure
        return error_type(failure.type, failure.message, failure.traceback, self.job_id)


class ArgumentDigests(Struct, array_like=True, gc=False):
    """What a call was made with, for `policy.arguments`."""

    source: str  # The digest of the code that made the call.
    parameters: dict[str, str]  # By name. For a fan-out, those that its items share.
    items_key: str = ""  # For a fan-out, the content key of its items' digests.


class ItemThresholds(Struct, array_like=True, frozen=True):
    """When a fan-out that collects its items' failures ends early."""

    max_failures: int
    min_successes: int | None


class JournalEntry(Struct, array_like=True, gc=False):
    """One call and its result.

    An entry is *open* until `ended_at` is set. An ended entry with no `position` is *void*: the
    body never receives its result, and issues the call again if it still needs it.
    """

    number: int
    kind: CallKind
    name: str
    called_at: float
    cause: int | None = None  # None once the body no longer makes this call.
    ordinal: int = 0
    size: int = 0
    collects_errors: bool = False
    counted: bool = False  # Whether it was charged as a transition, which happens once.
    job_id_ranges: list[tuple[int, int]] = []  # Its job ids, as inclusive ranges.
    pending: int = 0  # Its jobs that have not finished.
    ended_at: float | None = None
    position: int | None = None
    value: Raw = NULL
    problem: Problem | None = None
    spent: Spending | None = None  # The usage when this result arrived, for `wf.budget`.
    unused: int = 0  # Format 1 has a number at this index.
    digests: ArgumentDigests | None = None
    # Loaded only for a replay. It is stored apart, because each finished item rewrites the entry.
    item_digests: str = ""
    thresholds: ItemThresholds | None = None
    success_count: int = 0  # Counted only with `thresholds`.
    scope: int = RUN_SCOPE  # The one that it was made in. For a release, the one that it ends.
    is_forgotten: bool = False  # By a retry.
    dispatch: str = ""  # Of the signal that it received, in case that has to be redelivered.
    signal_schema: str = ""  # Of the `type` of an unanswered `wait_for`.
    cost: Meters = {}  # Of its jobs' ended attempts.

    @property
    def is_open(self) -> bool:
        return self.ended_at is None

    @property
    def is_void(self) -> bool:
        return self.position is None and not self.is_open and self.kind not in CLEANUP_KINDS

    @property
    def failure_count(self) -> int:
        """The items that have failed, while an entry with `thresholds` is open."""
        return self.size - self.pending - self.success_count

    @property
    def has_enough_successes(self) -> bool:
        min_successes = self.thresholds.min_successes if self.thresholds else None
        return min_successes is not None and self.success_count >= min_successes

    @property
    def tolerates_failures(self) -> bool:
        """Whether the call continues after the failures that it has had."""
        if self.thresholds:
            return self.failure_count <= self.thresholds.max_failures
        return self.collects_errors

    @property
    def job_ids(self) -> list[int]:
        return [id for first, last in self.job_id_ranges for id in range(first, last + 1)]

    def __str__(self) -> str:
        return format_call(self.kind, self.name, self.size)


def compress_ids(ids: Iterable[int]) -> list[tuple[int, int]]:
    """Compress `ids` into inclusive ranges of consecutive ids, keeping their order."""
    ranges: list[tuple[int, int]] = []
    for id in ids:
        if ranges and ranges[-1][1] == id - 1:
            ranges[-1] = (ranges[-1][0], id)
        else:
            ranges.append((id, id))
    return ranges


class ItemResult(Struct, array_like=True):
    value: Raw
    problem: Problem | None = None


class Event(Struct, array_like=True):
    name: str
    data: dict[str, Any]


class MachineState(Struct, array_like=True):
    """A state machine's current state, data, and pending work."""

    current: str
    data: dict[str, Any]
    entered: bool = False
    accepted_events: list[str] = []
    deferred: list[Event] = []
    deadline: float | None = None
    action_due: bool = False
    action_number: int = 0  # The call number of the current state's unfinished action, or 0.

    @property
    def size(self) -> int:
        """The encoded bytes of `data` and `deferred`, which count against `max_state_bytes`."""
        deferred = len(msgspec.json.encode(self.deferred)) if self.deferred else 0
        return len(msgspec.json.encode(self.data)) + deferred


# The stored JSON keys of the `RunRecord` fields that have a different name.
_RECORD_KEYS: Final = {
    "machine_state": "standing",
    "last_call_number": "calls",
    "seen_position": "seen",
    "unseen_results": "fresh",
    "open_call_count": "open",
    "awaited_signals": "listens",
    "buffered_signal_count": "kept",
    "consecutive_refusals": "refusals",
    "suspended_partition": "parked",
    "is_delayed": "asleep",
    "waiting_joins": "watchers",
    "stopping_job_ids": "stopping",
    "excess_charges": "excess",
    "problem_position": "began",
    "cancelled_detached_ids": "cancelled_strays",
    "budget_history": "earlier",
}


class RunRecord(Struct, omit_defaults=True, rename=_RECORD_KEYS):
    """A run's state, apart from its journal and its job."""

    id: int
    workflow: str
    budgets: Budgets
    spent: Spending
    created_at: float
    parent: int | None = None
    machine_state: MachineState | None = None

    last_call_number: int = 0
    position: int = START  # Of the latest result.
    seen_position: int = START - 1  # Calls are journaled for each cause up to this one.
    unseen_results: dict[int, int] = {}  # The positions of later results, by call number.
    open_call_count: int = 0
    timers: dict[int, float] = {}  # The expiry of each sleep or timeout, by call number.
    awaited_signals: dict[int, str] = {}  # Signal names by call number, oldest first.
    buffered_signal_count: int = 0  # Signals that no `wait_for` has consumed.
    read_signal_count: int = 0
    patches: list[str] = []
    consecutive_refusals: int = 0  # Activations in which every call failed immediately.

    epoch: int = 0  # A fencing token: the progress of an earlier epoch is discarded.
    suspended_partition: Partition | None = None  # Set while its job is neither ready nor running.
    is_delayed: bool = False  # Whether it is suspended as a delayed job, until a timer.
    waiting_joins: list[int] = []  # The numbers of its parent's joins that await it.
    stopping_job_ids: list[int] = []  # Its cancelled jobs that are still running.
    excess_charges: dict[int, Meters] = {}  # Charges above the declared cost, by running job.
    overdrafts: dict[int, Failure] = {}  # By running job whose charge has overdrawn a budget.

    scopes: Scopes | None = None  # Once it, or a child that it called, has had a hold or a cleanup.
    inherited_hold_ids: tuple[int, ...] = ()  # The holds in which its parent called it.
    step_groups: tuple[str, ...] = ()
    declared_step_groups: tuple[str, ...] = ()  # Those that the code of its activations gave it.
    is_called: bool = False  # Whether a call of its parent awaits it.
    # The `inherited_hold_ids` of each called child that has ended and `is_unwinding`, by its id.
    unwinding_children: dict[int, tuple[int, ...]] = {}
    interrupted_calls: list[int] = []  # The calls of children that were open when it ended.
    is_deleted: bool = False  # Set while its deletion waits for cleanups.

    ended: bool = False
    problem: Problem | None = None  # Set if it failed.
    problem_position: int | None = None  # The position at which `problem` was raised.
    cancelled_detached_ids: list[int] = []  # Detached jobs that were cancelled with it.
    unjoined_failures: set[int] = set()  # Started children that failed with no join awaiting them.
    resuming: bool = False  # Retried, and not activated since.
    budget_history: list[tuple[int, Budgets]] = []  # (last position, budgets until then)
    metadata: str | None = None  # JSON, from `wf.set_metadata`.
    timeout: float | None = None  # Seconds.
    timeout_at: float | None = None  # Also the `deadline` of the run's job, which enforces it.
    progress: JobProgress | None = None  # Of its latest `for_each`.

    generation: int = 0  # The number of times that it has continued as new.
    generation_started_at: float = 0.0
    first_call_number: int = 0  # Lower numbers belong to earlier generations.
    next_input: str | None = None  # JSON. Set until the work of the ended generation has stopped.

    def __str__(self) -> str:
        return f'run {self.id} of "{self.workflow}"'

    @property
    def journal_version(self) -> tuple[float, int, int]:
        """A value that changes whenever the journal changes other than by growing."""
        return self.created_at, self.generation, self.epoch

    @property
    def wake_at(self) -> float | None:
        return (
            self.machine_state.deadline
            if self.machine_state
            else min(self.timers.values(), default=None)
        )

    @property
    def accepts_signals(self) -> bool:
        """A run that a deploy broke keeps its signals for the retry."""
        return not self.ended or (
            self.problem is not None and self.problem.failure.code is ErrorCode.BODY_CHANGED
        )

    @property
    def retry_position(self) -> int:
        """The value to which a retry resets `seen_position`."""
        return (
            self.seen_position
            if self.problem_position is None
            else min(self.seen_position, self.problem_position - 1)
        )

    def get_timeout_failure(self, now: float) -> Failure | None:
        """Return what the run fails with, if its `timeout` has expired at `now`."""
        if self.timeout is None or self.timeout_at is None or now < self.timeout_at:
            return None
        timeout = format_duration(self.timeout)
        return Failure(
            "TimeoutError", f"The {self} did not finish within its timeout of {timeout}."
        )

    @property
    def is_unwinding(self) -> bool:
        """Whether work that it has ended is still stopping, or being cleaned up."""
        has_open_scopes = self.scopes is not None and self.scopes.is_unwinding
        return bool(self.stopping_job_ids or self.unwinding_children) or has_open_scopes

    @property
    def is_restoring(self) -> bool:
        return self.scopes is not None and self.scopes.is_restoring

    def get_scopes(self) -> Scopes:
        """Return `scopes`, creating it at first use."""
        self.scopes = self.scopes or Scopes()
        return self.scopes

    def get_budgets_at(self, position: int) -> Budgets:
        """Return the budgets in force at `position`, so that a replay sees the same ones."""
        return next(
            (budgets for until, budgets in self.budget_history if position <= until), self.budgets
        )


def select_failed_entries(record: RunRecord, entries: Iterable[JournalEntry]) -> list[JournalEntry]:
    """Return the result that ended the run, and the failures that its body has not seen."""
    is_bad_signal = (
        record.problem is not None and record.problem.failure.code is ErrorCode.BAD_SIGNAL
    )
    return [
        entry
        for entry in entries
        if entry.position is not None
        if (entry.problem and entry.position > record.seen_position)
        or (entry.position == record.problem_position and (entry.problem or is_bad_signal))
    ]


def format_call(kind: CallKind, name: str, size: int = 0) -> str:
    """Format a call for messages: `step "plan"`, `for_each "fetch" of 12`."""
    label = f'{kind} "{name}"' if name else str(kind)
    return f"{label} of {size:,}" if kind in WITH_ITEMS else label


def compute_content_key(text: str) -> str:
    """Return the key of `text` in `headrace_shared_values`."""
    return sha256(text.encode()).hexdigest()[:32]


def count_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


decode_entry: Final = msgspec.json.Decoder(JournalEntry).decode
decode_record: Final = msgspec.json.Decoder(RunRecord).decode
decode_items: Final = msgspec.json.Decoder(list[ItemResult]).decode
