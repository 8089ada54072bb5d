"""`headrace signal`."""

from typing import Any

import click

from headrace import App
from headrace.app.run_operations import send_signal
from headrace.cli.formatting.terminal import print_json, print_line, print_warning
from headrace.cli.options import JSON, convert_usage_errors, json_option, pass_app


@click.command(context_settings={"ignore_unknown_options": True})  # A value may be negative.
@click.argument("id")
@click.argument("name")
@click.argument("value", type=JSON, default="true")
@click.option(
    "--event-id", metavar="ID", help="A signal with an id that the run has had is ignored."
)
@click.option("--call", type=int, metavar="N", help="Answer only the wait with this call number.")
@json_option
@pass_app()
def signal(
    app: App, id: str, name: str, value: Any, event_id: str | None, call: int | None, as_json: bool
) -> None:
    """Send a signal to a run, or an event to a machine.

    VALUE is JSON, and true if you leave it out. For a machine it is the data to merge.

    \b
      headrace signal 17 approved
      headrace signal 17 edit '{"title": "Solar"}' --event-id evt_1
    """
    run = app.run(id)
    with convert_usage_errors():
        print_warning(send_signal(app, id, name, value, event_id, call))
    if as_json:
        print_json(run.status())
    else:
        print_line(f'Sent "{name}" to run {run.id}.')
