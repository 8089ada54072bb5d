"""A SQLite database file."""

import os
import sqlite3
import time
from collections.abc import Callable

from headrace.database.sqlite.connection import SQLiteConnection
from headrace.database.sqlite.lock_directory import LockDirectory
from headrace.database.transaction import Connection, Database, Listener
from headrace.domain.errors import DatabaseError, InvalidValue


class SQLite(Database):
    uses_leases = False

    def __init__(self, location: str) -> None:
        """`location` is the part of the URL after `sqlite://`."""
        path = location.partition("?")[0]
        if not path.startswith("/") or path in ("/", "/:memory:") or "\0" in path:
            raise InvalidValue(
                'A SQLite URL names a file that processes can share: "sqlite:///jobs.db", or '
                '"sqlite:////var/lib/jobs.db" for an absolute path.'
            )
        self.path = os.path.realpath(os.path.expanduser(path[1:]))
        self.name = self.url = f"sqlite:///{self.path}"
        self.lock_directory = LockDirectory(self.path)
        self.clock: Callable[[], float] = time.time  # The sandbox replaces it at any time.

    def connect(self, timeout: float) -> Connection:
        if sqlite3.sqlite_version_info < (3, 38):
            raise DatabaseError(
                f"Headrace needs SQLite 3.38 or newer, but Python has {sqlite3.sqlite_version}."
            )
        return SQLiteConnection(self, self.lock_directory, lambda: self.clock(), timeout)

    def open_listener(self, supervisor_id: str) -> Listener:
        return self.lock_directory.open_listener(supervisor_id)

    def acquire_liveness_lock(self, supervisor_id: str) -> int:
        return self.lock_directory.acquire_liveness_lock(supervisor_id)

    def is_supervisor_dead(self, supervisor_id: str, lease_expired: bool) -> bool:
        return not self.lock_directory.is_alive(supervisor_id)

    def get_local_directory(self) -> str:
        return self.lock_directory.path

    def remove_supervisor_files(self, supervisor_id: str) -> None:
        self.lock_directory.remove_files(supervisor_id)
