"""The calls to `result()` in which this process's jobs are blocked, for deadlock detection."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from headrace.domain.errors import InvalidState
from headrace.tasks.current_job import JobContext, job_context

if TYPE_CHECKING:
    from concurrent.futures import Future

MIN_REPORTED_SECONDS: Final = 0.5
MAX_REPORTED_IDS: Final = 4  # For each job. The rest are reported as these finish.


class ResultWait(NamedTuple):
    job: JobContext
    awaited_id: int
    started_at: float


_waits: dict[Future[Any], ResultWait] = {}


def register_wait(future: Future[Any], awaited_id: int) -> None:
    """If the caller is a job, record that it waits for `awaited_id` until `future` is done."""
    if job := job_context.get():
        _waits[future] = ResultWait(job, awaited_id, time.monotonic())
        future.add_done_callback(_waits.pop)


def list_awaited_ids() -> dict[JobContext, list[int]]:
    """Return the ids that each job has awaited for at least `MIN_REPORTED_SECONDS`."""
    awaited_ids: dict[JobContext, list[int]] = {}
    cutoff = time.monotonic() - MIN_REPORTED_SECONDS
    for wait in _waits.copy().values():
        if wait.started_at < cutoff:
            awaited_ids.setdefault(wait.job, []).append(wait.awaited_id)
    return {job: ids[:MAX_REPORTED_IDS] for job, ids in awaited_ids.items()}


def abort_waits(job: JobContext, message: str) -> None:
    """Raise `InvalidState(message)` from each `result()` in which `job` is blocked."""
    from concurrent.futures import InvalidStateError

    for future, wait in _waits.copy().items():
        if wait.job is job:
            with suppress(InvalidStateError):  # The result has just arrived.
                future.set_exception(InvalidState(message))
