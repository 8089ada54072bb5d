"""What the attempts of reaped supervisors were counted as, so that late charges count once."""

from typing import Final

import msgspec
from msgspec import Struct

from headrace.database.transaction import Transaction
from headrace.domain.records import Meters, Partition
from headrace.serialization.rows import to_json

RETENTION: Final = 7 * 86400.0  # Seconds for which a host's spend logs can still be recorded.

DELETE_EXPIRED: Final = "DELETE FROM headrace_lost_attempts WHERE reaped_at < :before"
INSERT_ATTEMPTS: Final = "INSERT INTO headrace_lost_attempts VALUES (:id, :now, :body)"
SELECT_ATTEMPTS: Final = "SELECT body FROM headrace_lost_attempts WHERE supervisor_id = :id"
UPDATE_ATTEMPTS: Final = "UPDATE headrace_lost_attempts SET body = :body WHERE supervisor_id = :id"
SELECT_KNOWN_SUPERVISOR: Final = """
SELECT 1 FROM headrace_supervisors WHERE id = :id
UNION ALL SELECT 1 FROM headrace_lost_attempts WHERE supervisor_id = :id
"""


class LostAttempt(Struct, array_like=True, gc=False):
    """Stored by position."""

    job_id: int
    claimed_at: float
    partition: Partition
    run_id: int | None
    cost: Meters  # What has been counted so far.


def insert_attempts(tx: Transaction, supervisor_id: str, attempts: list[LostAttempt]) -> None:
    """Store the `attempts` of a supervisor that was just reaped, and delete expired rows."""
    tx.execute(DELETE_EXPIRED, before=tx.now - RETENTION)
    tx.execute(INSERT_ATTEMPTS, id=supervisor_id, now=tx.now, body=to_json(attempts))


def load_attempts(tx: Transaction, supervisor_id: str) -> list[LostAttempt] | None:
    """Return `None` if no supervisor with this id was reaped within `RETENTION`."""
    rows = tx.fetch_rows(SELECT_ATTEMPTS, id=supervisor_id)
    return msgspec.json.decode(rows[0][0], type=list[LostAttempt]) if rows else None


def is_supervisor_known(tx: Transaction, supervisor_id: str) -> bool:
    """Return whether `supervisor_id` is registered, or was reaped within `RETENTION`."""
    return bool(tx.fetch_rows(SELECT_KNOWN_SUPERVISOR, id=supervisor_id))


def update_attempts(tx: Transaction, supervisor_id: str, attempts: list[LostAttempt]) -> None:
    tx.execute(UPDATE_ATTEMPTS, id=supervisor_id, body=to_json(attempts))
