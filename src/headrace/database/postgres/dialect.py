"""Translation of statements and parameters for PostgreSQL. It does not need psycopg."""

import re
from functools import lru_cache
from itertools import chain
from typing import Any, Final

import msgspec

from headrace.database.transaction import BULK_PATTERN, DIRECT_PAYLOAD, parse_bulk_columns

# A channel is global to the database, so its name includes the OID of this schema's job table.
CHANNEL_NAME: Final = "concat('headrace_', CAST(CAST('headrace_jobs' AS regclass) AS oid))"
NOTIFY: Final = f"SELECT pg_notify({CHANNEL_NAME}, :sender)"
NOTIFY_WITH_ID: Final = f"SELECT pg_notify({CHANNEL_NAME}, currval('headrace_ids') || :suffix)"
# Each supervisor also listens on a channel whose name ends with its id.
NOTIFY_RECIPIENTS: Final = f"""
SELECT pg_notify({CHANNEL_NAME} || '_' || id, '{DIRECT_PAYLOAD}') FROM bulk(:r, id text)
"""

type Expressions = tuple[tuple[str, str], ...]

SQL_TYPES: Final = {"int": "bigint", "float": "float8", "text": "text"}
# Up to this many rows are sent as VALUES, which costs both sides less than an array per column.
MAX_VALUES_ROWS: Final = 2
TYPE_OIDS: Final[dict[type, int]] = {int: 20, float: 701, str: 25}

_SUBQUERY: Final = r"\(\s*SELECT(?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_IN_SUBQUERY: Final = re.compile(rf"(?<!NOT)(?<!\)) IN ({_SUBQUERY})")
_ROW_IN_SUBQUERY: Final = re.compile(rf"WHERE \(([\w, ]+)\) IN ({_SUBQUERY})")
_JOINED_TABLE: Final = re.compile(r"(?:JOIN headrace_\w+|UPDATE) (\w+)")


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def force_index_lookups(sql: str) -> str:
    """Rewrite join conditions with `= ANY`, so that each one is an index lookup.

    Otherwise a table that was small at its last vacuum is scanned once for each outer row,
    however large it has grown since.
    """

    def build_using_clause(match: re.Match[str]) -> str:
        keys = {name: f"key_{name}" for name in match[1].split(", ")}
        condition = " AND ".join(f"{name} = ANY(ARRAY[{key}])" for name, key in keys.items())
        return f"USING {match[2]} AS keys ({', '.join(keys.values())}) WHERE {condition}"

    sql = _ROW_IN_SUBQUERY.sub(build_using_clause, sql)
    while _IN_SUBQUERY.search(sql):
        sql = _IN_SUBQUERY.sub(r" = ANY(ARRAY\1)", sql)
    for table in set(_JOINED_TABLE.findall(sql)):
        sql = re.sub(rf"\b({table}\.\w+) = (\w+\.\w+)", r"\1 = ANY(ARRAY[\2])", sql)
    return sql


@lru_cache(maxsize=256)
def combine_inserts(statements: tuple[str, ...], expressions: Expressions = ()) -> str:
    """Return one statement that executes all of `statements`, as data-modifying CTEs.

    `expressions` has the name and the SQL of each parameter that the server computes.
    """
    ctes = ", ".join(f"insert_{index} AS ({sql})" for index, sql in enumerate(statements[1:]))
    combined = f"WITH {ctes} {statements[0]}" if ctes else statements[0]
    for name, sql in expressions:
        combined = re.sub(rf":{name}\b", sql, combined)
    return combined


@lru_cache(maxsize=1024)
def _list_bulk_names(sql: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(match[1] for match in BULK_PATTERN.finditer(sql)))


@lru_cache(maxsize=2048)
def translate_sql(
    sql: str, row_count: int = 0
) -> tuple[bytes, tuple[str, ...], tuple[tuple[str, int], ...]]:
    """Return the SQL with `$n` placeholders, their names, and each bulk table's column count.

    A bulk table has a parameter for each value of `row_count` rows, or with 0 for each column.
    """
    column_counts = {}

    def build_table(match: re.Match[str]) -> str:
        name, columns = match[1], parse_bulk_columns(match)
        column_counts[name] = len(columns)
        rows = [
            ", ".join(
                f"CAST(:{name}__{index} AS {SQL_TYPES[type_name]}{'' if row_count else '[]'})"
                for index, (_, type_name) in enumerate(columns, row * len(columns))
            )
            for row in range(row_count or 1)
        ]
        source = f"(VALUES ({'), ('.join(rows)}))" if row_count else f"unnest({rows[0]})"
        return f"{source} AS {name}({', '.join(column for column, _ in columns)})"

    sql = re.sub(r" INDEXED BY \w+", "", sql)  # A hint for SQLite, which has no statistics.
    sql = sql.replace("instr(", "strpos(")
    positions: dict[str, int] = {}
    text = re.sub(
        r"(?<![:\w']):([a-z]\w*)",
        lambda match: f"${positions.setdefault(match[1], len(positions) + 1)}",
        BULK_PATTERN.sub(build_table, force_index_lookups(sql)),
    )
    return text.encode(), tuple(positions), tuple(column_counts.items())


def encode_array(values: tuple[object, ...]) -> bytes:
    """Return an array literal. It differs from JSON only in brackets and control characters."""
    data = msgspec.json.encode(values)[1:-1]
    if b"\\n" in data:  # Too frequent for the regex below. NUL is a placeholder for a backslash.
        data = data.replace(b"\\\\", b"\0").replace(b"\\n", b"\n").replace(b"\0", b"\\\\")
    if b"\\" in data and b"\\" in data.replace(b"\\\\", b"").replace(b'\\"', b""):
        data = re.sub(rb"\\(?:u....|.)", _convert_escape, data)
    return b"{%b}" % data


def _convert_escape(match: re.Match[bytes]) -> bytes:
    return b"\\" + msgspec.json.decode(b'"%b"' % match[0], type=str).encode()


def bind_params(
    sql: str, params: dict[str, Any]
) -> tuple[bytes, list[bytes | None], tuple[int, ...]]:
    """Return the translated SQL, its parameters in text format, and their type OIDs."""
    if len(bulk_names := _list_bulk_names(sql)) == 1:
        rows = params[bulk_names[0]]
        if 0 < len(rows) <= MAX_VALUES_ROWS:
            text, names, _ = translate_sql(sql, len(rows))
            for index, value in enumerate(chain.from_iterable(rows)):
                params[f"{bulk_names[0]}__{index}"] = None if value is None else str(value).encode()
            return text, *_encode_params(names, params)
    text, names, column_counts = translate_sql(sql)
    for name, column_count in column_counts:
        columns = zip(*params[name], strict=True) if params[name] else [()] * column_count
        for index, column in enumerate(columns):
            params[f"{name}__{index}"] = encode_array(column)
    return text, *_encode_params(names, params)


def _encode_params(
    names: tuple[str, ...], params: dict[str, Any]
) -> tuple[list[bytes | None], tuple[int, ...]]:
    if not names:
        return [], ()
    values = [params[name] for name in names]
    encoded = [v if v is None or type(v) is bytes else str(v).encode() for v in values]
    return encoded, _get_type_oids(*map(type, values))


@lru_cache(maxsize=1024)
def _get_type_oids(*types: type) -> tuple[int, ...]:
    return tuple(TYPE_OIDS.get(python_type, 0) for python_type in types)  # 0: the server infers it.
