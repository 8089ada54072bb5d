"""Conversion of SQLite and file system errors."""

import errno
import os
import sqlite3
from typing import Final

from headrace.database.sqlite.lock_holders import describe_lock_holder
from headrace.domain.errors import DatabaseError, DatabaseUnavailable

TRANSIENT_CODES: Final = {
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_CANTOPEN,
}
TRANSIENT_ERRNOS: Final = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE}


def is_busy(error: sqlite3.Error | OSError) -> bool:
    """Return whether `error` means that another connection holds a lock."""
    return isinstance(error, BlockingIOError) or _get_primary_code(error) == sqlite3.SQLITE_BUSY


def convert_error(error: sqlite3.Error | OSError, path: str) -> DatabaseError:
    """Return the error to raise for the database at `path`: `DatabaseUnavailable` if transient."""
    if is_busy(error):
        holder = describe_lock_holder(path) or "Another program"
        return DatabaseUnavailable(
            f"{holder} has held the write lock of {path} for too long. "
            "Nothing was written; try again once its transaction has ended."
        )
    is_transient = (
        _get_primary_code(error) in TRANSIENT_CODES
        or getattr(error, "errno", 0) in TRANSIENT_ERRNOS
    )
    error_type = DatabaseUnavailable if is_transient else DatabaseError
    cause = error if os.path.isdir(os.path.dirname(path)) else "its directory does not exist."
    return error_type(f"Cannot use the database {path}: {cause}")


def _get_primary_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
