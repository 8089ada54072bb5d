"""The command line, without the cost of a process."""

import json

from click.testing import CliRunner

from headrace.cli import main


class Commands:
    """Runs `headrace` commands in this process, on the test's database."""

    def __init__(self, url):
        self.runner = CliRunner(env={"HEADRACE_URL": url})

    def __call__(self, *args, status=0):
        """Return stdout, or stderr if the expected exit `status` is not 0."""
        result = self.runner.invoke(main, args, prog_name="headrace", catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stderr if status else result.stdout

    def read_json(self, *args):
        return json.loads(self(*args, "--json"))

    def read_rows(self, *args):
        """Each line, with single spaces between its cells."""
        return [" ".join(line.split()) for line in self(*args).splitlines()]
