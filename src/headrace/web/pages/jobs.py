"""The job list and the job page."""

from contextlib import suppress
from typing import Unpack

from headrace import App
from headrace.app.operator_text import PAST_TENSE, SkipReport, Verb, pluralize
from headrace.domain.errors import InvalidState, InvalidValue, NotFound
from headrace.web.api import jobs as api
from headrace.web.endpoint import LARGE_BODY_BYTES, Endpoints
from headrace.web.pages import runs
from headrace.web.pages.lists import build_list_view
from headrace.web.render import PAGE_SIZE, View, make_toast

endpoints = Endpoints()


@endpoints.get("/jobs")
def list_jobs(
    app: App, after: str | None = None, thorough: bool = False, **filters: Unpack[api.Filters]
) -> View:
    view = build_list_view(
        "jobs.html",
        lambda filters: app.glance(
            limit=PAGE_SIZE + 1, after=after, thorough=thorough, **api.parse_filters(filters)
        ),
        filters,
        thorough=thorough,
        after=after,
    )
    view.values["counts"] = app.counts(view.values["filters"]["queue"])
    return view


@endpoints.get("/find")
def find_by_id(app: App, id: str) -> View:
    """Show a job or run, ignoring whitespace that was pasted with `id`."""
    return show_job(app, id.strip())


@endpoints.get("/jobs/{id}")
def show_job(app: App, id: str) -> View:
    """Show the job `id`, or the run: links to waiting work do not distinguish the two."""
    try:
        return View("job.html", detail=api.get_job(app, id))
    except NotFound:
        with suppress(NotFound):
            return runs.show_run(app, id)
        raise


@endpoints.post("/jobs/selected/{verb}")
def change_selected_jobs(app: App, verb: Verb, ids: tuple[str, ...] = ()) -> View:
    if not ids:
        raise InvalidValue("Select some jobs first.")
    count = 0
    for id in ids:
        # The list is live, so a job may have changed state since it was selected.
        with suppress(*((InvalidState, NotFound) if len(ids) > 1 else ())):
            count += api.change_job(app, id, verb).count
    skipped_note = (
        f" {pluralize(len(ids) - count, 'job')} could not be." if count < len(ids) else ""
    )
    return make_toast(
        f"{PAST_TENSE[verb]} {pluralize(count, 'job')}.{skipped_note}",
        "warn" if skipped_note else "good",
    )


@endpoints.post("/jobs/matching/{verb}", LARGE_BODY_BYTES)
def change_matching_jobs(
    app: App, verb: Verb, selection: str | None = None, **filters: Unpack[api.Filters]
) -> View:
    """Count the matching jobs and ask for confirmation, or change the `selection` so counted."""
    dry_run, report = selection is None, SkipReport()
    result = api.change_jobs(app, verb, dry_run, selection, **filters)
    report.groups, subject = result.skipped, pluralize(result.count, "job")
    note = "".join(f" {line}" for line in report.format_lines("job", dry_run))
    if not result.count:
        return make_toast(f"No job that matches can be {PAST_TENSE[verb].lower()}.{note}", "warn")
    if not dry_run:
        return make_toast(f"{PAST_TENSE[verb]} {subject}.{note}", "warn" if note else "good")
    conditions = ", ".join(f'{name} "{value}"' for name, value in filters.items() if value)
    return make_toast(
        f"{verb.title()} {subject} with {conditions}?{note}",
        "warn",
        confirm={**filters, "selection": result.selection},
        verb=verb.title(),
    )
