"""`headrace retry`, `cancel` and `delete`."""

from typing import Any, Final

import click

from headrace import App, InvalidState, Job, JobStatus, NotFound, Run, RunStatus, State
from headrace.app.administration import find_skip_reasons, get_job_or_run, has_refused_descendants
from headrace.app.operator_text import PAST_TENSE, SkipReport, Verb, parse_setting_values, pluralize
from headrace.app.run_operations import check_retry_budgets, parse_budgets
from headrace.cli.commands.jobs import filter_options
from headrace.cli.formatting.terminal import print_json, print_line, print_warning
from headrace.cli.options import SIZE, combine_options, convert_usage_errors, json_option, pass_app

type Handle = Job[Any] | Run[Any]

VALID_STATES: Final[dict[Verb, tuple[State, ...]]] = {
    "retry": (State.FAILED, State.CANCELLED),
    "cancel": (State.WAITING, State.RUNNING),
    "delete": tuple(State),
}

budget_options = combine_options(
    click.option(
        "--max-transitions", type=int, metavar="N", help="A run's new budget of transitions."
    ),
    click.option("--max-for-each-items", type=int, metavar="N", help="A run's new item budget."),
    click.option("--max-state-bytes", type=SIZE, help="A run's new state size budget."),
    click.option(
        "--max-cost-units",
        metavar="[METER=]N",
        multiple=True,
        callback=lambda _ctx, _param, texts: parse_setting_values(texts) if texts else None,
        help="A run's new cost budget, or none. Repeat it for more meters.",
    ),
    click.option(
        "--max-started-workflows", type=int, metavar="N", help="A run's new budget of child runs."
    ),
)
action_options = combine_options(
    click.argument("ids", nargs=-1, metavar="[ID]..."),
    filter_options,
    click.option(
        "--workflow",
        metavar="NAME",
        help="Select this workflow's runs. Combines only with --state.",
    ),
    click.option("--dry-run", is_flag=True, help="Only count what would be changed."),
    json_option,
    pass_app(),
)


@click.command()
@click.option(
    "--from-call",
    type=click.IntRange(min=1),
    metavar="N",
    help="Make one run's call N, and all later ones, again.",
)
@budget_options
@action_options
def retry(**options: Any) -> None:
    """Give failed jobs fresh attempts, or resume failed runs.

    Name them by id, or by filters. Filters find failed jobs, unless you add --state cancelled.
    A job keeps its id. Retrying a failed step resumes its run. Filters skip a step whose
    result no run would read.

    \b
      headrace retry 17 18
      headrace retry --task summarize --error timeout --since 2h
      headrace retry 21 --max-cost-units 80
    """
    budget_flags = {name: options.pop(name) for name in list(options) if name.startswith("max_")}
    budgets = parse_budgets(budget_flags)
    if (from_call := options.pop("from_call")) is not None:
        if (
            len(options["ids"]) != 1
            or get_job_or_run(options["app"], *options["ids"]).noun != "run"
        ):
            raise click.UsageError("--from-call needs the id of exactly one run.")
        budgets["from_call"] = from_call
    _run_action("retry", budgets, **options)


@click.command()
@action_options
def cancel(**options: Any) -> None:
    """Cancel unfinished jobs or runs.

    Name them by id, or by filters. Running code is stopped, and holds its limits until it has.

    \b
      headrace cancel 17
      headrace cancel --group tenant:acme --state waiting --dry-run
    """
    _run_action("cancel", {}, **options)


@click.command()
@action_options
def delete(**options: Any) -> None:
    """Delete jobs or runs permanently, in any state.

    Name them by id, or by filters. A running job is cancelled, and deleted once it has stopped.
    Filters skip the steps of runs that have not succeeded.

    \b
      headrace delete 17
      headrace delete --state failed --task export --dry-run
    """
    _run_action("delete", {}, **options)


