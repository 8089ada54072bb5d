"""Renames format 1's tables, columns and indexes. Every later step uses the new names."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

TABLE_NAMES: Final = {
    "headrace_hints": "headrace_enqueue_log",
    "headrace_tallies": "headrace_job_counters",
    "headrace_lanes": "headrace_partitions",
    "headrace_lines": "headrace_wait_lists",
    "headrace_catalogs": "headrace_manifests",
    "headrace_keys": "headrace_unique_keys",
    "headrace_history": "headrace_task_history",
    "headrace_bundles": "headrace_payload_chunks",
    "headrace_parcels": "headrace_message_ranges",
    "headrace_arrivals": "headrace_send_log",
    "headrace_inbox": "headrace_signal_inbox",
    "headrace_events": "headrace_seen_events",
    "headrace_signed_out": "headrace_revoked_sessions",
}

COLUMNS_AND_INDEXES: Final = """
ALTER TABLE headrace_jobs RENAME COLUMN granted TO retry_base_attempts;
ALTER TABLE headrace_jobs RENAME COLUMN deaths TO crash_count;
ALTER TABLE headrace_ready RENAME COLUMN lane TO partition_id;
ALTER TABLE headrace_enqueue_log RENAME COLUMN lane TO partition_id;
ALTER TABLE headrace_partitions RENAME COLUMN turn TO virtual_time;
ALTER TABLE headrace_partitions RENAME COLUMN floor TO min_job_id;
ALTER TABLE headrace_partitions RENAME COLUMN line TO wait_list;
ALTER TABLE headrace_wait_lists RENAME COLUMN place TO list_key;
ALTER TABLE headrace_wait_lists RENAME COLUMN look_at TO recheck_at;
ALTER TABLE headrace_wait_lists RENAME COLUMN clocks TO base_times;
ALTER TABLE headrace_supervisors RENAME COLUMN catalog TO manifest_digest;
ALTER TABLE headrace_supervisors RENAME COLUMN profile TO metadata;
ALTER TABLE headrace_supervisors RENAME COLUMN grants TO claims;
ALTER TABLE headrace_journal RENAME COLUMN place TO result_position;
ALTER TABLE headrace_queues RENAME COLUMN tended TO needs_maintenance;

DROP INDEX headrace_lanes_line;
CREATE INDEX headrace_partitions_order ON headrace_partitions (wait_list, rank, virtual_time, id);
DROP INDEX headrace_lines_name;
CREATE INDEX headrace_wait_lists_name ON headrace_wait_lists (name);
DROP INDEX headrace_lines_reason;
CREATE INDEX headrace_wait_lists_reason ON headrace_wait_lists (reason);
DROP INDEX headrace_lines_look;
CREATE INDEX headrace_wait_lists_recheck ON headrace_wait_lists (recheck_at)
    WHERE recheck_at IS NOT NULL;
DROP INDEX headrace_keys_job;
CREATE INDEX headrace_unique_keys_job ON headrace_unique_keys (job_id);
DROP INDEX headrace_inbox_run;
CREATE INDEX headrace_signal_inbox_run ON headrace_signal_inbox (run_id);
DROP INDEX headrace_parcels_line;
CREATE INDEX headrace_message_ranges_due ON headrace_message_ranges (queue, stage, due, id);
DROP INDEX headrace_parcels_age;
CREATE INDEX headrace_message_ranges_age ON headrace_message_ranges (queue, since)
    WHERE since IS NOT NULL;
DROP INDEX headrace_parcels_holder;
CREATE INDEX headrace_message_ranges_holder ON headrace_message_ranges (holder)
    WHERE holder IS NOT NULL;
"""


def rename_schema_objects(connection: Connection) -> None:
    for old_name, new_name in TABLE_NAMES.items():
        execute_script(connection, f"ALTER TABLE {old_name} RENAME TO {new_name}")
        if connection.database.name.startswith("postgresql:"):
            execute_script(connection, f"ALTER INDEX {old_name}_pkey RENAME TO {new_name}_pkey")
    execute_script(connection, COLUMNS_AND_INDEXES)
