import math
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.domain import units
from headrace.domain.errors import InvalidValue

# Random text almost never gets past a parser's first step, and these tokens often do.
TOKENS = [*"0123456789./,_-+e ", "ms", "s", "m", "min", "h", "d", "MB", "GiB", "nan", "inf", "٣"]
near_misses = st.lists(st.sampled_from(TOKENS), max_size=8).map("".join)
any_value = near_misses | st.text() | st.floats() | st.integers() | st.none() | st.binary()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, 0),
        (1.5, 1.5),
        (timedelta(minutes=2), 120),
        ("30", 30),
        ("500ms", 0.5),
        (" 30 S ", 30),
        ("5m", 300),
        ("5 minutes", 300),
        ("1.1h", 3960),
        ("1h 30m", 5400),
        ("7d", 604_800),
        ("36500d", units.MAX_SECONDS),
    ],
)
def test_duration_is_parsed_in_every_documented_form(value, expected):
    assert units.parse_duration(value, "timeout") == expected


@pytest.mark.parametrize(
    "value",
    [-1, math.nan, math.inf, True, None, "", "-5s", "5x", "s", "1e3", "1h30", "36501d", 10**400],
    ids=lambda value: repr(value)[:12],
)
def test_invalid_duration_is_rejected_with_its_label(value):
    with pytest.raises(InvalidValue, match=r"^timeout must be"):
        units.parse_duration(value, "timeout")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1024, 1024),
        ("1024", 1024),
        ("512MB", 512_000_000),
        ("512 mb", 512_000_000),
        ("2GiB", 2 * 2**30),
        ("512Mi", 512 * 2**20),
        ("1.1GB", 1_100_000_000),
    ],
)
def test_size_is_parsed_in_every_documented_form(value, expected):
    assert units.parse_size(value, "memory") == expected


@pytest.mark.parametrize("value", [-1, 1.5, "1.5", True, None, "MB", "512M", "9" * 30 + "TB"])
def test_invalid_size_is_rejected_with_its_label(value):
    with pytest.raises(InvalidValue, match=r"^memory"):
        units.parse_size(value, "memory")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10/s", (10, 1)),
        ("500 / MIN", (500, 60)),
        ("100/15m", (100, 900)),
        ("5000/day", (5000, 86_400)),
        ("90,000/min", (90_000, 60)),
        ("1/250ms", (1, 0.25)),
    ],
)
def test_rate_is_parsed_in_every_documented_form(text, expected):
    assert units.parse_rate(text, "rate") == expected


@pytest.mark.parametrize(
    "text", [10, "10", "10/", "/s", "0/s", "-1/s", "1.5/s", "1,5/s", "10/0s", "10/5", "1/month"]
)
def test_invalid_rate_is_rejected_with_its_label(text):
    with pytest.raises(InvalidValue, match=r"^rate"):
        units.parse_rate(text, "rate")


@settings(max_examples=400)
@given(any_value)
def test_parsers_return_a_valid_value_or_a_printable_error(value):
    for parse, is_valid in [
        (
            units.parse_duration,
            lambda parsed: type(parsed) is float and 0 <= parsed <= units.MAX_SECONDS,
        ),
        (units.parse_size, lambda parsed: type(parsed) is int and 0 <= parsed <= 2**53),
        (units.parse_rate, lambda parsed: parsed[0] >= 1 and 0 < parsed[1] <= units.MAX_SECONDS),
    ]:
        try:
            assert is_valid(parse(value, "it"))
        except InvalidValue as error:
            assert str(error).encode() and "\n" not in str(error)


@given(st.integers(1, 2**53), st.integers(1, 10**7), st.sampled_from(["ms", "s", "m"]))
def test_formatted_rate_parses_to_the_same_value(amount, count, unit):
    rate = units.parse_rate(f"{amount}/{count}{unit}", "rate")
    assert units.parse_rate(units.format_rate(*rate), "rate") == rate


@given(st.floats(0, 10**9))
def test_formatted_duration_parses_to_within_5_percent(duration):
    parsed = units.parse_duration(units.format_duration(duration), "it")
    assert parsed == pytest.approx(duration, rel=0.05, abs=0.001)


@given(st.integers(0, 2**52))
def test_formatted_size_parses_to_within_5_percent(count):
    assert units.parse_size(units.format_size(count), "it") == pytest.approx(count, rel=0.05)


def test_canonical_text_survives_parsing_and_formatting():
    for text in ["0s", "250ms", "1.5s", "30s", "2m 30s", "2h", "3d 4h"]:
        assert units.format_duration(units.parse_duration(text, "it")) == text
    for text in ["100B", "512MB", "512MiB", "2GiB", "1.5GiB", "1.5GB", "1000MiB"]:
        assert units.format_size(units.parse_size(text, "it")) == text
    for text in ["10/s", "500/min", "100/15m", "5000/day", "1/250ms", "3/1.5s"]:
        assert units.format_rate(*units.parse_rate(text, "it")) == text


def test_time_keeps_its_instant_in_any_zone():
    local = datetime(2030, 1, 1, 12, 0, 0, 123456, timezone(timedelta(hours=2)))
    converted = units.to_datetime(units.to_timestamp(local, "run_at"))
    assert (converted, converted.tzinfo) == (local, UTC)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (datetime(2030, 1, 1), "has no time zone"),
        (date(2030, 1, 1), "must be a datetime"),
        (datetime.max.replace(tzinfo=UTC), "must be in the years"),
    ],
)
def test_invalid_time_is_rejected_with_its_label(value, cause):
    with pytest.raises(InvalidValue, match=f"run_at {cause}"):
        units.to_timestamp(value, "run_at")
