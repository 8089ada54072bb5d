"""INSERT statements for any number of rows."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Final

from headrace.database.transaction import Transaction

type Row = tuple[object, ...]

# Each set of varying columns is another statement to prepare, which fewer rows do not repay.
MIN_ROWS_TO_COMPARE: Final = 32


class Table:
    def __init__(self, name: str, columns: str, on_conflict: str = "") -> None:
        """`columns` has the syntax of `bulk`. `on_conflict` is a complete ON CONFLICT clause."""
        self.name = name
        self.on_conflict = on_conflict
        self.columns = tuple(column.strip() for column in columns.split(","))
        self.parameters = [f"{name}_{column.split()[0]}" for column in self.columns]
        self._single_row_insert = _build_insert(self, ())

    def bind_rows(self, rows: Sequence[Row], params: dict[str, object]) -> str:
        """Add `rows` to `params` and return their INSERT. A constant column is sent only once."""
        if 1 < len(rows) < MIN_ROWS_TO_COMPARE:
            params[self.name] = rows
            return _build_insert(self, self.columns)
        params.update(zip(self.parameters, rows[0]))  # noqa: B905 (a keyword slows `zip`)
        if len(rows) == 1:
            return self._single_row_insert
        columns = zip(self.columns, zip(*rows, strict=True), strict=True)
        varying = {name: values for name, values in columns if values.count(values[0]) < len(rows)}
        params[self.name] = list(zip(*varying.values(), strict=True))
        return _build_insert(self, tuple(varying))


def insert_rows(tx: Transaction, rows_by_table: Mapping[Table, Sequence[Row]]) -> None:
    """Insert rows into several tables, with one statement where the dialect allows it."""
    rows_by_table = tx.buffer_inserts(rows_by_table)
    params: dict[str, object] = {}
    statements = [table.bind_rows(rows, params) for table, rows in rows_by_table.items() if rows]
    if statements:
        tx.execute_inserts(tuple(statements), params)


@lru_cache(maxsize=256)
def _build_insert(table: Table, varying: tuple[str, ...]) -> str:
    names = [column.split()[0] for column in table.columns]
    values = ", ".join(
        name if column in varying else f":{parameter}"
        for name, column, parameter in zip(names, table.columns, table.parameters, strict=True)
    )
    # Without the WHERE clause, SQLite parses ON CONFLICT as a join condition.
    select = f"SELECT {values} FROM bulk(:{table.name}, {', '.join(varying)}) WHERE true"
    source = select if varying else f"VALUES ({values})"
    return f"INSERT INTO {table.name} ({', '.join(names)}) {source} {table.on_conflict}"
