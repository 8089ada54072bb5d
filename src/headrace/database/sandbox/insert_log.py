"""Recording and removal of the rows that an operation inserts on SQLite."""

from collections.abc import Callable
from typing import Final

from headrace.database.transaction import Rows, Transaction

SELECT_PRIMARY_KEYS: Final = """
SELECT t.name, coalesce(
    (SELECT group_concat(c.name) FROM pragma_table_info(t.name) c WHERE c.pk), 'rowid')
FROM sqlite_schema t WHERE t.type = 'table' AND t.name LIKE 'headrace%'
"""


def record_inserts[T](tx: Transaction, operation: Callable[[Transaction], T]) -> tuple[T, Rows]:
    """Return the result of `operation`, and the table, key columns and key of each new row."""
    if not tx.fetch_rows("SELECT 1 FROM sqlite_temp_schema WHERE name = 'insert_log'"):
        _create_triggers(tx)
    tx.execute("DELETE FROM insert_log")
    return operation(tx), tx.fetch_rows("SELECT * FROM insert_log")


def delete_inserts(tx: Transaction, inserts: Rows) -> None:
    """Delete the recorded rows, unless an admission cycle has already consumed one of them."""
    sources = []
    for table, columns, key in inserts:
        values = ", ".join(f":key ->> {index}" for index in range(columns.count(",") + 1))
        sources.append((f"FROM {table} WHERE ({columns}) = ({values})", key))
    if all(tx.fetch_rows(f"SELECT 1 {source}", key=key) for source, key in sources):
        for source, key in sources:
            tx.execute(f"DELETE {source}", key=key)


def _create_triggers(tx: Transaction) -> None:
    tx.execute("CREATE TEMP TABLE insert_log (table_name text, key_columns text, key_json text)")
    for table, columns in tx.fetch_rows(SELECT_PRIMARY_KEYS):
        key = ", ".join(f"new.{column}" for column in columns.split(","))
        tx.execute(
            f"CREATE TEMP TRIGGER log_{table} AFTER INSERT ON {table} BEGIN"
            f" INSERT INTO insert_log VALUES ('{table}', '{columns}', json_array({key})); END"
        )
