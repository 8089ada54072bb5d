"""Validation of the names, numbers and options that users give, and escaping for display.

A `label` parameter names the value at the start of an error message, as in "The priority".
"""

import re
import reprlib
from collections.abc import Iterable

from headrace.domain.errors import InvalidValue

MAX_NAME_LENGTH = 255

_CONTROL = r"\x00-\x1f\x7f-\x9f\ud800-\udfff"
_NOT_IN_NAME = re.compile(f"[{_CONTROL}]")
# Line separators and direction overrides can also spoof output.
_NOT_PRINTABLE = re.compile(rf"[{_CONTROL}\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_unprintable(text: str, keep: str = "") -> str:
    """Escape the control characters and surrogates in `text`, except those in `keep`."""
    if text.isprintable():
        return text
    return _NOT_PRINTABLE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], text)


def format_value(value: object) -> str:
    """Return a truncated, escaped representation of `value` for an error message."""
    if isinstance(value, str):
        return f'"{escape_unprintable(value[:60])}{"…" if len(value) > 60 else ""}"'
    return escape_unprintable(reprlib.Repr(maxlevel=2, maxother=80).repr(value))


def validate_name(value: object, label: str) -> str:
    """Return `value` as a `str` if it is a valid name or key, else raise `InvalidValue`."""
    if not isinstance(value, str):
        raise InvalidValue(f"{label} must be text, not {format_value(value)}.")
    if not value:
        raise InvalidValue(f"{label} must not be empty.")
    if len(value) > MAX_NAME_LENGTH:
        raise InvalidValue(
            f"{label} has {len(value):,} characters, and the maximum is {MAX_NAME_LENGTH}: "
            f"{format_value(value)}."
        )
    if not value.isprintable() and (match := _NOT_IN_NAME.search(value)):
        raise InvalidValue(
            f"{label} must not contain control characters or lone surrogates, "
            f"but {format_value(value)} contains {escape_unprintable(match[0])}."
        )
    # Drivers and the JSON encoder accept only an exact `str`, not a subclass such as `StrEnum`.
    return str.__str__(value)


def parse_search_text(text: object) -> str:
    """Validate the text of a search, which may be empty, and strip it."""
    return "" if text == "" else validate_name(text, "The text to search for").strip()


def suggest_name(name: object, known_names: Iterable[str], min_similarity: float = 0.6) -> str:
    """Return ' Did you mean "x"?' for the closest of `known_names`, or "" if none is close."""
    import difflib

    by_casefold = {known.casefold(): known for known in known_names}
    matches = difflib.get_close_matches(
        str(name)[:MAX_NAME_LENGTH].casefold(), by_casefold, n=1, cutoff=min_similarity
    )
    return f' Did you mean "{escape_unprintable(by_casefold[matches[0]])}"?' if matches else ""


def validate_options(option_names: Iterable[str], known_names: Iterable[str], label: str) -> None:
    """Raise `InvalidValue` for the first of `option_names` that is not in `known_names`."""
    options = tuple(known_names)
    for name in option_names:
        if name not in options:
            hint = (
                suggest_name(name, options) or f" Its options are: {', '.join(options) or 'none'}."
            )
            raise InvalidValue(f"{label} has no option {format_value(name)}.{hint}")


def validate_integer(value: object, label: str, minimum: int = 0, maximum: int = 2**53) -> int:
    """Return `value` as an `int` if it is an integer within the inclusive bounds."""
    if type(value) is int:
        number = value
    elif isinstance(value, float) and value.is_integer():
        number = int(value)
    elif not isinstance(value, bool) and hasattr(value, "__index__"):
        number = value.__index__()
    else:
        raise InvalidValue(f"{label} must be a whole number, not {format_value(value)}.")
    if not minimum <= number <= maximum:
        raise InvalidValue(
            f"{label} must be from {minimum:,} to {maximum:,}, not {format_value(value)}."
        )
    return number
