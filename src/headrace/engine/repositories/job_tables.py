"""The tables into which an enqueue inserts."""

from typing import Final

from headrace.database.bulk_insert import Table

JOBS_TABLE: Final = Table(
    "headrace_jobs",
    "id int, enqueued_at float, due_at float, deadline float, run_id int, step int, args text,"
    " kind text, queue text, task text, group_names text, spec text",
)
READY_TABLE: Final = Table("headrace_ready", "partition_id int, id int, size int, cost text")
ENQUEUE_LOG_TABLE: Final = Table(
    "headrace_enqueue_log",
    "id int, ready int, added int, partition_id int, kind text, queue text, task text, body text",
    on_conflict="ON CONFLICT (id, partition_id) DO UPDATE SET ready = 1",
)
