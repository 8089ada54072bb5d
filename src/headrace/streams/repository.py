"""The statements on streams, and on the chunks in which their events are stored."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

import msgspec

from headrace.database.transaction import Rows, Transaction
from headrace.domain.events import Event, EventType, NewEvent
from headrace.serialization import decode_json

MAX_STREAM_BYTES = 64 << 20
MAX_CHUNK_BYTES: Final = 256 << 10
MAX_CHUNK_EVENTS: Final = 250
MAX_PAGE_EVENTS: Final = 1_000
MAX_TAIL_EVENTS: Final = 5_000

# This locks the stream's row until the commit, so its events become visible in the order of ids.
# The join skips the stream of a job that has been deleted.
ADVANCE_STREAMS: Final = """
INSERT INTO headrace_streams AS s
SELECT r.id, r.event_count, r.byte_count
FROM bulk(:r, id int, event_count int, byte_count int) CROSS JOIN headrace_jobs j WHERE j.id = r.id
ON CONFLICT (id) DO UPDATE SET last_event_id = s.last_event_id + excluded.last_event_id,
                               byte_count = s.byte_count + excluded.byte_count
RETURNING id, byte_count
"""
INSERT_CHUNKS: Final = """
INSERT INTO headrace_stream_chunks
SELECT s.id, s.last_event_id - r.later_events, s.byte_count - r.later_bytes, r.body
FROM bulk(:r, id int, later_events int, later_bytes int, body text) CROSS JOIN headrace_streams s
WHERE s.id = r.id
"""
UPSERT_PUBLISHERS: Final = """
INSERT INTO headrace_publishers
SELECT r.id, r.stream_id, r.progress
FROM bulk(:r, id int, stream_id int, progress text) CROSS JOIN headrace_jobs j WHERE j.id = r.id
ON CONFLICT (job_id) DO UPDATE SET progress = excluded.progress WHERE excluded.progress IS NOT NULL
"""
TRIM_STREAM: Final = """
DELETE FROM headrace_stream_chunks WHERE stream_id = :id AND last_event_id < (
    SELECT last_event_id FROM headrace_stream_chunks WHERE stream_id = :id AND end_offset > :cutoff
    ORDER BY last_event_id LIMIT 1)
"""
SELECT_HEADS: Final = """
SELECT r.id, (SELECT s.last_event_id FROM headrace_streams s WHERE s.id = r.stream_id),
       (SELECT j.state FROM headrace_jobs j WHERE j.id = r.id)
FROM bulk(:r, id int, stream_id int)
"""
# A page starts at the first chunk after `after_id`, which may be far ahead in a trimmed stream.
SELECT_CHUNKS: Final = f"""
SELECT last_event_id, body FROM headrace_stream_chunks
WHERE stream_id = :id AND last_event_id > :after_id AND last_event_id <= {MAX_PAGE_EVENTS} + (
    SELECT min(last_event_id) FROM headrace_stream_chunks
    WHERE stream_id = :id AND last_event_id > :after_id)
ORDER BY last_event_id LIMIT 100
"""
SELECT_TAIL: Final = f"""
SELECT c.last_event_id, c.body FROM headrace_streams s CROSS JOIN headrace_stream_chunks c
WHERE s.id = :id AND c.stream_id = :id AND c.last_event_id > s.last_event_id - {MAX_TAIL_EVENTS}
  AND c.end_offset > s.byte_count - {MAX_CHUNK_BYTES}
