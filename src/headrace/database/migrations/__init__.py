"""Format versions, and the migrations between them.

Module `vN` converts format N - 1 to format N. A new database goes through all of them, so it
cannot differ from a migrated one. Migrations work on plain SQL and JSON, and import no record
class, because those classes change with later releases.
"""

from importlib import import_module
from typing import Final

from headrace.database.transaction import Connection, Database
from headrace.domain.errors import DatabaseError

VERSION: Final = 2
SELECT_VERSION: Final = "SELECT max(version) FROM headrace_schema"


def reject_newer_version(database: Database, version: int) -> None:
    """Raise if `version` is too new. Every write transaction calls this before it commits."""
    if version > VERSION:
        raise DatabaseError(
            f"{database.name} has version {version} of Headrace's tables, but this "
            f"release knows only version {VERSION}. Upgrade Headrace here; nothing was changed."
        )


def read_version(connection: Connection) -> int:
    """Return the database's format version: 0 if it has no tables. Raise if it is too new."""
    if not connection.has_table("headrace_schema"):
        return 0
    [(version,)] = connection.fetch_rows(SELECT_VERSION)
    reject_newer_version(connection.database, version)
    return int(version)


def migrate(connection: Connection) -> int:
    """Migrate to `VERSION` and return the previous version. The caller holds the admission lock."""
    previous_version = read_version(connection)
    for version in range(previous_version + 1, VERSION + 1):
        import_module(f"{__name__}.v{version}").apply_migration(connection)
        connection.execute("INSERT INTO headrace_schema VALUES (:version)", version=version)
    return previous_version
