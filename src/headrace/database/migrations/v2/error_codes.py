"""Add `code`, `budget` and `budget_run_id` to stored failures. Format 1 had them only as text."""

import re
from collections.abc import Callable
from typing import Any, Final

from msgspec import Raw, json

from headrace.database.transaction import Connection

BUDGET_MESSAGE: Final = re.compile(r'would pass the (max_\w+) of(?: run (\d+) of ")?')
ENTRY_PROBLEM_INDEX: Final = 14  # A journal entry is a JSON array.
PAGE_SIZE: Final = 200


def add_error_codes(connection: Connection) -> None:
    _convert_rows(connection, "headrace_jobs", ["id"], "errors", _convert_job_errors)
    _convert_rows(connection, "headrace_runs", ["id"], "body", _convert_run_record)
    _convert_rows(connection, "headrace_journal", ["run_id", "number"], "body", _convert_entry)


def _convert_rows(
    connection: Connection, table: str, key: list[str], column: str, convert: Callable[[str], str]
) -> None:
    """Apply `convert` to each `column` that may hold such a failure, in pages ordered by `key`."""
    key_columns, key_parameters = ", ".join(key), ", ".join(f":{name}" for name in key)
    select = f"""
    SELECT {column}, {key_columns} FROM {table}
    WHERE ({key_columns}) > ({key_parameters})
      AND ({column} LIKE :budget OR {column} LIKE :signal OR {column} LIKE :body)
    ORDER BY {key_columns} LIMIT {PAGE_SIZE}
    """
    update = f"UPDATE {table} SET {column} = :text WHERE ({key_columns}) = ({key_parameters})"
    cursor = dict.fromkeys(key, -1)
    while rows := connection.fetch_rows(
        select, **cursor, budget="%BudgetExceeded%", signal="%BadSignal%", body="%BodyChanged%"
    ):
        for text, *key_values in rows:
            cursor = dict(zip(key, key_values, strict=True))
            connection.execute(update, **cursor, text=convert(text))


def _convert_job_errors(errors: str) -> str:
    """Convert a job's `errors`, in which each failure follows a comma."""
    failures = json.decode(f"[{errors[1:]}]")
    return "".join(f",{json.encode(_convert_failure(failure)).decode()}" for failure in failures)


def _convert_run_record(body: str) -> str:
    fields = json.decode(body, type=dict[str, Raw])  # `Raw` keeps users' values byte for byte.
    if "problem" in fields:
        fields["problem"] = _convert_problem(fields["problem"])
    return json.encode(fields).decode()


def _convert_entry(body: str) -> str:
    fields = json.decode(body, type=list[Raw])
    fields[ENTRY_PROBLEM_INDEX] = _convert_problem(fields[ENTRY_PROBLEM_INDEX])
    return json.encode(fields).decode()


def _convert_problem(stored: Raw) -> Raw:
    if problem := json.decode(stored):
        problem["failure"] = _convert_failure(problem["failure"])
    return Raw(json.encode(problem))


def _convert_failure(failure: dict[str, Any]) -> dict[str, Any]:
    if failure["type"] == "BadSignal":
        return failure | {"code": "bad_signal"}
    if failure["type"] == "BodyChanged":
        return failure | {"code": "body_changed"}
    if failure["type"] == "BudgetExceeded" and (
        matches := BUDGET_MESSAGE.findall(failure["message"])
    ):
        budget, run_id = matches[-1]  # Earlier matches are within a user's names.
        fields = {"code": "budget_exceeded", "budget": budget, "budget_run_id": run_id or None}
        return failure | fields
    return failure
