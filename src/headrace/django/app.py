"""An `App` that uses the database currently configured in Django."""

import asyncio
import re
from collections.abc import Iterator
from typing import Any, Final
from urllib.parse import quote, urlencode

from asgiref.sync import SyncToAsync
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from headrace.app import App
from headrace.database.client import Client
from headrace.database.sqlite.database import SQLite
from headrace.database.transaction import Connection, Database
from headrace.database.url import open_database
from headrace.domain.errors import DatabaseError
from headrace.domain.units import Duration
from headrace.tasks.current_job import CurrentJob

NON_LIBPQ_PARAMS: Final = {"context", "cursor_factory", "prepare_threshold"}


class DjangoApp(App):
    def __init__(self, alias: str, name: str, keep_finished: Duration, schema: str | None) -> None:
        self.alias = alias
        self._django_client: tuple[object, Client] | None = None
        super().__init__("sqlite:///unused", name=name, keep_finished=keep_finished, schema=schema)
        self._client_override: Client | None = None
        self.middleware(_recycle_connections)

    @property
    def client(self) -> Client:
        """Follows Django's settings, since its test runner renames the database after import."""
        if self._client_override:
            return self._client_override
        settings = connections.settings[self.alias]
        address = (settings["NAME"], settings["HOST"], settings["PORT"])
        if self._django_client is None or self._django_client[0] != address:
            database = _open_django_database(connections[self.alias], self.schema)
            self._django_client = (address, Client(database))
        return self._django_client[1]

    @client.setter
    def client(self, client: Client) -> None:
        """A sandbox sets an override, and removes it by assigning the original client."""
        self._client_override = (
            None if self._django_client and client is self._django_client[1] else client
        )


class InMemorySQLite(SQLite):
    """Django's usual test database on SQLite, which only Django's own connection can reach."""

    def __init__(self) -> None:
        super().__init__("/unused")
        self.path, self.name = "", "sqlite:///:memory:"

    def connect(self, timeout: float) -> Connection:
        raise DatabaseError(
            "Django's database is in memory, where only its own connection can reach it. In a "
            'test, use headrace.testing.sandbox(get_app()), or name a file in DATABASES\' "TEST".'
        )


def _open_django_database(connection: Any, schema: str | None) -> Database:
    if connection.vendor == "sqlite":
        name = connection.settings_dict["NAME"]
        return InMemorySQLite() if connection.is_in_memory_db() else SQLite(f"/{name}")
    if connection.vendor != "postgresql":
        raise ImproperlyConfigured(
            f'Headrace needs SQLite or PostgreSQL, but the database "{connection.alias}" is '
            f'{connection.vendor}. Name another as "database" in the backend\'s OPTIONS.'
        )
    django_params = connection.get_connection_params()
    params = {k: v for k, v in django_params.items() if k not in NON_LIBPQ_PARAMS and v is not None}
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped_role = re.sub(r"[\\\s]", r"\\\g<0>", role)
        params["options"] = f"{params.get('options', '')} -c role={escaped_role}"
    return open_database(f"postgresql://?{urlencode(params, quote_via=quote)}", schema)


def _recycle_connections(job: CurrentJob) -> Iterator[None]:
    """Close stale connections around each job, as Django does around each request."""
    _close_stale_connections()
    try:
        yield
    finally:
        _close_stale_connections()


def _close_stale_connections() -> None:
    if asyncio._get_running_loop():
        # `async def` jobs run their queries on asgiref's single thread, so they follow this call.
        SyncToAsync.single_thread_executor.submit(_close_stale_connections)
        return
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:  # Keep a `TestCase`'s transaction open.
            connection.close_if_unusable_or_obsolete()
