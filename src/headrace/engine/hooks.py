"""The protocols through which a feature takes part in the engine's transactions.

A feature's hook class subclasses the protocols that it needs, and `app/features.py` registers it.
It is instantiated with each `AdmissionTransaction`, so it may buffer work until `flush_writes`.
A hook receives a whole batch of jobs, of every kind, and selects those that its feature owns.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from headrace.database.transaction import Transaction
from headrace.domain.events import NewEvent
from headrace.domain.failure import Failure
from headrace.domain.records import JobKind, JobTransition, Meters, NewJob, Partition, StoredJob
from headrace.engine.repositories.job_state import JobRow
from headrace.engine.repositories.lost_attempts import LostAttempt
from headrace.policy.limits.manifest import AppManifest

type OperationName = Literal["retry", "cancel", "delete"]


class CycleHook(Protocol):
    def on_cycle_start(self, manifest: AppManifest) -> None:
        """Submit the queries that should share the admission cycle's first round trip.

        The caches are not validated yet, so read none. Prefer a watch, which needs no round trip.
        """


class PrefetchHook(Protocol):
    def prefetch_rows(self, ended_jobs: Sequence[StoredJob]) -> None:
        """Submit cache reads for what recording `ended_jobs` will need. It may be called twice."""


class ProducerHook(Protocol):
    """For a feature that turns its due work into jobs only when a supervisor can run them."""

    def before_admission(self, manifest: AppManifest, exits_when_idle: bool) -> None:
        """Add jobs for the supervisor that serves `manifest`.

        With `exits_when_idle`, that supervisor stops unless it gets a job, so hold nothing back.
        """

    def has_pending_work(self) -> bool:
        """Return whether `--once` must wait for work that is due but is not a job yet."""


class ClaimHook(Protocol):
    def on_claim(self, jobs: Sequence[StoredJob]) -> None:
        """Handle admitted jobs. The worker receives each job's `args`, which may be replaced."""


class RunningJobHook(Protocol):
    def on_charge(self, charges: Mapping[int, Meters]) -> list[int]:
        """Handle the cumulative charges of running jobs, by job id. Return the ids to interrupt."""

    def on_stop_requested(self, jobs: Sequence[StoredJob]) -> None:
        """Handle the cancellation of running jobs. They finish once their code has stopped."""


class LateChargeHook(Protocol):
    def on_late_charge(self, attempt: LostAttempt, excess: Meters) -> None:
        """Count `excess`, which `attempt` charged beyond what it cost when it was reaped."""


class Budget(Protocol):
    """A limit on the total cost, in one `meter`, of the jobs of a run."""

    meter: str

    @property
    def remaining(self) -> int:
        """What is neither spent nor prepaid. A charge can make it negative."""

    def select_jobs(self, job_ids: Iterable[int]) -> list[int]:
        """Return those of the running `job_ids` that this budget pays for."""

    def check_meters(self, task: str, cost: Meters) -> Failure | None:
        """Return an error if the budget was probably meant for a meter of `cost` that it omits."""

    def build_refusal(self, required: int, available: int) -> Failure: ...


class BudgetHook(Protocol):
    def list_budgets(self, run_id: int) -> Sequence[Budget]:
        """Return the budgets that pay for the jobs of `run_id`."""

    def add_prepayment(self, run_id: int, cost: Meters) -> None:
        """Count `cost` in those budgets, unchecked. A negative amount is a refund."""


class PermitSpend(NamedTuple):
    partition: Partition  # That of the permit's job.
    groups: tuple[str, ...]  # Those of the permit that are not the job's.
    cost: Meters
    wall_seconds: float


class PermitHook(Protocol):
    def on_permits_released(self, spends: Sequence[PermitSpend]) -> None:
        """Handle what permits cost in the groups that do not count their jobs' attempts."""


class LateAckHook(Protocol):
    def on_late_acks(self, ids_by_queue: Mapping[str, Sequence[int]]) -> None:
        """Acknowledge the messages in a lost supervisor's spend logs. Must be idempotent."""


class AttemptHook(Protocol):
    def on_attempts_ended(self, transitions: Sequence[JobTransition]) -> None:
        """Inspect or change `transitions` before they are stored. A `state` of None skips one."""


class CostHook(Protocol):
    def on_cost_change(self, changes: Sequence[tuple[StoredJob, Meters]]) -> dict[int, Failure]:
        """Handle waiting jobs, each with its new cost. Return those that must fail, by job id."""


