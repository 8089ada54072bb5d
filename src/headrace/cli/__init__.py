"""The `headrace` command."""

import atexit
import gc
from importlib import import_module
from typing import Any, Final

import click

from headrace.domain.errors import HeadraceError
from headrace.domain.validation import escape_unprintable

# A command's module is imported only when it is called, which keeps every start quick.
_MODULES: Final = {
    **dict.fromkeys(["jobs", "show", "why"], "jobs"),
    **dict.fromkeys(["retry", "cancel", "delete"], "actions"),
    **dict.fromkeys(["limit", "pause", "resume"], "limits"),
    **{name: name for name in ["work", "status", "runs", "signal", "messages"]},
    **{name: name for name in ["check", "deploy", "usage", "migrate", "serve", "demo"]},
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = import_module(f"{__name__}.commands.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchCommand as error:
            # Click suggests only among loaded commands, and none is loaded.
            names = self.list_commands(ctx)
            raise click.NoSuchCommand(error.command_name, possibilities=names, ctx=ctx) from None
        except HeadraceError as error:
            raise click.ClickException(escape_unprintable(str(error), keep="\n")) from error


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="headrace")
def main() -> None:
    """Run and operate Headrace: jobs under exact limits, on SQLite or PostgreSQL.

    Commands other than "work" and "check" need only the database: --url, else $HEADRACE_URL, else
    headrace.db in the current directory.

    The exit status is 0 for success, 1 for an error and 2 for a usage error.
    """
    atexit.register(gc.freeze)  # The final collection takes a sixth of a short command's time.
