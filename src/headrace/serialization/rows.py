"""The stored form of specs, partitions, states and ids."""

from functools import lru_cache
from hashlib import blake2b
from typing import Any, Final

import msgspec

from headrace.domain.errors import NotFound
from headrace.domain.records import JobSpec, Partition, State, StoredJob
from headrace.domain.validation import format_value

# Indexed by the `state` column. A running job is stored as waiting, plus a supervisor's claim.
STORED_STATES: Final = (State.WAITING, State.SUCCEEDED, State.FAILED, State.CANCELLED)

_encode: Final = msgspec.json.Encoder().encode
decode_spec: Final = lru_cache(maxsize=4096)(msgspec.json.Decoder(JobSpec).decode)
decode_partition: Final = lru_cache(maxsize=4096)(msgspec.json.Decoder(Partition).decode)


def to_json(value: object) -> str:
    return _encode(value).decode()


@lru_cache(maxsize=4096)
def compute_partition_id(partition: Partition) -> int:
    """Return a 63-bit hash, so that producers agree on the id without coordination."""
    return int.from_bytes(blake2b(_encode(partition), digest_size=8).digest()) >> 1


def decode_jobs(rows: list[tuple[Any, ...]]) -> list[StoredJob]:
    """Decode `rows` whose columns are the fields of `StoredJob`, in order."""
    return [StoredJob(row[0], decode_spec(row[1]), *row[2:]) for row in rows]


def parse_id(public_id: object, noun: str = "job") -> int:
    """Convert the public id of a job or run to its row id. Raises `NotFound` if malformed."""
    if (
        isinstance(public_id, str)
        and public_id.isascii()
        and public_id.isdigit()
        and len(public_id) < 19
    ):
        return int(public_id)
    advice = "" if isinstance(public_id, str) else " An id is a string."
    raise NotFound(f"No {noun} has the id {format_value(public_id)}.{advice}")
