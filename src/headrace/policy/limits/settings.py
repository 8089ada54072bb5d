"""The settings of queues and groups: how each is parsed, combined and formatted.

Code, `set_limit`, deploy files and `headrace limit` all take their settings from `SETTINGS`. A
setting's value is either its caps, or a scalar that becomes a field of `LimitAttributes`.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import chain
from typing import Any, Final, Literal, TypedDict

from msgspec import Struct

from headrace.domain.errors import InvalidValue
from headrace.domain.records import JOBS, UNITS
from headrace.domain.validation import format_value, validate_integer, validate_options
from headrace.policy.limits.calendar import DEFAULT_ANCHOR, parse_anchor
from headrace.policy.limits.caps import (
    AUTO,
    MAX_CONCURRENCY,
    UNLIMITED,
    Caps,
    format_caps,
    parse_caps,
    parse_concurrency,
    parse_max_concurrency,
    parse_quotas,
    parse_rates,
    select_strictest,
)
from headrace.policy.limits.quota import parse_quota_action
from headrace.policy.limits.token_bucket import TokenBucket

MAX_WEIGHT: Final = 1_000
UNLIMITED_BACKLOG: Final = 1 << 62

type Rates = str | TokenBucket | Sequence[str | TokenBucket]
type SettingValue = Caps | bool | int | float | str
type Settings = dict[str, SettingValue]  # By setting name. Stored as JSON.


class LimitOptions(TypedDict, total=False):
    """The options of both a queue and a group."""

    concurrency_limit: int | None
    cost_budget: int | Mapping[str, int] | None
    rate: Rates | None
    cost_rate: Rates | Mapping[str, Rates] | None
    quota: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
    quota_anchor: datetime | str | None
    on_quota_exceeded: Literal["fail", "wait"] | None
    max_backlog: int | None


class GroupOptions(LimitOptions, total=False):
    weight: int | None
    tenant: bool | None
    adaptive: bool | None
    ordered: bool | None


class LimitAttributes(Struct, frozen=True, gc=False):
    """The effective value of each setting that has no caps."""

    weight: int = 1
    tenant: bool = False
    adaptive: bool = False
    ordered: bool = False
    max_backlog: int = UNLIMITED_BACKLOG
    quota_anchor: str = DEFAULT_ANCHOR
    on_quota_exceeded: str = "fail"


class Setting(Struct, frozen=True):
    parse: Callable[[object, str], SettingValue]  # Of a value, and its label for errors.
    metavar: str
    help: str
    # Chooses among the values of supervisors that disagree.
    combine: Callable[[list[Any]], SettingValue] = lambda values: select_strictest(chain(*values))
    format: Callable[[Any], object] = format_caps  # The inverse of `parse`.
    kinds: tuple[str, ...] = ("queue", "group")
    is_declarable: bool = True  # If false, it can only be overridden.


def parse_boolean(value: object, label: str) -> bool:
    """Accept a `bool`, or its JSON text as the command line passes it."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if not isinstance(value, bool):
        raise InvalidValue(f"{label} must be true or false, not {format_value(value)}.")
    return value


