"""The demo's app, written as any user would write one."""

import json
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from typing import Any

from headrace import App, Task, Throttled
from headrace.cli.demo.provider import MAX_REQUESTS, TOKENS_PER_SECOND


def create_app(url: str, port: int, declare_limits: bool) -> tuple[App, Task[Any, None]]:
    app = App(url, name="demo", keep_finished="10m")
    if declare_limits:
        app.group("llm", concurrency_limit=MAX_REQUESTS, cost_rate=f"{TOKENS_PER_SECOND}/s")
        app.group("tenant:*", concurrency_limit=6)
    else:
        app.group("llm")
        app.group("tenant:*")

    @app.task(concurrency_group=["llm", "tenant:{tenant}"], cost_units=lambda tokens: tokens)
    def complete(tenant: str, tokens: int) -> None:
        with closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            connection.request("POST", "/", json.dumps({"tenant": tenant, "tokens": tokens}))
            with connection.getresponse() as response:
                if response.status == HTTPStatus.TOO_MANY_REQUESTS:
                    raise Throttled(retry_after=response.headers["Retry-After"])

    return app, complete
