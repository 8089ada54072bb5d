"""Bounded searches for the newest matching jobs, for pages that refresh."""

from collections.abc import Callable, Sequence
from typing import Final

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.records import JobStatus, State
from headrace.engine.repositories import jobs
from headrace.engine.repositories.supervisors import SupervisorRegistry

SCAN_DEPTHS: Final = (1_000, 100_000)  # In rows. The first depth fills a page for most filters.
INDEXED_STATES: Final = (State.RUNNING, State.FAILED)

SELECT_SCAN_START: Final = (
    "SELECT id FROM {} WHERE id < :after ORDER BY id DESC LIMIT 1 OFFSET :depth"
)


class Glance[T](Struct, frozen=True):
    found: list[T]
    stopped_at: int | None  # The number of rows scanned, if older rows were left unscanned.


def scan_newest_rows[T](
    tx: Transaction,
    table: str,
    depths: Sequence[int],
    find_matches: Callable[[int | None], list[T]],
    limit: int,
    after: int | None,
) -> Glance[T]:
    """Scan the newest `depths[0]` rows of `table`, then the next depth, until `limit` rows match.

    `find_matches` takes an exclusive lower bound on the id, or `None` to scan every row.
    """
    if not depths:
        return Glance(find_matches(None), None)
    for depth in depths:
        rows = tx.fetch_rows(SELECT_SCAN_START.format(table), after=after or 1 << 62, depth=depth)
        matches = find_matches(rows[0][0] if rows else None)
        if len(matches) == limit or not rows:
            return Glance(matches, None)
    return Glance(matches, depth)


def list_newest_jobs(
    tx: Transaction, job_filter: jobs.JobFilter, limit: int, after: int | None, thorough: bool
) -> Glance[JobStatus]:
    """List jobs newest first. Most filters have no index, since each index slows every job."""
    running = SupervisorRegistry(tx).get_running_jobs(include_successors=False)

    def find_matches(min_id: int | None) -> list[int]:
        bounded_filter = job_filter.__replace__(min_id=min_id)
        return jobs.select_ids(tx, bounded_filter, running, limit, after, reverse=True)

    is_indexed = job_filter.state in INDEXED_STATES or job_filter.run_id is not None
    depths = () if thorough or is_indexed else SCAN_DEPTHS
    ids = scan_newest_rows(tx, "headrace_jobs", depths, find_matches, limit, after)
    return Glance(jobs.load_statuses(tx, ids.found, running, truncate=True), ids.stopped_at)


def select_latest_child_ids(tx: Transaction, run_id: int, max_count: int) -> list[int]:
    """Return the ids of the jobs that the run `run_id` created last."""
    sql = "SELECT id FROM headrace_jobs WHERE run_id = :id AND id > :id ORDER BY id DESC LIMIT :n"
    return [job_id for (job_id,) in tx.fetch_rows(sql, id=run_id, n=max_count)]
