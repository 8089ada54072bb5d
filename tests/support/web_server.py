"""The web server on a loopback port, in a thread of the test's own process."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

ADMIN, READ, SEND = "admin-token", "read-token", "send-token"


@dataclass
class Site:
    url: str
    client: httpx.Client  # It holds the admin token.

    def get(self, path, /, **query):
        """The JSON of an answer that must be a success."""
        return _parse_success(self.client.get(path, params=query))

    def post(self, path, /, **body):
        return _parse_success(self.client.post(path, json=body))


def _parse_success(response):
    assert response.status_code == 200, response.text
    return response.json()


def build_auth_header(token):
    return {"Authorization": f"Bearer {token}"}


@contextmanager
def serve_site(app, wrap=lambda site: site):
    """`wrap` may put the site inside another ASGI app."""
    from headrace.web import asgi
    from headrace.web.server import Server

    server = Server(wrap(asgi(app, token=ADMIN, read_token=READ, send_token=SEND)), "127.0.0.1", 0)
    options = {
        "headers": build_auth_header(ADMIN),
        "timeout": 60,
        "trust_env": False,
        "verify": False,
    }
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        with httpx.Client(base_url=server.url, **options) as client:
            yield Site(server.url, client)
    finally:
        server.stop()
        thread.join()
