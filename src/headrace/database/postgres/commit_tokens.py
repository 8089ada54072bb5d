"""Commit tokens, which decide the outcome of a transaction whose COMMIT got no response.

Every transaction that writes also inserts a token. The client knows its key in advance, so COMMIT
can share a round trip with the writes. After a lost connection, the client inserts the same key:
either that finds the committed token, or it makes a delayed transaction fail on the primary key.
"""

import os
import time
from typing import Final, NamedTuple

from headrace.database.migrations import SELECT_VERSION
from headrace.database.transaction import Connection, Transaction

DELETE_INTERVAL: Final = 256  # A connection deletes its acknowledged tokens this many at a time.

# Every write transaction holds this lock, which identifies its backend even behind a pooler.
ACQUIRE_CONNECTION_LOCK: Final = "pg_advisory_xact_lock(:connection_id)"
# An assumed role can neither inspect nor terminate the backends of the login role.
USE_LOGIN_ROLE: Final = "SELECT set_config('role', 'none', true)"

# The client has not read the version yet, so a newer one must fail here, as a NULL key.
_INSERT_TOKEN: Final = f"""
INSERT INTO headrace_commit_tokens (hour, connection_id, serial, allocated_id)
SELECT :hour, :connection_id, CASE WHEN ({SELECT_VERSION}) <= :version THEN :serial END,"""
INSERT_TOKEN_WITH_ID: Final = f"{_INSERT_TOKEN} nextval('headrace_ids') RETURNING allocated_id"
# A transaction that has changed no row needs no token, and its commit then needs no disk write.
INSERT_TOKEN: Final = f"{_INSERT_TOKEN} 0 WHERE pg_current_xact_id_if_assigned() IS NOT NULL"

_CURRENT_HOUR: Final = "CAST(floor(date_part('epoch', now()) / 3600) AS bigint)"
DELETE_ACKNOWLEDGED: Final = f"""
DELETE FROM headrace_commit_tokens WHERE hour = :hour AND connection_id = :connection_id
AND serial >= :serial - {DELETE_INTERVAL} AND serial < :serial
"""
DELETE_EXPIRED: Final = f"""
DELETE FROM headrace_commit_tokens WHERE (hour, connection_id, serial) IN (
    SELECT hour, connection_id, serial FROM headrace_commit_tokens WHERE hour < {_CURRENT_HOUR} - 2
    LIMIT {4 * DELETE_INTERVAL} FOR UPDATE SKIP LOCKED)
"""

# A backend that never received the COMMIT would keep its locks until its idle timeout.
TERMINATE_WAITING_BACKEND: Final = """
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND objsubid = 1 AND wait_event_type IN ('Client', 'Lock')
  AND (CAST(classid AS bigint) << 32) + CAST(objid AS bigint) = :connection_id
"""
# An older token may have been deleted, so its absence would prove nothing.
SELECT_IS_DECIDABLE: Final = f"""
SELECT pg_try_advisory_xact_lock(:connection_id) AND :hour >= {_CURRENT_HOUR} - 1
"""
INSERT_ABORT_MARKER: Final = """
INSERT INTO headrace_commit_tokens VALUES (:hour, :connection_id, :serial, NULL)
ON CONFLICT (hour, connection_id, serial)
DO UPDATE SET allocated_id = headrace_commit_tokens.allocated_id RETURNING allocated_id
"""


class CommitToken(NamedTuple):
    hour: int
    connection_id: int
    serial: int


class CommitTokenIssuer:
    """Issues one connection's tokens, and deletes those that are no longer needed."""

    def __init__(self, server_time: float) -> None:
        self.connection_id = int.from_bytes(os.urandom(8)) >> 1
        self._clock_offset = server_time - time.time()
        self._hour = self._serial = 0

    def issue_token(self, tx: Transaction) -> CommitToken:
        hour = int((time.time() + self._clock_offset) // 3600)
        self._serial += 1
        token = CommitToken(hour, self.connection_id, self._serial)
        if hour != self._hour:
            self._hour = hour
            tx.execute(DELETE_EXPIRED)
        elif self._serial % DELETE_INTERVAL == 0:
            tx.execute(DELETE_ACKNOWLEDGED, **token._asdict())
        return token


def resolve_token(connection: Connection, token: CommitToken) -> tuple[bool | None, int]:
    """Return whether the transaction committed (None if unknown yet), and the id in its token."""
    key = token._asdict()
    connection.execute(USE_LOGIN_ROLE)
    connection.fetch_rows(TERMINATE_WAITING_BACKEND, **key)
    connection.begin("write")
    if connection.fetch_rows(SELECT_IS_DECIDABLE, **key) != [(True,)]:
        return None, 0
    [(allocated_id,)] = connection.fetch_rows(INSERT_ABORT_MARKER, **key)
    connection.fetch_rows("COMMIT")
    return allocated_id is not None, allocated_id or 0
