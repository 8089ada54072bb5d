"""Large arguments of steps, which are stored as a tree of values that their run shares.

A job has its arguments' size and the keys of *index values*. An index value has the keys of
consecutive chunks. So two calls that share most chunks share most of their keys too.
"""

from collections.abc import Callable
from typing import Final

from headrace.database.transaction import Rows, Transaction
from headrace.engine.repositories.sql_fragments import (
    CHUNKED_ARGS_MARKER,
    CHUNKED_ARGS_SIZE_LENGTH,
    SHARED_ARGS_KEY_LENGTH,
)
from headrace.serialization.chunking import split_chunks

SELECT_VALUES: Final = """
SELECT v.content_key, v.body
FROM bulk(:r, id int, content_key text) CROSS JOIN headrace_jobs j
CROSS JOIN headrace_shared_values v
WHERE j.id = r.id AND v.run_id = j.run_id AND v.content_key = r.content_key
"""


def encode_chunked_args(args: str, size: int, store_value: Callable[[str], str]) -> str:
    """Return what a job stores for `args` of `size` bytes. `store_value` returns a hex key."""
    indexes = [""]
    for chunk in split_chunks(args):
        if indexes[-1].endswith(("0", "1")):  # One key in eight ends an index value.
            indexes.append("")
        indexes[-1] += store_value(chunk)
    keys = "".join(map(store_value, indexes))
    return f"{CHUNKED_ARGS_MARKER}{size:0{CHUNKED_ARGS_SIZE_LENGTH}}{keys}"


def expand_chunked_args(tx: Transaction, rows: Rows) -> Rows:
    """Return `rows`, which start with a job's id, spec and `JOB_ARGS`, with JSON for each args."""
    keys_by_id = {
        row[0]: row[2][1 + CHUNKED_ARGS_SIZE_LENGTH :]
        for row in rows
        if row[2][:1] == CHUNKED_ARGS_MARKER
    }
    if not keys_by_id:
        return rows
    args_by_id = _load_values(tx, _load_values(tx, keys_by_id))
    return [(*row[:2], args_by_id.get(row[0], row[2]) or "{}", *row[3:]) for row in rows]


def _load_values(tx: Transaction, keys_by_id: dict[int, str]) -> dict[int, str]:
    """Replace each job's concatenated keys with their concatenated values.

    The result is empty for a step that is still stopping after its run was deleted.
    """
    length = SHARED_ARGS_KEY_LENGTH
    lists_by_id = {
        id: [keys[start : start + length] for start in range(0, len(keys), length)]
        for id, keys in keys_by_id.items()
    }
    requests = {(id, key) for id, keys in lists_by_id.items() for key in keys}
    values: dict[str, str] = dict(tx.fetch_rows(SELECT_VALUES, r=list(requests)))
    return {id: "".join([values.get(key, "") for key in keys]) for id, keys in lists_by_id.items()}
