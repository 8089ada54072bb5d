"""Vacuuming of the small tables that every admission cycle rewrites."""

import logging
from functools import cache
from typing import Final

from headrace.database.postgres.dialect import quote_identifier
from headrace.database.transaction import Connection

# Autovacuum runs at most once a minute, and by then these tables are nearly all dead rows.
HOT_TABLES: Final = (
    "headrace_enqueue_log",
    "headrace_partitions",
    "headrace_wait_lists",
    "headrace_limits",
    "headrace_supervisors",
    "headrace_job_counters",
    "headrace_state",
    "headrace_send_log",
    "headrace_queues",
    "headrace_usage_inbox",
)
# VACUUM logs a server warning for each table that the role may not vacuum.
SELECT_PERMISSIONS: Final = """
SELECT CAST(relname AS text), pg_has_role(relowner, 'USAGE') OR pg_has_role(datdba, 'USAGE') OR CASE
    WHEN CAST(current_setting('server_version_num') AS int) >= 170000
    THEN has_table_privilege(c.oid, 'MAINTAIN') ELSE false END
FROM bulk(:hot, name text), pg_class c, pg_namespace n, pg_database
WHERE relname = hot.name AND n.oid = relnamespace AND nspname = :schema
  AND datname = current_database()
"""


def vacuum_hot_tables(connection: Connection, schema: str) -> None:
    """VACUUM cannot run in a transaction, so behind a pooler it has no `search_path`."""
    rows = connection.fetch_rows(
        SELECT_PERMISSIONS, hot=[(name,) for name in HOT_TABLES], schema=schema
    )
    tables = [f"{quote_identifier(schema)}.{name}" for name, is_permitted in rows if is_permitted]
    if len(tables) < len(rows):
        _warn_once(connection.database.name)
    if tables:
        connection.fetch_rows(f"VACUUM (SKIP_LOCKED, TRUNCATE false) {', '.join(tables)}")


@cache
def _warn_once(database_name: str) -> None:
    logging.getLogger("headrace").warning(
        "This role may not vacuum Headrace's tables in %s, so admission slows down between runs "
        "of autovacuum. Apply the grants under Roles in docs/how-to/running-across-machines.md.",
        database_name,
    )
