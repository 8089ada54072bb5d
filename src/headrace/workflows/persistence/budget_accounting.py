"""Where a run is charged: every change to an existing run's `spent` is made here.

Attempts are prepaid: a run has already been charged for the next attempt of each waiting job. The
charge is corrected when the attempt ends, and refunded if it never starts.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from headrace.domain.errors import BudgetExceeded, InvalidValue
from headrace.domain.failure import Failure
from headrace.domain.records import (
    UNITS,
    ExitReason,
    JobTransition,
    Meters,
    NewJob,
    State,
    StoredJob,
    add_meters,
    compute_excess,
    compute_max_meters,
)
from headrace.workflows.persistence.repository import RunRepository
from headrace.workflows.policy.budget import (
    Spending,
    find_overrun,
    find_shared_overrun,
    is_refusal,
    validate_cost_meters,
)
from headrace.workflows.policy.journal import JournalEntry, RunRecord


def compute_cost(jobs: Iterable[NewJob | StoredJob]) -> Spending:
    """Return the cost of one attempt of each job. Only a new run counts as a started workflow.

    The cost of a hold is its size in the groups that it holds, so it is not spent.
    """
    total = Spending()
    for job in jobs:
        if not job.spec.partition.acquired_groups:
            add_meters(total.cost, job.spec.cost)
        if isinstance(job, NewJob) and job.new_run:
            total.started_workflows += 1
    return total


def is_cleanup(job: StoredJob) -> bool:
    """Return whether `job`, of a run, is a cleanup or compensation, which no budget may refuse."""
    return job.spec.partition.ignores_quotas


class BudgetAccounting:
    def __init__(self, repository: RunRepository) -> None:
        self.repository = repository
        self.overcharged_run_ids: set[int] = set()  # Runs that a charge may have overdrawn.
        # By job id: the error that a job's call gets in place of its result, until a retry.
        self.withheld_results: dict[int, Failure] = {}

    def charge_call(
        self, record: RunRecord, requested: Spending, subject: object, starts_jobs: bool = True
    ) -> None:
        """Charge a call's `requested` usage, or raise `BudgetExceeded` and charge nothing.

        With `starts_jobs`, the budgets of the run's ancestors are checked and charged too.
        """
        if exceeded := find_overrun(record.budgets, record.spent, requested):
            raise exceeded.build_error(f"The {subject}", str(record), record.id)
        if starts_jobs:
            self.check_shared_budgets(record, requested, subject)
        record.spent.add_usage(requested)
        self.repository.mark_dirty(record)
        for ancestor in self.repository.get_lineage(record)[1:] if starts_jobs else ():
            ancestor.spent.add_shared_usage(requested)
            self.repository.mark_dirty(ancestor)

    def charge_shared(self, record: RunRecord, requested: Spending, subject: object) -> None:
        """Charge the run and its ancestors for work that adds no call. Raises if refused."""
        self.check_shared_budgets(record, requested, subject)
        self.add_shared_usage(record, requested)

    def charge_cost_change(self, record: RunRecord, job: StoredJob, cost: Meters) -> None:
        """Correct the prepayment for the waiting `job` to `cost`. Raises if a rise is refused."""
        if (rise := compute_excess(cost, job.spec.cost)) and is_cleanup(job):
            self.add_shared_usage(record, Spending(cost=rise))
        elif rise:
            subject = f'new cost of "{job.spec.partition.task}"'
            self.charge_shared(record, Spending(cost=rise), subject)
        self.refund_usage(record, Spending(cost=compute_excess(job.spec.cost, cost)))

    def check_shared_budgets(self, record: RunRecord, requested: Spending, subject: object) -> None:
        for payer in self.repository.get_lineage(record):
            if exceeded := find_shared_overrun(payer.budgets, payer.spent, requested):
                raise exceeded.build_error(f"The {subject}", str(payer), payer.id)

    def charge_result(self, record: RunRecord, size: int, entry: JournalEntry) -> None:
        """Charge `size` bytes for the result of `entry`, or raise `BudgetExceeded`."""
        if record.spent.state_bytes + size > record.budgets.max_state_bytes:
            exceeded = find_overrun(record.budgets, record.spent, Spending(state_bytes=size))
            assert exceeded is not None
            raise exceeded.build_error(f"The result of the {entry}", str(record), record.id)
        record.spent.state_bytes += size

    def add_usage(self, record: RunRecord, *, transitions: int = 0, state_bytes: int = 0) -> None:
        """Add usage that is checked elsewhere to this run alone. A negative amount is a refund."""
        record.spent.transitions += transitions
        record.spent.state_bytes += state_bytes
        self.repository.mark_dirty(record)

    def reset_usage(self, record: RunRecord, state_bytes: int) -> None:
        """Start the budgets of a new generation. Only the cost carries over."""
        record.spent = Spending(state_bytes=state_bytes, cost=record.spent.cost)

    def validate_meters(self, record: RunRecord, jobs: Iterable[NewJob]) -> None:
        """Raise `InvalidValue` if a budget of the run or an ancestor ignores the cost of a job."""
        payers = [payer for payer in self.repository.get_lineage(record) if payer.budgets.meters]
        for job in jobs if payers else ():
            for payer in () if job.new_run or job.spec.partition.acquired_groups else payers:
                validate_cost_meters(
                    payer.budgets, job.spec.partition.task, job.spec.cost, str(payer)
                )

    def mark_budgeted(self, record: RunRecord, jobs: Iterable[NewJob]) -> None:
        """Under a cost budget, exclude `jobs` from prefetch, so an overdraft can cancel them."""
        if any(payer.budgets.meters for payer in self.repository.get_lineage(record)):
            for job in jobs:
                if not job.new_run:
                    job.spec = job.spec.replace_partition(budgeted=True)

    def add_shared_usage(self, record: RunRecord, usage: Spending) -> None:
        """Add `usage` to the run and its ancestors, without checking their budgets."""
        for payer in self.repository.get_lineage(record):
            payer.spent.add_shared_usage(usage)
            self.repository.mark_dirty(payer)

    def refund_usage(self, record: RunRecord, paid: Spending) -> None:
        cost = {meter: -amount for meter, amount in paid.cost.items()}
        self.add_shared_usage(
            record, Spending(cost=cost, started_workflows=-paid.started_workflows)
        )

    def record_running_charge(self, record: RunRecord, job: StoredJob, charged: Meters) -> None:
        """Count what a running job has `charged` above its declared cost. Refunds come later."""
        counted_excess = record.excess_charges.get(job.id, {})
        excess = compute_max_meters(counted_excess, compute_excess(charged, job.spec.cost))
        if excess != counted_excess:
            self._correct_charge(record, job, excess, counted_excess)
            record.excess_charges[job.id] = excess

    def record_late_charge(self, record: RunRecord, excess: Meters) -> None:
        """Count `excess`, which an attempt charged that has already ended."""
        self.add_shared_usage(record, Spending(cost=excess))
        self.overcharged_run_ids.add(record.id)

    def record_attempt(self, record: RunRecord, transition: JobTransition) -> None:
        """Correct the charge for an ended attempt. Prepay the next one, or fail the job."""
        job, outcome = transition.job, transition.outcome
        assert outcome is not None
        counted_excess = record.excess_charges.pop(job.id, None) if record.excess_charges else None
        is_refunded = outcome.exit_reason in (ExitReason.UNSTARTED, ExitReason.THROTTLED)
        if job.step and (entry := self.repository.entries.get((record.id, job.step))):
            add_meters(entry.cost, outcome.charged or {} if is_refunded else transition.cost)
            self.repository.mark_dirty(record, entry)
        if is_refunded:
            self._correct_charge(record, job, outcome.charged or {}, counted_excess or {})
            record.overdrafts.pop(job.id, None)
            if transition.state is not State.WAITING:
                self.refund_usage(record, compute_cost([job]))
            else:
                self._charge_or_fail(record, transition, Spending(), refund=True)
            return
        if outcome.charged:
            paid = dict(job.spec.cost)
            add_meters(paid, counted_excess or {})
            self._correct_charge(record, job, transition.cost, paid)
        if counted_excess:
            self.repository.mark_dirty(record)
        if overdraft := record.overdrafts.pop(job.id, None):
            is_interrupted = outcome.exit_reason is ExitReason.INTERRUPTED
            if transition.state is State.SUCCEEDED:
                self.withheld_results[job.id] = overdraft
            elif is_interrupted and transition.state is not State.CANCELLED:
                transition.state, transition.failure = State.FAILED, overdraft
        elif outcome.charged and UNITS not in outcome.charged:
            self._validate_charged_meters(record, transition)
        if transition.state is State.WAITING:
            if is_refusal(transition.failure):
                transition.state = State.FAILED
            else:
                self._charge_or_fail(record, transition, compute_cost([job]))

    def _validate_charged_meters(self, record: RunRecord, transition: JobTransition) -> None:
        """Withhold the result of a job that charged only meters that a plain budget ignores."""
        job = transition.job
        try:
            for payer in self.repository.get_lineage(record):
                task = job.spec.partition.task
                validate_cost_meters(payer.budgets, task, transition.cost, str(payer))
        except InvalidValue as error:
            self.withheld_results[job.id] = Failure.from_exception(error)

    def _charge_or_fail(
        self,
        record: RunRecord,
        transition: JobTransition,
        requested: Spending,
        refund: bool = False,
    ) -> None:
        """Charge `requested`. If a budget refuses, change `transition` to a failure."""
        job = transition.job
        if is_cleanup(job):
            self.add_shared_usage(record, requested)
            return
        try:
            self.charge_shared(record, requested, f'next attempt of "{job.spec.partition.task}"')
        except BudgetExceeded as error:
            cause = f" The last one failed with {transition.failure}" if transition.failure else ""
            transition.state = State.FAILED
            transition.failure = replace(
                Failure.from_exception(error),
                message=f"{error}{cause}",
                traceback=transition.failure.traceback if transition.failure else "",
            )
            if refund:
                self.refund_usage(record, compute_cost([job]))

    def _correct_charge(
        self, record: RunRecord, job: StoredJob, cost: Mapping[str, int], paid: Mapping[str, int]
    ) -> None:
        """Charge or refund the difference between the actual `cost` and what was `paid`."""
        difference = dict(cost)
        add_meters(difference, paid, -1)
        if any(difference.values()):
            self.add_shared_usage(record, Spending(cost=difference))
        if any(amount > 0 for amount in difference.values()):
            self.overcharged_run_ids.add(record.id)
            for error in () if is_cleanup(job) else self._find_overdrafts(record).values():
                record.overdrafts.setdefault(job.id, Failure.from_exception(error))

    def _find_overdrafts(self, record: RunRecord) -> dict[int, BudgetExceeded]:
        """Return the error of each overdrawn run among `record` and its ancestors, by run id."""
        return {
            payer.id: exceeded.build_error("After a charge, any more work", str(payer), payer.id)
            for payer in self.repository.get_lineage(record)
            if (exceeded := find_shared_overrun(payer.budgets, payer.spent, Spending()))
        }

    def pop_overdrawn_runs(self) -> dict[int, BudgetExceeded]:
        """Return the runs that charges have overdrawn since the last call, each with its error."""
        overdrawn: dict[int, BudgetExceeded] = {}
        for id in self.overcharged_run_ids:
            overdrawn |= self._find_overdrafts(self.repository.records[id])
        self.overcharged_run_ids = set()
        return overdrawn
