"""A clock for a real database of either kind, which moves only when a test sets it."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from headrace.database.postgres.connection import PostgresConnection


@contextmanager
def use_manual_clock(app):
    """Yield an object whose `now` is the time of every transaction of `app`."""
    clock = SimpleNamespace(now=4e9)
    app.client.database.clock = lambda: clock.now
    with patch.object(PostgresConnection, "now", property(lambda _: clock.now)):
        yield clock