class SettingsHook(Protocol):
    def on_settings_change(self, limit_key: str, names: Collection[str]) -> None:
        """Handle a change to the settings `names` of `limit_key`, which may be a pattern."""


class EnqueueLogHook(Protocol):
    def on_log_entries(self, entries: Sequence[tuple[int, Partition, int]]) -> None:
        """Handle the (lowest job id, partition, new job count) that a cycle is about to plan."""


class RequeueHook(Protocol):
    def on_due(self, jobs: Sequence[StoredJob]) -> None:
        """Handle delayed jobs that are about to be requeued, and still have their `due_at`."""

    def on_requeue(self, jobs: Sequence[StoredJob]) -> None:
        """Handle jobs that were stored as waiting again. Those with no `due_at` are queued."""


class MoveHook(Protocol):
    def on_move(self, moves: Sequence[tuple[StoredJob, Partition]]) -> None:
        """Handle waiting jobs whose queue or groups have changed, each with its old partition."""


class DeadlineHook(Protocol):
    def get_deadline_failures(self, jobs: Sequence[StoredJob]) -> dict[int, Failure]:
        """Return, by id, what some of the overdue `jobs` fail with instead of the default."""


class ReplaceHook(Protocol):
    def replace_input(self, job: StoredJob, call: NewJob, due_at: float) -> bool:
        """Give the debounced `job` the input of `call`. Return false if it has started."""

    def select_unwinding(self, kinds: Mapping[int, JobKind]) -> set[int]:
        """Return those of the finished jobs in `kinds` whose work may not have ended with them.

        The feature calls `replacement.release_successors` for each once it has.
        """


class FinishHook(Protocol):
    def on_finish(self, transitions: Sequence[JobTransition]) -> None:
        """Handle jobs that succeeded, failed or were cancelled, whether or not they ran."""


class RetryHook(Protocol):
    def select_retryable(self, jobs: list[StoredJob]) -> list[StoredJob]:
        """Return the subset of `jobs` that may be retried, or raise to reject them all."""

    def on_retry(self, jobs: Sequence[StoredJob]) -> None:
        """Handle failed or cancelled jobs that are waiting again."""


class DeleteHook(Protocol):
    def select_retained(self, rows: Sequence[JobRow], pruning: bool) -> set[int]:
        """Return the ids in `rows` to keep. `pruning` is false if an operator is deleting them."""

    def on_delete(self, rows: Sequence[JobRow]) -> None:
        """Delete the feature's data for jobs that were deleted."""


class OperationHook(Protocol):
    def find_skip_reasons(self, operation: OperationName, rows: Sequence[JobRow]) -> dict[int, str]:
        """Return, by id, why an operator's bulk `operation` must not change some of `rows`."""


class PastUsage(NamedTuple):
    limit_key: str
    first: float  # The times between which it was incurred.
    last: float
    usage: Meters  # With the number of attempts as "jobs".


class UsageHistoryHook(Protocol):
    def load_past_usage(self, limit_key: str, since: float, step: float) -> list[PastUsage]:
        """Return the usage of the attempts that ended from `since`, summed by `step` seconds.

        `limit_key` may be a pattern. The result may include other limits.
        """


class EventHook(Protocol):
    def on_events(self, events: Sequence[NewEvent]) -> None:
        """Store events that must commit with this transaction."""


class MaintenanceHook(Protocol):
    def run_maintenance(self) -> bool:
        """Do one bounded batch of maintenance, about once a second. Return whether more remains."""


class FlushHook(Protocol):
    def flush_writes(self) -> bool:
        """Write buffered changes, and return whether there were any.

        Called until every hook returns false: before admission, and again before the commit.
        """


# These two run without the admission lock. They are functions, registered for one kind of job.


class InsertHook(Protocol):
    def __call__(self, tx: Transaction, jobs: Sequence[tuple[int, NewJob, float]], /) -> None:
        """Store the input of new jobs, given as (id, job, due time). Their rows omit `args`."""


class SignalHook(Protocol):
    def __call__(self, tx: Transaction, job: NewJob, owner_id: int, created: bool, /) -> None:
        """Send `job.new_run.signal` to `owner_id`, which holds the unique key of `job`."""


class Explanation(NamedTuple):
    text: str
    is_unserved: bool = False  # Whether `text` reports a job that no live supervisor can run.


class ExplainHook(Protocol):
    def __call__(self, tx: Transaction, job_id: int, /) -> Explanation | None:
        """Return why the job is waiting, or None if admission's explanation applies."""
