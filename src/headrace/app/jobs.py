"""Job queries and bulk operations."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Final, TypedDict, Unpack

from headrace.app.operator_text import SkipReport, Verb
from headrace.domain.errors import InvalidValue, NotFound
from headrace.domain.records import JobStatus, State
from headrace.domain.units import Duration, parse_duration, to_timestamp
from headrace.domain.validation import (
    escape_unprintable,
    format_value,
    suggest_name,
    validate_integer,
    validate_name,
    validate_options,
)
from headrace.engine.repositories import jobs
from headrace.engine.repositories.jobs import JobFilter
from headrace.engine.repositories.listing import Glance, list_newest_jobs
from headrace.serialization.rows import parse_id
from headrace.tasks.app_core import AppCore, make_async
from headrace.tasks.job import Job
from headrace.tasks.runner import TaskRunner

MAX_PAGE_SIZE: Final = 100_000

type SkipCallback = Callable[[str, str], object]  # Takes a skipped job's id, and the reason.


class JobFilters(TypedDict, total=False):
    state: State | str | None
    queue: str | None
    task: str | None
    group: str | None
    run_id: str | None
    error: str | None
    since: datetime | Duration | None


class Jobs(AppCore):
    def job(self, id: str) -> Job[Any]:
        """Return a handle on the job `id`. Raise `NotFound` if there is none."""
        job_id = parse_id(id)
        kind, task = self.client.run_read(jobs.get_kind_and_task, job_id)
        if kind != "job":
            raise NotFound(f'"{id}" is the id of a {kind}, not of a job.')
        runner = self.registry.runnables.get(f"job:{task}")
        return Job(
            self, job_id, runner.signature.result_codec if isinstance(runner, TaskRunner) else None
        )

    def jobs(
        self,
        *,
        limit: int = 100,
        after: str | None = None,
        newest_first: bool = False,
        **filters: Unpack[JobFilters],
    ) -> list[JobStatus]:
        """Return a page of jobs. For the next page, pass the last id as `after`."""
        return self.client.run_read(
            jobs.list_jobs,
            _parse_filters(self, filters),
            *parse_page(limit, after, "job"),
            newest_first,
        )

    def glance(
        self,
        *,
        limit: int = 50,
        after: str | None = None,
        thorough: bool = False,
        **filters: Unpack[JobFilters],
    ) -> Glance[JobStatus]:
        """Return the newest matching jobs. Unless `thorough`, search only the recent ones."""
        return self.client.run_read(
            list_newest_jobs,
            _parse_filters(self, filters),
            *parse_page(limit, after, "job"),
            thorough,
        )

    def counts(self, queue: str | None = None) -> dict[State, int]:
        """Return the number of jobs in each state, in `queue` or in all queues."""
        by_queue = self.client.run_read(jobs.count_jobs)
        selected = [counts for name, counts in by_queue.items() if queue in (None, name)]
        return {state: sum(counts[state] for counts in selected) for state in State}

    def retry(
        self,
        *,
        dry_run: bool = False,
        on_skip: SkipCallback | None = None,
        **filters: Unpack[JobFilters],
    ) -> int:
        """Retry the failed jobs that match, or the cancelled ones with `state="cancelled"`."""
        return self._apply_operation("retry", filters, dry_run, on_skip)

    def cancel(
        self,
        *,
        dry_run: bool = False,
        on_skip: SkipCallback | None = None,
        **filters: Unpack[JobFilters],
    ) -> int:
        """Cancel the unfinished jobs that match, and return their count."""
        return self._apply_operation("cancel", filters, dry_run, on_skip)

    def delete(
        self,
        *,
        dry_run: bool = False,
        on_skip: SkipCallback | None = None,
        **filters: Unpack[JobFilters],
    ) -> int:
        """Delete the jobs that match, in any state, and return their count."""
        return self._apply_operation("delete", filters, dry_run, on_skip)

    def _apply_operation(
        self, operation: Verb, filters: JobFilters, dry_run: bool, on_skip: SkipCallback | None
    ) -> int:
        """Return the number of changed jobs. Report skipped ones to `on_skip`, or else log them."""
        import logging

        if on_skip is not None and not callable(on_skip):
            raise InvalidValue(
                f"on_skip must be a function of (job_id, reason), not {format_value(on_skip)}."
            )
        count, skipped, _ = change_jobs(self, operation, filters, dry_run)
        report = SkipReport()
        for job_id, reason in sorted(skipped.items()):
            (on_skip or report.add_job)(str(job_id), reason)
        for line in report.format_lines("job", dry_run):
            logging.getLogger("headrace").warning("app.%s(): %s", operation, line)
        return count

    ajob = make_async(job)
    ajobs = make_async(jobs)
    aglance = make_async(glance)
    acounts = make_async(counts)
    aretry = make_async(retry)
    acancel = make_async(cancel)
    adelete = make_async(delete)


def change_jobs(
    app: AppCore,
    operation: Verb,
    filters: JobFilters,
    dry_run: bool,
    only_ids: set[int] | None = None,
) -> tuple[int, dict[int, str], list[int]]:
    """Change the jobs that match now. Return their count, the skip reasons and the other ids."""
    from headrace.engine import job_operations

    if (job_filter := _parse_filters(app, filters)) == JobFilter():
        names = ", ".join(JobFilters.__annotations__)
        raise InvalidValue(f"To {operation} jobs, give at least one filter: {names}.")
    ids = app.client.run_read(job_operations.select_matching_ids, operation, job_filter)
    ids = [id for id in ids if only_ids is None or id in only_ids]
    count, skipped = job_operations.apply_operation(app.client, operation, job_filter, ids, dry_run)
    return count, skipped, [id for id in ids if id not in skipped]


def _parse_filters(app: AppCore, filters: JobFilters) -> JobFilter:
    validate_options(filters, JobFilters.__annotations__, "A filter of jobs")
    values: dict[str, Any] = {key: value for key, value in filters.items() if value is not None}
    for key, value in values.items():
        if key == "state":
            values[key] = parse_state(value)
        elif key == "run_id":
            values[key] = parse_id(value, "run")
        elif key == "since" and isinstance(value, datetime):
            values[key] = to_timestamp(value, "since")
        elif key == "since":
            values[key] = app.client.run_read(lambda tx: tx.now) - parse_duration(value, "since")
        elif key == "error" and isinstance(value, str) and value:
            values[key] = escape_unprintable(value, keep="\n")
        else:
            validate_name(value, f"The {key} to filter by")
    return JobFilter(**values)


def parse_page(limit: int, after: str | None, noun: str) -> tuple[int, int | None]:
    """Validate a listing's `limit`, and `after`, which is the id of a `noun`."""
    page_size = validate_integer(limit, "The limit", 1, MAX_PAGE_SIZE)
    return page_size, None if after is None else parse_id(after, noun)


def parse_state(value: object) -> State:
    if isinstance(value, str) and value in State:
        return State(value)
    hint = suggest_name(value, State) or f" The states are: {', '.join(State)}."
    raise InvalidValue(f"{format_value(value)} is not a state.{hint}")
