"""Request and response types that several API modules share."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from headrace.app.operator_text import parse_time

type PageSize = Annotated[int, Meta(ge=1, le=1000)]
type Since = Annotated[str, Meta(description='A duration such as "2h", or a time with its zone.')]


class Count(Struct):
    count: int


def parse_since(since: str) -> datetime | str:
    """Parse an ISO 8601 time. Return anything else unchanged, for `App` to parse as a duration."""
    try:
        return parse_time(since) if "-" in since else since
    except ValueError:
        return since
