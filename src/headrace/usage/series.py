"""Writes the usage time series: sums over time spans, rolled up into longer spans as they age.

An admission cycle only appends one row to an inbox table, which maintenance flushes into the
series once a second. A row never spans the start of a quota's period, so an invoice is exact.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Final, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from headrace.database.transaction import Rows, Transaction
from headrace.domain.limit_key import make_group_key, make_queue_key
from headrace.domain.records import Meters
from headrace.serialization.rows import to_json
from headrace.usage.records import Usage

# For each span, the age at which its rows are rolled up into the next. All in seconds.
RETENTION_BY_SPAN: Final = {1: 300, 10: 2 * 3600, 60: 26 * 3600, 3600: 35 * 86400, 86400: 0}
ROLLUP_BATCH_SIZE: Final = 2_000

_KEY: Final = "kind, at, queue, name, task, meter"
UPSERT_SUMS: Final = f"""
INSERT INTO headrace_usage AS u
SELECT :span, {_KEY}, sum(invocations), sum(failures), sum(wall), sum(cpu), sum(wait),
       sum(amount), sum(estimated), max(latest), max(boundary)
FROM bulk(:r, kind text, at int, queue text, name text, task text, meter text, invocations int,
          failures int, wall float, cpu float, wait float, amount float, estimated float,
          latest float, boundary int)
WHERE true GROUP BY {_KEY}
ON CONFLICT (span, {_KEY}) DO UPDATE
SET invocations = u.invocations + excluded.invocations, failures = u.failures + excluded.failures,
    wall = u.wall + excluded.wall, cpu = u.cpu + excluded.cpu, wait = u.wait + excluded.wait,
    amount = u.amount + excluded.amount, estimated = u.estimated + excluded.estimated,
    latest = CASE WHEN u.latest > excluded.latest THEN u.latest ELSE excluded.latest END,
    boundary = CASE WHEN u.boundary > excluded.boundary THEN u.boundary ELSE excluded.boundary END
"""
DELETE_EXPIRED: Final = f"""
DELETE FROM headrace_usage WHERE (span, {_KEY}) IN (
    SELECT span, {_KEY} FROM headrace_usage
    WHERE span = :span AND kind IN ('task', 'group', 'sample') AND at < :before
    LIMIT {ROLLUP_BATCH_SIZE})
RETURNING {_KEY}, invocations, failures, wall, cpu, wait, amount, estimated, latest, boundary
"""
SELECT_UNFINISHED: Final = """
SELECT queue, task, unfinished FROM headrace_job_counters WHERE kind = 'job' AND unfinished > 0
"""


class InboxEntry(Struct, array_like=True, gc=False):
    """The sums of some attempts that ended in one cycle. Stored by position."""

    queue: str
    task: str
    groups: tuple[str, ...]
    invocations: int = 0
    failures: int = 0
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    cost: Meters = {}
    wait_seconds: float = 0.0
    estimated_cost: Meters = {}
    # By limit key: the last time at which a period of its `quota_anchor` may have started.
    boundaries: dict[str, int] = {}
    is_permit: bool = False  # If so, only `groups` count it: the task counts its job's charges.


class Increment(NamedTuple):
    kind: str  # "task", "group" or "sample".
    queue: str
    name: str  # That of the group, or else of the task.
    task: str
    latest: float  # When the last of the attempts ended.
    usage: Usage
    boundary: int = 0  # No rollup merges it with usage from before this time.


_decode_entries: Final = msgspec.json.Decoder(list[InboxEntry]).decode


def append_entries(tx: Transaction, entries: Sequence[InboxEntry]) -> None:
    sql = "INSERT INTO headrace_usage_inbox VALUES (:at, :body)"
    tx.execute(sql, at=tx.now, body=to_json(entries))


def flush_inbox(tx: Transaction) -> None:
    """Move the inbox's rows into the series. The caller holds the admission lock."""
    _add_increments(
        tx, _aggregate_inbox(tx.fetch_rows("DELETE FROM headrace_usage_inbox RETURNING at, body"))
    )


def read_inbox(tx: Transaction, kind: str, since: float, until: float) -> list[Increment]:
    sql = "SELECT at, body FROM headrace_usage_inbox WHERE at >= :since AND at < :until"
    rows = tx.fetch_rows(sql, since=float(since), until=float(until))
    return [increment for increment in _aggregate_inbox(rows) if increment.kind == kind]


def _aggregate_inbox(inbox: Rows) -> list[Increment]:
    """Sum the entries by second, for each task and each group."""
    sums: dict[tuple[int, str, str, str, str], Usage] = defaultdict(Usage)
    latest: dict[int, float] = {}
    boundaries: dict[tuple[int, str], int] = {}
    for at, body in inbox:
        second = int(at)
        latest[second] = max(latest.get(second, 0.0), at)
        for entry in _decode_entries(body):
            queue, task, groups, *fields, entry_boundaries, is_permit = astuple(entry)
            usage = Usage(*fields)
            if not is_permit:
                sums[second, "task", queue, task, task].add(usage)
            for group in groups:
                sums[second, "group", queue, group, task].add(usage)
            for key, boundary in entry_boundaries.items():
                boundaries[second, key] = boundary
    return [
        Increment(kind, queue, name, task, latest[second], usage, boundaries.get((second, key), 0))
        for (second, kind, queue, name, task), usage in sums.items()
        for key in [make_group_key(name) if kind == "group" else make_queue_key(queue)]
    ]


def sample_backlog(tx: Transaction) -> None:
    """Store each task's count of unfinished jobs, as the `amount` of one "sample" invocation."""
    samples = [
        Increment("sample", queue, task, task, tx.now, Usage(1, cost={"": count}))
        for queue, task, count in tx.fetch_rows(SELECT_UNFINISHED)
    ]
    _add_increments(tx, samples)


def _add_increments(tx: Transaction, increments: Iterable[Increment]) -> None:
    """Upsert one row per meter. Only the first carries the counts, so that they sum once."""
    rows = []
    for kind, queue, name, task, at, usage, boundary in increments:
        times = (usage.wall_seconds, usage.cpu_seconds, usage.wait_seconds)
        counts = (usage.invocations, usage.failures, *times)
        for meter, amount in (usage.cost or {"": 0}).items():
            amounts = (float(amount), float(usage.estimated_cost.get(meter, 0)))
            rows.append((kind, int(at), queue, name, task, meter, *counts, *amounts, at, boundary))
            counts = (0, 0, 0.0, 0.0, 0.0)
    if rows:
        tx.execute(UPSERT_SUMS, span=1, r=rows)


def roll_up_rows(tx: Transaction) -> bool:
    """Roll up a batch of each span's expired rows. Return whether more may remain."""
    now = int(tx.now)
    deletions = {
        next_span: tx.submit_query(DELETE_EXPIRED, span=span, before=now - RETENTION_BY_SPAN[span])
        for span, next_span in pairwise(RETENTION_BY_SPAN)
    }
    for next_span, fetch in deletions.items():
        if rows := [
            (kind, max(at // next_span * next_span, boundary), *rest, boundary)
            for kind, at, *rest, boundary in fetch()
        ]:
            tx.execute(UPSERT_SUMS, span=next_span, r=rows)
    return any(len(fetch()) == ROLLUP_BATCH_SIZE for fetch in deletions.values())
