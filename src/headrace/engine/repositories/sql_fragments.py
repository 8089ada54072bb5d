"""SQL fragments that statements in several modules share."""

from typing import Final

SHARED_ARGS_MARKER: Final = "@"
SHARED_ARGS_KEY_LENGTH: Final = 32
# Followed by the arguments' size and by keys, which `chunked_args.py` expands.
CHUNKED_ARGS_MARKER: Final = "#"
CHUNKED_ARGS_SIZE_LENGTH: Final = 10

# A step may store a marker and a key in place of the start of its arguments' JSON, which the steps
# of a fan-out share. These two expressions over `headrace_jobs j` undo that.
_HAS_OWN_ARGS: Final = f"j.step IS NULL OR substr(j.args, 1, 1) <> '{SHARED_ARGS_MARKER}'"
_SHARED_ARGS_ROW: Final = (
    "FROM headrace_shared_values v"
    f" WHERE v.run_id = j.run_id AND v.content_key = substr(j.args, 2, {SHARED_ARGS_KEY_LENGTH})"
)
JOB_ARGS: Final = (
    f"CASE WHEN {_HAS_OWN_ARGS} THEN j.args ELSE coalesce("
    f"(SELECT v.body {_SHARED_ARGS_ROW}), '{{') || substr(j.args, {SHARED_ARGS_KEY_LENGTH + 2}) END"
)
JOB_ARGS_SIZE: Final = (
    "CASE CASE WHEN j.step IS NOT NULL THEN substr(j.args, 1, 1) END"
    f" WHEN '{CHUNKED_ARGS_MARKER}' THEN CAST(substr(j.args, 2, {CHUNKED_ARGS_SIZE_LENGTH}) AS int)"
    f" WHEN '{SHARED_ARGS_MARKER}' THEN octet_length(j.args)"
    f" + coalesce((SELECT octet_length(v.body) {_SHARED_ARGS_ROW}), 0)"
    " ELSE octet_length(j.args) END"
)

# The columns of `StoredJob` that follow `id`, `spec` and `args`, from `headrace_jobs j`.
JOB_COLUMNS: Final = (
    f"{JOB_ARGS_SIZE}, j.attempts, j.retry_base_attempts, j.crash_count, j.run_id, j.step, "
    "j.deadline,"
    " j.enqueued_at, j.due_at"
)

# `id > 0` selects every row through the index. A sequential scan would read every page that a past
# burst allocated, even when the table is empty.
ALL_ENQUEUE_LOG_ROWS: Final = "headrace_enqueue_log WHERE id > 0"
