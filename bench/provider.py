"""A local provider on a Unix socket, which refuses calls over its limits and logs every call."""

import asyncio
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from bench.processes import start_processes

SOCKET = "provider.sock"  # In the workload's directory, which its processes share.


class KeyLimits(Struct, tag=True):
    """Replaces the limits of `key`. The reply is the log of all calls so far."""

    key: str
    concurrency: float = 1e9
    tokens_per_second: float = 0.0
    burst: float = 0.0


class Request(Struct, tag=True):
    """The reply is whether it was accepted."""

    key: str
    number: int
    tokens: int = 0
    seconds: float = 0.0


class Call(Struct, array_like=True):
    key: str
    number: int
    is_accepted: bool
    start: float
    end: float


class Provider:
    def __init__(self) -> None:
        self.limits: dict[str, KeyLimits] = {}
        self.running: Counter[str] = Counter()
        self.buckets: dict[str, tuple[float, float]] = {}  # By key: its tokens, and when.
        self.calls: list[Call] = []

    async def handle_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        message = msgspec.json.decode(await reader.readline(), type=KeyLimits | Request)
        if isinstance(message, KeyLimits):
            self.limits[message.key] = message
            writer.write(msgspec.json.encode(self.calls))
        else:
            writer.write(msgspec.json.encode(await self._serve_request(message)))
        writer.close()

    async def _serve_request(self, request: Request) -> bool:
        key, now = request.key, time.monotonic()
        limits = self.limits[key]
        tokens, updated_at = self.buckets.get(key, (math.inf, now))
        tokens = min(tokens + (now - updated_at) * limits.tokens_per_second, limits.burst)
        is_accepted = self.running[key] < limits.concurrency and request.tokens <= tokens
        self.calls.append(Call(key, request.number, is_accepted, now, now + request.seconds))
        if is_accepted:
            self.buckets[key] = (tokens - request.tokens, now)
            self.running[key] += 1
            await asyncio.sleep(request.seconds)
            self.running[key] -= 1
        return is_accepted


async def send_message[T](message: KeyLimits | Request, reply_type: type[T]) -> T:
    reader, writer = await asyncio.open_unix_connection(SOCKET)
    try:
        writer.write(msgspec.json.encode(message) + b"\n")
        return msgspec.json.decode(await reader.read(), type=reply_type)
    finally:
        writer.close()


def set_limits(limits: KeyLimits) -> list[Call]:
    return asyncio.run(send_message(limits, list[Call]))


def fetch_calls() -> list[Call]:
    return set_limits(KeyLimits(""))


@contextmanager
def start_provider() -> Iterator[None]:
    with start_processes([sys.executable, "-m", __name__]) as process:
        process.wait_until(Path(SOCKET).exists)
        yield


async def serve_forever() -> None:
    server = await asyncio.start_unix_server(Provider().handle_connection, "new.sock", backlog=4096)
    Path("new.sock").rename(SOCKET)  # Only now does it accept connections.
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve_forever())
