"""Translation of statements and parameters for SQLite."""

import re
import sqlite3
from functools import lru_cache
from typing import Final

import msgspec

from headrace.database.transaction import BULK_PATTERN, parse_bulk_columns

OCTET_LENGTH: Final = re.compile(r"octet_length\(((?:[^()]|\([^()]*\))*)\)")
# The binary form saves rendering each row as text and parsing it again.
EACH_ROW: Final = "jsonb_each" if sqlite3.sqlite_version_info >= (3, 51) else "json_each"
# The counter may lag the job table. A trigger advances it when a job with a greater id is deleted.
SELECT_LAST_ID: Final = """
SELECT max(last, coalesce((SELECT max(id) FROM headrace_jobs), 0)) FROM headrace_ids
"""
UPDATE_LAST_ID: Final = "UPDATE headrace_ids SET last = :last_id"


@lru_cache(maxsize=1024)
def translate_sql(sql: str) -> tuple[str, tuple[str, ...]]:
    """Return the statement in SQLite's dialect, and the names of its bulk parameters."""

    def build_subquery(match: re.Match[str]) -> str:
        columns = ", ".join(
            f"value ->> {index} AS {name}"
            for index, (name, _) in enumerate(parse_bulk_columns(match))
        )
        return f"(SELECT {columns} FROM {EACH_ROW}(:{match[1]})) AS {match[1]}"

    bulk_names = tuple({match[1] for match in BULK_PATTERN.finditer(sql)})
    text = BULK_PATTERN.sub(build_subquery, sql).replace("string_agg(", "group_concat(")
    text = text.replace("FOR UPDATE SKIP LOCKED", "")
    text = text.replace('COLLATE "C"', "COLLATE BINARY")
    # SQLite recompiles a statement each time that a bare LIMIT parameter is bound.
    text = re.sub(r"LIMIT (:\w+)", r"LIMIT \1 + 0", text)
    if sqlite3.sqlite_version_info < (3, 43):
        text = OCTET_LENGTH.sub(r"length(CAST(\1 AS blob))", text)
    return text, bulk_names


def bind_params(sql: str, params: dict[str, object]) -> tuple[str, dict[str, object]]:
    """Return the translated statement, and `params` with its bulk parameters encoded as JSON."""
    text, bulk_names = translate_sql(sql)
    for name in bulk_names:
        params[name] = msgspec.json.encode(params[name]).decode()
    return text, params