ORDER BY c.last_event_id
"""
DELETE_PUBLISHERS: Final = """
DELETE FROM headrace_publishers WHERE job_id IN (SELECT id FROM bulk(:r, id int))
RETURNING job_id, stream_id
"""
DELETE_STREAMS: Final = "DELETE FROM headrace_streams WHERE id IN (SELECT id FROM bulk(:r, id int))"
DELETE_CHUNKS: Final = (
    "DELETE FROM headrace_stream_chunks WHERE stream_id IN (SELECT id FROM bulk(:r, id int))"
)

_decode_chunk: Final = msgspec.json.Decoder(list[tuple[EventType, int, int, msgspec.Raw]]).decode


def append_events(tx: Transaction, events: Sequence[NewEvent]) -> Callable[[], Rows]:
    """Append `events` in order. The returned function fetches the `sizes` of `trim_streams`."""
    texts_by_stream: dict[int, list[str]] = {}
    publishers: dict[int, tuple[int, int, str | None]] = {}
    for event in events:
        text = f'["{event.type}",{event.job_id},{event.attempt},{event.value}]'
        texts_by_stream.setdefault(event.stream_id, []).append(text)
        if event.type == "progress":
            publishers[event.job_id] = (event.job_id, event.stream_id, event.value)
        elif event.type == "data":
            publishers.setdefault(event.job_id, (event.job_id, event.stream_id, None))
    totals, chunks = [], []
    for stream_id, texts in sorted(texts_by_stream.items()):  # One lock order, against deadlock.
        later_events = later_bytes = 0
        for chunk in reversed(list(_split_chunks(texts))):
            body = f"[{','.join(chunk)}]"
            chunks.append((stream_id, later_events, later_bytes, body))
            later_events, later_bytes = later_events + len(chunk), later_bytes + len(body.encode())
        totals.append((stream_id, later_events, later_bytes))
    fetch_sizes = tx.submit_query(ADVANCE_STREAMS, r=totals)
    tx.execute(INSERT_CHUNKS, r=chunks)
    tx.execute(UPSERT_PUBLISHERS, r=list(publishers.values()))
    return fetch_sizes


def trim_streams(tx: Transaction, sizes: Rows) -> None:
    """Drop the oldest chunks of each (stream id, bytes ever appended) that is over the maximum."""
    for stream_id, byte_count in sizes:
        if byte_count > MAX_STREAM_BYTES:
            tx.execute(TRIM_STREAM, id=stream_id, cutoff=byte_count - MAX_STREAM_BYTES)


def _split_chunks(texts: list[str]) -> Iterator[list[str]]:
    start = size = 0
    for index, text in enumerate(texts):
        if index - start == MAX_CHUNK_EVENTS or size > MAX_CHUNK_BYTES:
            yield texts[start:index]
            start, size = index, 0
        size += len(text)
    yield texts[start:]


def find_stream_id(tx: Transaction, job_id: int) -> int | None:
    """Return the id of the stream that has this job's or run's events, if that exists."""
    sql = "SELECT step, run_id FROM headrace_jobs WHERE id = :id"
    for step, run_id in tx.fetch_rows(sql, id=job_id):
        is_run = tx.fetch_rows("SELECT 1 FROM headrace_runs WHERE id = :id", id=job_id)
        return int(run_id) if step and not is_run else job_id
    return None


def load_heads(
    tx: Transaction, keys: Iterable[tuple[int, int]]
) -> dict[int, tuple[int, int | None]]:
    """For each (job id, stream id), return the last event id and the job's state code, if any."""
    rows = tx.fetch_rows(SELECT_HEADS, r=list(keys))
    return {job_id: (last_event_id or 0, state_code) for job_id, last_event_id, state_code in rows}


def query_events(tx: Transaction, stream_id: int, after_id: int) -> Callable[[], list[Event]]:
    """Submit a query for the next page of events, and return a function that fetches it."""
    fetch_chunks = tx.submit_query(SELECT_CHUNKS, id=stream_id, after_id=after_id)
    return lambda: _decode_events(fetch_chunks(), after_id)


def load_tail(tx: Transaction, stream_id: int) -> list[Event]:
    """Return the stream's last chunks, up to about `MAX_TAIL_EVENTS` or `MAX_CHUNK_BYTES`."""
    return _decode_events(tx.fetch_rows(SELECT_TAIL, id=stream_id), 0)


def _decode_events(chunks: Rows, after_id: int) -> list[Event]:
    events = []
    for last_event_id, body in chunks:
        items = _decode_chunk(body)
        numbered = enumerate(items, last_event_id - len(items) + 1)
        events += [
            Event(event_id, event_type, decode_json(bytes(value)), str(job_id), attempt)
            for event_id, (event_type, job_id, attempt, value) in numbered
            if event_id > after_id
        ]
    return events


def delete_publishers(tx: Transaction, job_ids: Iterable[int]) -> Callable[[], Rows]:
    """Forget that these jobs have published. The rows are (job id, stream id) of those that had."""
    return tx.submit_query(DELETE_PUBLISHERS, r=[(job_id,) for job_id in job_ids])


def delete_streams(tx: Transaction, ids: Sequence[int]) -> None:
    rows = [(stream_id,) for stream_id in ids]
    tx.execute(DELETE_STREAMS, r=rows)
    tx.execute(DELETE_CHUNKS, r=rows)
    delete_publishers(tx, ids)
