"""The records that every layer shares.

`Partition`, `JobSpec`, `NewJob` and `NewRun` are stored as JSON. `field(name=...)` pins a stored
key, so that renaming the attribute does not change the format.
"""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from enum import IntEnum, StrEnum
from typing import Any, Final, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from headrace.domain.events import JobProgress
from headrace.domain.failure import Failure
from headrace.domain.limit_key import LimitKey, make_partition_keys, make_queue_key

type Meters = dict[str, int]  # Amounts by meter name, such as {"units": 1, "tokens": 900}.
type TraceHeaders = dict[str, str]  # A trace context, as OpenTelemetry propagators write it.
type GroupEntry = tuple[str, ...]  # The members of an `AnyOf`, or the name of one group.
type JobKind = Literal["job", "run", "batch"]

UNITS: Final = "units"  # The default meter.
JOBS: Final = "jobs"  # The meter in which every job costs 1.
OUT_OF_MEMORY: Final = "OutOfMemory"  # `Failure.type` of a job that exceeded its memory.


class State(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


def add_meters(total: Meters, cost: Mapping[str, int], count: int = 1) -> None:
    """Add `count` times `cost` to `total`, in place."""
    for meter, amount in cost.items():
        total[meter] = total.get(meter, 0) + amount * count


def compute_max_meters(first: Meters, second: Meters) -> Meters:
    """Return the greater amount of each meter."""
    return first | {meter: max(amount, first.get(meter, 0)) for meter, amount in second.items()}


def compute_excess(amounts: Meters, base: Meters) -> Meters:
    """Return by how much `amounts` exceeds `base`, for the meters in which it does."""
    return {
        meter: amount - base.get(meter, 0)
        for meter, amount in amounts.items()
        if amount > base.get(meter, 0)
    }


class CodeRequirements(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """Which code may run a job. `policy.admission.routing` has the rules."""

    app: str = ""  # The name of the app that enqueued it.
    # The digests of the task declarations from which its queue, groups and cost were computed.
    declarations: tuple[str, ...] = ()
    preferences: tuple[str, ...] = ()  # If live code has all these capabilities, only it may.
    rejected_by: tuple[str, ...] = ()  # The code versions that could not run it.
    wait_until: int = 0  # When those versions may have it again, to fail it.


ANY_CODE: Final = CodeRequirements()


class Partition(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """The attributes that admission depends on. Jobs of one partition start in id order.

    The partition id is a hash of this JSON, so the keys, their order and the defaults are fixed.
    """

    task: str
    queue: str = "default"
    priority: int = 0
    groups: tuple[str, ...] = ()  # Including every member of `alternatives`.
    kind: JobKind = "job"
    at_most_once: bool = field(default=False, name="once")  # A job never starts twice.
    budgeted: bool = False  # Jobs count against a run's cost budget, so a charge may cancel them.
    isolated: bool = field(default=False, name="alone")  # A job shares its worker with no other.
    memory: int = 0  # Bytes to reserve per job, if measured to exceed the task's history.
    # For jobs that cost more than a cap allows: that cost as JSON, to give each cost a partition.
    oversized_cost: str = field(default="", name="aside")
    code: CodeRequirements = ANY_CODE
    extra_queues: tuple[str, ...] = ()  # Whose limits apply too, while declarations disagree.
    alternatives: tuple[GroupEntry, ...] = ()  # An attempt counts in only one member of each.
    ignores_quotas: bool = False  # Its attempts count in quotas, but no quota refuses them.
    turn_keys: tuple[LimitKey, ...] = ()  # The ordered groups in which its one job is first.
    hold_ids: tuple[int, ...] = ()  # The holds that its jobs are inside, outermost first.
    acquired_groups: tuple[str, ...] = ()  # Those of `groups` that a job's success holds.
    step_groups: tuple[str, ...] = ()  # Those of `groups` that its run adds to the task's.
    # The limit key, meter and amount of a permit that a quota told a job to wait for.
    awaited_quota: tuple[str, str, int] | None = None

    @property
    def obeys_quotas(self) -> bool:
        """An activation costs nothing, and must be able to handle its steps' `QuotaExceeded`."""
        return not self.ignores_quotas and self.kind != "run"

    @property
    def is_refusable(self) -> bool:
        """Whether a spent quota may fail its jobs. A consumer's messages always wait."""
        return self.kind != "batch"

    @property
    def runnable_key(self) -> str:
        """The registry key. It has the kind, as a task, workflow and consumer may share a name."""
        return f"{self.kind}:{self.task}"

    @property
    def placement_key(self) -> str:
        """Partitions with equal keys need the same worker capacity."""
        return f"{self.runnable_key} {self.memory}" if self.memory else self.runnable_key

    @property
    def limit_keys(self) -> list[LimitKey]:
        keys = make_partition_keys(self.groups, self.queue)
        return [*keys, *map(make_queue_key, self.extra_queues)] if self.extra_queues else keys

    def list_group_entries(self) -> list[GroupEntry]:
        """Return the groups as the task lists them. The inverse of `replace_groups`."""
        entries: list[GroupEntry] = []
        for group in self.groups:
            entries += [entry for entry in self.alternatives if group in entry] or [(group,)]
        return [*dict.fromkeys(entries)]

    def replace_groups(self, entries: Iterable[GroupEntry]) -> Partition:
        """Return a copy in which a job needs one group of each of `entries`."""
        if self.step_groups:
            entries = [*entries, *[(group,) for group in self.step_groups]]
        unique = dict.fromkeys([tuple(dict.fromkeys(entry)) for entry in entries])
        required = {entry[0] for entry in unique if len(entry) == 1}
        # An entry with a member that is required anyway is satisfied by that member.
        reduced = [tuple([g for g in entry if g in required][:1]) or entry for entry in unique]
        return replace(
            self,
            groups=tuple(dict.fromkeys([group for entry in reduced for group in entry])),
            alternatives=tuple([entry for entry in reduced if len(entry) > 1]),
        )

    def resolve_alternatives(self, chosen: Collection[str]) -> Partition:
        """Return a copy without the members of `alternatives` that are not in `chosen`."""
        unchosen = {group for entry in self.alternatives for group in entry if group not in chosen}
        groups = tuple([group for group in self.groups if group not in unchosen])
        return replace(self, groups=groups, alternatives=())


class JobSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    """The options of a job. Many jobs share one instance, so never mutate its dicts."""

    partition: Partition = field(name="lane")
    cost: Meters
    max_attempts: int = 5
    timeout: float | None = None
    scheduled_for: float | None = None
    headers: TraceHeaders | None = None
    # How many arguments were passed by position. Django's task results report them separately.
    positional_count: int = field(default=0, name="positional")
    call_options: tuple[str, ...] = ()  # What `using` set, which a deploy leaves as it is.
    retained_keys: tuple[LimitKey, ...] = ()  # Limits that no known declaration accounts for.
    rejection: str = ""  # Why the last of `CodeRequirements.rejected_by` could not run it.
    # Django's `run_after` as JSON, for its task results. `due_at` is cleared once the job is due.
    run_after: str | None = None
    is_joinable: bool = False  # Whether `wf.start` made it, so that its parent may yet await it.

    def replace_partition(self, **changes: Any) -> JobSpec:
        """Return a copy with `changes` applied to `partition`."""
        return replace(self, partition=replace(self.partition, **changes))

    def replace_code(self, **changes: Any) -> JobSpec:
        """Return a copy with `changes` applied to `partition.code`."""
        code = replace(self.partition.code, **changes)
        # msgspec omits a default by identity, and equal partitions must have the same JSON.
        code = ANY_CODE if code == ANY_CODE else code
        return self.replace_partition(code=code)

    def clear_rejections(self) -> JobSpec:
        """Return a copy that any version of the code may try again."""
        code = self.partition.code
        declarations = tuple(d for d in code.declarations if d not in code.rejected_by)
        return replace(self, rejection="").replace_code(
            declarations=declarations, rejected_by=(), wait_until=0
        )


class NewRun(Struct, gc=False):
    """The fields that a new run adds to its job. The job's `args` are the run's input."""

    budgets: str  # JSON.
    tags: dict[str, str]
    initial_state: str | None = field(name="initial")  # Only for a state machine.
    step_groups: tuple[str, ...] = ()  # Its ancestors' come first.
    hold_ids: tuple[int, ...] = ()  # The holds in which its parent calls it.
    signal: tuple[str, str] | None = None  # A name and JSON, for the holder of its unique key.


class Replacement(Struct, frozen=True, gc=False):
    """How a new job supersedes the unfinished job that has its unique key."""

    debounces: bool  # Whether it replaces the arguments of a job that has not started.
    max_debounce: float | None  # Seconds from that job's first call to its latest due time.
    cancels: bool  # Whether it cancels the job that it does not replace.


class NewJob(Struct, gc=False):
    """A job that is validated and encoded, but not yet stored."""

    spec: JobSpec
    args: str
    delay: float | None = None
    run_at: float | None = None
    deadline: float | None = None  # Seconds from when it is stored.
    run_id: int | None = None
    step: int | None = None
    unique_key: str | None = None
    unique_for: float | None = None
    new_run: NewRun | None = field(default=None, name="opening")
    shared_args_size: int = 0  # Of the arguments that `args` refers to, which its run stores.
    replacement: Replacement | None = None


class StoredJob(Struct, gc=False):
    """The row of an unfinished job. The fields are in the order that SQL selects them."""

    id: int
    spec: JobSpec
    args: str  # JSON. Empty except between the claim and the dispatch to a worker.
    args_size: int  # Bytes.
    attempts: int
    attempt_offset: int  # `attempts` at the last manual retry. `max_attempts` counts from here.
    crash_count: int  # Workers that crashed while running it.
    run_id: int | None
    step: int | None
    deadline: float | None
    enqueued_at: float
    due_at: float | None
    claimed_at: float = 0.0  # Not a column. With `id`, it identifies the current attempt.
    # Not a column. The current attempt's groups, if its partition has `alternatives`.
    chosen_groups: tuple[str, ...] = ()
    # Not a column. An unclaimed job with no side effects, which a `ClaimHook` may set. The worker
    # may run it on this job's result, before that is stored.
    continuation: StoredJob | None = None

    @property
    def groups(self) -> tuple[str, ...]:
        """The groups that the current attempt counts in."""
        return self.chosen_groups or self.spec.partition.groups


class ExitReason(IntEnum):
    """How an attempt ended."""

    RETURNED = 0
    RAISED = 1
    THROTTLED = 2
    INTERRUPTED = 3  # By a shutdown, a lost supervisor, or the supervisor killing the worker.
    CRASHED = 4  # The worker process exited unexpectedly.
    UNSTARTED = 5


class Outcome(Struct, array_like=True, gc=False):
    """A worker's report of one attempt."""

    id: int
    exit_reason: ExitReason
    result: str | None = None
    started_monotonic: float = 0.0  # On the host's monotonic clock, or 0 if unknown.
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    memory: int = 0  # Bytes to reserve for the next attempt, if interrupted for memory.
    charged: Meters | None = None
    failure: Failure | None = None
    retry_after: float | None = None  # Seconds, or `None` if the failure is not retryable.
    group: str | None = None  # The group that was throttled.
    acked_ids: list[int] | None = None  # From the spend log, if no worker reported the attempt.
    supervisor_lost: bool = False
    successor_id: int = 0  # The job that took over its limits. The supervisor sets it.
    continuation: Outcome | None = None  # That of the job's continuation, if it was started.
    # If `supervisor_lost`: what it is known to have charged. `charged` includes its reservation.
    confirmed: Meters | None = None


class Spend(Struct, array_like=True, gc=False):
    """What an attempt has charged and acknowledged so far. Spend logs store it by position."""

    job_id: int
    claimed_at: float
    charged: Meters = {}  # Cumulative, so recording it twice changes nothing.
    acked_ids: list[int] = []  # Message ids.


class JobTransition(Struct, gc=False):
    """A job's next state. `WAITING` requeues the job, and `None` suspends it."""

    job: StoredJob
    state: State | None
    result: str | None = None
    failure: Failure | None = None
    outcome: Outcome | None = None  # Set if the end of an attempt caused the transition.
    started_at: float | None = None

    @property
    def cost(self) -> Meters:
        """The actual cost: the declared cost, with each charged meter replaced by its charge."""
        charged = self.outcome.charged if self.outcome else None
        return self.job.spec.cost | charged if charged else self.job.spec.cost

    @property
    def billed_cost(self) -> Meters:
        """What quotas and usage count. A throttled attempt costs only what it charged."""
        if self.outcome is None or self.outcome.exit_reason is ExitReason.UNSTARTED:
            return {}
        is_throttled = self.outcome.exit_reason is ExitReason.THROTTLED
        return (self.outcome.charged or {}) if is_throttled else self.cost


class JobStatus(Struct, frozen=True, kw_only=True):
    id: str
    task: str
    queue: str
    priority: int
    groups: tuple[str, ...]
    cost: Meters
    args: Any
    run_id: str | None
    state: State
    attempts: int
    max_attempts: int
    interruptions: int
    throttles: int
    throttle_reason: str | None  # Of the last throttled attempt.
    error: str | None
    errors: list[Failure]
    enqueued_at: datetime
    due_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    progress: JobProgress | None = None
