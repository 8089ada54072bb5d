"""A TCP proxy in front of a test's own PostgreSQL, which can misbehave as networks do."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

# The server's messages: a completed COMMIT, and ready with no transaction open.
COMMITTED = b"C\0\0\0\x0bCOMMIT\0"
IDLE = b"Z\0\0\0\x05I"
# A client's, which can be seen until its connection has prepared the statement.
COMMIT = b"\0COMMIT\0"


def replace_port(url, port):
    """The same database, reached in the clear through another port on loopback."""
    parts = urlsplit(url)
    login = "".join(parts.netloc.rpartition("@")[:2])
    return parts._replace(netloc=f"{login}127.0.0.1:{port}", query="sslmode=disable").geturl()


class ProxiedConnection:
    """One client's connection to the server."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.silent = False

    def cut(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Connect to `.url` in place of `url`."""

    def __init__(self, url):
        parts = urlsplit(url)
        self._target = (parts.hostname, parts.port or 5432)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(0.1)
        self.url = replace_port(url, self._listener.getsockname()[1])
        self.replies_lost = self.commits_lost = 0
        self._commits_to_lose = threading.Semaphore(0)
        self._silence_trigger = None
        self._replies_to_lose = threading.Semaphore(0)
        self._flowing = threading.Event()
        self._flowing.set()
        self._connections = set()
        self._open = True
        self._accepting = threading.Thread(target=self._accept_clients, daemon=True)

    def __enter__(self):
        self._accepting.start()
        return self

    def __exit__(self, *_):
        self._open = False
        self._accepting.join()
        self._listener.close()
        self.resume()
        self.cut()

    def cut(self):
        """Close every open connection."""
        for connection in self._connections.copy():
            connection.cut()

    def silence(self):
        """Open connections carry nothing more, and neither end is told. New ones work."""
        for connection in self._connections.copy():
            connection.silent = True

    def stall(self):
        """Hold back all traffic until `resume`."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def lose_next_commit_reply(self):
        """Let the next commit succeed, and close its connection before the reply arrives."""
        self._replies_to_lose.release()

    def lose_next_commit(self):
        """Close the client's end in place of passing on a COMMIT. The server is left waiting."""
        self._commits_to_lose.release()

    def silence_after(self, trigger):
        """Silence each connection on which the server sends the bytes `trigger`."""
        self._silence_trigger = trigger

    def _accept_clients(self):
        while self._open:
            with suppress(TimeoutError):
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve_client, args=[client], daemon=True).start()

    def _serve_client(self, client):
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            connection = ProxiedConnection(client, server)
            self._connections.add(connection)
            requests = threading.Thread(
                target=self._forward_bytes, args=[connection, client, server], daemon=True
            )
            requests.start()
            self._forward_bytes(connection, server, client)
            requests.join()
            self._connections.discard(connection)

    def _forward_bytes(self, connection, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._flowing.wait()
                if (
                    source is connection.server
                    and self._silence_trigger
                    and self._silence_trigger in data
                ):
                    connection.silent = True
                if (
                    source is connection.client
                    and COMMIT in data
                    and self._commits_to_lose.acquire(False)
                ):
                    self.commits_lost += 1
                    connection.silent = True
                    source.shutdown(socket.SHUT_RDWR)
                if connection.silent:
                    continue
                commits = COMMITTED in data or (b"INSERT 0 " in data and data.endswith(IDLE))
                if source is connection.server and commits and self._replies_to_lose.acquire(False):
                    self.replies_lost += 1
                    break
                sink.sendall(data)
        if not connection.silent:
            connection.cut()
