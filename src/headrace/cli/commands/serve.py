"""`headrace serve`: the dashboard and the HTTP APIs."""

import os
import secrets
import signal
import sys
from typing import Literal

import click

from headrace import App
from headrace.app.administration import get_database_name
from headrace.cli.formatting.terminal import print_line
from headrace.cli.options import pass_app
from headrace.domain.errors import HeadraceError, format_missing_extra


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8470,
    show_default=True,
    help="With 0, any free port.",
)
@click.option(
    "--json-body-encoding",
    type=click.Choice(["base64", "plain"]),
    default="base64",
    show_default=True,
    help="How the Cloudflare API returns a message whose content type is json.",
)
@pass_app(create=True)
def serve(app: App, host: str, port: int, json_body_encoding: Literal["base64", "plain"]) -> None:
    """Serve the dashboard, the JSON API, /metrics and /healthz.

    All but /healthz need a token: $HEADRACE_TOKEN, else one that is made and printed.
    $HEADRACE_READ_TOKEN may only read, and $HEADRACE_SEND_TOKEN may only send messages.
    """
    try:
        from headrace.web import asgi
        from headrace.web.server import Server
    except ModuleNotFoundError as error:
        raise HeadraceError(format_missing_extra("The dashboard", "web", error)) from error
    generated_token = (
        None if os.environ.get("HEADRACE_TOKEN", "").strip() else secrets.token_urlsafe(24)
    )
    server = Server(
        asgi(app, token=generated_token, json_body_encoding=json_body_encoding), host, port
    )
    # uvicorn re-raises the signal after its graceful shutdown. Exit with status 0.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit())
    print_line(f"Database   {get_database_name(app)}")
    print_line(f"Dashboard  {server.url}{f'/#token={generated_token}' if generated_token else ''}")
    print_line(f"Token      {generated_token or '$HEADRACE_TOKEN'}")
    server.run()
