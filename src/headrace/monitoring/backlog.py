"""The bounded queries on waiting jobs that every report is built from.

No counter exists per partition or wait list, because admission would pay to maintain it. So each
count stops at a bound, and reports whether it was truncated.
"""

from collections.abc import Collection, Iterable
from typing import Final, NamedTuple

from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.limit_key import LimitKey
from headrace.domain.records import Meters, Partition
from headrace.engine.repositories import partitions
from headrace.engine.repositories.limits import LimitRepository
from headrace.engine.repositories.sql_fragments import ALL_ENQUEUE_LOG_ROWS
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.engine.repositories.wait_lists import decode_wait_list_key
from headrace.monitoring.backlog_sizes import MAX_COUNT, BacklogSizes, JobCount
from headrace.policy.admission.wait_lists import Candidate, WaitList, WaitListKey, get_ready_key
from headrace.policy.limits.manifest import AppManifest
from headrace.serialization.rows import decode_partition, decode_spec

MAX_TOTAL_COUNT: Final = 30_000  # Jobs counted by one query.
MAX_PARTITIONS: Final = 1_000
MAX_DELAYED_JOBS: Final = 5_000
SHORTLIST_SIZE: Final = 200  # Limits that are counted because their estimates are the largest.

SELECT_WAIT_LISTS: Final = """
SELECT l.list_key FROM bulk(:r, name text) CROSS JOIN headrace_wait_lists l WHERE l.name = r.name
"""
SELECT_BLOCKED_JOBS: Final = """
SELECT j.id FROM headrace_wait_lists l CROSS JOIN headrace_partitions n CROSS JOIN headrace_ready j
WHERE l.name = :name AND n.wait_list = l.list_key AND j.partition_id = n.id AND j.id >= n.min_job_id
LIMIT :max_count
"""
COUNT_BY_PARTITION: Final = """
SELECT (SELECT count(*) FROM (
    SELECT 1 FROM headrace_ready j WHERE j.partition_id = r.id AND j.id >= r.min_job_id
    LIMIT :max_count) jobs)
FROM bulk(:r, id int, min_job_id int)
"""
COUNT_LOG_ENTRIES: Final = (
    f"SELECT queue, count(*) FROM {ALL_ENQUEUE_LOG_ROWS} AND ready = 1 GROUP BY queue"
)
SELECT_LOGGED_PARTITIONS: Final = """
SELECT DISTINCT h.partition_id, h.body, n.id FROM (
    SELECT partition_id, body FROM headrace_enqueue_log WHERE queue = :queue AND ready = 1
    ORDER BY id LIMIT :max_count
) h LEFT JOIN headrace_partitions n ON n.id = h.partition_id
"""
SELECT_OLDEST_PARTITIONS: Final = """
SELECT n.id, n.min_job_id, n.body FROM (SELECT id FROM headrace_partitions ORDER BY min_job_id
LIMIT 200) oldest
CROSS JOIN headrace_partitions n WHERE n.id = oldest.id
"""
SELECT_DELAYED_JOBS: Final = f"""
SELECT spec, min(id), count(*), min(due_at), min(enqueued_at) FROM (
    SELECT id, spec, due_at, enqueued_at FROM headrace_jobs WHERE due_at > :low AND due_at <= :high
    ORDER BY due_at LIMIT {MAX_DELAYED_JOBS}) delayed
GROUP BY spec ORDER BY 4
"""
SELECT_ENQUEUE_TIMES: Final = """
SELECT j.queue, j.enqueued_at FROM bulk(:r, id int) CROSS JOIN headrace_jobs j WHERE j.id = r.id
"""


class JobGroup(Struct):
    """Jobs that wait for the same reason. `partition` and `cost` are those of the first job."""

    partition: Partition
    cost: Meters
    first_id: int
    count: JobCount
    blocked_on: WaitListKey | None = None  # The blocked wait list that holds the jobs.
    due_at: float = 0  # The earliest, for delayed jobs only.
    enqueued_at: float = 0  # The earliest, for delayed jobs only.


class PartitionSample(NamedTuple):
    candidates: list[Candidate]
    truncated: bool


