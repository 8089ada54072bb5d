"""`headrace messages`."""

import sys

import click

from headrace import App
from headrace.app.operator_text import pluralize
from headrace.cli.formatting.terminal import (
    format_json,
    make_table,
    print_json,
    print_line,
    print_renderables,
    truncate_text,
)
from headrace.cli.options import convert_usage_errors, json_option, pass_app
from headrace.messaging.queue import MAX_PEEK

BODY_WIDTH = 200


@click.group()
def messages() -> None:
    """Look at a queue's messages, redrive them or delete them."""


@messages.command()
@click.argument("queue")
@click.option("--limit", default=20, type=click.IntRange(1, MAX_PEEK), help="Default: 20.")
@click.option("--offset", default=0, type=click.IntRange(0), help="How many to skip.")
@click.option("--failed", is_flag=True, help="Only those kept after their last delivery.")
@json_option
@pass_app()
def peek(app: App, queue: str, limit: int, offset: int, failed: bool, as_json: bool) -> None:
    """Show messages, and change nothing. --json has their whole bodies."""
    statuses = app.messages(queue).peek(limit, failed=failed or None, offset=offset)
    if as_json:
        print_json(statuses)
    elif statuses:
        rows = [
            (
                message.id,
                message.state,
                message.attempts,
                message.timestamp,
                truncate_text(format_json(message.body), BODY_WIDTH),
                message.source_queue,
                message.error,
            )
            for message in statuses
        ]
        print_renderables(
            make_table(["id", "state", ">attempts", "sent", "body", "source", "error"], rows)
        )
    else:
        suffix = f" after the first {offset:,}" if offset else ""
        print_line(f'The queue "{queue}" has no {"failed " if failed else ""}messages{suffix}.')


@messages.command()
@click.argument("queue")
@click.option("--to", metavar="QUEUE", help="Move the failed and the waiting messages there.")
@click.option(
    "--to-source", is_flag=True, help="Return each dead letter to the queue it came from."
)
@json_option
@pass_app()
def redrive(app: App, queue: str, to: str | None, to_source: bool, as_json: bool) -> None:
    """Give failed messages fresh deliveries, or move dead letters with --to or --to-source."""
    handle = app.messages(queue)
    with convert_usage_errors():
        count = handle.redrive(to, to_source=to_source)
    if as_json:
        print_json({"redriven": count})
        return
    destination = "their source queues" if to_source else f'"{to or queue}"'
    print_line(f"Redrove {pluralize(count, 'message')} to {destination}.")
    if not count and to is None and not to_source and handle.status().backlog:
        print_line(
            "None has failed here. To move the waiting ones, such as dead letters, give --to "
            "or --to-source."
        )


@messages.command()
@click.argument("queue")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
@pass_app()
def purge(app: App, queue: str, yes: bool, as_json: bool) -> None:
    """Delete every message of a queue. On a terminal, it asks first."""
    handle = app.messages(queue)
    if not yes and sys.stdin.isatty():
        status = handle.status()
        count = pluralize(status.backlog + status.failed, "message")
        click.confirm(
            f"Delete {count} permanently, and any that arrive before you answer?",
            abort=True,
            err=True,
        )
    purged = handle.purge()
    if as_json:
        print_json({"purged": purged})
    else:
        print_line(f'Deleted {pluralize(purged, "message")} from "{queue}".')
