"""`headrace check`."""

import sys
from contextlib import closing, redirect_stdout

import click

from headrace.app.administration import check_database_exists, import_app
from headrace.app.operator_text import pluralize
from headrace.cli.formatting.terminal import print_json, print_line
from headrace.cli.options import json_option

# By `Incompatibility.kind`: what it counts, and how that relates to its `task`.
SUBJECTS = {"plan": ("limit", "on the plan"), "message": ("message", "in the queue")}


@click.command()
@click.argument("target", metavar="MODULE:APP")
@click.option("--url", metavar="URL", help="The database, in place of the app's own.")
@json_option
def check(target: str, url: str | None, as_json: bool) -> None:
    """List the work that deploying this code would break or strand.

    It reads waiting jobs, messages and plans, replays unfinished runs, and changes nothing.
    The exit status is 1 if it finds any.
    """
    # What the app prints, on import or in a replayed body, must not mix with the report.
    with redirect_stdout(sys.stderr), closing(import_app(target, url)) as app:
        check_database_exists(app)
        problems = app.check_compatibility()
    if as_json:
        print_json({"compatible": not problems, "problems": problems})
    elif not problems:
        print_line("This code can run every waiting job and continue every unfinished run.")
    else:
        for problem in problems:
            noun, relation = SUBJECTS.get(problem.kind, (problem.kind, "of"))
            subject = f'{pluralize(problem.count, noun)} {relation} "{problem.task}"'
            ids = ", ".join(problem.ids) + ", …" * (problem.count > len(problem.ids))
            print_line(f"{subject} ({ids}): {problem.reason}")
    sys.exit(1 if problems else 0)
