"""JSON for arguments and results. A value that would not survive the round trip is rejected.

A `label` parameter names the value at the start of an error message, as in "The result".
"""

from headrace.serialization.bounds import MAX_BYTES, MAX_DEPTH
from headrace.serialization.canonical import compute_digest
from headrace.serialization.signature import BadArguments, Signature
from headrace.serialization.value import Codec, decode_json

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "BadArguments",
    "Codec",
    "Signature",
    "compute_digest",
    "decode_json",
]
