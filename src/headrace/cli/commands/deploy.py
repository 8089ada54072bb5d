"""`headrace deploy`."""

from pathlib import Path

import click

from headrace import App
from headrace.app.administration import deploy_file
from headrace.app.operator_text import pluralize
from headrace.cli.formatting.terminal import format_json, print_json, print_line, print_warning
from headrace.cli.options import json_option, pass_app


@click.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--env", metavar="NAME", help="Use the file's env.NAME in place of its top level.")
@click.option("--dry-run", is_flag=True, help="Print the changes, and make none.")
@json_option
@pass_app()
def deploy(app: App, file: Path | None, env: str | None, dry_run: bool, as_json: bool) -> None:
    """Set consumers' options and limits from a file.

    FILE defaults to headrace.toml, wrangler.json, wrangler.jsonc or wrangler.toml. A setting that
    was removed from the file since its last deploy stops applying.
    """
    result = deploy_file(app, file, env, dry_run)
    if as_json:
        print_json({"dry_run": dry_run, "changes": result.changes, "warnings": result.warnings})
        return
    for change in result.changes:
        old, new = _format_override(change.old), _format_override(change.new)
        print_line(f"{change.name} {change.setting}: {old} -> {new}")
    for warning in result.warnings:
        print_warning(warning)
    if not result.changes:
        print_line("Nothing to change.")
    else:
        print_line(
            f"{'Would make' if dry_run else 'Made'} {pluralize(len(result.changes), 'change')}."
        )


def _format_override(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}s"
    return (
        "as declared" if value is None else value if isinstance(value, str) else format_json(value)
    )
