"""A set of job ids as text, with which a bulk action changes only what its dry run counted."""

import base64
import zlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Final

import msgspec

from headrace.domain.errors import InvalidValue

MAX_DECODED_BYTES: Final = 64 << 20


def encode_selection(ids: Iterable[int]) -> str:
    deltas = [id - previous for previous, id in pairwise([0, *sorted(ids)])]
    return base64.urlsafe_b64encode(zlib.compress(msgspec.msgpack.encode(deltas))).decode()


def decode_selection(text: str) -> set[int]:
    decompressor = zlib.decompressobj()
    with suppress(ValueError, zlib.error, msgspec.DecodeError):
        data = decompressor.decompress(base64.urlsafe_b64decode(text), MAX_DECODED_BYTES)
        if decompressor.eof:  # Otherwise the checksum is unverified.
            return set(accumulate(msgspec.msgpack.decode(data, type=list[int])))
    raise InvalidValue("The selection must be one that a dry run returned.")
