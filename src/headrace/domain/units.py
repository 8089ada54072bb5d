"""Parsing and formatting of durations, sizes, rates and times.

A `label` parameter names the value at the start of an error message, as in "The timeout".
"""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value, validate_integer

type Duration = float | timedelta | str
type Size = int | str

# A century from now still fits a `datetime`, and every timer.
MAX_SECONDS = 36_500 * 86_400
_MAX_TEXT_LENGTH = 100

_SECONDS_PER_UNIT = {
    unit: Decimal(duration)
    for duration, spellings in {
        "0.001": "ms msec millisecond milliseconds",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
        "604800": "w week weeks",
    }.items()
    for unit in spellings.split()
}
# "Mi" and "Gi" are how Kubernetes writes them. A bare "M" is rejected: Docker and Kubernetes
# disagree on what it means.
_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?|\.[0-9]+"
_QUANTITY = re.compile(rf"({_NUMBER})([a-z]*)")
_DURATION = re.compile(rf"(?:(?:{_NUMBER})[a-z]+)+")
_RATE = re.compile(r"([0-9]+(?:[,_][0-9]{3})*)/(.+)")


def parse_duration(value: Duration, label: str) -> float:
    """Return seconds, from a number, a `timedelta` or text such as "30s" or "1h30m"."""
    duration: float | None = None
    if isinstance(value, int | float) and not isinstance(value, bool):
        duration = value
    elif isinstance(value, timedelta):
        duration = value.total_seconds()
    elif isinstance(value, str):
        text = _normalize_text(value)
        duration = float(text) if re.fullmatch(_NUMBER, text) else _parse_unit_sequence(text)
    if duration is None:
        raise InvalidValue(
            f'{label} must be a duration: seconds, a timedelta, or text such as "500ms", "30s", '
            f'"5m", "2h" or "7d". It is {format_value(value)}.'
        )
    if not 0 <= duration <= MAX_SECONDS:
        raise InvalidValue(f"{label} must be from 0 to 100 years, not {format_value(value)}.")
    return float(duration)


def parse_milliseconds(value: object, label: str, minimum: int = 1) -> float:
    """Convert a Cloudflare duration, whole milliseconds up to 12 hours, to seconds."""
    return validate_integer(value, label, minimum, 12 * 3_600_000) / 1000


def parse_size(value: Size, label: str) -> int:
    """Return bytes, from a number or text such as "512MB" or "2GiB"."""
    if not isinstance(value, str):
        return validate_integer(value, f"{label}, in bytes,")
    match = _QUANTITY.fullmatch(_normalize_text(value))
    if (
        not match
        or match[2] not in _BYTES_PER_UNIT
        or ("." in match[1] and _BYTES_PER_UNIT[match[2]] == 1)
    ):
        raise InvalidValue(
            f'{label} must be a size: bytes, or text such as "512MB" or "2GiB". '
            f"It is {format_value(value)}."
        )
    return validate_integer(
        int(Decimal(match[1]) * _BYTES_PER_UNIT[match[2]]), f"{label}, in bytes,"
    )


def parse_rate(text: str, label: str) -> tuple[int, float]:
    """Return the amount and the period in seconds of a rate such as "10/s" or "100/15m"."""
    match = _RATE.fullmatch(_normalize_text(text)) if isinstance(text, str) else None
    period = match and _parse_unit_sequence("1" + match[2] if match[2].isalpha() else match[2])
    if match is None or period is None:
        raise InvalidValue(
            f'{label} must be a rate, a whole number for a period, such as "10/s", "500/min", '
            f'"100/15m" or "5000/day". It is {format_value(text)}.'
        )
    if not 0.001 <= period <= MAX_SECONDS:
        raise InvalidValue(
            f"{label} must have a period from 1ms to 100 years. It is {format_value(text)}."
        )
    return validate_integer(
        int(match[1].replace(",", "")), f"{label}: the amount", minimum=1
    ), period


def to_timestamp(value: datetime, label: str) -> float:
    """Return the Unix time of an aware `datetime`."""
    if not isinstance(value, datetime):
        raise InvalidValue(f"{label} must be a datetime, not {format_value(value)}.")
    if value.utcoffset() is None:
        raise InvalidValue(
            f"{label} has no time zone, so machines would disagree on when {value} is. "
            "Give it one, as in datetime.now(UTC)."
        )
    # In the first and the last year, a change of zone or a rounding leaves `datetime`'s range.
    if not 1 < value.year < 9999:
        raise InvalidValue(f"{label} must be in the years 2 to 9998, not {value.year}.")
    return value.timestamp()


def to_datetime(unix_time: float) -> datetime:
    """Return a Unix time as a `datetime` in UTC."""
    return datetime.fromtimestamp(unix_time, UTC)


def format_duration(duration: float) -> str:
    """Format seconds, rounded for display: "250ms", "1.5s", "2m 30s", "3d 4h"."""
    if duration < 0.0005:
        return "0s"
    if duration < 0.9995:
        return f"{duration * 1000:.0f}ms"
    if duration < 59.95:
        return f"{round(duration, 1):g}s"
    minutes, secs = divmod(round(duration), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (secs, "s")]
    first_index = 0 if days else 1 if hours else 2
    return " ".join(f"{count}{unit}" for count, unit in parts[first_index:][:2] if count)


def format_size(byte_count: int) -> str:
    """Format bytes in a decimal unit if exact ("512MB"), else in a binary one ("1.3GiB")."""
    for unit in ("TB", "GB", "MB"):
        tenths, remainder = divmod(byte_count * 10, _BYTES_PER_UNIT[unit.lower()])
        if 10 <= tenths < 10_000 and not remainder:
            return f"{tenths / 10:g}{unit}"
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if abs(byte_count) >= _BYTES_PER_UNIT[unit.lower()]:
            return f"{round(byte_count / _BYTES_PER_UNIT[unit.lower()], 1):g}{unit}"
    return f"{byte_count}B"


def format_rate(amount: int, period: float) -> str:
    """Format a rate so that `parse_rate` returns the same `amount` and `period`."""
    for unit, unit_name in (("d", "day"), ("h", "h"), ("m", "min"), ("s", "s")):
        count, remainder = divmod(period, int(_SECONDS_PER_UNIT[unit]))
        if not remainder:
            return f"{amount}/{unit_name}" if count == 1 else f"{amount}/{count:.0f}{unit}"
    exact = Decimal(repr(period))
    return f"{amount}/{exact:f}s" if period > 1 else f"{amount}/{exact.scaleb(3):f}ms"


def _normalize_text(text: str) -> str:
    """Lowercase `text` and remove whitespace. Overlong text becomes "", which fails to parse."""
    return "".join(text.lower().split()) if len(text) <= _MAX_TEXT_LENGTH else ""


def _parse_unit_sequence(text: str) -> float | None:
    """Return the seconds in text such as "1h30m", or `None` if it is malformed."""
    parts = _QUANTITY.findall(text) if _DURATION.fullmatch(text) else []
    if not parts or any(unit not in _SECONDS_PER_UNIT for _, unit in parts):
        return None
    return float(sum(Decimal(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts))
