"""Adds to a signal the run to dispatch if its own run succeeds without reading it."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

SCRIPT: Final = """
ALTER TABLE headrace_signals ADD COLUMN dispatch text NOT NULL DEFAULT '';
ALTER TABLE headrace_signal_inbox ADD COLUMN dispatch text NOT NULL DEFAULT '';
"""


def add_dispatch_columns(connection: Connection) -> None:
    execute_script(connection, SCRIPT)
