"""Removes what only format 1's single-statement enqueue needed."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

# On SQLite a single enqueue does not advance the id counter, so deleting its job must.
CREATE_ID_TRIGGER: Final = """
CREATE TRIGGER headrace_advance_id_counter AFTER DELETE ON headrace_jobs
WHEN old.id > (SELECT last FROM headrace_ids) BEGIN UPDATE headrace_ids SET last = old.id; END
"""


def remove_single_enqueue(connection: Connection) -> None:
    if connection.has_table("headrace_ids"):  # On PostgreSQL it is a sequence.
        connection.execute("DROP TRIGGER IF EXISTS headrace_jobs_last")
        connection.execute(CREATE_ID_TRIGGER)
    execute_script(connection, "ALTER TABLE headrace_jobs DROP COLUMN ticket")
