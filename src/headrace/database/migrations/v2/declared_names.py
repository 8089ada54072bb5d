"""Adds the history of what supervisors have declared."""

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection


def add_declared_names(connection: Connection) -> None:
    execute_script(
        connection, "CREATE TABLE headrace_declared_names (name text PRIMARY KEY) WITHOUT ROWID"
    )
