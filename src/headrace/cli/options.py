"""Options and parameter types that several commands share."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import click

import headrace
from headrace.app.administration import check_database_exists
from headrace.app.operator_text import parse_json, parse_time
from headrace.domain import units
from headrace.domain.errors import InvalidValue
from headrace.domain.validation import escape_unprintable, format_value

type Handler = Callable[..., None]


def pass_app(*, create: bool = False) -> Callable[[Handler], Handler]:
    """Add `--url`, and pass the command an `app` on that database.

    The file and tables are created only with `create`, so that a wrong URL or directory gives an
    error instead of an empty queue.
    """

    def wrap_handler(handler: Handler) -> Handler:
        @click.option(
            "--url",
            metavar="URL",
            help="The database. Default: $HEADRACE_URL, else sqlite:///headrace.db.",
        )
        @functools.wraps(handler)
        def call_with_app(url: str | None, **options: Any) -> None:
            with closing(headrace.App(url, migrate=create)) as app:
                if not create:
                    check_database_exists(app)
                handler(app=app, **options)

        return call_with_app

    return wrap_handler


def combine_options(*decorators: Callable[[Handler], Handler]) -> Callable[[Handler], Handler]:
    """Combine several option decorators into one."""
    return lambda handler: functools.reduce(
        lambda fn, decorator: decorator(fn), reversed(decorators), handler
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
state_option = click.option(
    "--state", type=click.Choice([state.value for state in headrace.State]), help="Filter by state."
)
page_options = combine_options(
    click.option("--limit", default=50, show_default=True, help="How many to list."),
    click.option("--after", metavar="ID", help="The last id of the previous page."),
)


@contextmanager
def convert_usage_errors() -> Iterator[None]:
    """Re-raise `InvalidValue` as a usage error, which has exit status 2."""
    try:
        yield
    except InvalidValue as error:
        raise click.UsageError(escape_unprintable(str(error))) from None


class ParsedType(click.ParamType[Any]):
    """A parameter parsed by `parse(text, label)`, whose `InvalidValue` is a usage error."""

    def __init__(self, name: str, parse: Callable[[str, str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value, "It") if isinstance(value, str) else value
        except InvalidValue as error:
            self.fail(str(error), param, ctx)


def _parse_since(text: str, label: str) -> datetime | float:
    with suppress(InvalidValue):
        return units.parse_duration(text, label)
    try:
        # A time without a zone is in the local zone.
        return parse_time(text).astimezone(UTC)
    except ValueError, OverflowError:
        raise InvalidValue(
            f'{label} must be a duration such as "2h", or a time such as "2026-03-01T09:00Z". '
            f"It is {format_value(text)}."
        ) from None


DURATION = ParsedType("duration", units.parse_duration)
SIZE = ParsedType("size", units.parse_size)
SINCE = ParsedType("when", _parse_since)
JSON = ParsedType("json", parse_json)
