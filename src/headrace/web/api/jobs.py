"""Job endpoints."""

from typing import Annotated, Any, TypedDict, Unpack

from msgspec import Meta, Struct

from headrace import App, Job
from headrace.app import jobs
from headrace.app.operator_text import SkippedGroup, SkipReport, Verb
from headrace.app.selections import decode_selection, encode_selection
from headrace.domain.records import JobStatus, State
from headrace.web.api.common import Count, PageSize, Since, parse_since
from headrace.web.endpoint import LARGE_BODY_BYTES, Endpoints
from headrace.web.events import EventStream

endpoints = Endpoints()


class Filters(TypedDict, total=False):
    state: State | None
    queue: str | None
    task: str | None
    group: str | None
    run_id: str | None
    error: Annotated[str, Meta(description="Text that the last error holds, in any case.")] | None
    since: Since | None


class BulkResult(Struct, omit_defaults=True):
    count: int
    skipped: list[SkippedGroup] = []
    selection: str | None = None  # From a dry run: the jobs that it counted.


class JobDetail(Struct):
    status: JobStatus
    why: str
    result: Any


@endpoints.get("/api/jobs")
def list_jobs(
    app: App,
    limit: PageSize = 100,
    after: str | None = None,
    **filters: Unpack[Filters],
) -> list[JobStatus]:
    """List jobs, newest first.

    For the next page, give the last id as `after`.
    """
    return app.jobs(limit=limit, after=after, newest_first=True, **parse_filters(filters))


@endpoints.post("/api/jobs/{verb}", LARGE_BODY_BYTES)
def change_jobs(
    app: App,
    verb: Verb,
    dry_run: bool = False,
    selection: str | None = None,
    **filters: Unpack[Filters],
) -> BulkResult:
    """Retry, cancel or delete the jobs that match.

    It needs at least one filter. With `dry_run` it only counts them. `skipped` gives the reason
    for matching jobs that it leaves unchanged, with the first 100 ids. Pass a dry run's `selection`
    to change no job that it did not count.
    """
    only_ids = None if selection is None else decode_selection(selection)
    count, skipped, ids = jobs.change_jobs(app, verb, parse_filters(filters), dry_run, only_ids)
    report = SkipReport()
    for id, reason in sorted(skipped.items()):
        report.add_job(str(id), reason)
    return BulkResult(count, report.groups, encode_selection(ids) if dry_run else None)


@endpoints.get("/api/job/{id}")
def get_job(app: App, id: str) -> JobDetail:
    """Show a job, why it waits, and its result."""
    job = app.job(id)
    status = job.status()
    # With no codec the result is the stored JSON, whatever the task's annotation has become.
    untyped_job = Job[Any](app, int(job.id), None)
    return JobDetail(
        status, job.why(), untyped_job.result(0) if status.state == "succeeded" else None
    )


@endpoints.get("/api/job/{id}/events")
def stream_job_events(app: App, id: str) -> EventStream:
    """Stream a job's events until it ends, after the one in `Last-Event-ID`."""
    return EventStream(app.job(id))


@endpoints.post("/api/job/{id}/{verb}")
def change_job(app: App, id: str, verb: Verb) -> Count:
    """Retry, cancel or delete one job.

    The count is 0 if a job to cancel had already finished.
    """
    return Count(int(getattr(app.job(id), verb)() is not False))


def parse_filters(filters: Filters) -> Any:
    since = filters.get("since")
    return {**filters, "since": since and parse_since(since)}
