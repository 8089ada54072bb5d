"""The fake provider's HTTP server, rate limits and bill."""

import json
import math
import re
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from headrace.llm.fake_provider.formats import RENDERERS
from headrace.llm.fake_provider.records import BilledCall, Completion, Json, Prompt, Reply


class _Bucket:
    def __init__(self, per_minute: int, burst_seconds: float) -> None:
        self.per_minute, self._per_second = per_minute, per_minute / 60
        self._capacity = self.available = self._per_second * burst_seconds
        self._updated_at = time.monotonic()

    def compute_wait(self, amount: int) -> float:
        now = time.monotonic()
        refill = (now - self._updated_at) * self._per_second
        self.available, self._updated_at = min(self.available + refill, self._capacity), now
        return (amount - self.available) / self._per_second


class FakeProvider:
    """Serves Chat Completions, Responses, embeddings and Messages inside a `with` block.

    `respond` is called on a thread for each request. `latency` passes before each response, and
    `event_interval` between a stream's events. The limits are token buckets that hold
    `burst_seconds` of their rate.
    """

    def __init__(
        self,
        respond: Callable[[Prompt], Reply] = lambda prompt: Reply("This is a fake reply."),
        *,
        port: int = 0,
        latency: float = 0,
        event_interval: float = 0,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
        burst_seconds: float = 60,
    ) -> None:
        self.respond, self.latency, self.event_interval = respond, latency, event_interval
        self.calls: list[BilledCall] = []  # Refused ones too. Each is added before its response.
        limits = {"requests": requests_per_minute, "tokens": tokens_per_minute}
        self._buckets = {
            meter: _Bucket(limit, burst_seconds) for meter, limit in limits.items() if limit
        }
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.provider = self
        self.anthropic_url = f"http://127.0.0.1:{self._server.server_port}"
        self.openai_url = f"{self.anthropic_url}/v1"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def compute_bill(self, api_key: str | None = None) -> dict[str, int]:
        """Return the total of each meter, for `api_key` or for all keys."""
        calls = [call for call in self.calls if api_key in (None, call.prompt.api_key)]
        return {
            "input_tokens": sum(call.input_tokens for call in calls),
            "output_tokens": sum(call.output_tokens for call in calls),
            "tokens": sum(call.input_tokens + call.output_tokens for call in calls),
            "microdollars": math.ceil(sum(call.microdollars for call in calls)),
        }

    def _complete_prompt(self, prompt: Prompt) -> tuple[Reply, Completion | None, dict[str, str]]:
        started_at = time.monotonic()
        reply = Reply() if prompt.api == "embeddings" else self.respond(prompt)
        tokens = re.findall(r"\s*\S+", reply.text)
        maximum = prompt.max_output_tokens or math.inf
        is_truncated = len(tokens) + len(reply.tool_calls) > maximum
        words = tokens[: prompt.max_output_tokens]
        tool_calls = [
            (f"call_{secrets.token_hex(6)}", name, arguments)
            for name, arguments in (() if is_truncated else reply.tool_calls)
        ]
        choice_count = prompt.body.get("n") or 1
        output_tokens = int(maximum if is_truncated else len(words) + len(tool_calls))
        counts = (prompt.input_tokens, reply.cached_tokens, output_tokens * choice_count)
        call = BilledCall(prompt, 200, started_at, *counts)
        wait, headers = self._apply_limits(call)
        if wait > 0:
            error = {"type": "rate_limit_error", "code": "rate_limit_exceeded"}
            retry = {"retry-after": str(math.ceil(wait)), "retry-after-ms": f"{wait * 1000:.0f}"}
            reply = Reply(status=429, error=error, headers=retry)
        if reply.status != 200:
            self.calls.append(BilledCall(prompt, reply.status, started_at))
            return reply, None, headers
        self.calls.append(call)
        return reply, Completion(call, words, tool_calls, is_truncated), headers

    def _apply_limits(self, call: BilledCall) -> tuple[float, dict[str, str]]:
        """Count `call` unless it must wait. Return the seconds to wait, and the headers."""
        prompt = call.prompt
        if prompt.api == "messages":
            tokens = call.input_tokens + call.output_tokens
            template = "anthropic-ratelimit-{meter}-{field}"
        else:  # OpenAI counts a request before it runs, and refunds nothing.
            maximum = (prompt.max_output_tokens or 0) * (prompt.body.get("n") or 1)
            tokens = max(call.input_tokens, maximum)
            template = "x-ratelimit-{field}-{meter}"
        amounts, headers = {"requests": 1, "tokens": tokens}, {}
        with self._lock:
            buckets = self._buckets.items()
            wait = max((each.compute_wait(amounts[meter]) for meter, each in buckets), default=0)
            for meter, bucket in buckets:
                bucket.available -= 0 if wait > 0 else amounts[meter]
                for field, value in (("limit", bucket.per_minute), ("remaining", bucket.available)):
                    headers[template.format(meter=meter, field=field)] = str(int(value))
        return wait, headers


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    provider: FakeProvider


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        provider = self.server.provider
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        api = self.path.partition("?")[0].rpartition("/")[2]
        if api not in RENDERERS:
            return self.send_error(404)
        bearer_token = self.headers.get("authorization", "").removeprefix("Bearer ")
        prompt = Prompt(api, self.headers.get("x-api-key", bearer_token), json.loads(content))
        reply, completion, headers = provider._complete_prompt(prompt)
        headers |= {"content-type": "application/json", "transfer-encoding": "chunked"}
        if completion is None:
            error = {"message": f"The fake provider answered {reply.status}."} | reply.error
            chunks = [json.dumps({"type": "error", "error": error})]
        else:
            time.sleep(provider.latency)
            body, events = RENDERERS[api](completion)
            chunks = [json.dumps(body)]
            if prompt.body.get("stream"):
                headers["content-type"] = "text/event-stream"
                chunks = [_format_event(event) for event in events]
                chunks += ["data: [DONE]\n\n"] if api == "completions" else []
        self.send_response(reply.status)
        for name, value in {**headers, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = reply.disconnects
        for index, chunk in enumerate(
            chunks[: len(chunks) // 2] if reply.disconnects else [*chunks, ""]
        ):
            if index and chunk:
                time.sleep(provider.event_interval)
            self.wfile.write(f"{len(chunk):x}\r\n{chunk}\r\n".encode())


def _format_event(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
