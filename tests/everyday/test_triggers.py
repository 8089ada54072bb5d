"""The firing times that triggers compute, with no database."""

from datetime import UTC, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.schedules.triggers import parse_trigger

NEW_YORK = ZoneInfo("America/New_York")
DST_START = datetime(2027, 3, 14, 7, tzinfo=UTC).timestamp()
DST_END = datetime(2027, 11, 7, 6, tzinfo=UTC).timestamp()
DAY = 86_400


def parse_cron(expression, zone="America/New_York"):
    return parse_trigger(expression, None, zone, "It")


def list_firing_times(trigger, start, end):
    times = []
    while (start := trigger.get_next_time(start)) <= end:
        times.append(start)
    return times


@pytest.mark.parametrize("transition_at", [DST_START, DST_END])
@pytest.mark.parametrize("expression", ["30 1 * * *", "30 2 * * *"])
def test_daily_expression_fires_once_a_day_across_a_dst_transition(expression, transition_at):
    times = list_firing_times(
        parse_cron(expression), transition_at - 2.5 * DAY, transition_at + 2.5 * DAY
    )
    days = [datetime.fromtimestamp(time, NEW_YORK).toordinal() for time in times]
    assert days == list(range(days[0], days[0] + 5))


def test_time_that_dst_skips_fires_at_the_transition():
    assert parse_cron("30 2 * * *").get_next_time(DST_START - 3600) == DST_START


@pytest.mark.parametrize("transition_at", [DST_START, DST_END])
def test_hourly_expression_fires_each_real_hour(transition_at):
    times = list_firing_times(parse_cron("0 * * * *"), transition_at - DAY, transition_at + DAY)
    assert [later - earlier for earlier, later in pairwise(times)] == [3600] * 47


def test_repeated_hour_does_not_fire_twice():
    next_at = parse_cron("30 1 * * *").get_next_time(DST_END + 600)
    assert datetime.fromtimestamp(next_at, NEW_YORK).day == 8


@settings(max_examples=60)
@given(
    expression=st.sampled_from(
        ["30 1 * * *", "30 2 * * *", "*/20 * * * *", "0,45 1-3 * * *", "@hourly"]
    ),
    zone=st.sampled_from(["America/New_York", "Australia/Lord_Howe", "UTC"]),
    transition_at=st.sampled_from([DST_START, DST_END]),
    offset=st.floats(-2 * 3600, 2 * 3600),
)
def test_catch_up_is_the_last_firing_that_was_missed(expression, zone, transition_at, offset):
    trigger = parse_cron(expression, zone)
    missed = list_firing_times(trigger, transition_at - 2 * DAY, transition_at + offset)
    assert trigger.get_latest_time(missed[0], transition_at + offset) == missed[-1]


@given(milliseconds=st.integers(100, 10**8), now=st.floats(1.7e9, 2.5e9))
def test_intervals_neither_repeat_nor_skip_a_firing(milliseconds, now):
    trigger = parse_trigger(None, milliseconds / 1000, None, "It")
    first = trigger.get_next_time(now)
    assert first > now
    assert trigger.get_next_time(first) - first == pytest.approx(milliseconds / 1000, abs=1e-4)
    assert trigger.get_latest_time(first, trigger.get_next_time(first)) == trigger.get_next_time(
        first
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "61 * * * *"}, 'bad minute, "61"'),
        ({"cron": "0 9-25 * * *"}, 'bad hour, "9-25"'),
        ({"cron": "0 0 31 2 *"}, 'bad day-of-month, "31"'),
        ({"cron": "0 0 1 JANUARY *"}, 'bad month, "JANUARY"'),
        ({"cron": "0 0 * * 8"}, 'bad day-of-week, "8"'),
        ({"cron": "0 0 */30 * 1#3"}, "never fires"),
        ({"cron": "* * * *"}, "five fields"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": 5}, "five fields"),
        ({"cron": "@daily", "timezone": "Europe/Vilnus"}, 'Did you mean "Europe/Vilnius"'),
        ({"cron": "@daily", "timezone": "Europe"}, "unknown timezone"),
        ({"cron": "@daily", "timezone": "../x"}, "unknown timezone"),
        ({"every": 0}, "at least 100ms"),
        ({"every": "1d", "timezone": "UTC"}, "use `cron`"),
        ({"every": "1d", "cron": "@daily"}, "not both"),
        ({}, "needs either"),
    ],
)
def test_invalid_trigger_error_names_the_invalid_part(options, message):
    with pytest.raises(ValueError, match=message):
        parse_trigger(*map(options.get, ("cron", "every", "timezone")), "It")


def test_zone_may_be_an_object():
    assert (
        parse_cron("@daily", UTC) == parse_cron("@daily", "UTC") != parse_cron("@daily", NEW_YORK)
    )
