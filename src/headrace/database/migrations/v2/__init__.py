"""Format 2. Each step is a module, and all of them run in one transaction."""

from headrace.database.migrations.v2 import (
    cap_types,
    commit_tokens,
    credits,
    declared_names,
    error_codes,
    job_order,
    live_supervisors,
    permits,
    primary_keys,
    ready_sample,
    shared_values,
    signal_dispatch,
    single_enqueue,
    spend,
    standard_names,
    state_version,
    streams,
    usage_dimensions,
)
from headrace.database.transaction import Connection


def apply_migration(connection: Connection) -> None:
    live_supervisors.reject_live_supervisors(connection)
    standard_names.rename_schema_objects(connection)
    primary_keys.add_primary_keys(connection)
    commit_tokens.add_commit_tokens(connection)
    single_enqueue.remove_single_enqueue(connection)
    error_codes.add_error_codes(connection)
    cap_types.add_cap_types(connection)
    spend.add_spend_records(connection)
    shared_values.add_shared_values(connection)
    declared_names.add_declared_names(connection)
    job_order.add_job_order(connection)
    state_version.add_state_version(connection)
    credits.add_credit_records(connection)
    permits.add_permits(connection)
    streams.add_streams(connection)
    signal_dispatch.add_dispatch_columns(connection)
    usage_dimensions.add_usage_dimensions(connection)
    ready_sample.add_ready_sample(connection)
