"""Adds what accounts for attempts that are throttled, or are lost with their supervisor."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

SCRIPT: Final = """
ALTER TABLE headrace_jobs ADD COLUMN throttles bigint NOT NULL DEFAULT 0;
ALTER TABLE headrace_jobs ADD COLUMN throttle_reason text;
CREATE TABLE headrace_lost_attempts (
    supervisor_id text PRIMARY KEY,
    reaped_at double precision NOT NULL,
    body text NOT NULL
);
CREATE INDEX headrace_lost_attempts_by_age ON headrace_lost_attempts (reaped_at);
"""


def add_spend_records(connection: Connection) -> None:
    execute_script(connection, SCRIPT)
