"""Supervisor notifications through LISTEN."""

import os
import select
import time
from typing import Final

import psycopg

from headrace.database.postgres.connection import PostgresConnection
from headrace.database.postgres.dialect import CHANNEL_NAME, quote_identifier
from headrace.database.transaction import Listener

PROBE_TIMEOUT: Final = 1.0


def probe_notifications(receiver: PostgresConnection, sender: PostgresConnection) -> bool:
    """Return whether a notification reaches the idle `receiver`, as it does in session pooling.

    The channel is random, because in transaction pooling other clients inherit the subscription.
    """
    channel = f"headrace_probe_{os.urandom(8).hex()}"
    receiver.fetch_rows(f"LISTEN {channel}")
    sender.fetch_rows(f"NOTIFY {channel}")
    poll = select.poll()
    poll.register(receiver.pgconn.socket, select.POLLIN)
    deadline = time.monotonic() + PROBE_TIMEOUT
    while poll.poll(1000 * max(deadline - time.monotonic(), 0)):
        if _read_payloads(receiver):
            return True
    return False


def _read_payloads(connection: PostgresConnection) -> set[bytes]:
    try:
        connection.pgconn.consume_input()
        return {notification.extra for notification in iter(connection.pgconn.notifies, None)}
    except psycopg.Error as error:
        raise connection.mark_lost(error) from None


class PostgresListener(Listener):
    def __init__(self, connection: PostgresConnection, supervisor_id: str) -> None:
        connection.begin("read")
        [(channel,)] = connection.fetch_rows(f"SELECT {CHANNEL_NAME}")
        connection.commit()
        connection.execute(f"LISTEN {quote_identifier(f'{channel}_{supervisor_id}')}")
        connection.fetch_rows(f"LISTEN {channel}")
        self._connection = connection
        self._fd = connection.pgconn.socket
        self._supervisor_id = supervisor_id.encode()

    def fileno(self) -> int:
        return self._fd

    def consume_notifications(self) -> set[bytes]:
        return _read_payloads(self._connection) - {self._supervisor_id}

    def close(self) -> None:
        self._connection.close()
