"""The stored form of a value with a patch: `{"$headrace": PATCH, "value": JSON}`.

Any other value is stored as its JSON alone. One whose JSON contains the marker gets an envelope
with an empty patch, so that it is never read as an envelope itself.
"""

from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from headrace.serialization.patches import EMPTY_PATCH, Patch
from headrace.serialization.record_types import encode_json

_KEY = "$headrace"
# A quote inside a JSON string is escaped, so this can only be the start of an object.
MARKER = f'{{"{_KEY}":'
MARKER_BYTES = MARKER.encode()


class Envelope(Struct, forbid_unknown_fields=True):
    patch: Patch = field(name=_KEY)
    value: Raw


_decode_envelope = msgspec.json.Decoder(Envelope).decode


def wrap_json(data: bytes, patch: Patch = EMPTY_PATCH) -> bytes:
    """Return the stored form of a value whose JSON is `data`."""
    if data.find(MARKER_BYTES) >= 0 or (patch is not EMPTY_PATCH and patch != EMPTY_PATCH):
        return encode_json(Envelope(patch, Raw(data)))
    return data


def read_envelope(text: str | bytes | Raw) -> Envelope | None:
    """Return the envelope that `text` holds, or `None` if it is a value's JSON alone."""
    if not (
        text.startswith(MARKER) if isinstance(text, str) else bytes(text).startswith(MARKER_BYTES)
    ):
        return None
    try:
        return _decode_envelope(text)
    except msgspec.ValidationError:  # Format 1 did not reserve the marker.
        return None


def unwrap_json(text: str) -> str:
    """Return the JSON of a stored value, for a reader in another language."""
    envelope = read_envelope(text)
    return text if envelope is None else bytes(envelope.value).decode()


def remove_envelopes(tree: Any) -> Any:
    """Replace each envelope in decoded JSON with its value. Arguments have one per parameter."""
    if isinstance(tree, list):
        return list(map(remove_envelopes, tree))
    if not isinstance(tree, dict):
        return tree
    if list(tree) == [_KEY, "value"]:
        return tree["value"]
    return {key: remove_envelopes(item) for key, item in tree.items()}
