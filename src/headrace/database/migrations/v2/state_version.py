"""Adds the version by which a supervisor validates the admission state that it has cached."""

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection


def add_state_version(connection: Connection) -> None:
    execute_script(
        connection, "ALTER TABLE headrace_state ADD COLUMN version bigint NOT NULL DEFAULT 0"
    )
