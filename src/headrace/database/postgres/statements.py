"""The statements with which a PostgreSQL connection sets up its session and its transactions."""

from typing import Final

from headrace.database.migrations import SELECT_VERSION
from headrace.database.postgres.commit_tokens import ACQUIRE_CONNECTION_LOCK
from headrace.database.transaction import SqlExpression, TransactionMode

# A queue's statistics are always stale, so the planner is restricted to index scans.
# The timeouts stop a frozen or unreachable client from holding its locks and its snapshot.
# Timestamps need every digit. `transaction_timeout` exists only from PostgreSQL 17.
APPLY_SETTINGS: Final = """
SELECT set_config(name, value, :local) FROM (VALUES
    ('enable_seqscan', 'off'), ('enable_bitmapscan', 'off'), ('enable_hashjoin', 'off'),
    ('enable_mergejoin', 'off'), ('enable_material', 'off'), ('enable_sort', 'off'),
    ('enable_memoize', 'off'), ('enable_indexonlyscan', 'off'), ('jit', 'off'),
    ('max_parallel_workers_per_gather', '0'),
    ('plan_cache_mode', 'force_generic_plan'), ('lock_timeout', '0'),
    ('extra_float_digits', '1'), ('transaction_timeout', '0'),
    ('search_path', :path), ('role', coalesce(:role, current_setting('role'))),
    ('statement_timeout', :timeout), ('idle_in_transaction_session_timeout', :timeout),
    ('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'))
) AS settings (name, value) WHERE current_setting(name, true) IS NOT NULL
"""
# Existing tables anywhere on the search path take precedence over its first schema.
SELECT_SESSION: Final = """
SELECT pg_backend_pid(), date_part('epoch', clock_timestamp()), current_setting('search_path'),
CAST(coalesce((
    SELECT nspname FROM pg_class c, pg_namespace n
    WHERE c.oid = to_regclass('headrace_schema') AND n.oid = relnamespace
), current_schema()) AS text)
"""
LOCK_IDLE_TIMEOUT: Final = 4  # Seconds for which the admission lock's holder may be unresponsive.
LOCK_KEY: Final = "1751474532, hashtext(:schema)"
# A separate statement, because a statement's snapshot predates any wait for a lock.
ACQUIRE_ADMISSION_LOCK: Final = f"""
SELECT set_config('idle_in_transaction_session_timeout', '{LOCK_IDLE_TIMEOUT}s', true),
       pg_advisory_xact_lock({LOCK_KEY})
"""
# That timeout is not armed inside a pipeline, or while the server is sending. A holder that
# freezes there has to be terminated by a waiter.
TERMINATE_IDLE_LOCK_HOLDER: Final = f"""
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND datname = current_database()
  AND (CAST(classid AS int), CAST(objid AS int)) = ({LOCK_KEY}) AND objsubid = 2
  AND wait_event_type = 'Client' AND pg_has_role(usesysid, 'USAGE')
  AND state_change < clock_timestamp() - interval '{LOCK_IDLE_TIMEOUT}s'
"""
_NAMED_LOCK_KEY: Final = "hashtext(current_schema() || :name)"
TRY_EXCLUSIVE_LOCK: Final = f"SELECT pg_try_advisory_xact_lock({_NAMED_LOCK_KEY})"
TRY_SHARED_LOCK: Final = f"SELECT pg_try_advisory_xact_lock_shared({_NAMED_LOCK_KEY})"
ALLOCATE_IDS: Final = """
SELECT string_agg(CAST(nextval('headrace_ids') AS text), ' ') FROM generate_series(1, :count)
"""

CURRENT_ID: Final = SqlExpression("currval('headrace_ids')")
CURRENT_TIME: Final = SqlExpression("date_part('epoch', clock_timestamp())")

# The header is the row that follows BEGIN: the time, and for a write the format version.
_SELECT_TIME: Final = f"SELECT {CURRENT_TIME.sql}"
_SELECT_WRITE_HEADER: Final = f"{_SELECT_TIME}, ({SELECT_VERSION}), {ACQUIRE_CONNECTION_LOCK}"
SELECT_HEADER: Final[dict[TransactionMode, str]] = {
    "read": _SELECT_TIME,
    "write": _SELECT_WRITE_HEADER,
    "admission": _SELECT_WRITE_HEADER,
    "migration": _SELECT_TIME,
}
