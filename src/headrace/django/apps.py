"""The Django app, which creates Headrace's tables on `migrate`."""

from typing import Any

from django.apps import AppConfig
from django.db import connections
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate
from django.tasks import task_backends

from headrace.django.backend import Backend


class HeadraceConfig(AppConfig):
    name = "headrace.django"
    label = "headrace"

    def ready(self) -> None:
        post_migrate.connect(create_tables)
        connection_created.connect(close_idle_connections)


def _get_backends() -> list[Backend]:
    return [backend for backend in task_backends.all() if isinstance(backend, Backend)]


def create_tables(using: str, **_: Any) -> None:
    for backend in _get_backends():
        if backend.app.alias == using:
            backend.app.client.write_on_connection(connections[using], lambda tx: None)


def close_idle_connections(connection: Any, **_: Any) -> None:
    """Django opens `NO_DB_ALIAS` to drop or copy a test database, which open connections block."""
    if connection.alias == NO_DB_ALIAS:
        for backend in _get_backends():
            backend.app.close()
