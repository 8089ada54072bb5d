"""Selection of the backend from a database URL."""

import os
import re
from typing import Final

from headrace.database.schema_name import validate_schema
from headrace.database.transaction import Database
from headrace.domain.errors import InvalidValue, format_missing_extra

DEFAULT_URL: Final = "sqlite:///headrace.db"


def open_database(url: str | None, schema: str | None = None) -> Database:
    """Validate `url`, which defaults to `$HEADRACE_URL` or `DEFAULT_URL`, without connecting.

    SQLite has no schemas, so it ignores a valid `schema`.
    """
    if schema is not None:
        validate_schema(schema)
    if url is None:
        url = os.environ.get("HEADRACE_URL") or DEFAULT_URL
    if not isinstance(url, str):
        raise InvalidValue(f"The database URL must be text, not {type(url).__name__}.")
    match = re.fullmatch(r"(sqlite|postgres(?:ql)?)(?:\+\w+)?://(.*)", url.strip(), re.IGNORECASE)
    if match is None:
        # The message omits the URL, which may contain a password.
        raise InvalidValue(
            'The database URL must look like "sqlite:///jobs.db" or '
            '"postgresql://user:password@host/database".'
        )
    if match[1].lower() == "sqlite":
        from headrace.database.sqlite.database import SQLite

        return SQLite(match[2])
    try:
        from headrace.database.postgres.database import Postgres
    except ModuleNotFoundError as error:
        raise InvalidValue(format_missing_extra("PostgreSQL", "postgres", error)) from error
    return Postgres(f"postgresql://{match[2]}", schema)
