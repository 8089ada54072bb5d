"""`python -m headrace.llm.fake_provider COMMAND`."""

import os
import signal
import subprocess
import sys

import click

from headrace.llm.fake_provider import FakeProvider, Prompt, Reply
from headrace.llm.fake_provider.environment import build_sdk_environment

EVENT_INTERVAL_SECONDS = 0.03
MAX_QUOTED_LENGTH = 200
REPLY_TEXT = (
    "This reply comes from a fake provider, which runs on this machine and needs no key. "
    "It counts each word as one token, and keeps a bill of every request."
)


def build_reply(prompt: Prompt) -> Reply:
    return Reply(f'You said: "{prompt.text[:MAX_QUOTED_LENGTH]}" {REPLY_TEXT}')


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
def run_command(command: tuple[str, ...]) -> None:
    """Run COMMAND with the OpenAI and Anthropic SDKs directed to a fake provider on loopback.

    Prints the provider's bill when COMMAND ends, and exits with the status of COMMAND.
    """
    with FakeProvider(build_reply, event_interval=EVENT_INTERVAL_SECONDS) as provider:
        try:
            process = subprocess.Popen(command, env=os.environ | build_sdk_environment(provider))
        except OSError as error:
            raise click.ClickException(f"Cannot run {command[0]!r}: {error.strerror}.") from None
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to both processes.
        signal.signal(signal.SIGTERM, lambda number, frame: process.send_signal(number))
        status = process.wait()
    bill = provider.compute_bill()["microdollars"]
    click.echo(
        f"The fake provider billed {bill:,} microdollars. Requests: {len(provider.calls):,}.",
        err=True,
    )
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    run_command()
