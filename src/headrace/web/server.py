"""Runs an ASGI app with uvicorn."""

import socket

import uvicorn
from starlette.types import ASGIApp

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value


class Server:
    """Binds its socket on construction, so `url` accepts connections before `run` is called."""

    def __init__(self, asgi_app: ASGIApp, host: str, port: int) -> None:
        config = uvicorn.Config(
            asgi_app,
            log_level="warning",
            access_log=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=5,
        )
        self._uvicorn = uvicorn.Server(config)
        self._socket = _open_listener(host, port)
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{self._socket.getsockname()[1]}"

    def run(self) -> None:
        """Serve until SIGTERM, Ctrl-C or `stop`."""
        self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def _open_listener(host: str, port: int) -> socket.socket:
    if not host:
        # An unset shell variable gives an empty host, which would bind every interface.
        raise InvalidValue('The host must not be empty. For every interface, use "0.0.0.0".')
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError, UnicodeError) as error:
        raise InvalidValue(
            f"Cannot listen on {format_value(host)}, port {port}: {error}. Choose another host or "
            "port."
        ) from None
