"""Packing messages into batches.

The unit is the `MessageRange`: messages with consecutive ids that were sent together and have had
the same state ever since. A range is split when its messages' states diverge.
"""

import math
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import groupby
from typing import Final, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from headrace.domain.records import TraceHeaders

# A batch is sent to its worker in one piece, so it closes at this size. One message always fits.
BATCH_BYTES = 32 * 2**20
CHUNK_SIZE = 100  # The maximum number of messages in a payload chunk, and so in a range.


class Stage(IntEnum):
    """The state of a range. Each comment gives the meaning of `due_at` in that state."""

    WAITING = 0  # The next delivery.
    ISOLATED = 1  # The next delivery, in a worker of its own because one crashed.
    DELIVERING = 2  # The start of the invocation that holds the range.
    LEASED = 3  # The expiry of the pull lease.
    FAILED = 4  # The last failure.


PENDING_STAGES = (Stage.ISOLATED, Stage.WAITING)


class Decision(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What to do with a delivered message."""

    # "release" does not use an attempt.
    action: Literal["ack", "retry", "fail", "release"]
    delay: float | None = None  # None means the consumer's `retry_delay`.
    error: str | None = None


ACK: Final = Decision("ack")


class MessageRange(Struct, array_like=True):
    """Messages with ids from `first_id`, one for each of `sizes`. Fields are stored by position."""

    first_id: int
    sizes: list[int]  # Body sizes in bytes.
    sent_at: float
    enqueued_at: float  # When the messages began to wait in their current queue.
    due_at: float
    attempts: int = 0  # Deliveries so far.
    max_batch_size: int = 0  # The largest batch that they may join, or 0 for no limit.
    stage: Stage = Stage.WAITING
    holder_id: int | None = None  # The id of the invocation or the lease.
    isolated: bool = False
    is_text: bool = False  # Sent over HTTP as text, and stored as JSON strings.
    error: str | None = None
    headers: TraceHeaders | None = None
    source_queue: str | None = None  # For dead letters: the queue in which they first failed.

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def last_id(self) -> int:
        return self.first_id + len(self.sizes) - 1

    @property
    def ids(self) -> range:
        return range(self.first_id, self.first_id + len(self.sizes))

    def slice_messages(self, start: int, stop: int | None = None) -> MessageRange:
        return replace(self, first_id=self.first_id + start, sizes=self.sizes[start:stop])

    def split_by_key[K](self, keys: Iterable[K]) -> Iterator[tuple[K, MessageRange]]:
        """Given one key per message, yield each run of equal keys as (key, range)."""
        start = 0
        for key, run in groupby(keys):
            stop = start + len(list(run))
            yield key, self.slice_messages(start, stop)
            start = stop


class PackedBatch(Struct):
    """The message ranges of one batch."""

    max_count: int
    due_at: float
    message_ranges: list[MessageRange] = field(default_factory=list)
    message_count: int = 0
    byte_count: int = 0
    is_full: bool = False

    def add_range(self, message_range: MessageRange) -> MessageRange:
        """Add the messages that fit, and return the remainder of `message_range`."""
        count = min(len(message_range), self.max_count - self.message_count)
        size = sum(message_range.sizes[:count])
        while self.byte_count + size > BATCH_BYTES and self.message_count + count > 1 and count:
            count -= 1
            size -= message_range.sizes[count]
        if count:
            self.message_ranges.append(message_range.slice_messages(0, count))
        self.message_count += count
        self.byte_count += size
        self.is_full = self.message_count == self.max_count or count < len(message_range)
        return message_range.slice_messages(count)


def pack_batches(
    message_ranges: Iterable[MessageRange], batch_size: int, timeout: float, max_batches: int
) -> list[PackedBatch]:
    """Return up to `max_batches` batches in order of `due_at`, reading only the ranges needed.

    `message_ranges` must be due, and ordered oldest first. A partial batch is due `timeout` seconds
    after its oldest message. Ranges with a `max_batch_size` are batched separately and with no
    timeout, because they have already waited for their retry delay.
    """
    batches: list[PackedBatch] = []
    open_batches: dict[int, PackedBatch] = {}
    full_count = 0
    for message_range in message_ranges:
        size_limit = message_range.max_batch_size
        while message_range and full_count < max_batches:
            if size_limit not in open_batches:
                wait = 0.0 if size_limit else timeout
                open_batches[size_limit] = PackedBatch(
                    min(size_limit or batch_size, batch_size), message_range.due_at + wait
                )
                batches.append(open_batches[size_limit])
            batch = open_batches[size_limit]
            message_range = batch.add_range(message_range)
            if batch.is_full:
                batch.due_at = min(batch.due_at, message_range.due_at)
                del open_batches[size_limit]
                full_count += 1
        if full_count == max_batches:
            break
    return sorted(batches, key=lambda batch: batch.due_at)[:max_batches]


def shrink_batch_size(size: int, deliveries_left: int) -> int:
    """Return the next batch size after a batch of `size` raised, to isolate a poison message.

    The size falls geometrically to 1 on the last delivery: 100, 22, 5, 1 with three retries.
    """
    # At least halve it: with many retries, the geometric step is too small.
    geometric: float = size ** (1 - 1 / max(deliveries_left, 1))
    return max(1, min(math.ceil(geometric - 1e-9), size // 2))