SETTINGS: Final = {
    "concurrency_limit": Setting(
        partial(parse_caps, parse_concurrency, JOBS), "N", "The most jobs running at once."
    ),
    "cost_budget": Setting(
        partial(parse_caps, parse_concurrency, UNITS),
        "[METER=]N",
        "The most that the running jobs may cost together.",
    ),
    "rate": Setting(
        partial(parse_caps, parse_rates, JOBS),
        "RATE",
        'The most starts in a window, such as 500/min, or a token bucket: "500/min burst 50".',
    ),
    "cost_rate": Setting(
        partial(parse_caps, parse_rates, UNITS),
        "[METER=]RATE",
        "The most that the starts in a window may cost, or a token bucket.",
    ),
    "quota": Setting(
        partial(parse_caps, parse_quotas, UNITS),
        "[METER=]N/PERIOD",
        "The most that may be spent in a calendar day, week or month, such as cents=500/month.",
    ),
    "quota_anchor": Setting(
        parse_anchor,
        "TIME",
        'When a period of the quota starts, such as "2027-01-17T00:00[Europe/Vilnius]".',
        combine=min,
        format=str,
    ),
    "on_quota_exceeded": Setting(
        parse_quota_action,
        "fail|wait",
        "Whether a job that the quota cannot pay for fails, or waits for the next period.",
        combine=lambda actions: "wait" if "wait" in actions else "fail",
        format=str,
    ),
    MAX_CONCURRENCY: Setting(
        parse_max_concurrency,
        "N|auto",
        "For a queue's consumer: the most invocations at once.",
        format=lambda caps: caps[0].amount if caps else AUTO,
        kinds=("queue",),
        is_declarable=False,
    ),
    "max_backlog": Setting(
        lambda value, label: (
            UNLIMITED_BACKLOG if value == UNLIMITED else validate_integer(value, label, 1)
        ),
        "N",
        "The most jobs or messages that may wait. Producers then get BacklogFull.",
        combine=min,
        format=lambda value: UNLIMITED if value == UNLIMITED_BACKLOG else value,
    ),
    "ordered": Setting(
        parse_boolean,
        "true|false",
        "For a group: whether its jobs run one at a time, in the order of enqueueing.",
        combine=any,
        format=bool,
        kinds=("group",),
    ),
    "weight": Setting(
        lambda value, label: validate_integer(value, label, 1, MAX_WEIGHT),
        "N",
        "For a tenant: its share of what is contended, from 1 to 1000.",
        combine=min,
        format=int,
        kinds=("group",),
    ),
    "adaptive": Setting(
        parse_boolean,
        "true|false",
        "For a group: whether it learns its concurrency limit from Throttled.",
        combine=any,
        format=bool,
        kinds=("group",),
    ),
    "tenant": Setting(
        parse_boolean,
        "true|false",
        "For a group: whether it is the tenant of its jobs.",
        combine=any,
        format=bool,
        kinds=("group",),
    ),
}


def list_setting_names(kind: str, declarable_only: bool = False) -> list[str]:
    """Return the settings of a "queue" or a "group"."""
    return [
        name
        for name, setting in SETTINGS.items()
        if kind in setting.kinds and (setting.is_declarable or not declarable_only)
    ]


def parse_setting(name: str, value: object, owner: str) -> SettingValue:
    return SETTINGS[name].parse(value, f"The {name} of {owner}")


def parse_settings(options: Mapping[str, object], owner: str, kind: str = "group") -> Settings:
    """Parse a declaration, skipping `None`. `owner` names the queue or group in errors."""
    validate_options(options, list_setting_names(kind, declarable_only=True), owner)
    return {
        name: parse_setting(name, value, owner)
        for name, value in options.items()
        if value is not None
    }


def format_settings(settings: Settings) -> dict[str, object]:
    """Return `settings` in the form that `parse_settings` accepts."""
    return {name: SETTINGS[name].format(value) for name, value in settings.items()}


def list_caps(settings: Mapping[str, SettingValue | None]) -> Caps:
    return tuple([cap for value in settings.values() if isinstance(value, tuple) for cap in value])


def select_attributes(settings: Settings) -> dict[str, Any]:
    """Return the `settings` that are fields of `LimitAttributes`."""
    return {name: value for name, value in settings.items() if not isinstance(value, tuple)}


def apply_overrides(declared: Settings, overrides: Settings) -> Settings:
    """Merge `overrides` into `declared`. Caps replace only those of the meters that they name."""
    merged = dict(declared)
    for name, value in overrides.items():
        merged[name] = value
        if isinstance(value, tuple) and value and isinstance(caps := declared.get(name), tuple):
            meters = {cap.meter for cap in value}
            merged[name] = (*value, *[cap for cap in caps if cap.meter not in meters])
    return merged


def combine_settings(versions: Sequence[Settings]) -> Settings:
    """Return the effective settings, given each supervisor's version of them."""
    return {
        name: setting.combine(values)
        for name, setting in SETTINGS.items()
        if setting.is_declarable
        and (values := [version[name] for version in versions if name in version])
    }
