"""Parsing of operator input and formatting of replies, shared by the CLI and the dashboard."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Final, Literal

from msgspec import Struct

from headrace.domain.errors import InvalidValue
from headrace.domain.limit_key import format_limit_key
from headrace.domain.records import UNITS
from headrace.domain.validation import format_value
from headrace.serialization import decode_json

type Verb = Literal["retry", "cancel", "delete"]

PAST_TENSE: Final[dict[Verb, str]] = {
    "retry": "Retried",
    "cancel": "Cancelled",
    "delete": "Deleted",
}
DECLARED: Final = "declared"  # The value that removes an override.
MAX_SKIPPED_IDS: Final = 100


class SkippedGroup(Struct):
    """The jobs or runs that a bulk operation skipped for one reason."""

    reason: str
    count: int = 0
    ids: list[str] = []  # The first `MAX_SKIPPED_IDS` of them.


class SkipReport:
    """Groups skipped jobs or runs by reason."""

    def __init__(self) -> None:
        self.groups: list[SkippedGroup] = []

    def add_job(self, id: str, reason: str) -> None:
        group = next((group for group in self.groups if group.reason == reason), None)
        if group is None:
            self.groups.append(group := SkippedGroup(reason))
        group.count += 1
        if len(group.ids) < MAX_SKIPPED_IDS:
            group.ids.append(id)

    def format_lines(self, noun: str, dry_run: bool) -> list[str]:
        verb = "Would skip" if dry_run else "Skipped"
        return [f"{verb} {pluralize(group.count, noun)}: {group.reason}." for group in self.groups]


def parse_setting_values(texts: Sequence[str]) -> object:
    """Parse `["30"]` or `["tokens=900/min", "cents=50/day"]` for `set_limit`, which validates."""
    if [text.strip().lower() for text in texts] == [DECLARED]:
        return None
    values_by_meter: dict[str, list[object]] = {}
    for text in texts:
        meter, _, value = (part.strip() for part in text.rpartition("="))
        is_number = re.fullmatch(r"-?[0-9]{1,30}", value)
        values_by_meter.setdefault(meter or UNITS, []).append(int(value) if is_number else value)
    values = {meter: item[0] if len(item) == 1 else item for meter, item in values_by_meter.items()}
    return values[UNITS] if values.keys() == {UNITS} else values


def format_setting_values(value: object) -> list[str]:
    """The inverse of `parse_setting_values`."""
    if isinstance(value, Mapping):
        return [
            f"{meter}={text}"
            for meter, item in value.items()
            for text in format_setting_values(item)
        ]
    return [str(item) for item in value] if isinstance(value, list) else [str(value)]


def parse_tags(texts: Iterable[str]) -> dict[str, str]:
    tags = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise InvalidValue(f"A tag is written NAME=VALUE, not {format_value(text)}.")
        tags[name] = value
    return tags


def parse_time(text: str) -> datetime:
    """Parse an ISO 8601 time, or one as the dashboard shows it. Raise `ValueError` otherwise."""
    return datetime.fromisoformat(re.sub(r"\s*UTC$", "Z", text.strip()))


def parse_json(text: str, label: str = "The value") -> Any:
    """Parse an operator's JSON. Adapters may not import the serialization package."""
    return decode_json(text, label)


def pluralize(count: int, noun: str, is_lower_bound: bool = False) -> str:
    """Format as "1 job", "1,200 jobs" or, if `is_lower_bound`, "10,000+ jobs"."""
    plural = noun + ("es" if noun.endswith("ch") else "s")
    return (
        f"{count:,}{'+' * is_lower_bound} {noun if count == 1 and not is_lower_bound else plural}"
    )


def format_paused(name: str) -> str:
    return f"Paused the {format_limit_key(name)}."


def format_overridden(name: str, setting: str, value: str | None) -> str:
    outcome = "is as declared again" if value is None else f"is now {value}"
    return f"The {setting} of the {format_limit_key(name)} {outcome}."


def format_resumed(name: str, still_paused: bool) -> str:
    if still_paused:
        return f"The {format_limit_key(name)} is still paused by a pattern. Resume the pattern."
    return f"Resumed the {format_limit_key(name)}."


def iter_budget_rows(budget: Mapping[str, Any]) -> Iterator[tuple[str, str, int, int | None]]:
    """Yield (name, meter, amount used, limit) for each of a run's budgets."""
    for name, limit in budget["limits"].items():
        used = budget["usage"][name.removeprefix("max_")]
        if isinstance(limit, dict):
            yield from (
                (name, meter, used[meter], meter_limit) for meter, meter_limit in limit.items()
            )
        else:
            yield name, "", used, limit
