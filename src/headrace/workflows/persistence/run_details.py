"""What an operator needs about one run, beyond its status and its history."""

from typing import Final

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.failure import Failure
from headrace.domain.records import Meters, State
from headrace.engine.repositories.jobs import JobFilter, load_results, select_ids
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.serialization.rows import STORED_STATES
from headrace.workflows.persistence.operator_signals import OpenWait, load_open_waits
from headrace.workflows.persistence.repository import RunRepository
from headrace.workflows.persistence.retrying import find_refused_detached_jobs
from headrace.workflows.policy.budget import Budgets

COUNT_CHILDREN: Final = (
    "SELECT kind, state, count(*) FROM headrace_jobs WHERE run_id = :id GROUP BY kind, state"
)
COUNT_UNREAD_SIGNALS: Final = """
SELECT name, count(*) FROM headrace_signals WHERE run_id = :id GROUP BY name ORDER BY name LIMIT 100
"""


class RunDetails(Struct, frozen=True, kw_only=True):
    last_call_number: int
    waits: list[OpenWait]
    unread_signals: dict[str, int]  # Counts by name.
    failure: Failure | None
    refusals: list[Failure]  # By its own budgets, of the run or of work that it started.
    budgets: Budgets
    cost: Meters  # In every meter, with or without a budget.
    child_counts: dict[str, dict[State, int]]  # By kind: "job" or "run".


def load_details(tx: Transaction, id: int) -> RunDetails:
    repository = RunRepository(tx)
    record = repository.get_record(id)
    ids = [id, *find_refused_detached_jobs(tx, id)] if record.ended else []
    failures = {
        job_id: result.failure
        for job_id, result in load_results(tx, ids).items()
        if result.state is State.FAILED and result.failure
    }
    return RunDetails(
        last_call_number=record.last_call_number,
        waits=[] if record.ended else load_open_waits(repository, record),
        unread_signals=dict(tx.fetch_rows(COUNT_UNREAD_SIGNALS, id=id)),
        failure=failures.get(id),
        refusals=[failure for failure in failures.values() if failure.budget_run_id == str(id)],
        budgets=record.budgets,
        cost=record.spent.cost,
        child_counts=_count_children(tx, id),
    )


def _count_children(tx: Transaction, id: int) -> dict[str, dict[State, int]]:
    running = SupervisorRegistry(tx).get_running_jobs(include_successors=False)
    counts: dict[str, dict[State, int]] = {}
    for kind, state_code, count in tx.fetch_rows(COUNT_CHILDREN, id=id):
        counts.setdefault(kind, {})[state := STORED_STATES[state_code]] = count
        if state is State.WAITING:  # A running job is stored as waiting.
            running_filter = JobFilter(kind=kind, state=State.RUNNING, run_id=id)
            running_count = len(select_ids(tx, running_filter, running, count, None))
            counts[kind] |= {state: count - running_count, State.RUNNING: running_count}
    return counts
