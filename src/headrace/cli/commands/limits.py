"""`headrace limit`, `pause` and `resume`."""

from typing import Any

import click

from headrace import App, LimitStatus
from headrace.app import limit_changes
from headrace.app.operator_text import (
    format_paused,
    format_resumed,
    format_setting_values,
    parse_setting_values,
)
from headrace.app.records import SETTINGS
from headrace.cli.formatting.limits import format_cap_usage, format_suspension, make_limits_table
from headrace.cli.formatting.terminal import (
    format_bounded_count,
    make_bar,
    make_field_table,
    make_table,
    print_json,
    print_line,
    print_renderables,
)
from headrace.cli.options import Handler, convert_usage_errors, json_option, pass_app
from headrace.domain.records import JOBS


def _add_setting_options(handler: Handler) -> Handler:
    for name, setting in reversed(SETTINGS.items()):
        flag = f"--{name.replace('_', '-')}"
        option = click.option(flag, metavar=setting.metavar, multiple=True, help=setting.help)
        handler = option(handler)
    return handler


@click.command()
@click.argument("name", required=False)
@_add_setting_options
@click.option("--plan", metavar="NAME", help='Assign a plan that the code defines, or "none".')
@click.option("--add-credit", metavar="[METER=]N", multiple=True, help="Add credit to its quota.")
@click.option("--idempotency-key", metavar="KEY", help="With --add-credit: add it only once.")
@click.option("--reset", is_flag=True, help="Remove all of its overrides.")
@click.option(
    "--search", metavar="TEXT", help="With no NAME: list only the names that contain this."
)
@json_option
@pass_app()
def limit(
    app: App,
    name: str | None,
    plan: str | None,
    add_credit: tuple[str, ...],
    idempotency_key: str | None,
    reset: bool,
    search: str | None,
    as_json: bool,
    **settings: tuple[str, ...],
) -> None:
    """Show or override the limits of a queue or group.

    NAME is such as queue:providers or group:tenant:acme. With none, list the busiest limits.

    An override replaces what the code declares, survives restarts, and acts within a second. The
    value "unlimited" lifts a limit, and "declared" removes its override. Repeat a flag for several
    rates or meters.

    \b
      headrace limit group:openai
      headrace limit group:openai --cost-budget 30 --rate 10/s --rate 500/min
      headrace limit group:claude --cost-rate tokens=90000/min
      headrace limit group:tenant:acme --weight 5
      headrace limit group:tenant:acme --plan pro --add-credit cents=1000
      headrace limit --search tenant:ac
    """
    values = {setting: parse_setting_values(texts) for setting, texts in settings.items() if texts}
    if idempotency_key is not None and not add_credit:
        raise click.UsageError("--idempotency-key needs --add-credit.")
    if name is None:
        if values or reset or add_credit or plan is not None:
            raise click.UsageError("Name the limit to change, such as group:openai.")
        _print_limits(app, search or "", as_json)
        return
    if search is not None:
        raise click.UsageError("Give either a NAME or --search.")
    with convert_usage_errors():
        changes: list[limit_changes.Change[object]] = []
        if plan is not None:
            plan_name = None if plan == "none" else plan
            changes.append(limit_changes.prepare_plan(app, name, plan_name, {}))
        if reset:
            values = dict.fromkeys(app.limits(name).override) | values
        if values:
            changes.append(limit_changes.prepare_overrides(app, name, values))
        if add_credit:
            credit: Any = parse_setting_values(add_credit)
            changes.append(limit_changes.prepare_credit(app, name, credit, idempotency_key))
        if changes:
            limit_changes.apply_changes(app, changes)
        status = app.limits(name)
    if as_json:
        print_json(status)
    else:
        _print_limit(status)


@click.command()
@click.argument("name")
@json_option
@pass_app()
def pause(app: App, name: str, as_json: bool) -> None:
    """Start nothing more in a queue or group.

    Running jobs continue, and new jobs are still accepted.

    \b
      headrace pause queue:providers
      headrace pause 'group:tenant:*'
    """
    with convert_usage_errors():
        app.pause(name)
    if as_json:
        print_json(app.limits(name))
    else:
        print_line(format_paused(name))


@click.command()
@click.argument("name")
@json_option
@pass_app()
def resume(app: App, name: str, as_json: bool) -> None:
    """Let a paused queue or group start jobs again.

    \b
      headrace resume queue:providers
    """
    with convert_usage_errors():
        app.resume(name)
    status = app.limits(name)
    if as_json:
        print_json(status)
    else:
        print_line(format_resumed(name, status.paused))


def _print_limits(app: App, search: str, as_json: bool) -> None:
    with convert_usage_errors():
        limits = app.search_limits(search)
    if as_json:
        print_json(limits)
    elif limits:
        print_renderables(make_limits_table(limits))
    else:
        print_line("No limit matches." if search else "No supervisor has declared a limit yet.")


def _print_limit(status: LimitStatus) -> None:
    running = status.in_use[JOBS]
    summary = {
        "limit": status.name,
        "plan": status.plan,
        "state": format_suspension(status),
        "running": f"{running:,}{_format_sample_ids(status.holders, running)}",
        "waiting": format_bounded_count(status.waiting, status.more_waiting)
        + _format_sample_ids(status.waiters, status.waiting),
    }
    rows: list[list[object]] = []
    caps = status.caps
    for setting in status.declared | dict.fromkeys(cap.setting for cap in caps) | status.override:
        values = [
            ", ".join(format_setting_values(settings.get(setting, "")))
            for settings in (status.declared, status.override)
        ]
        usage_cells = [
            [make_bar(cap.share), format_cap_usage(cap)] for cap in caps if cap.setting == setting
        ]
        first, *rest = usage_cells or [[]]
        rows += [[setting, *values, *first], *[["", "", "", *cells] for cells in rest]]
    headers = ["setting", "declared", "override", "use", ""]
    print_renderables(
        make_field_table(summary), make_table(headers, rows) if rows else "It has no limits."
    )


def _format_sample_ids(ids: list[str], total: int) -> str:
    return f" (job{'s' * (total > 1)} {', '.join(ids)}{', …' * (total > len(ids))})" if ids else ""
