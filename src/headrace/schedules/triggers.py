"""Triggers compute when a schedule fires. All times are Unix timestamps in seconds."""

import math
import re
from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError
from msgspec import Struct, field

from headrace.domain.errors import InvalidValue
from headrace.domain.units import Duration, format_duration, parse_duration
from headrace.domain.validation import format_value, suggest_name, validate_name

MIN_INTERVAL_SECONDS = 0.1

_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FIELD_RANGES = {
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31 or L, on a day that the month has",
    "month": "1-12 or JAN-DEC",
    "day-of-week": "0-7 or SUN-SAT",
}
_VALIDATION_TIMESTAMP = 1_800_000_000
# In the last field, a range from another day to Sunday, which cronsim accepts only as 7.
_RANGE_TO_SUNDAY = re.compile(r"\b(?!SUN-|0+-)(\w+)-(?:SUN|0+)\b(?=\S*$)", re.IGNORECASE)


# A schedule's id hashes its trigger's JSON, so the tags, keys and field order are fixed.
class IntervalTrigger(Struct, frozen=True, tag="Every"):
    """Fires at each multiple of the interval since the epoch, so all machines agree."""

    milliseconds: int = field(name="milliseconds")

    def __str__(self) -> str:
        return f"every {format_duration(self.milliseconds / 1000)}"

    def get_next_time(self, timestamp: float) -> float:
        """Return the first firing time after `timestamp`."""
        return (self._count_intervals(timestamp) + 1) * self.milliseconds / 1000

    def get_latest_time(self, due_at: float, now: float) -> float:
        """Return the last firing time in [due_at, now]. `due_at` must be a firing time."""
        return max(due_at, self._count_intervals(now) * self.milliseconds / 1000)

    def _count_intervals(self, timestamp: float) -> int:
        # Add 0.01 ms, because a firing time as a float may be just below its exact value.
        return math.floor(timestamp * 1000 + 0.01) // self.milliseconds


class CronTrigger(Struct, frozen=True, tag="Cron"):
    """Fires when the local time in `timezone` matches a cron expression."""

    expression: str = field(name="line")
    timezone: str = field(name="timezone")

    def __str__(self) -> str:
        return f"{self.expression} ({self.timezone})"

    def get_next_time(self, timestamp: float) -> float:
        """Return the first firing time after `timestamp`."""
        start = datetime.fromtimestamp(math.floor(timestamp), ZoneInfo(self.timezone))
        # In an hour that daylight saving repeats, cronsim first yields times from its first pass.
        return next(
            firing_at
            for firing in CronSim(_RANGE_TO_SUNDAY.sub(r"\1-7", self.expression), start)
            if (firing_at := firing.timestamp()) > timestamp
        )

    def get_latest_time(self, due_at: float, now: float) -> float:
        """Return the last firing time in [due_at, now]. `due_at` must be a firing time."""
        # A bisection, so that years of downtime cost a few dozen steps.
        end = now
        while (next_at := self.get_next_time(due_at)) <= end:
            middle = (next_at + end) / 2
            if (candidate_at := self.get_next_time(middle)) <= end:
                due_at = candidate_at
            else:
                due_at, end = next_at, middle
        return due_at


type Trigger = IntervalTrigger | CronTrigger


def parse_trigger(
    cron: str | None, every: Duration | None, timezone: object, subject: str
) -> Trigger:
    """Validate the options of `app.schedule`. `subject` names the schedule in errors."""
    if cron is not None and every is None:
        return _parse_cron(
            cron,
            _validate_timezone("UTC" if timezone in (None, UTC) else timezone, subject),
            subject,
        )
    if cron is not None or every is None:
        raise InvalidValue(f'{subject} needs either cron="0 9 * * *" or every="30s", and not both.')
    if timezone is not None:
        raise InvalidValue(
            f"{subject} has a timezone, which does not apply to `every`. "
            "For a time of day, use `cron`."
        )
    interval = parse_duration(every, f"{subject}: `every`")
    if interval < MIN_INTERVAL_SECONDS:
        raise InvalidValue(f"{subject}: `every` must be at least 100ms, not {format_value(every)}.")
    return IntervalTrigger(round(interval * 1000))


def _validate_timezone(timezone: object, subject: str) -> str:
    key = timezone.key if isinstance(timezone, ZoneInfo) else timezone
    name = validate_name(key, f"{subject}: the timezone")
    try:
        ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        hint = suggest_name(name, available_timezones()) or ' Use a name such as "Europe/Vilnius".'
        raise InvalidValue(
            f"{subject} has the unknown timezone {format_value(name)}.{hint}"
        ) from None
    return name


def _parse_cron(text: str, timezone: str, subject: str) -> CronTrigger:
    fields = text.split() if isinstance(text, str) else []
    if len(fields) == 1:
        fields = _CRON_ALIASES.get(fields[0].lower(), text).split()
    if len(fields) != len(_FIELD_RANGES):
        raise InvalidValue(
            f"{subject} has the cron expression {format_value(text)}, which needs five fields: "
            f"{', '.join(_FIELD_RANGES)}. For less than a minute, use `every`."
        )
    trigger = CronTrigger(
        validate_name(" ".join(fields), f"{subject}: the cron expression"), timezone
    )
    try:
        trigger.get_next_time(_VALIDATION_TIMESTAMP)
    except CronSimError as error:
        # cronsim reports the invalid field only in its message, such as "Bad minute".
        field_name = str(error).removeprefix("Bad ")
        value = fields[list(_FIELD_RANGES).index(field_name)]
        raise InvalidValue(
            f"{subject} has a bad {field_name}, {format_value(value)}, in the cron expression "
            f"{format_value(text)}. "
            f"That field takes {_FIELD_RANGES[field_name]}, with lists, ascending ranges and steps."
        ) from None
    except StopIteration:
        raise InvalidValue(
            f"{subject} has the cron expression {format_value(text)}, which never fires."
        ) from None
    return trigger
