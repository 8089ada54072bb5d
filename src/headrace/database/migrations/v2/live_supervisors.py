"""The precondition of format 2: no supervisor of format 1 is running."""

import msgspec

from headrace.database.transaction import Connection
from headrace.domain.errors import DatabaseError


def reject_live_supervisors(connection: Connection) -> None:
    """Raise `DatabaseError` if a supervisor is alive, since it could not store its results."""
    rows = connection.fetch_rows(
        "SELECT s.id, s.profile, l.expires_at"
        " FROM headrace_supervisors s CROSS JOIN headrace_leases l WHERE l.id = s.id"
    )
    processes = [
        "pid {pid} on {host}".format_map(msgspec.json.decode(metadata))
        for supervisor_id, metadata, expires_at in rows
        if not connection.database.is_supervisor_dead(supervisor_id, expires_at < connection.now)
    ]
    if processes:
        raise DatabaseError(
            f"{connection.database.name} must be migrated to version 2 of Headrace's tables, but "
            f"supervisors of Headrace 0.1.0 still use it: {', '.join(processes)}. Stop those "
            "first. One that was killed counts until its lease expires. Nothing was changed."
        )
