"""Adds the tables of ordered groups, `max_backlog`, and jobs that wait for their unique key."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

SCRIPT: Final = """
CREATE TABLE headrace_ordered_jobs (
    job_id bigint, limit_key text,
    joined_at double precision NOT NULL,  -- 0 once the job has its turn.
    PRIMARY KEY (job_id, limit_key)
) WITHOUT ROWID;
CREATE INDEX headrace_ordered_jobs_by_position
ON headrace_ordered_jobs (limit_key, joined_at, job_id);
CREATE TABLE headrace_group_counters (
    name text PRIMARY KEY, unfinished bigint NOT NULL
) WITHOUT ROWID;
CREATE TABLE headrace_predecessors (
    key_name text, job_id bigint,
    successor_id bigint,  -- NULL if it finished while it waited.
    due_at double precision NOT NULL,  -- Of the successor.
    PRIMARY KEY (key_name, job_id)
) WITHOUT ROWID;
CREATE INDEX headrace_predecessors_by_job ON headrace_predecessors (job_id);
CREATE INDEX headrace_predecessors_by_successor ON headrace_predecessors (successor_id);
"""


def add_job_order(connection: Connection) -> None:
    execute_script(connection, SCRIPT)
