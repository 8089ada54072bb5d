"""Adds the tables of event streams."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

TABLES: Final = """
CREATE TABLE headrace_streams (
    id bigint PRIMARY KEY, last_event_id bigint NOT NULL, byte_count bigint NOT NULL
) WITH (fillfactor = 50);
CREATE TABLE headrace_stream_chunks (
    stream_id bigint, last_event_id bigint, end_offset bigint NOT NULL, body text NOT NULL,
    PRIMARY KEY (stream_id, last_event_id)
);
CREATE TABLE headrace_publishers (
    job_id bigint PRIMARY KEY, stream_id bigint NOT NULL, progress text
);
"""


def add_streams(connection: Connection) -> None:
    execute_script(connection, TABLES)
