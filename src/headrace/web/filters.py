"""Jinja filters that format values for the dashboard."""

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Final

import msgspec
from markupsafe import escape

from headrace import Usage
from headrace.app.operator_text import format_setting_values, parse_setting_values, pluralize
from headrace.domain.permits import MICRODOLLARS
from headrace.domain.records import UNITS
from headrace.domain.units import format_duration, format_size

TONES: Final = {
    "waiting": "warn",
    "running": "accent",
    "succeeded": "good",
    "failed": "bad",
    "refused": "bad",
    "timed out": "warn",
}


def format_number(value: float) -> str:
    if isinstance(value, int) or value >= 100:
        return f"{round(value):,}"
    return f"{value:.3g}" if value >= 0.01 or not value else "<0.01"


def format_relative_time(time: datetime) -> str:
    seconds = round((datetime.now(UTC) - time).total_seconds())
    if not seconds:
        return "just now"
    return f"{format_duration(seconds)} ago" if seconds > 0 else f"in {format_duration(-seconds)}"


def format_json(value: object, max_length: int = 20_000, indent: int = 2) -> str:
    """Format `value` on the server, where large integers stay exact, up to `max_length`."""
    data = msgspec.json.encode(value)
    # Indenting a deep value can make it a hundred times longer.
    text = (msgspec.json.format(data, indent=indent) if len(data) <= max_length else data).decode()
    return (
        text
        if len(text) <= max_length
        else f"{text[:max_length]}… ({format_size(len(data))} in all)"
    )


def format_percent(part: float, total: float) -> str:
    return f"{100 * max(0, min(part / total, 1)) if total else 0:.2f}%"


def format_amount(amount: float, meter: str) -> str:
    """Format an `amount` of `meter` without its name. Microdollars become dollars."""
    if meter != MICRODOLLARS:
        return format_number(amount)
    dollars = f"{amount / 1e6:,.{2 if amount >= 1e6 else 6}f}"
    return "$" + re.sub(r"(?<=\.\d\d)(\d*?)0+$", r"\1", dollars)


def format_meter(meter: str) -> str:
    """Name the unit of `format_amount`, for a heading."""
    return "dollars" if meter == MICRODOLLARS else meter


def format_cost(cost: Mapping[str, int]) -> str:
    parts = [format_amount(cost[MICRODOLLARS], MICRODOLLARS)] if MICRODOLLARS in cost else []
    parts += [
        pluralize(amount, "unit") if meter == UNITS else f"{amount:,} {meter}"
        for meter, amount in sorted(cost.items())
        if meter != MICRODOLLARS
    ]
    return ", ".join(parts)


def list_meters(usages: Iterable[Usage]) -> list[str]:
    return sorted({meter for usage in usages for meter in usage.cost})


def format_setting(value: object) -> str:
    """Format a limit's value as `parse_setting_field` accepts it."""
    return ", ".join(format_setting_values(value))


def parse_setting_field(text: str) -> object:
    """Parse comma-separated values. A comma as in "90,000/min" is a thousands separator."""
    return parse_setting_values(re.sub(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))", "", text).split(","))


def format_sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def shorten_database_name(name: str) -> str:
    """Reduce a database URL to its file name, or to its host and database."""
    return re.sub(r"^(sqlite:.*/|postgresql://(.*@)?)", "", name)


def make_row_id(name: str) -> str:
    """Derive a stable element id, by which a refresh matches a row that has moved."""
    return "row-" + name.encode().hex()


FILTERS: Final[dict[str, Callable[..., Any]]] = {
    "relative_time": format_relative_time,
    "row_id": make_row_id,
    "pluralize": pluralize,
    "duration": format_duration,
    "form_value": escape,  # Keeps control characters, so that a form submits the value unchanged.
    "json": format_json,
    "amount": format_amount,
    "meter": format_meter,
    "cost": format_cost,
    "list_meters": list_meters,
    "number": format_number,
    "percent": format_percent,
    "sentence": format_sentence,
    "setting": format_setting,
    "short_database": shorten_database_name,
    "size": format_size,
    "tone": lambda state: TONES.get(state, ""),
}
