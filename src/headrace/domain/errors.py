"""Every exception that Headrace raises, or that a job raises to control its retries."""

from datetime import datetime, timedelta
from typing import NamedTuple


class HeadraceError(Exception):
    """The base of all of Headrace's errors."""


class _StructuredError(HeadraceError):
    """An error whose `args` are all its constructor's arguments, so that it can be pickled."""

    message: str

    def __str__(self) -> str:
        return self.message


class InvalidValue(HeadraceError, ValueError):
    """An argument, option or declaration that cannot be used. Nothing was written."""


class BadSignal(InvalidValue):
    """A signal's value does not match the `type` of its `wait_for`. A retry waits for another."""


class NotFound(HeadraceError, LookupError):
    """Nothing has this id or name."""


class InvalidState(HeadraceError):
    """The job or run is not in a state that allows this call."""


class DatabaseError(HeadraceError):
    """The database refused the work, and will refuse it again."""


class DatabaseUnavailable(DatabaseError):
    """The database is down, locked, full or unreachable. A retry may succeed."""


class JobFailed(HeadraceError):
    """A job's last attempt failed with this error."""

    def __init__(self, type: str, message: str, traceback: str = "", job_id: str = "") -> None:
        super().__init__(type, message, traceback, job_id)
        self.type = type
        self.message = message
        self.traceback = traceback
        self.job_id = job_id

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class RunFailed(JobFailed):
    """A run ended with this error."""


class Cancelled(HeadraceError):
    """The job or run was cancelled, so it has no result."""


class WorkerLost(HeadraceError):
    """The worker died under a job that may not start again."""


class Shortfall(NamedTuple):
    """What a budget refused: `spent` plus `requested`. `meter` applies to a cost budget."""

    meter: str
    spent: int
    requested: int


class BudgetExceeded(_StructuredError):
    """A call would exceed the budget named by `limit`, so it started nothing.

    `run_id` is the run that has this budget, which may be an ancestor of the caller. It is `None`
    if the input of a run that does not exist yet was too large.
    """

    def __init__(self, limit: str, message: str, run_id: str | None = None) -> None:
        super().__init__(limit, message)
        self.limit = limit
        self.message = message
        self.run_id = run_id
        self.shortfall: Shortfall | None = None


class QuotaExceeded(_StructuredError):
    """The quota on `meter` cannot pay for the work before `resets_at`, so it started nothing.

    `limit` is such as "group:tenant:acme". `group` is that group's name, or `None` for a queue.
    """

    def __init__(self, limit: str, meter: str, resets_at: datetime, message: str) -> None:
        super().__init__(limit, meter, resets_at, message)
        self.limit = limit
        self.meter = meter
        self.resets_at = resets_at
        self.message = message

    @property
    def group(self) -> str | None:
        return self.limit.removeprefix("group:") if self.limit.startswith("group:") else None


class BacklogFull(_StructuredError):
    """The queue or group `limit` has `max_backlog` jobs or messages waiting. Nothing was stored."""

    def __init__(self, limit: str, max_backlog: int, message: str) -> None:
        super().__init__(limit, max_backlog, message)
        self.limit = limit
        self.max_backlog = max_backlog
        self.message = message


class InvalidEvent(_StructuredError, ValueError):
    """The machine's `current` state neither accepts nor defers the event."""

    def __init__(self, current: str, message: str) -> None:
        super().__init__(current, message)
        self.current = current
        self.message = message


class Fail(HeadraceError):
    """Raise it in a job to fail now, with no retry."""


class Throttled(HeadraceError):
    """Raise it in a job when the provider answers 429.

    The job waits without using an attempt, and nothing starts in `group` (by default the
    job's first) until `retry_after` has passed.
    """

    def __init__(self, retry_after: float | timedelta | str = 20, group: str | None = None) -> None:
        super().__init__(retry_after, group)
        self.retry_after = retry_after
        self.group = group


def format_missing_extra(feature: str, extra: str, error: ModuleNotFoundError) -> str:
    """Format the error for a `feature` whose optional dependency `extra` is not installed."""
    return f"{feature} needs the `{extra}` extra: pip install 'headrace[{extra}]' ({error})"
