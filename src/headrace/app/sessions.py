"""The revocation list of dashboard sessions. Any other session is valid if its cookie is signed."""

from typing import Final

from headrace.app import App
from headrace.database.transaction import Transaction

DELETE_EXPIRED: Final = "DELETE FROM headrace_revoked_sessions WHERE expires_at < :now"
INSERT_REVOKED: Final = (
    "INSERT INTO headrace_revoked_sessions VALUES (:id, :until) ON CONFLICT DO NOTHING"
)
SELECT_REVOKED: Final = "SELECT 1 FROM headrace_revoked_sessions WHERE id = :id"


def revoke_session(app: App, session_id: str, cookie_lifetime: float) -> None:
    """List `session_id` as revoked for `cookie_lifetime` seconds, until its cookie expires."""

    def insert_row(tx: Transaction) -> None:
        tx.execute(DELETE_EXPIRED, now=tx.now)
        tx.execute(INSERT_REVOKED, id=session_id, until=tx.now + cookie_lifetime)

    app.client.run_write(insert_row)


def is_session_revoked(app: App, session_id: str) -> bool:
    return bool(app.client.run_read(lambda tx: tx.fetch_rows(SELECT_REVOKED, id=session_id)))
