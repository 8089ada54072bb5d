"""Adds the values that a run stores once, for all the jobs that use them."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

SCRIPT: Final = """
CREATE TABLE headrace_shared_values (
    run_id bigint,
    content_key text,
    body text NOT NULL,
    first_call_number bigint NOT NULL,
    PRIMARY KEY (run_id, content_key)
);
"""


def add_shared_values(connection: Connection) -> None:
    execute_script(connection, SCRIPT)
