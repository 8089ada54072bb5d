"""The SQL for message ranges and payload chunks."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Final

import msgspec

from headrace.database.transaction import Transaction
from headrace.messaging.policy.batching import CHUNK_SIZE, MessageRange, Stage
from headrace.serialization.rows import to_json

MAX_PAGE_SIZE: Final = 4_096

UPSERT_RANGES: Final = """
INSERT INTO headrace_message_ranges
SELECT * FROM bulk(:r, id int, due int, since int, holder int, stage int, queue text, body text)
WHERE true ON CONFLICT (id) DO UPDATE
SET due = excluded.due, since = excluded.since, holder = excluded.holder, stage = excluded.stage,
    queue = excluded.queue, body = excluded.body
"""
DELETE_RANGES: Final = (
    "DELETE FROM headrace_message_ranges WHERE id IN (SELECT id FROM bulk(:r, id int))"
)
DELETE_UNUSED_CHUNKS: Final = f"""
DELETE FROM headrace_payload_chunks WHERE id IN (
    SELECT r.id FROM bulk(:r, id int)
    WHERE (SELECT p.id FROM headrace_message_ranges p
           WHERE p.id >= r.id * {CHUNK_SIZE} AND p.id < (r.id + 1) * {CHUNK_SIZE}
           ORDER BY p.id LIMIT 1) IS NULL)
"""
SELECT_RANGES_BY_DUE: Final = """
SELECT body FROM headrace_message_ranges
WHERE queue = :queue AND stage = :stage AND (due, id) >= (:due, :id) ORDER BY due, id LIMIT :count
"""
SELECT_RANGES_BY_AGE: Final = """
SELECT body FROM headrace_message_ranges
WHERE queue = :queue AND since BETWEEN :start AND :until AND stage + 0 <= :stage
ORDER BY since LIMIT :count
"""
SELECT_RANGES_BY_HOLDER: Final = """
SELECT p.body FROM bulk(:r, id int) CROSS JOIN headrace_message_ranges p WHERE p.holder = r.id
"""
SELECT_RANGES_BY_CHUNK: Final = f"""
SELECT p.queue, p.body FROM bulk(:r, id int) CROSS JOIN headrace_message_ranges p
WHERE p.id >= r.id * {CHUNK_SIZE} AND p.id < (r.id + 1) * {CHUNK_SIZE}
"""
SELECT_CHUNKS: Final = """
SELECT b.id, b.bodies FROM bulk(:r, id int) CROSS JOIN headrace_payload_chunks b WHERE b.id = r.id
"""

type Position = tuple[int, int]  # (due_at in microseconds, first_id): the delivery order.

_decode_range: Final = msgspec.json.Decoder(MessageRange).decode


def to_microseconds(timestamp: float) -> int:
    """Convert a timestamp to microseconds, which compare exactly in both databases."""
    return int(timestamp * 1e6)


def get_position(message_range: MessageRange) -> Position:
    return to_microseconds(message_range.due_at), message_range.first_id


def get_next_position(message_range: MessageRange) -> Position:
    """Return the position from which a scan continues after `message_range`."""
    return to_microseconds(message_range.due_at), message_range.first_id + 1


def write_ranges(tx: Transaction, queue_ranges: Iterable[tuple[str, MessageRange]]) -> None:
    """Upsert (queue name, range) pairs."""
    rows = []
    for queue, message_range in queue_ranges:
        due, first_id = get_position(message_range)
        stage, body = message_range.stage, to_json(message_range)
        since = None if stage is Stage.FAILED else to_microseconds(message_range.enqueued_at)
        rows.append((first_id, due, since, message_range.holder_id, stage, queue, body))
    if rows:
        tx.execute(UPSERT_RANGES, r=rows)


def delete_ranges(tx: Transaction, ids: Collection[int]) -> None:
    """Delete ranges, and chunks that no range refers to. Write any remaining ranges first."""
    if ids:
        tx.execute(DELETE_RANGES, r=[(id,) for id in ids])
        tx.execute(DELETE_UNUSED_CHUNKS, r=_build_chunk_rows(ids))


def scan_ranges(
    tx: Transaction, queue: str, stage: Stage, start: Position, page_size: int
) -> Iterator[MessageRange]:
    """Yield the ranges in `stage` from the position `start`, fetching pages of growing size."""
    while True:
        due, id = start
        rows = tx.fetch_rows(
            SELECT_RANGES_BY_DUE, queue=queue, stage=int(stage), due=due, id=id, count=page_size
        )
        for (body,) in rows:
            yield (message_range := _decode_range(body))
        if len(rows) < page_size:
            return
        start = get_next_position(message_range)
        page_size = min(page_size * 4, MAX_PAGE_SIZE)


def load_oldest(
    tx: Transaction, queue: str, start: int, until: float, max_stage: Stage, count: int
) -> list[MessageRange]:
    """Return ranges up to `max_stage`, oldest first, enqueued from `start` (µs) to `until` (s)."""
    rows = tx.fetch_rows(
        SELECT_RANGES_BY_AGE,
        queue=queue,
        start=start,
        until=to_microseconds(until),
        stage=int(max_stage),
        count=count,
    )
    return [_decode_range(body) for (body,) in rows]


def load_by_holder(tx: Transaction, holder_ids: Iterable[int]) -> list[MessageRange]:
    return [
        _decode_range(body)
        for (body,) in tx.fetch_rows(SELECT_RANGES_BY_HOLDER, r=[(id,) for id in holder_ids])
    ]


def load_by_chunk(tx: Transaction, queue: str, ids: Iterable[int]) -> list[MessageRange]:
    """Return the queue's ranges in the chunks that contain the messages `ids`."""
    return [
        _decode_range(body)
        for name, body in tx.fetch_rows(SELECT_RANGES_BY_CHUNK, r=_build_chunk_rows(ids))
        if name == queue
    ]


def load_bodies(tx: Transaction, message_ranges: Sequence[MessageRange]) -> dict[int, list[str]]:
    """Return the JSON bodies of each range, by its `first_id`."""
    chunk_rows = _build_chunk_rows(message_range.first_id for message_range in message_ranges)
    rows = tx.fetch_rows(SELECT_CHUNKS, r=chunk_rows) if chunk_rows else []
    bodies_by_chunk = {id: text.split("\n") for id, text in rows}
    bodies_by_id = {}
    for message_range in message_ranges:
        chunk_id, start = divmod(message_range.first_id, CHUNK_SIZE)
        bodies = bodies_by_chunk[chunk_id]
        bodies_by_id[message_range.first_id] = bodies[start : start + len(message_range)]
    return bodies_by_id


def _build_chunk_rows(ids: Iterable[int]) -> list[tuple[int]]:
    return [(chunk_id,) for chunk_id in {id // CHUNK_SIZE for id in ids}]
