"""`headrace serve` on loopback, and a client that is too thin to show in the timings."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection

from bench import harness
from bench.processes import start_processes
from bench.servers import is_listening
from support.programs import find_free_port

QUEUES = "/client/v4/accounts/bench/queues"
MAX_IDLE_SECONDS = 3  # The server closes a connection that has been idle for 5 s.


class Client:
    def __init__(self, port: int, token: str) -> None:
        self._connection = HTTPConnection("127.0.0.1", port)
        self._used_at = 0.0
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def get(self, path: str) -> bytes:
        return self._request("GET", path, None)

    def post(self, path: str, body: object) -> bytes:
        return self._request("POST", path, json.dumps(body).encode())

    def create_queue(self, name: str) -> str:
        """Returns the queue's path."""
        created = json.loads(self.post(QUEUES, {"queue_name": name}))
        return f"{QUEUES}/{created['result']['queue_id']}"

    def _request(self, method: str, path: str, body: bytes | None) -> bytes:
        if time.monotonic() - self._used_at > MAX_IDLE_SECONDS:
            self._connection.close()
        self._used_at = time.monotonic()
        self._connection.request(method, path, body, self._headers)
        response = self._connection.getresponse()
        content = response.read()
        harness.assert_equal(f"{method} {path} answered {content[:200]!r}", response.status, 200)
        return content


@contextmanager
def start_server() -> Iterator[Client]:
    port, token = find_free_port(), secrets.token_urlsafe()
    command = [*harness.HEADRACE, "serve", f"--port={port}"]
    with start_processes(command, env=os.environ | {"HEADRACE_TOKEN": token}) as server:
        server.wait_until(lambda: is_listening(port))
        yield Client(port, token)
