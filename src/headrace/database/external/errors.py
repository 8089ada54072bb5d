"""Errors of external transactions."""

from headrace.database.transaction import Database
from headrace.domain.errors import InvalidValue


def build_mismatch_error(expected: Database, actual: str) -> InvalidValue:
    return InvalidValue(
        f"This connection is to another database ({actual}) than the app's, "
        f"{expected.name}, so no worker would see what it writes."
    )
