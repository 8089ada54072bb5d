"""Adds to the usage series what an invoice needs. The key gains `task`, so the table is rebuilt."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

SCRIPT: Final = """
CREATE TABLE headrace_usage_copy AS SELECT * FROM headrace_usage;
DROP TABLE headrace_usage;
CREATE TABLE headrace_usage (
    span bigint,
    kind text,
    at bigint,
    queue text,
    name text,
    task text,
    meter text,
    invocations bigint NOT NULL,
    failures bigint NOT NULL,
    wall double precision NOT NULL,
    cpu double precision NOT NULL,
    wait double precision NOT NULL,
    amount double precision NOT NULL,
    estimated double precision NOT NULL,
    latest double precision NOT NULL,
    boundary bigint NOT NULL,
    PRIMARY KEY (span, kind, at, queue, name, task, meter)
) WITH (fillfactor = 80) WITHOUT ROWID;
-- Format 1 did not record the task of a group's usage.
INSERT INTO headrace_usage
SELECT span, kind, at, queue, name, CASE WHEN kind = 'group' THEN '' ELSE name END, meter,
       invocations, failures, wall, cpu, wait, amount, 0, latest, 0
FROM headrace_usage_copy;
DROP TABLE headrace_usage_copy;
CREATE INDEX headrace_usage_by_name ON headrace_usage (name, span, kind, at);
"""


def add_usage_dimensions(connection: Connection) -> None:
    execute_script(connection, SCRIPT)
