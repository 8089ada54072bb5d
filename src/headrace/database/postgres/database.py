"""A PostgreSQL database: its URL, connection options and server requirements."""

from contextlib import ExitStack, closing
from typing import Any

import psycopg

from headrace.database.postgres.connection import NotifyThrottle, PostgresConnection
from headrace.database.postgres.listener import PostgresListener, probe_notifications
from headrace.database.postgres.url import parse_url
from headrace.database.postgres.vacuum import vacuum_hot_tables
from headrace.database.transaction import Connection, Database, Listener
from headrace.domain.errors import DatabaseError, DatabaseUnavailable


class Postgres(Database):
    uses_leases = True
    is_remote = True

    def __init__(self, url: str, schema: str | None = None) -> None:
        self._parsed_url = parse_url(url, schema)
        self._options = self._parsed_url.libpq_options
        self.url, self.name = self._parsed_url.text, self._parsed_url.display_name
        self._notify_throttle = NotifyThrottle()

    def connect(self, timeout: float) -> PostgresConnection:
        defaults: dict[str, object] = {
            "connect_timeout": min(max(int(timeout), 2), 10),
            "fallback_application_name": "headrace",
            "keepalives_idle": 15,
            "keepalives_interval": 5,
        }
        if "," in self._options.get("host", ""):
            defaults["target_session_attrs"] = "read-write"  # By default libpq accepts a standby.
        options: dict[str, Any] = defaults | self._options | {"client_encoding": "utf8"}
        try:
            raw = psycopg.connect(autocommit=True, prepare_threshold=None, **options)
        except psycopg.Error as error:
            raise DatabaseUnavailable(f"Cannot connect to {self.name}: {error}") from None
        # In another encoding, one job's result could fail a transaction that stores many.
        encoding = raw.info.parameter_status("server_encoding")
        if raw.info.server_version < 14_00_00 or encoding not in ("UTF8", "SQL_ASCII"):
            version = raw.info.parameter_status("server_version")
            raw.close()
            raise DatabaseError(
                f"Headrace needs PostgreSQL 14 or newer and a database in UTF8, but {self.name} "
                f"is version {version} in {encoding}."
            )
        connection = PostgresConnection(self, raw, timeout, self._notify_throttle, self._parsed_url)
        self.schema = connection.schema
        return connection

    def open_listener(self, supervisor_id: str) -> Listener | None:
        with ExitStack() as cleanup:
            connection = cleanup.enter_context(closing(self.connect(timeout=10)))
            if connection.is_behind_pooler:
                with closing(self.connect(timeout=10)) as sender:
                    if not probe_notifications(connection, sender):
                        return None
            listener = PostgresListener(connection, supervisor_id)
            cleanup.pop_all()
            return listener

    def is_supervisor_dead(self, supervisor_id: str, lease_expired: bool) -> bool:
        return lease_expired

    def vacuum_tables(self, connection: Connection) -> None:
        vacuum_hot_tables(connection, self.schema)
