"""Finds groups by name. No table lists them, so they are read from their work."""

from typing import Final

import msgspec

from headrace.database.text_search import build_substring_filter
from headrace.database.transaction import Transaction
from headrace.domain.limit_key import make_group_key
from headrace.domain.records import Partition
from headrace.engine.repositories.sql_fragments import ALL_ENQUEUE_LOG_ROWS
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.serialization.rows import decode_partition, to_json

# The JSON of a partition from its groups on, which omits the names of its task and queue.
GROUPS_JSON: Final = """substr(body, nullif(instr(body, '"groups":['), 0) + 10)"""
SELECT_IF_USED: Final = """
SELECT 1 FROM headrace_usage WHERE name = :name AND kind = 'group' LIMIT 1
"""


class _InboxEntryPrefix(msgspec.Struct, array_like=True, gc=False):
    """The first fields of an entry in the usage inbox."""

    queue: str
    task: str
    groups: tuple[str, ...]


def list_unflushed_groups(tx: Transaction) -> set[str]:
    """Return the groups whose usage maintenance has not yet moved into `headrace_usage`."""
    return {
        group
        for (body,) in tx.fetch_rows("SELECT body FROM headrace_usage_inbox WHERE at > 0")
        for entry in msgspec.json.decode(body, type=list[_InboxEntryPrefix])
        for group in entry.groups
    }


def search_partitions(tx: Transaction, text: str, max_count: int) -> list[Partition]:
    """Return partitions with waiting jobs whose groups may contain `text`, in any case."""
    condition, params = build_substring_filter(GROUPS_JSON, to_json(text)[1:-1])
    return _scan_partitions(tx, condition, params, max_count)


def list_group_partitions(tx: Transaction, group: str, max_count: int) -> list[Partition]:
    """Return the partitions of `group` that have waiting jobs."""
    # The first test is redundant, but rejects most rows without copying their text.
    condition = f"instr(body, :name) > 0 AND instr({GROUPS_JSON}, :name) > 0"
    found = _scan_partitions(tx, condition, {"name": to_json(group)}, max_count)
    return [partition for partition in found if group in partition.groups]


def _scan_partitions(
    tx: Transaction, condition: str, params: dict[str, str], max_count: int
) -> list[Partition]:
    """There is no index by group, because every admission of a new partition would write it."""
    queries = [
        tx.submit_query(
            f"SELECT body FROM {rows} {condition} LIMIT :max_count", max_count=max_count, **params
        )
        for rows in ("headrace_partitions WHERE", f"{ALL_ENQUEUE_LOG_ROWS} AND")
    ]
    return [decode_partition(body) for fetch in queries for (body,) in fetch()]


def has_had_work(supervisors: SupervisorRegistry, group: str) -> bool:
    """Return whether a job of `group` is running, has run, or is waiting."""
    key, tx = make_group_key(group), supervisors.tx
    return bool(
        any(key in supervisor.usage.running for supervisor in supervisors.records.values())
        or tx.fetch_rows(SELECT_IF_USED, name=group)
        or group in list_unflushed_groups(tx)
        or list_group_partitions(tx, group, 100)
    )
