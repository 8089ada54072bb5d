"""The arithmetic of `current_job().charge`: amounts add up exactly, and totals round up."""

import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from fractions import Fraction
from operator import index
from typing import Any, Final

from headrace.domain.errors import Fail, InvalidValue
from headrace.domain.records import Meters
from headrace.domain.validation import format_value
from headrace.policy.limits.caps import validate_meter

MAX_TOTAL: Final = 2**53
# Totals are rounded to this many decimal places first, so that ten charges of 0.1 cost 1, not 2.
DECIMAL_PLACES: Final = 9

type Amount = int | Fraction

charge_lock: Final = threading.RLock()  # A job may charge from several threads.


class InvalidCharge(InvalidValue, Fail):
    """The job is not retried, since that would repeat the paid call and then fail again."""


def parse_charge(meter: str, amount: Any) -> Amount:
    """Return the exact value of `amount`. Raises `InvalidCharge`."""
    try:
        validate_meter(meter, "a charge")
    except InvalidValue as error:
        raise InvalidCharge(str(error)) from None
    if not isinstance(amount, bool | str):
        with suppress(TypeError, ValueError, OverflowError):
            value: Amount = index(amount) if hasattr(amount, "__index__") else Fraction(amount)
            if value >= 0:
                return value
    raise InvalidCharge(
        f'A charge of "{meter}" must be a finite number of at least 0, not {format_value(amount)}.'
    )


def apply_charge(charge: Mapping[str, Any], record: Callable[[dict[str, Amount]], None]) -> None:
    """Call `record` with the valid amounts in `charge`, which were spent even if one is invalid."""
    amounts, errors = {}, []
    for meter, amount in charge.items():
        try:
            if amount is not None:
                amounts[meter] = parse_charge(meter, amount)
        except InvalidCharge as error:
            errors.append(error)
    if amounts:
        record(amounts)
    if errors:
        raise errors[0]


def add_amounts(totals: dict[str, Amount], amounts: Mapping[str, Amount]) -> Meters:
    """Add `amounts` to the exact `totals` in place, and return those rounded."""
    for meter, amount in amounts.items():
        totals[meter] = totals.get(meter, 0) + amount
    return {meter: round_total(total) for meter, total in totals.items()}


def round_total(total: Amount) -> int:
    if isinstance(total, Fraction):
        total = math.ceil(round(total, DECIMAL_PLACES))
    return min(total, MAX_TOTAL)
