"""`headrace runs`."""

from typing import Any

import click

from headrace import App
from headrace.app.operator_text import parse_tags
from headrace.cli.formatting.runs import format_run_cost
from headrace.cli.formatting.terminal import make_state_cell, print_page, truncate_text
from headrace.cli.options import (
    convert_usage_errors,
    json_option,
    page_options,
    pass_app,
    state_option,
)


@click.command()
@click.option("--workflow", metavar="NAME", help="Filter by workflow, pipeline or machine.")
@state_option
@click.option("--tag", "tags", metavar="NAME=VALUE", multiple=True, help="Filter by tag.")
@click.option("--parent-id", metavar="ID", help="Filter by the run that started the run.")
@page_options
@json_option
@pass_app()
def runs(app: App, tags: tuple[str, ...], limit: int, as_json: bool, **filters: Any) -> None:
    """List the runs of workflows and machines, the newest first.

    \b
      headrace runs --workflow research --state failed
      headrace runs --tag tenant=acme --json
    """
    with convert_usage_errors():
        page = app.runs(tags=parse_tags(tags), limit=limit, **filters)
    headers = [">id", "state", "workflow", ">parent", ">cost", "created", "waits for, or error"]
    rows = (
        [
            run.id,
            make_state_cell(run.state),
            run.workflow,
            run.parent_id,
            format_run_cost(run),
            run.created_at,
            truncate_text(run.error or run.waiting_for or "", 70),
        ]
        for run in page
    )
    print_page("run", page, limit, as_json, headers, rows)
