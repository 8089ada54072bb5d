"""The number of unfinished jobs of each group, which is kept once any `max_backlog` is set."""

from collections import Counter
from collections.abc import Mapping
from typing import Final

from headrace.database.transaction import Transaction
from headrace.engine.repositories.sql_fragments import ALL_ENQUEUE_LOG_ROWS
from headrace.serialization import decode_json
from headrace.serialization.rows import decode_partition, to_json

# Each query reads the log in the same statement, since a cycle moves counts out of it.
COUNT_ALL_GROUPS: Final = f"""
SELECT group_names, NULL, count(*) FROM headrace_jobs WHERE id > 0 AND state = 0
GROUP BY group_names
UNION ALL SELECT NULL, body, sum(added) FROM {ALL_ENQUEUE_LOG_ROWS} GROUP BY body
"""
# `replace` tests for a substring on both databases. The caller checks the partition's groups.
COUNT_GROUP: Final = f"""
SELECT NULL, unfinished FROM headrace_group_counters WHERE name = :name
UNION ALL
SELECT body, sum(added) FROM {ALL_ENQUEUE_LOG_ROWS} AND replace(body, :name_json, '') <> body
GROUP BY body
"""
ADD_TO_COUNTERS: Final = """
INSERT INTO headrace_group_counters AS t SELECT * FROM bulk(:r, name text, unfinished int)
WHERE true ON CONFLICT (name) DO UPDATE SET unfinished = t.unfinished + excluded.unfinished
"""
DELETE_ZERO_COUNTERS: Final = """
DELETE FROM headrace_group_counters
WHERE name IN (SELECT name FROM bulk(:r, name text)) AND unfinished = 0
"""


def count_stored_jobs(tx: Transaction) -> Counter[str]:
    """Scan the jobs, and count the unfinished ones by group, less those in the enqueue log."""
    counts = Counter[str]()
    for group_names, partition, count in tx.fetch_rows(COUNT_ALL_GROUPS):
        if partition is None:
            counts.update(dict.fromkeys(decode_json(group_names), int(count)))
        else:
            counts.subtract(dict.fromkeys(decode_partition(partition).groups, int(count)))
    return counts


def count_unfinished_jobs(tx: Transaction, group: str) -> int:
    return sum(
        int(count)
        for partition, count in tx.fetch_rows(COUNT_GROUP, name=group, name_json=to_json(group))
        if partition is None or group in decode_partition(partition).groups
    )


def add_to_counters(tx: Transaction, deltas: Mapping[str, int]) -> None:
    if rows := [(group, delta) for group, delta in deltas.items() if delta]:
        tx.execute(ADD_TO_COUNTERS, r=rows)
    if lowered := [(group,) for group, delta in rows if delta < 0]:
        tx.execute(DELETE_ZERO_COUNTERS, r=lowered)
