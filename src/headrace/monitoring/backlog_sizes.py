"""The size of every partition, wait list and limit's backlog, for finding the largest.

A small backlog is counted exactly. A large one is estimated from an index on a sample of its jobs,
and the jobs of the largest estimates are then counted.
"""

import math
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from heapq import nlargest
from itertools import accumulate
from typing import Final, NamedTuple

import msgspec

from headrace.database.migrations.v2.ready_sample import IS_SAMPLED, SAMPLING_INTERVAL
from headrace.database.transaction import Transaction
from headrace.engine.repositories.wait_lists import encode_wait_list_key
from headrace.policy.admission.wait_lists import WaitListKey

MIN_SAMPLE_SIZE: Final = 1_000  # With fewer sampled jobs, all jobs are counted.
MAX_COUNT: Final = 10_000  # Jobs counted in one partition, wait list or limit.
MIN_COUNT: Final = 100  # Every wait list is counted this far.
RECOUNT_BUDGET: Final = 60_000  # Jobs counted in the wait lists that have more than that.

COUNT_SAMPLE: Final = f"""
SELECT count(*) FROM (SELECT 1 FROM headrace_ready WHERE {IS_SAMPLED} LIMIT :max_count) sample
"""
SELECT_SIZES: Final = """
SELECT n.wait_list, n.id, s.jobs FROM (
    SELECT partition_id, count(*) AS jobs FROM headrace_ready WHERE {} GROUP BY partition_id
) s CROSS JOIN headrace_partitions n WHERE n.id = s.partition_id
"""
COUNT_BY_WAIT_LIST: Final = """
SELECT (SELECT count(*) FROM (
    SELECT 1 FROM headrace_partitions n CROSS JOIN headrace_ready j
    WHERE n.wait_list = r.list_key AND j.partition_id = n.id AND j.id >= n.min_job_id
    LIMIT :max_count) jobs)
FROM bulk(:r, list_key text)
"""


class JobCount(NamedTuple):
    jobs: int = 0
    truncated: bool = False
    omitted: int = 0  # An estimate of the jobs beyond `jobs`.

    @property
    def size(self) -> int:
        """The value by which counts are ranked."""
        return self.jobs + self.omitted


class _KeyPrefix(msgspec.Struct, array_like=True, gc=False):
    """The first fields of a `WaitListKey`."""

    queue: str
    limit: str


_decode_key_prefix: Final = msgspec.json.Decoder(_KeyPrefix).decode


class BacklogSizes:
    """Runs each query on first use."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._counts: dict[WaitListKey, JobCount] = {}

    @cached_property
    def _partitions(self) -> list[tuple[str, int, int]]:
        """The wait list key, id and estimated job count of each partition."""
        [(sample_size,)] = self._tx.fetch_rows(COUNT_SAMPLE, max_count=MIN_SAMPLE_SIZE)
        is_exact = sample_size < MIN_SAMPLE_SIZE
        rows = self._tx.fetch_rows(SELECT_SIZES.format("true" if is_exact else IS_SAMPLED))
        scale = 1 if is_exact else SAMPLING_INTERVAL
        return [(key, id, jobs * scale) for key, id, jobs in rows]

    @cached_property
    def _by_wait_list(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for key, _, jobs in self._partitions:
            sizes[key] = sizes.get(key, 0) + jobs
        return sizes

    def count_wait_lists(self, keys: Collection[WaitListKey]) -> dict[WaitListKey, JobCount]:
        """Count each wait list up to `MIN_COUNT`, and the largest ones up to `MAX_COUNT`."""
        self._count_jobs([key for key in keys if key not in self._counts], MIN_COUNT)
        large = [key for key in keys if self._counts[key].jobs >= MIN_COUNT]
        # A single large wait list outranks the others whatever its size.
        estimates = {
            key: self._by_wait_list[encode_wait_list_key(key)] if len(large) > 1 else 0
            for key in large
        }
        large.sort(key=estimates.__getitem__, reverse=True)
        pending = [key for key in large if self._counts[key] == JobCount(MIN_COUNT, True)]
        totals = accumulate(min(estimates[key], MAX_COUNT) for key in pending)
        recounted_count = sum(total <= RECOUNT_BUDGET for total in totals)
        self._count_jobs(pending[:recounted_count], MAX_COUNT)
        uncounted = set(pending[recounted_count:])
        counts = {key: self._counts[key] for key in keys}
        smallest_size = math.inf
        for key in large:
            # An estimate's error must not rank it above a list that has been counted.
            size = min(estimates[key], smallest_size - 1) if key in uncounted else estimates[key]
            if counts[key].truncated:
                counts[key] = counts[key]._replace(omitted=max(int(size) - counts[key].jobs, 0))
            if key not in uncounted:
                smallest_size = min(smallest_size, counts[key].size)
        return counts

    def _count_jobs(self, keys: list[WaitListKey], max_count: int) -> None:
        if keys:
            rows = [(encode_wait_list_key(key),) for key in keys]
            found = self._tx.fetch_rows(COUNT_BY_WAIT_LIST, r=rows, max_count=max_count)
            for key, (count,) in zip(keys, found, strict=True):
                self._counts[key] = JobCount(count, count == max_count)

    def list_largest_limits(self, max_count: int, text: str = "") -> list[str]:
        """Return the keys that block the most jobs, of those that contain the lowercase `text`."""
        sizes: dict[str, int] = {}
        for key, jobs in self._by_wait_list.items():
            if (limit := _decode_key_prefix(key).limit) and text in limit.lower():
                sizes[limit] = sizes.get(limit, 0) + jobs
        return nlargest(max_count, sizes, key=sizes.__getitem__)

    def list_largest_partitions(self, keys: Collection[WaitListKey], max_count: int) -> list[int]:
        """Return the ids of the largest partitions in the wait lists `keys`."""
        selected = set(map(encode_wait_list_key, keys))
        sizes = [(jobs, id) for key, id, jobs in self._partitions if key in selected]
        return [id for _, id in nlargest(max_count, sizes)]
