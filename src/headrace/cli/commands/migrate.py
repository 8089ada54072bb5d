"""`headrace migrate`."""

import click

from headrace import App
from headrace.app.administration import get_database_name, migrate_database
from headrace.cli.formatting.terminal import print_json, print_line
from headrace.cli.options import json_option, pass_app


@click.command()
@json_option
@pass_app(create=True)
def migrate(app: App, as_json: bool) -> None:
    """Create Headrace's tables, or bring them up to date.

    An app does this by itself on first use, unless it is made with migrate=False. It is safe to
    run at any time, and from several machines at once.
    """
    old_version, version = migrate_database(app)
    name = get_database_name(app)
    if as_json:
        print_json({"database": name, "from_version": old_version, "version": version})
    elif old_version == version:
        print_line(f"The tables in {name} are up to date, at version {version}.")
    else:
        verb = "Migrated" if old_version else "Created"
        print_line(f"{verb} the tables in {name}, now at version {version}.")
