"""Format 1, as release 0.1.0 created it. Never edit a released format.

docs/reference/storage.md describes the current tables.
"""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

TABLES: Final = """
CREATE TABLE headrace_schema (version bigint NOT NULL);
CREATE SEQUENCE headrace_ids;
CREATE TABLE headrace_jobs (
    id bigint PRIMARY KEY,
    state smallint NOT NULL DEFAULT 0,
    attempts int NOT NULL DEFAULT 0,
    granted int NOT NULL DEFAULT 0,
    interruptions int NOT NULL DEFAULT 0,
    deaths smallint NOT NULL DEFAULT 0,
    enqueued_at double precision NOT NULL,
    due_at double precision,
    deadline double precision,
    started_at double precision,
    finished_at double precision,
    failed smallint,
    run_id bigint,
    step bigint,
    ticket bigint,
    kind text NOT NULL,
    queue text NOT NULL,
    task text NOT NULL,
    group_names text NOT NULL,
    spec text NOT NULL,
    error text,
    errors text,
    result text,
    args text NOT NULL
) WITH (fillfactor = 45);
CREATE INDEX headrace_jobs_due ON headrace_jobs (due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX headrace_jobs_deadline ON headrace_jobs (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX headrace_jobs_failed ON headrace_jobs (id) WHERE failed IS NOT NULL;
CREATE INDEX headrace_jobs_run ON headrace_jobs (run_id, id) WHERE run_id IS NOT NULL;
CREATE TABLE headrace_ready (
    lane bigint, id bigint, size int NOT NULL, cost text NOT NULL, PRIMARY KEY (lane, id)
) WITHOUT ROWID;
CREATE TABLE headrace_hints (
    id bigint,
    lane bigint,
    ready smallint NOT NULL,
    added bigint NOT NULL,
    kind text NOT NULL,
    queue text NOT NULL,
    task text NOT NULL,
    body text NOT NULL,
    PRIMARY KEY (id, lane)
) WITHOUT ROWID;
CREATE TABLE headrace_tallies (
    kind text, queue text, task text,
    unfinished bigint NOT NULL, succeeded bigint NOT NULL,
    failed bigint NOT NULL, cancelled bigint NOT NULL,
    PRIMARY KEY (kind, queue, task)
) WITHOUT ROWID;
CREATE TABLE headrace_lanes (
    id bigint PRIMARY KEY,
    rank bigint NOT NULL,
    turn bigint NOT NULL,
    floor bigint NOT NULL,
    line text NOT NULL,
    runnable text NOT NULL,
    body text NOT NULL
);
CREATE INDEX headrace_lanes_line ON headrace_lanes (line, rank, turn, id);
CREATE TABLE headrace_lines (
    place text PRIMARY KEY,
    queue text NOT NULL,
    name text NOT NULL,
    reason text NOT NULL,
    look_at double precision,
    clocks text NOT NULL
) WITHOUT ROWID;
CREATE INDEX headrace_lines_name ON headrace_lines (name);
CREATE INDEX headrace_lines_reason ON headrace_lines (reason);
CREATE INDEX headrace_lines_look ON headrace_lines (look_at) WHERE look_at IS NOT NULL;
CREATE TABLE headrace_limits (
    name text PRIMARY KEY,
    configured smallint,
    body text NOT NULL
) WITH (fillfactor = 70) WITHOUT ROWID;
CREATE INDEX headrace_limits_configured ON headrace_limits (name) WHERE configured IS NOT NULL;
CREATE TABLE headrace_supervisors (
    id text PRIMARY KEY,
    serial bigint NOT NULL,
    catalog text NOT NULL,
    profile text NOT NULL,
    usage text NOT NULL,
    grants text NOT NULL
) WITH (fillfactor = 20, toast_tuple_target = 8160);
CREATE TABLE headrace_leases (id text PRIMARY KEY, expires_at double precision NOT NULL);
CREATE TABLE headrace_catalogs (digest text PRIMARY KEY, body text NOT NULL);
CREATE TABLE headrace_signed_out (id text PRIMARY KEY, expires_at double precision NOT NULL);
CREATE TABLE headrace_state (id bigint PRIMARY KEY, body text NOT NULL);
INSERT INTO headrace_state VALUES (1, '{}');
CREATE TABLE headrace_bundles (
    id bigint PRIMARY KEY,
    bodies text NOT NULL
);
CREATE TABLE headrace_parcels (
    id bigint PRIMARY KEY,
    due bigint NOT NULL,
    since bigint,
    holder bigint,
    stage smallint NOT NULL,
    queue text NOT NULL,
    body text NOT NULL
);
CREATE INDEX headrace_parcels_line ON headrace_parcels (queue, stage, due, id);
CREATE INDEX headrace_parcels_age ON headrace_parcels (queue, since) WHERE since IS NOT NULL;
CREATE INDEX headrace_parcels_holder ON headrace_parcels (holder) WHERE holder IS NOT NULL;
CREATE TABLE headrace_arrivals (
    id bigint PRIMARY KEY,
    due bigint NOT NULL,
    messages bigint NOT NULL,
    size bigint NOT NULL,
    queue text NOT NULL
);
CREATE TABLE headrace_queues (
    name text PRIMARY KEY,
    tended smallint NOT NULL,
    body text NOT NULL
) WITH (fillfactor = 20, toast_tuple_target = 8160);
CREATE TABLE headrace_queue_samples (
    queue text, at bigint,
    backlog bigint NOT NULL, concurrency bigint NOT NULL, errors bigint NOT NULL,
    PRIMARY KEY (queue, at)
) WITHOUT ROWID;
CREATE TABLE headrace_keys (
    name text PRIMARY KEY, job_id bigint NOT NULL, until double precision NOT NULL
) WITHOUT ROWID;
CREATE INDEX headrace_keys_job ON headrace_keys (job_id);
CREATE TABLE headrace_runs (
    id bigint PRIMARY KEY, parent bigint, workflow text NOT NULL, body text NOT NULL
) WITH (fillfactor = 45);
CREATE INDEX headrace_runs_workflow ON headrace_runs (workflow, id);
CREATE TABLE headrace_journal (
    run_id bigint,
    number bigint,
    place bigint,
    body text NOT NULL,
    PRIMARY KEY (run_id, number)
) WITH (fillfactor = 60);
CREATE TABLE headrace_tags (
    run_id bigint, name text, content text NOT NULL, PRIMARY KEY (run_id, name)
) WITHOUT ROWID;
CREATE INDEX headrace_tags_content ON headrace_tags (name, content, run_id);
CREATE TABLE headrace_signals (
    run_id bigint, name text, id bigint, body text NOT NULL, PRIMARY KEY (run_id, name, id)
);
CREATE TABLE headrace_events (
    run_id bigint, event_id text, PRIMARY KEY (run_id, event_id)
) WITHOUT ROWID;
CREATE TABLE headrace_inbox (
    id bigint PRIMARY KEY,
    run_id bigint NOT NULL,
    name text NOT NULL,
    body text NOT NULL,
    event_id text
);
CREATE INDEX headrace_inbox_run ON headrace_inbox (run_id);
CREATE TABLE headrace_schedules (
    name text PRIMARY KEY,
    runnable text NOT NULL,
    timetable text NOT NULL,
    next_at double precision NOT NULL,
    last_id bigint
) WITHOUT ROWID;
CREATE INDEX headrace_schedules_next ON headrace_schedules (next_at);
CREATE TABLE headrace_usage_inbox (at double precision NOT NULL, body text NOT NULL);
CREATE TABLE headrace_usage (
    span bigint,
    kind text,
    at bigint,
    queue text,
    name text,
    meter text,
    invocations bigint NOT NULL,
    failures bigint NOT NULL,
    wall double precision NOT NULL,
    cpu double precision NOT NULL,
    wait double precision NOT NULL,
    amount double precision NOT NULL,
    latest double precision NOT NULL,
    PRIMARY KEY (span, kind, at, queue, name, meter)
) WITH (fillfactor = 80) WITHOUT ROWID;
CREATE TABLE headrace_history (
    runnable text PRIMARY KEY, changed_at double precision NOT NULL, body text NOT NULL
) WITH (fillfactor = 50);
"""


def apply_migration(connection: Connection) -> None:
    execute_script(connection, TABLES)