def _run_action(
    verb: Verb,
    budgets: dict[str, Any],
    app: App,
    ids: tuple[str, ...],
    dry_run: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    if bool(ids) == any(value is not None for value in filters.values()):
        names = ", ".join(f"--{name.replace('_', '-')}" for name in filters)
        raise click.UsageError(f"Specify what to {verb}: either ids, or filters ({names}).")
    workflow = filters.pop("workflow")
    handles = [get_job_or_run(app, id) for id in dict.fromkeys(ids)]
    nouns = {handle.noun for handle in handles} or {"job" if workflow is None else "run"}
    if budgets and nouns != {"run"}:
        raise click.UsageError("Only runs have budgets. Name them by id, or with --workflow.")
    _check_handles(verb, app, handles, budgets)
    report = SkipReport()
    with convert_usage_errors():
        if workflow is not None:
            run_ids = _find_run_ids(verb, app, workflow, budgets, **filters)
            reasons = find_skip_reasons(app, verb, run_ids)
            for id, reason in reasons.items():
                report.add_job(id, reason)
            handles = [app.run(id) for id in run_ids if id not in reasons]
        for handle in handles:
            if verb == "retry" and isinstance(handle, Run):
                overrides = {name: budgets[name] for name in budgets if name != "from_call"}
                print_warning(check_retry_budgets(app, handle.id, overrides))
        if workflow is None and not ids:
            count = getattr(app, verb)(dry_run=dry_run, on_skip=report.add_job, **filters)
        else:
            count = len(handles) if dry_run else _apply_action(verb, app, handles, budgets)
    if as_json:
        skipped = {"skipped": report.groups} if report.groups else {}
        print_json({"count": count, "dry_run": dry_run, **skipped})
        return
    noun = min(nouns)
    subject = pluralize(count, noun) if len(nouns) == 1 else f"{count:,} jobs and runs"
    print_line(f"{f'Would {verb}' if dry_run else PAST_TENSE[verb]} {subject}.")
    for line in report.format_lines(noun, dry_run):
        print_line(line)


def _find_run_ids(
    verb: Verb,
    app: App,
    workflow: str,
    budgets: dict[str, Any],
    state: str | None,
    **other_filters: Any,
) -> list[str]:
    """Return the runs of `workflow` in id order, because an action on a parent cascades."""
    if any(value is not None for value in other_filters.values()):
        raise click.UsageError("--workflow goes with no other filter than --state.")
    default_states = [State.FAILED] if verb == "retry" else VALID_STATES[verb]
    ids: set[str] = set()
    for run_state in [State(state)] if state else default_states:
        after = None
        while page := app.runs(workflow=workflow, state=run_state, limit=1000, after=after):
            ids.update(run.id for run in page if _is_applicable(verb, app, run, budgets))
            after = page[-1].id
    return sorted(ids, key=int)


def _is_applicable(
    verb: Verb, app: App, status: JobStatus | RunStatus, budgets: dict[str, Any]
) -> bool:
    """New `budgets` apply to a run in any state, if its old ones refused work that it started."""
    if verb == "cancel" and isinstance(status, RunStatus) and status.state is State.FAILED:
        return bool(status.held_groups or status.pending_cleanups)  # Kept after `BodyChanged`.
    return status.state in VALID_STATES[verb] or bool(
        budgets and has_refused_descendants(app, status.id)
    )


def _check_handles(verb: Verb, app: App, handles: list[Handle], budgets: dict[str, Any]) -> None:
    """Check every handle before any is changed, so that one invalid id changes nothing."""
    for handle in handles:
        if not _is_applicable(verb, app, status := handle.status(), budgets):
            valid_states = " or ".join(VALID_STATES[verb])
            raise InvalidState(
                f"Only what is {valid_states} can be {PAST_TENSE[verb].lower()}, "
                f"and {handle.noun} {handle.id} is {status.state}. Nothing was changed."
            )
    if verb == "delete" and handles:
        reasons = find_skip_reasons(app, verb, [handle.id for handle in handles])
        for handle in handles:
            if reason := reasons.get(handle.id):
                raise InvalidState(
                    f"The {handle.noun} {handle.id} is {reason}. Nothing was changed."
                )


def _apply_action(verb: Verb, app: App, handles: list[Handle], budgets: dict[str, Any]) -> int:
    """Call the method `verb` of each handle, ancestors first, and return how many were changed."""
    count = 0
    for handle in sorted(handles, key=lambda handle: int(handle.id)):
        try:
            # The action on an earlier handle may have cascaded to this one.
            already_changed = count and not _is_applicable(verb, app, handle.status(), budgets)
        except NotFound:
            already_changed = True
        count += already_changed or getattr(handle, verb)(**budgets) is not False
    return count
