"""The types of cap, and the parsing, combining and formatting of a setting's caps."""

from collections.abc import Callable, Iterable, Mapping
from typing import Final, cast

from headrace.domain.errors import InvalidValue
from headrace.domain.records import JOBS, UNITS
from headrace.domain.units import parse_rate
from headrace.domain.validation import format_value, validate_integer, validate_name
from headrace.policy.limits.cap import ConcurrencyCap
from headrace.policy.limits.quota import QuotaCap, parse_quota
from headrace.policy.limits.sliding_window import SlidingWindowCap
from headrace.policy.limits.token_bucket import TokenBucket, TokenBucketCap, parse_token_bucket

MAX_CONCURRENCY: Final = "max_concurrency"  # An override that applies to a queue's consumer.
MAX_CONSUMER_CONCURRENCY: Final = 250
AUTO: Final = "auto"
UNLIMITED: Final = "unlimited"

type AnyCap = ConcurrencyCap | SlidingWindowCap | TokenBucketCap | QuotaCap
type Caps = tuple[AnyCap, ...]  # Those of one setting are empty for "unlimited".
type CapParser = Callable[[str, object, str], list[AnyCap]]  # Of a meter, its value and a label.


def select_strictest(caps: Iterable[AnyCap]) -> Caps:
    """Return the cap with the lowest amount for each `Cap.key`."""
    lowest: dict[str, AnyCap] = {}
    for cap in sorted(caps, key=lambda cap: (cap.meter, cap.period, cap.amount, cap.key)):
        lowest.setdefault(cap.key, cap)
    return tuple(lowest.values())


def validate_meter(meter: object, label: str) -> str:
    if meter == JOBS:
        raise InvalidValue(f'{label} cannot name the meter "jobs", which is 1 for every job.')
    return validate_name(meter, f"A meter of {label}")


def validate_max_concurrency(value: object, label: str) -> int | str:
    if value == AUTO:
        return AUTO
    if isinstance(value, str):
        raise InvalidValue(
            f'{label} must be from 1 to {MAX_CONSUMER_CONCURRENCY}, or "{AUTO}", '
            f"not {format_value(value)}."
        )
    return validate_integer(value, label, 1, MAX_CONSUMER_CONCURRENCY)


def parse_max_concurrency(value: object, label: str) -> Caps:
    value = value.strip().lower() if isinstance(value, str) else value
    concurrency = validate_max_concurrency(value, label)
    return (ConcurrencyCap(JOBS, 0, concurrency),) if isinstance(concurrency, int) else ()


def parse_concurrency(meter: str, value: object, label: str) -> list[AnyCap]:
    return [ConcurrencyCap(meter, 0, validate_integer(value, label, 1))]


def parse_rates(meter: str, value: object, label: str) -> list[AnyCap]:
    caps: list[AnyCap] = []
    for rate in value if isinstance(value, list | tuple) else [value]:
        if isinstance(rate, TokenBucket | str) and "burst" in str(rate).lower():
            caps.append(parse_token_bucket(meter, str(rate), label))
        else:
            amount, period = parse_rate(cast(str, rate), label)
            caps.append(SlidingWindowCap(meter, period, amount))
    return caps


def parse_quotas(meter: str, value: object, label: str) -> list[AnyCap]:
    texts = value if isinstance(value, list | tuple) else [value]
    return [parse_quota(meter, text, label) for text in texts]


def parse_caps(parse: CapParser, default_meter: str, value: object, label: str) -> Caps:
    """Parse a setting's `value`. Unless `default_meter` is "jobs", it may be a dict by meter."""
    if isinstance(value, str) and value.strip().lower() == UNLIMITED:
        return ()
    by_meter = {default_meter: value}
    if isinstance(value, Mapping) and default_meter != JOBS:
        by_meter = {validate_meter(meter, label): entry for meter, entry in value.items()}
    caps = [cap for meter, entry in by_meter.items() for cap in parse(meter, entry, label)]
    if not caps:
        raise InvalidValue(f'{label} is empty. For no limit, say "{UNLIMITED}".')
    return select_strictest(caps)


def format_caps(caps: Caps) -> object:
    """Return `caps` in the form that `parse_caps` accepts."""
    if not caps:
        return UNLIMITED
    by_meter: dict[str, list[object]] = {}
    for cap in caps:
        by_meter.setdefault(cap.meter, []).append(cap.format_value())
    formatted = {meter: entry[0] if len(entry) == 1 else entry for meter, entry in by_meter.items()}
    return formatted[caps[0].meter] if formatted.keys() <= {JOBS, UNITS} else formatted
