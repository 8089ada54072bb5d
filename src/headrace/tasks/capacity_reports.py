"""Validates the arguments of `current_job().report_capacity`."""

from typing import Final

from headrace.domain.errors import Fail, InvalidValue
from headrace.domain.limit_key import is_pattern, make_limit_key
from headrace.domain.permits import CALL_METERS
from headrace.domain.records import JOBS
from headrace.domain.units import Duration, parse_duration
from headrace.domain.validation import format_value, suggest_name, validate_integer, validate_name
from headrace.policy.limits.reported import CapacityReport
from headrace.tasks.registry import METER_TYPO_SIMILARITY, Registry

REQUESTS: Final = "requests"  # What providers call the meter "jobs", unless a task declares it.


class InvalidReport(InvalidValue, Fail):
    """The job is not retried, since that would repeat the paid call and then fail again."""


def parse_report(
    registry: Registry,
    group: str,
    meter: str,
    limit: int | str | None,
    remaining: int | str | None,
    period: Duration,
    requires_adaptive: bool = False,
) -> CapacityReport:
    """Raises `InvalidReport`."""
    try:
        if is_pattern(key := make_limit_key("group", group)):
            raise InvalidValue(f"report_capacity needs one group, not {format_value(group)}.")
        registry.get_settings(key, "report_capacity")
        if not (seconds := parse_duration(period, "The period of report_capacity")):
            raise InvalidValue("The period of report_capacity must be greater than 0.")
        return CapacityReport(
            group,
            _parse_meter(registry, meter),
            _parse_count(limit, "The limit of report_capacity", 1),
            _parse_count(remaining, "The remaining of report_capacity", 0),
            seconds,
            requires_adaptive,
        )
    except InvalidValue as error:
        raise InvalidReport(str(error)) from None


def _parse_meter(registry: Registry, meter: str) -> str:
    if validate_name(meter, "The meter of report_capacity") in {*registry.meters, *CALL_METERS}:
        return meter
    if meter in (JOBS, REQUESTS):
        return JOBS
    if hint := suggest_name(meter, {*registry.meters, JOBS, REQUESTS}, METER_TYPO_SIMILARITY):
        raise InvalidValue(f"No task has the meter {format_value(meter)} of report_capacity.{hint}")
    return meter


def _parse_count(value: int | str | None, label: str, minimum: int) -> int | None:
    """Accept the text of a header too, and `None` for a header that is missing."""
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 30:
        value = int(value)
    return None if value is None else validate_integer(value, label, minimum)
