"""Storing new messages. This takes no admission lock, so it is safe in a user's transaction."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from operator import attrgetter
from typing import Any, Final

import msgspec
from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.records import TraceHeaders
from headrace.messaging.persistence import ranges
from headrace.messaging.policy.batching import CHUNK_SIZE, MessageRange

# Each batch reads the whole of its chunks, so a chunk is small or holds a single body.
MAX_CHUNK_BYTES: Final = 32 << 10
MAX_STATEMENT_BYTES: Final = 8 << 20

SELECT_QUEUES: Final = """
SELECT q.name, q.body FROM bulk(:r, name text) CROSS JOIN headrace_queues q WHERE q.name = r.name
"""
INSERT_CHUNKS: Final = (
    "INSERT INTO headrace_payload_chunks SELECT * FROM bulk(:r, id int, bodies text)"
)
INSERT_SEND_LOG: Final = """
INSERT INTO headrace_send_log
SELECT * FROM bulk(:r, id int, due int, messages int, size int, queue text)
"""


class NewMessages(Struct, gc=False):
    """JSON bodies to send to one queue with the same options."""

    queue: str
    bodies: list[bytes]
    delay: float | None = None  # None means the queue's `delivery_delay`.
    is_text: bool = False
    headers: TraceHeaders | None = None


class _QueueOverrides(Struct):
    """The fields of `QueueRecord` that a sender reads."""

    overrides: dict[str, Any] = {}


_decode_record: Final = msgspec.json.Decoder(_QueueOverrides).decode


def insert_messages(tx: Transaction, requests: Sequence[NewMessages]) -> list[list[str]]:
    """Store the messages, and return the ids for each of `requests`."""
    chunks = [
        (options, bodies)
        for options, group in groupby(requests, attrgetter("queue", "delay", "is_text", "headers"))
        for bodies in _split_into_chunks([body for request in group for body in request.bodies])
    ]
    if not chunks:
        return [[] for _ in requests]
    records = tx.submit_query(
        SELECT_QUEUES, r=[(name,) for name in {request.queue for request in requests}]
    )
    ids, now = tx.allocate_ids(len(chunks)), tx.now
    default_delays = {
        name: _decode_record(body).overrides.get("delivery_delay") for name, body in records()
    }
    sent, rows, pending_bytes = [], [], 0
    for chunk_id, ((queue, delay, is_text, headers), bodies) in zip(ids, chunks, strict=True):
        due = now + ((default_delays.get(queue) or 0.0) if delay is None else delay)
        sizes = list(map(len, bodies))
        message_range = MessageRange(
            chunk_id * CHUNK_SIZE, sizes, now, due, due, is_text=is_text, headers=headers
        )
        sent.append((queue, message_range))
        rows.append((chunk_id, _join_bodies(bodies)))
        pending_bytes += sum(sizes)
        if pending_bytes > MAX_STATEMENT_BYTES or chunk_id == ids[-1]:
            tx.execute(INSERT_CHUNKS, r=rows)
            rows, pending_bytes = [], 0
    ranges.write_ranges(tx, sent)
    tx.execute(INSERT_SEND_LOG, r=list(_build_send_log_rows(sent)))
    tx.notify_supervisors()
    message_ids = map(str, chain.from_iterable(message_range.ids for _, message_range in sent))
    return [list(islice(message_ids, len(request.bodies))) for request in requests]


def _split_into_chunks(bodies: list[bytes]) -> Iterator[list[bytes]]:
    start = size = 0
    for index, body in enumerate(bodies):
        size += len(body)
        if index > start and (index - start == CHUNK_SIZE or size > MAX_CHUNK_BYTES):
            yield bodies[start:index]
            start, size = index, len(body)
    if bodies:
        yield bodies[start:]


def _join_bodies(bodies: list[bytes]) -> str:
    # A `msgspec.Raw` may contain a newline, which would shift every later body to another message.
    # A literal newline in JSON is always whitespace, so replacing it is safe.
    return b"\n".join([body.replace(b"\n", b" ") for body in bodies]).decode()


def _build_send_log_rows(
    sent: list[tuple[str, MessageRange]],
) -> Iterator[tuple[int, int, int, int, str]]:
    """Yield one send log row for each consecutive run of ranges in the same queue."""
    for queue, pairs in groupby(sent, lambda pair: pair[0]):
        message_ranges = [message_range for _, message_range in pairs]
        due, first = min(map(ranges.get_position, message_ranges))
        yield (
            first,
            due,
            sum(map(len, message_ranges)),
            sum(sum(message_range.sizes) for message_range in message_ranges),
            queue,
        )
