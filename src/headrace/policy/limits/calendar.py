"""The calendar periods of quotas, which start at an anchor's local time in the anchor's zone."""

import re
from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache
from typing import Final, Literal

from headrace.domain.errors import InvalidValue
from headrace.domain.units import to_timestamp
from headrace.domain.validation import format_value

type CalendarUnit = Literal["day", "week", "month"]

DEFAULT_ANCHOR: Final = "2001-01-01T00:00:00+00:00"  # Both a Monday and the 1st.
MAX_PERIOD_SECONDS: Final = 32 * 86400

_ANCHOR: Final = re.compile(r"([^\[\]]+)(?:\[([\w+/-]{1,64})\])?")


def parse_anchor(value: object, label: str) -> str:
    """Return an aware `datetime`, or its text, as RFC 9557 text in whole seconds.

    The name of the zone is kept, so that periods follow its changes of clocks.
    """
    anchor = value
    if isinstance(value, str):
        try:
            anchor = _decode_anchor(value.strip())
        except ValueError, LookupError, OSError, OverflowError:
            raise InvalidValue(
                f'{label} must be a time with a zone, such as "2027-01-17T00:00Z" or '
                f'"2027-01-17T00:00[Europe/Vilnius]". It is {format_value(value)}.'
            ) from None
    if not isinstance(anchor, datetime):
        raise InvalidValue(f"{label} must be a datetime, not {format_value(value)}.")
    to_timestamp(anchor, label)  # Rejects a naive time.
    anchor = anchor.replace(microsecond=0)
    if zone_name := getattr(anchor.tzinfo, "key", None):
        return f"{anchor.replace(tzinfo=None).isoformat()}[{zone_name}]"
    return anchor.replace(tzinfo=timezone(anchor.utcoffset() or timedelta())).isoformat()


def _decode_anchor(text: str) -> datetime:
    if (match := _ANCHOR.fullmatch(text)) is None:
        raise ValueError(text)
    anchor = datetime.fromisoformat(match[1])
    if match[2] is None:
        return anchor
    from zoneinfo import ZoneInfo

    zone = ZoneInfo(match[2])
    return anchor.astimezone(zone) if anchor.tzinfo else anchor.replace(tzinfo=zone)


def find_period(unit: CalendarUnit, anchor: str, now: float) -> tuple[int, int]:
    """Return the Unix times at which the period that contains `now` starts and ends."""
    return _find_period(unit, anchor, int(now))


@lru_cache(maxsize=4096)
def _find_period(unit: CalendarUnit, anchor_text: str, now: int) -> tuple[int, int]:
    anchor = _decode_anchor(anchor_text)
    local_now = datetime.fromtimestamp(now, UTC).astimezone(anchor.tzinfo)
    if unit == "month":
        index = (local_now.year - anchor.year) * 12 + local_now.month - anchor.month
    else:
        index = (local_now.date() - anchor.date()).days // (7 if unit == "week" else 1)
    index += 1  # A repeated hour can put the start of the next date before `now`.
    end = _compute_start(unit, anchor, index + 1)
    while (start := _compute_start(unit, anchor, index)) > now:
        index, end = index - 1, start
    return start, end


def _compute_start(unit: CalendarUnit, anchor: datetime, index: int) -> int:
    """Return the start of the period `index` after that of `anchor`.

    A local time that occurs twice means the first, and one that is skipped moves forward.
    """
    if unit != "month":
        return int((anchor + timedelta(days=index * (7 if unit == "week" else 1))).timestamp())
    year, month_index = divmod(anchor.year * 12 + anchor.month - 1 + index, 12)
    first_day = anchor.replace(year=year, month=month_index + 1, day=1, fold=0)
    last_day = (first_day + timedelta(days=31)).replace(day=1) - timedelta(days=1)
    return int(first_day.replace(day=min(anchor.day, last_day.day)).timestamp())
