"""Adds the record of the credit that was added under an idempotency key."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

SCRIPT: Final = """
CREATE TABLE headrace_credits (
    name text,
    idempotency_key text,
    amounts text NOT NULL,
    added_at double precision NOT NULL,
    PRIMARY KEY (name, idempotency_key)
) WITHOUT ROWID;
"""


def add_credit_records(connection: Connection) -> None:
    execute_script(connection, SCRIPT)
