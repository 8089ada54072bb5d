"""Finds the busiest limits, and limits by name."""

import re
from collections import Counter
from collections.abc import Collection
from heapq import nlargest
from typing import Final, get_args

from headrace.database.text_search import build_substring_filter
from headrace.database.transaction import Transaction
from headrace.domain.limit_key import LimitKey, make_group_key, split_limit_key
from headrace.domain.records import JOBS
from headrace.engine.repositories.group_search import (
    has_had_work,
    list_unflushed_groups,
    search_partitions,
)
from headrace.monitoring.backlog import Backlog
from headrace.monitoring.limit_status import LimitStatus, describe_limit
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.permits import BUDGETS_KEY
from headrace.policy.limits.state import BlockReason

SELECT_BLOCKING: Final = (
    "SELECT name FROM headrace_wait_lists WHERE reason = :reason LIMIT :max_count"
)
SELECT_CONFIGURED: Final = """
SELECT name FROM headrace_limits WHERE configured IS NOT NULL AND {} ORDER BY name LIMIT :max_count
"""
SEARCH_USAGE: Final = """
SELECT DISTINCT name FROM headrace_usage WHERE kind = 'group' AND {} ORDER BY name LIMIT :max_count
"""


def describe_limits(backlog: Backlog, keys: Collection[LimitKey]) -> list[LimitStatus]:
    """Describe `keys`, ordered by blocked jobs and then by utilization, highest first."""

    def get_sort_key(status: LimitStatus) -> tuple[int, float, str]:
        size = backlog.count_blocked_jobs(LimitKey(status.name)).size
        return -max(status.waiting, size), -status.share, status.name

    return sorted([describe_limit(backlog, key) for key in keys], key=get_sort_key)


def list_active_limits(backlog: Backlog, max_count: int) -> list[LimitKey]:
    """Return up to `max_count` limits of each sort: largest, per reason, running, configured."""
    keys, is_truncated = _sample_active_limits(backlog, max_count)
    return keys + (backlog.list_largest_limits(max_count) if is_truncated else [])


def _sample_active_limits(backlog: Backlog, max_count: int) -> tuple[list[LimitKey], bool]:
    """Return the keys that need no ranking, and whether they may omit a limit that blocks jobs."""
    tx, reasons = backlog.tx, get_args(BlockReason.__value__)
    blocking = [
        tx.submit_query(SELECT_BLOCKING, reason=reason, max_count=max_count) for reason in reasons
    ]
    configured = tx.submit_query(SELECT_CONFIGURED.format("true"), max_count=max_count)
    by_reason = [fetch() for fetch in blocking]
    running = _count_running_jobs(backlog)
    permit_keys = {key for t in backlog.supervisors.list_permit_totals() for key in t.blocked_keys}
    keys = [
        *[key for rows in by_reason for (key,) in rows],
        *map(LimitKey, sorted(permit_keys - {BUDGETS_KEY})[:max_count]),
        *nlargest(
            max_count, running.keys() - backlog.limits.rules.declared_keys, key=running.__getitem__
        ),
        *[key for (key,) in configured()],
    ]
    return keys, any(len(rows) == max_count for rows in by_reason)


def search_limits(
    tx: Transaction, text: str, max_count: int, local_manifest: AppManifest | None
) -> list[LimitStatus]:
    """Find the limits whose key contains `text`, ignoring case. Exact matches come first."""
    backlog, lowered = Backlog(tx, local_manifest), text.lower()
    active, may_omit_blocking = _sample_active_limits(backlog, max_count)
    known = [
        *active,
        *map(LimitKey, backlog.limits.rules.declared_keys),
        *_count_running_jobs(backlog),
    ]
    keys, is_truncated = {key for key in known if lowered in key.lower()}, True
    if len(keys) < max_count:
        found, is_truncated = _search_tables(backlog, text, max_count)
        keys |= {key for key in found if lowered in key.lower()}
    if is_truncated and may_omit_blocking:
        keys.update(backlog.list_largest_limits(max_count, lowered))
    exact = {LimitKey(text), make_group_key(text)}
    if text and is_truncated and keys.isdisjoint(exact):  # It may have been cut off.
        kind, name = split_limit_key(text)
        group = name if kind == "group" else text
        if has_had_work(backlog.supervisors, group):
            keys.add(make_group_key(group))
    backlog.limits.load_records(keys)
    backlog.count_by_wait_list(keys)  # One query for all keys, instead of one each.
    return sorted(describe_limits(backlog, keys), key=lambda s: s.name not in exact)[:max_count]


def _count_running_jobs(backlog: Backlog) -> Counter[LimitKey]:
    counts: Counter[LimitKey] = Counter()
    for supervisor in backlog.supervisors.records.values():
        for key, meters in supervisor.usage.running.items():
            counts[LimitKey(key)] += meters[JOBS]
    for totals in backlog.supervisors.list_permit_totals():
        for key, usage in totals.usage.items():
            counts[LimitKey(key)] += usage.running.get(JOBS, 0)
    return counts


def _search_tables(backlog: Backlog, text: str, max_count: int) -> tuple[set[LimitKey], bool]:
    """Return keys that may contain `text`, and whether there may be more."""
    tx = backlog.tx

    def search_names(sql: str, substring: str) -> list[str]:
        condition, params = build_substring_filter("name", substring)
        rows = tx.fetch_rows(sql.format(condition), max_count=max_count, **params)
        return [name for (name,) in rows]

    group = re.sub("(?i)^group:", "", text)  # Partitions and usage omit the prefix.
    partitions = search_partitions(tx, group, 4 * max_count)
    is_truncated = len(partitions) >= 4 * max_count
    delayed = backlog.group_delayed_jobs(due=True) + backlog.group_delayed_jobs(due=False)
    partitions += [jobs.partition for jobs in delayed]
    waiting = sorted(
        {key for p in partitions for key in p.limit_keys if text.lower() in key.lower()}
    )
    if len(waiting) >= max_count:
        return set(waiting[:max_count]), True
    recent = sorted(name for name in list_unflushed_groups(tx) if group.lower() in name.lower())
    keys = {
        *waiting,
        *map(LimitKey, search_names(SELECT_CONFIGURED, text)),
        *map(make_group_key, search_names(SEARCH_USAGE, group) + recent[:max_count]),
    }
    return keys, is_truncated or len(keys) >= max_count
