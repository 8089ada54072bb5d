"""A run's cost budgets, as the permits of its jobs draw on them."""

from collections.abc import Iterable
from dataclasses import dataclass

from headrace.domain.errors import InvalidValue
from headrace.domain.failure import Failure
from headrace.domain.records import UNITS, Meters
from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.policy.budget import Overrun, Spending, validate_cost_meters
from headrace.workflows.policy.journal import RunRecord


@dataclass
class RunBudget:
    """Implements `engine.hooks.Budget` for one meter of the `max_cost_units` of `payer`."""

    coordinator: RunCoordinator
    payer: RunRecord
    meter: str

    @property
    def remaining(self) -> int:
        return self.payer.budgets.meters[self.meter] - self.payer.spent.cost.get(self.meter, 0)

    def select_jobs(self, job_ids: Iterable[int]) -> list[int]:
        repository = self.coordinator.repository
        jobs = self.coordinator.transaction.jobs.load_unfinished(job_ids)
        repository.load_rows({job.run_id for job in jobs if job.run_id})
        records = {job.id: r for job in jobs if (r := repository.records.get(job.run_id or 0))}
        repository.load_ancestors(records.values())
        return [
            job_id
            for job_id, record in records.items()
            if any(payer is self.payer for payer in repository.get_lineage(record))
        ]

    def check_meters(self, task: str, cost: Meters) -> Failure | None:
        try:
            if UNITS not in cost:
                validate_cost_meters(self.payer.budgets, task, {UNITS: 1} | cost, str(self.payer))
        except InvalidValue as error:
            return Failure.from_exception(error)
        return None

    def build_refusal(self, required: int, available: int) -> Failure:
        allowed = self.payer.budgets.meters[self.meter]
        overrun = Overrun("max_cost_units", allowed, allowed - available, required, self.meter)
        return Failure.from_exception(
            overrun.build_error("A permit", str(self.payer), self.payer.id)
        )


def list_budgets(coordinator: RunCoordinator, run_id: int) -> list[RunBudget]:
    """Return the budgets of the run and of its ancestors."""
    repository = coordinator.repository
    record = repository.find_record(run_id)
    return [
        RunBudget(coordinator, payer, meter)
        for payer in (repository.get_lineage(record) if record else ())
        for meter in payer.budgets.meters
    ]


def add_prepayment(coordinator: RunCoordinator, run_id: int, cost: Meters) -> None:
    if record := coordinator.repository.find_record(run_id):
        coordinator.accounting.add_shared_usage(record, Spending(cost=cost))