class Backlog:
    """A read-only view of the waiting jobs, with the supervisors and limits of one snapshot."""

    def __init__(self, tx: Transaction, local_manifest: AppManifest | None) -> None:
        self.tx = tx
        self.supervisors = SupervisorRegistry(tx)
        self.limits = LimitRepository(self.supervisors, local_manifest)
        self.sizes = BacklogSizes(tx)
        self._blocked_counts: dict[str, JobCount] = {}

    def list_wait_lists(self, limit_keys: Iterable[str]) -> list[WaitListKey]:
        """Return the wait lists blocked on `limit_keys`. The key "" selects the ready ones."""
        rows = self.tx.fetch_rows(SELECT_WAIT_LISTS, r=[(key,) for key in limit_keys])
        return [decode_wait_list_key(text) for (text,) in rows]

    def count_by_wait_list(self, limit_keys: Collection[str]) -> dict[WaitListKey, JobCount]:
        """Count the jobs in `list_wait_lists(limit_keys)`, and cache the total of each limit."""
        counts = self.sizes.count_wait_lists(self.list_wait_lists(limit_keys))
        self._blocked_counts = totals = dict.fromkeys(limit_keys, JobCount())
        for key, count in counts.items():
            jobs, truncated, omitted = totals[key.limit]
            totals[key.limit] = JobCount(
                jobs + count.jobs, truncated or count.truncated, omitted + count.omitted
            )
        return counts

    def list_largest_limits(self, max_count: int, text: str = "") -> list[LimitKey]:
        """Return the keys that block the most jobs, of those that contain the lowercase `text`."""
        shortlist = self.sizes.list_largest_limits(max(SHORTLIST_SIZE, max_count), text)
        self.count_by_wait_list(shortlist)
        shortlist.sort(key=lambda key: -self._blocked_counts[key].size)
        return [LimitKey(key) for key in shortlist[:max_count]]

    def count_by_partition(
        self, candidates: Collection[Candidate], budget: int
    ) -> dict[Candidate, JobCount]:
        """Count each partition up to an equal part of `budget`, then divide it among the large."""
        counts: dict[Candidate, JobCount] = {}
        remaining, bound = list(candidates), 0
        for _ in range(2):
            next_bound = min(divide_budget(budget, len(remaining), 10), MAX_COUNT)
            if not remaining or next_bound == bound:
                break
            bound, rows = next_bound, [(c.id, c.min_job_id) for c in remaining]
            found = self.tx.fetch_rows(COUNT_BY_PARTITION, r=rows, max_count=bound)
            for candidate, (count,) in zip(remaining, found, strict=True):
                counts[candidate] = JobCount(count, count == bound)
            remaining = [candidate for candidate in remaining if counts[candidate].truncated]
        return counts

    def count_blocked_jobs(self, key: LimitKey) -> JobCount:
        """Count the jobs that the limit blocks, unless `count_by_wait_list` already has."""
        if key in self._blocked_counts:
            return self._blocked_counts[key]
        sql = f"SELECT count(*) FROM ({SELECT_BLOCKED_JOBS}) jobs"
        [(count,)] = self.tx.fetch_rows(sql, name=key, max_count=MAX_COUNT)
        return JobCount(count, count == MAX_COUNT)

    def sample_wait_lists(
        self, keys: Collection[WaitListKey], budget: int, minimum: int = 2
    ) -> PartitionSample:
        """Read the first partitions of each wait list: `budget` in all, but `minimum` from each."""
        page_size = divide_budget(budget, len(keys), minimum)
        pages = partitions.load_pages(self.tx, [WaitList(key) for key in keys], page_size)
        candidates = [
            make_candidate(id, partition, min_job_id, key)
            for key, page in zip(keys, pages, strict=True)
            for _, _, id, min_job_id, partition in page
        ]
        return PartitionSample(candidates, any(len(page) == page_size for page in pages))

    def sample_enqueue_log(self) -> dict[str, PartitionSample]:
        """Return, by queue, the partitions that no admission cycle has put on a wait list yet."""
        entry_counts: dict[str, int] = dict(self.tx.fetch_rows(COUNT_LOG_ENTRIES))
        bound = divide_budget(MAX_PARTITIONS, len(entry_counts), 10)
        queries = {
            queue: self.tx.submit_query(SELECT_LOGGED_PARTITIONS, queue=queue, max_count=bound)
            for queue in entry_counts
        }
        return {
            queue: PartitionSample(
                [
                    make_candidate(id, decode_partition(body))
                    for id, body, row in fetch()
                    if row is None
                ],
                entry_counts[queue] > bound,
            )
            for queue, fetch in queries.items()
        }

    def group_delayed_jobs(self, *, due: bool) -> list[JobGroup]:
        """Group by spec the first delayed jobs that are already due, or else not yet due."""
        low, high = (-1e18, self.tx.now) if due else (self.tx.now, 1e18)
        rows = self.tx.fetch_rows(SELECT_DELAYED_JOBS, low=low, high=high)
        truncated = sum(row[2] for row in rows) == MAX_DELAYED_JOBS
        return [
            JobGroup(spec.partition, spec.cost, first_id, JobCount(count, truncated), None, *times)
            for text, first_id, count, *times in rows
            for spec in [decode_spec(text)]
        ]

    def group_jobs(self, limit_keys: Iterable[str]) -> tuple[list[JobGroup], dict[str, float]]:
        """Group the jobs that are ready, delayed, or blocked on one of `limit_keys`.

        Also return, by queue, the enqueue time of the oldest job that is due.
        """
        counts = self.count_by_wait_list(["", *limit_keys])
        sample = self.sample_wait_lists(counts, MAX_PARTITIONS // 4)
        listed = self.load_heads(sample.candidates)
        first_by_key = {candidate.wait_list_key: candidate for candidate in reversed(listed)}
        groups = [make_group(candidate, counts[key]) for key, candidate in first_by_key.items()]
        if sample.truncated:  # The oldest job may be in a partition beyond the sample.
            rows = self.tx.fetch_rows(SELECT_OLDEST_PARTITIONS)
            oldest = [
                make_candidate(id, decode_partition(body), min_id) for id, min_id, body in rows
            ]
            listed += self.load_heads(oldest)
        log = self.sample_enqueue_log()
        logged = self.load_heads([new for candidates, _ in log.values() for new in candidates])
        for candidate, count in self.count_by_partition(logged, MAX_TOTAL_COUNT).items():
            truncated = count.truncated or log[candidate.partition.queue].truncated
            groups.append(make_group(candidate, JobCount(count.jobs, truncated)))
        due = self.group_delayed_jobs(due=True)
        groups += due + self.group_delayed_jobs(due=False)
        return groups, self._find_oldest_times(listed + logged, due)

    def load_heads(self, candidates: list[Candidate]) -> list[Candidate]:
        """Load the first job of each partition, and return the partitions that have one."""
        if candidates:
            partitions.query_head_jobs(self.tx, candidates, 1)()
        return [candidate for candidate in candidates if candidate.head_jobs]

    def _find_oldest_times(self, ready: list[Candidate], due: list[JobGroup]) -> dict[str, float]:
        ids = [(c.partition.queue, c.head_jobs[0].id) for c in ready if c.partition.kind == "job"]
        times = self.tx.fetch_rows(SELECT_ENQUEUE_TIMES, r=list(zip(_get_minimums(ids).values())))
        times += [(g.partition.queue, g.enqueued_at) for g in due if g.partition.kind == "job"]
        return _get_minimums(times)


def divide_budget(budget: int, part_count: int, minimum: int) -> int:
    return max(budget // max(part_count, 1), minimum)


def make_candidate(
    id: int, partition: Partition, min_job_id: int = 0, key: WaitListKey | None = None
) -> Candidate:
    """Build a `Candidate` with no virtual time. `key` defaults to its ready wait list."""
    key = key or get_ready_key(partition)
    return Candidate(id, partition, min_job_id, 0, 0, key, key)


def make_group(candidate: Candidate, count: JobCount) -> JobGroup:
    head, key = candidate.head_jobs[0], candidate.wait_list_key
    return JobGroup(candidate.partition, head.cost, head.id, count, key if key.limit else None)


def _get_minimums[T: float](pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Return the lowest value of each key. In descending order, it is the last one written."""
    return dict(sorted(pairs, reverse=True))
