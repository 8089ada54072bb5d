"""Adds the permits of each supervisor's jobs to its row, so that they end with it."""

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection


def add_permits(connection: Connection) -> None:
    execute_script(
        connection, "ALTER TABLE headrace_supervisors ADD COLUMN permits text NOT NULL DEFAULT '{}'"
    )
