"""A failed attempt's exception, as bounded text and fields that any database can store."""

import os
from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Self

import msgspec

from headrace.domain.errors import (
    BadSignal,
    BudgetExceeded,
    HeadraceError,
    QuotaExceeded,
    Shortfall,
)
from headrace.domain.validation import MAX_NAME_LENGTH, escape_unprintable

if TYPE_CHECKING:
    from traceback import TracebackException

MAX_MESSAGE_LENGTH = 4_000
MAX_TRACEBACK_LENGTH = 16_000

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class ErrorCode(StrEnum):
    """The errors that Headrace acts on. The values are stored, so they never change."""

    BUDGET_EXCEEDED = "budget_exceeded"
    BAD_SIGNAL = "bad_signal"
    INCOMPATIBLE_CODE = "incompatible_code"
    BODY_CHANGED = "body_changed"


class QuotaRefusal(msgspec.Struct, frozen=True):
    """The fields of a `QuotaExceeded`."""

    limit: str
    meter: str
    resets_at: float


class Failure(msgspec.Struct, frozen=True):
    """An exception as data. `path` is the dotted name of its type.

    `type`, `message` and `traceback` are for display. Decisions use `code` and the budget fields.
    """

    type: str
    message: str
    traceback: str = ""
    path: str = ""
    code: ErrorCode | None = None
    budget: str | None = None  # The name of the budget that was exceeded.
    budget_run_id: str | None = None  # The run that has that budget.
    quota: QuotaRefusal | None = None
    shortfall: Shortfall | None = None  # What that budget refused.

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """Describe `error` in bounded, printable text. Never raises."""
        return cls(
            escape_unprintable(type(error).__name__[:MAX_NAME_LENGTH]),
            _truncate_text(_format_message(error), MAX_MESSAGE_LENGTH),
            _truncate_text(_format_traceback(error), MAX_TRACEBACK_LENGTH),
            escape_unprintable(
                f"{type(error).__module__}.{type(error).__qualname__}"[:MAX_NAME_LENGTH]
            ),
            *_classify_error(error),
            quota=_describe_quota(error),
            shortfall=_get_shortfall(error),
        )

    def to_quota_error(self) -> QuotaExceeded | None:
        """Return the `QuotaExceeded` that this failure describes, if it does."""
        if (quota := self.quota) is None:
            return None
        resets_at = datetime.fromtimestamp(quota.resets_at, UTC)
        return QuotaExceeded(quota.limit, quota.meter, resets_at, self.message)


def mark_incompatible[E: HeadraceError](error: E) -> E:
    """Mark and return `error`: the job has had no effect, and other code may be able to run it."""
    vars(error)["_is_incompatible"] = True
    return error


def _classify_error(error: BaseException) -> tuple[ErrorCode | None, str | None, str | None]:
    """Return the `code`, `budget` and `budget_run_id` for `error`."""
    if isinstance(error, HeadraceError) and vars(error).get("_is_incompatible"):
        return ErrorCode.INCOMPATIBLE_CODE, None, None
    if isinstance(error, BadSignal):
        return ErrorCode.BAD_SIGNAL, None, None
    # A user's subclass may omit these attributes, or give them other types.
    if not isinstance(error, BudgetExceeded) or type(budget := vars(error).get("limit")) is not str:
        return None, None, None
    # User code may have raised a new `BudgetExceeded` while it handled the original one.
    run_ids = (
        vars(cause).get("run_id")
        for cause in list_error_chain(error)
        if isinstance(cause, BudgetExceeded) and vars(cause).get("limit") == budget
    )
    run_id = next((id for id in run_ids if type(id) is str and id.isdecimal()), None)
    return ErrorCode.BUDGET_EXCEEDED, escape_unprintable(budget[:MAX_NAME_LENGTH]), run_id


def _get_shortfall(error: BaseException) -> Shortfall | None:
    shortfall = vars(error).get("shortfall") if isinstance(error, BudgetExceeded) else None
    return shortfall if type(shortfall) is Shortfall else None


def _describe_quota(error: BaseException) -> QuotaRefusal | None:
    match vars(error) if isinstance(error, QuotaExceeded) else None:  # A subclass may differ.
        case {"limit": str(limit), "meter": str(meter), "resets_at": datetime() as resets_at}:
            if 1 < resets_at.year < 9999:
                names = [escape_unprintable(name[:MAX_MESSAGE_LENGTH]) for name in (limit, meter)]
                return QuotaRefusal(names[0], names[1], resets_at.timestamp())
    return None


def list_error_chain(error: BaseException) -> list[BaseException]:
    """Return `error`, then its cause or context, and so on. Stop at a cycle."""
    chain = {id(error): error}
    while True:
        cause = error.__context__ if error.__cause__ is None else error.__cause__
        if cause is None or id(cause) in chain:
            return list(chain.values())
        chain[id(cause)] = error = cause


def _format_message(error: BaseException, depth: int = 0) -> str:
    try:
        text = _truncate_text(str(error), MAX_MESSAGE_LENGTH)
        if isinstance(error, BaseExceptionGroup) and depth < 3:
            # An exception group's message has only the number of its members.
            text += ": " + "; ".join(
                f"{type(member).__name__}: {_format_message(member, depth + 1)}".removesuffix(": ")
                for member in error.exceptions[:5]
            )
    except BaseException as nested_error:  # `__str__` is user code, and may raise anything.
        return f"(its message cannot be shown: str() raised {type(nested_error).__name__})"
    return text


def _format_traceback(error: BaseException) -> str:
    from traceback import TracebackException

    try:
        report = TracebackException.from_exception(error, lookup_lines=False, compact=True)
        _drop_library_frames(report)
        return "".join(_truncate_text(part, MAX_MESSAGE_LENGTH) for part in report.format())
    except BaseException as nested_error:  # Notes, causes and source loaders are user code too.
        return f"(its traceback cannot be shown: formatting raised {type(nested_error).__name__})"


def _drop_library_frames(report: TracebackException) -> None:
    """Remove Headrace's leading frames. With no user frame it is Headrace's bug: keep them all."""
    for index, frame in enumerate(report.stack):
        if not frame.filename.startswith(_PACKAGE_DIRECTORY):
            del report.stack[:index]
            return


def _truncate_text(text: str, max_length: int) -> str:
    """Return printable `text` of at most `max_length` characters, cutting out the middle."""
    # Cut first to avoid escaping a huge text, and again because escaping adds characters.
    clipped = text if len(text) <= 2 * max_length else text[:max_length] + text[-max_length:]
    clipped = escape_unprintable(clipped, keep="\n\t")
    if len(clipped) <= max_length:
        return clipped
    gap = " … (cut) … "
    half = (max_length - len(gap)) // 2
    return clipped[:half] + gap + clipped[-half:]
