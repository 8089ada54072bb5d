"""Adds the table by which a PostgreSQL client resolves a COMMIT that got no response."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

TABLE: Final = """
CREATE TABLE headrace_commit_tokens (
    hour bigint, connection_id bigint, serial bigint,
    allocated_id bigint,  -- 0 if the transaction deferred no id, and NULL if it was aborted.
    PRIMARY KEY (hour, connection_id, serial)
)
"""


def add_commit_tokens(connection: Connection) -> None:
    execute_script(connection, TABLE)
