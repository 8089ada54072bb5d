"""Validation of a PostgreSQL schema name."""

import re

from headrace.domain.errors import InvalidValue


def validate_schema(schema: object) -> str:
    """Return `schema`. PostgreSQL would silently truncate a name of more than 63 bytes."""
    if isinstance(schema, str) and re.fullmatch(r"[\w-]+", schema) and len(schema.encode()) < 64:
        return schema
    raise InvalidValue(
        f"schema must be 1 to 63 bytes of letters, digits, _ and -, not {schema!r:.80}."
    )
