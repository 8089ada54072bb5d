"""A mock LLM provider that enforces its own limits, independently of Headrace."""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from msgspec import Struct

MAX_REQUESTS = 12
TOKENS_PER_SECOND = 20_000


class TenantStats(Struct):
    requests: int
    tokens: int
    share: float


class ProviderStats(Struct):
    """The provider's own counts. The field names are those of `headrace demo --json`."""

    seconds: float
    refused: int
    peak_requests: int
    capacity_used: float
    tenants: dict[str, TenantStats]


class Provider(ThreadingTCPServer):
    """Responds 429 above `MAX_REQUESTS` concurrent requests, or if its token bucket is empty.

    The bucket refills continuously, and holds `TOKENS_PER_SECOND` tokens.
    """

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.lock = threading.Lock()
        self.requests = Counter[str]()
        self.tokens = Counter[str]()
        self.refused = 0
        self.peak_requests = 0
        self.first_request_at: float | None = None
        self._tokens_by_second = Counter[int]()
        self._in_flight = 0
        self._bucket = float(TOKENS_PER_SECOND)
        self._refilled_at = time.monotonic()

    def admit_request(self, tenant: str, tokens: int) -> bool:
        with self.lock:
            now = time.monotonic()
            refill = (now - self._refilled_at) * TOKENS_PER_SECOND
            self._bucket, self._refilled_at = min(self._bucket + refill, TOKENS_PER_SECOND), now
            self.first_request_at = self.first_request_at or now
            if self._in_flight >= MAX_REQUESTS or tokens > self._bucket:
                self.refused += 1
                return False
            self._bucket -= tokens
            self._in_flight += 1
            self.peak_requests = max(self.peak_requests, self._in_flight)
            self.requests[tenant] += 1
            self.tokens[tenant] += tokens
            self._tokens_by_second[int(now - self.first_request_at)] += tokens
            return True

    def release_request(self) -> None:
        with self.lock:
            self._in_flight -= 1

    def get_elapsed_seconds(self) -> float:
        """Seconds since the first request."""
        return time.monotonic() - self.first_request_at if self.first_request_at else 0

    def get_stats(self) -> ProviderStats:
        with self.lock:
            elapsed, served = self.get_elapsed_seconds(), self.tokens.total()
            tenants = {
                name: TenantStats(self.requests[name], tokens, tokens / served)
                for name, tokens in sorted(self.tokens.items())
            }
            # Exclude the current second: a burst in part of a second can exceed the rate.
            full_seconds = int(elapsed)
            used = (
                (served - self._tokens_by_second[full_seconds]) / (TOKENS_PER_SECOND * full_seconds)
                if full_seconds
                else 0
            )
            return ProviderStats(elapsed, self.refused, self.peak_requests, used, tenants)


class _Handler(BaseHTTPRequestHandler):
    server: Provider

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.admit_request(request["tenant"], request["tokens"]):
            time.sleep(0.04 + request["tokens"] * 0.0003)
            self.server.release_request()
            self.send_response(HTTPStatus.OK)
        else:
            self.send_response(HTTPStatus.TOO_MANY_REQUESTS)
            self.send_header("Retry-After", "1")
        self.end_headers()

    def handle(self) -> None:
        with suppress(ConnectionError):  # Ctrl-C ends the workers in the middle of requests.
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Suppress the access log, which would overwrite the live display."""


@contextmanager
def run_provider() -> Iterator[Provider]:
    with Provider() as provider:
        threading.Thread(target=provider.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield provider
        finally:
            provider.shutdown()
