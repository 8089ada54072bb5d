"""Queries over many runs: filtered pages, and counts by workflow."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, Final, NamedTuple

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.records import State
from headrace.engine.repositories.listing import INDEXED_STATES, Glance, scan_newest_rows
from headrace.engine.repositories.sql_fragments import ALL_ENQUEUE_LOG_ROWS
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.serialization.rows import STORED_STATES
from headrace.workflows.persistence.run_status import load_statuses
from headrace.workflows.persistence.views import RunStatus
from headrace.workflows.policy.job_kind import is_run

DEPTHS: Final = (1_000, 25_000)  # Lower than for jobs: a run needs more lookups.
SELECT_COUNTS: Final = f"""
SELECT task, unfinished, succeeded, failed, cancelled FROM headrace_job_counters WHERE kind = 'run'
UNION ALL SELECT task, sum(added), 0, 0, 0 FROM {ALL_ENQUEUE_LOG_ROWS} AND kind = 'run'
GROUP BY task
"""


class RunFilter(NamedTuple):
    workflow: str | None
    state: State | None
    tags: Mapping[str, str]
    parent_id: int | None


def list_runs(
    tx: Transaction, run_filter: RunFilter, limit: int, after: int | None, above: int | None = None
) -> list[RunStatus]:
    """Return up to `limit` matching runs, newest first. User input is only bound as parameters."""
    workflow, state, tags, parent_id = run_filter
    running = SupervisorRegistry(tx).get_running_jobs()
    params: dict[str, Any] = {"workflow": workflow, "after": after or 1 << 62}
    for index, (name, content) in enumerate(tags.items()):
        params |= {f"name{index}": name, f"content{index}": content}
    source, id, conditions = "headrace_runs s", "s.id", []
    if state is State.RUNNING:
        source = "bulk(:s, id int)"
        params["s"] = [(id,) for id, (_, claim) in running.items() if is_run(claim.partition.kind)]
    elif parent_id is not None:
        source = "headrace_jobs s"
        conditions.append("s.run_id = :parent AND s.kind = 'run'")
    elif tags:
        source, id = "headrace_tags s", "s.run_id"
        conditions.append("s.name = :name0 AND s.content = :content0")
    elif state is State.FAILED:
        source = "headrace_jobs s"
        conditions.append("s.failed IS NOT NULL AND s.kind = 'run'")
    elif workflow is not None:
        conditions.append("s.workflow = :workflow")
    # Subqueries, so that no planner walks the jobs to find the runs.
    conditions += [
        f"(SELECT content FROM headrace_tags t WHERE t.run_id = {id} AND t.name = :name{index})"
        f" = :content{index}"
        for index in range(len(tags))
    ]
    if workflow is not None:
        conditions.append(f"(SELECT workflow FROM headrace_runs n WHERE n.id = {id}) = :workflow")
    if parent_id is not None:
        conditions.append(f"(SELECT run_id FROM headrace_jobs j WHERE j.id = {id}) = :parent")
        params["parent"] = parent_id
    if state in STORED_STATES:
        conditions.append(
            f"(SELECT state FROM headrace_jobs j WHERE j.id = {id}) = {STORED_STATES.index(state)}"
        )
    skipped = running if state is State.WAITING else {}
    where = " AND ".join([f"{id} < :after AND {id} > :above", *conditions])
    sql = f"SELECT {id} FROM {source} WHERE {where} ORDER BY {id} DESC LIMIT :limit"
    rows = tx.fetch_rows(sql, **params, above=above or 0, limit=limit + len(skipped))
    return load_statuses(tx, [id for (id,) in rows if id not in skipped][:limit], running)


def list_recent_runs(
    tx: Transaction, run_filter: RunFilter, limit: int, after: int | None, thorough: bool
) -> Glance[RunStatus]:
    """Like `list_runs`, but unless `thorough` or indexed, search only the most recent runs."""
    workflow, state, tags, parent_id = run_filter
    is_indexed = (
        parent_id is not None
        or state in INDEXED_STATES
        or (state is None and workflow is None and len(tags) < 2)
    )
    find = partial(list_runs, tx, run_filter, limit, after)
    return scan_newest_rows(
        tx, "headrace_runs", () if thorough or is_indexed else DEPTHS, find, limit, after
    )


class WorkflowCounts(Struct, frozen=True):
    workflow: str
    unfinished: int
    succeeded: int
    failed: int
    cancelled: int


def count_runs(supervisors: SupervisorRegistry) -> list[WorkflowCounts]:
    totals: dict[str, Counter[int]] = {}
    for name, *numbers in supervisors.tx.fetch_rows(SELECT_COUNTS):
        totals.setdefault(name, Counter()).update(dict(enumerate(numbers)))
    return [
        WorkflowCounts(name, total[0], total[1], total[2], total[3])
        for name, total in sorted(totals.items())
        if total.total()
    ]
