"""`Codec`, which encodes and decodes one value according to its annotation."""

from functools import cached_property, lru_cache
from types import NoneType
from typing import Any, Union, get_args, get_origin

import msgspec

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import escape_unprintable
from headrace.serialization.bounds import MAX_BYTES, Contents, build_size_error, check_bounds
from headrace.serialization.canonical import sort_sets
from headrace.serialization.decoders import Decoder, build_decoder, decode_untyped
from headrace.serialization.envelope import (
    MARKER,
    MARKER_BYTES,
    read_envelope,
    remove_envelopes,
    wrap_json,
)
from headrace.serialization.patches import EMPTY_PATCH, Patch, apply_patch, build_patch
from headrace.serialization.record_types import encode_json, is_numpy_scalar_class, is_secret
from headrace.serialization.round_trip import find_first_change, is_equal
from headrace.serialization.type_hints import has_record_union

# The longest integer that msgspec decodes, in digits. Shorter JSON needs no check for one.
MAX_INT_DIGITS = 4300

_SCALARS: frozenset[type] = frozenset({str, int, bool, NoneType})


class Codec:
    """Encodes and decodes the values of one annotation. `Any` means the native JSON types.

    `advice` ends the error for a value that the round trip would change.
    `names_class` stores the name of the value's class, for a receiver that expects a union.
    """

    def __init__(
        self, annotation: Any = Any, *, advice: str = "", names_class: bool = False
    ) -> None:
        self.annotation = NoneType if annotation is None else annotation
        self._advice = advice or "Annotate it with its exact type, or send JSON's own types."
        self._names_class = names_class
        self._root = (None, self.annotation, None)
        # Values of these exact types always survive the round trip, so they skip the check.
        self.trusted_types = _get_trusted_types(self.annotation)

    def encode(self, value: Any, label: str) -> str:
        """Return compact JSON that decodes to `value`, or raise `InvalidValue`."""
        if value is None and NoneType in self.trusted_types:
            return "null"
        return self.encode_bytes(value, label).decode()

    def encode_bytes(self, value: Any, label: str) -> bytes:
        if type(value) in self.trusted_types and _is_safe_scalar(value):
            return encode_json(value)
        contents = check_bounds(value, label)
        try:
            return self._encode_checked(value, contents, label)
        except InvalidValue:
            if contents.has_secrets:
                raise _build_secret_error(label) from None
            raise

    def decode(self, text: str | bytes | msgspec.Raw, label: str) -> Any:
        """Decode `text`. Raises `InvalidValue` if it does not match the annotation."""
        try:
            if (envelope := read_envelope(text)) is None:
                return self.decoder(text)
            return apply_patch(
                self.decoder(envelope.value), envelope.patch, self._root, envelope.value
            )
        except Exception as error:  # Validators and `__post_init__` are user code.
            raise self._build_decode_error(error, label) from error

    @cached_property
    def decoder(self) -> Decoder:
        """Decodes JSON with no envelope. Built on first use, when every annotated class exists."""
        return build_decoder(self.annotation)

    def _encode_checked(self, value: Any, contents: Contents, label: str) -> bytes:
        try:
            data = encode_json(value)
        except UnicodeEncodeError:
            raise InvalidValue(
                f"{label} holds a lone surrogate, which is not valid text."
            ) from None
        except Exception as error:  # A model's serializers are user code.
            raise InvalidValue(f"{label} cannot be sent: {_format_error(error)}.") from error
        if len(data) > MAX_BYTES:
            raise build_size_error(label)
        try:
            if contents.has_sets:
                data = sort_sets(value, data)
            decoded = self.decoder(data)
        except Exception as error:
            raise self._build_decode_error(error, label) from error
        if contents.is_native and is_equal(value, decoded):
            data = wrap_json(data)
        else:
            data = wrap_json(data, self._compute_patch(value, decoded, data, label))
        if len(data) > MAX_BYTES:
            raise build_size_error(label)
        return data

    def _compute_patch(self, value: Any, decoded: Any, data: bytes, label: str) -> Patch:
        """Return the patch with which `data` decodes to `value`, or raise `InvalidValue`."""
        patch = EMPTY_PATCH
        try:
            change = find_first_change(value, decoded, self._root)
            if change or self._has_record_union:
                patch = build_patch(value, decoded, self._root)
            if change and patch != EMPTY_PATCH:
                patched = apply_patch(decoded, patch, self._root, data)
                change = find_first_change(value, patched, self._root)
        except Exception as error:  # Selecting a union's member runs its validators.
            raise self._build_decode_error(error, label) from error
        if change and is_secret(change.decoded):
            raise _build_secret_error(label)
        if change:
            advice = change.advice or self._advice
            raise InvalidValue(f"{label} would arrive changed: {change}. {advice}")
        if self._names_class:
            return msgspec.structs.replace(patch, member=type(value).__name__)
        return patch

    @cached_property
    def _has_record_union(self) -> bool:
        return has_record_union(self.annotation)

    def _build_decode_error(self, error: Exception, label: str) -> InvalidValue:
        if not self._has_decoder():
            problem = f"has the annotation {self._type_name}, which JSON cannot carry"
        elif type(error) is msgspec.DecodeError or isinstance(error, RecursionError):
            problem = "is not JSON that can be read"
        else:
            problem = f"does not fit {self._type_name}"
        return InvalidValue(f"{label} {problem}: {_format_error(error)}.")

    def _has_decoder(self) -> bool:
        try:
            return self.decoder is not None
        except Exception:
            return False

    @property
    def _type_name(self) -> str:
        if self.annotation is Any:
            return "JSON's own types"
        if self.annotation is NoneType:
            return "None"
        return (
            self.annotation.__name__ if isinstance(self.annotation, type) else str(self.annotation)
        )


@lru_cache(maxsize=256)
def get_class_codec(cls: type) -> Codec:
    """Return the codec for a value of `cls` whose receiver's annotation is not known."""
    is_json = cls in _SCALARS or cls is float or is_numpy_scalar_class(cls)
    is_container = issubclass(cls, dict | list | tuple) and not hasattr(cls, "_fields")
    return Codec() if is_json or is_container else Codec(cls, names_class=True)


def decode_json(text: str | bytes, label: str = "The value") -> Any:
    """Decode `text` to the native JSON types. Integers over 64 bits stay exact."""
    try:
        has_marker = MARKER in text if isinstance(text, str) else text.find(MARKER_BYTES) >= 0
        return remove_envelopes(decode_untyped(text)) if has_marker else decode_untyped(text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidValue(
            f"{label} is not JSON that can be read: {_format_error(error)}."
        ) from None


def _is_safe_scalar(value: Any) -> bool:
    """Whether a scalar is certain to be valid JSON within the limits."""
    if type(value) is str:
        return len(value) < MAX_INT_DIGITS and value.isascii()
    return type(value) is not int or value.bit_length() < MAX_INT_DIGITS


def _get_trusted_types(annotation: Any) -> frozenset[type]:
    if annotation is Any or annotation is object:
        return _SCALARS
    members: tuple[Any, ...] = (
        get_args(annotation) if get_origin(annotation) is Union else (annotation,)
    )
    if all(any(member is scalar for scalar in _SCALARS) for member in members):
        return frozenset(members)
    return frozenset()


def _build_secret_error(label: str) -> InvalidValue:
    return InvalidValue(
        f"{label} holds a secret, which would be stored in the database as plain text. "
        "Pass the secret's name, and load its value where it is used."
    )


def _format_error(error: Exception) -> str:
    text = escape_unprintable(" ".join(str(error)[:500].split()))
    return text.rstrip(".") or type(error).__name__
