"""Plain JSON with its patch, for code that passes values on without knowing their annotations."""

from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct, field

from headrace.serialization.decoders import decode_untyped
from headrace.serialization.envelope import read_envelope, wrap_json
from headrace.serialization.patches import EMPTY_PATCH, Patch
from headrace.serialization.record_types import encode_json


class PatchedJson(Struct):
    value: Any
    patch: Patch = field(default_factory=Patch)

    @classmethod
    def decode(cls, text: str | bytes) -> Self:
        """Decode the output of `Codec.encode`."""
        if (envelope := read_envelope(text)) is None:
            return cls(decode_untyped(text))
        return cls(decode_untyped(envelope.value), envelope.patch)

    @classmethod
    def from_items(cls, items: Sequence[PatchedJson]) -> Self:
        patches = {
            str(index): item.patch for index, item in enumerate(items) if item.patch != EMPTY_PATCH
        }
        return cls([item.value for item in items], Patch(items=patches))

    def encode(self) -> bytes:
        return wrap_json(encode_json(self.value), self.patch)

    def get_item(self, key: str | int) -> PatchedJson:
        return PatchedJson(self.value[key], self.patch.items.get(str(key), EMPTY_PATCH))

    def set_item(self, key: str, item: PatchedJson) -> None:
        patches = {} if item.patch == EMPTY_PATCH else {key: item.patch}
        self.update(PatchedJson({key: item.value}, Patch(items=patches)))

    def update(self, other: PatchedJson) -> None:
        """Merge the entries of one JSON object into another, as `dict.update` does."""
        self.value.update(other.value)
        patches = {key: item for key, item in self.patch.items.items() if key not in other.value}
        unset = {name for name in self.patch.unset or () if name not in other.value}
        unset.update(other.patch.unset or ())
        self.patch = Patch(unset=sorted(unset) or None, items=patches | other.patch.items)
