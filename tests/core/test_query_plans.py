"""PostgreSQL looks rows up by key, even if their table was empty when it was last analyzed."""

import importlib
import pkgutil
import re
from contextlib import closing

import psycopg
import pytest

import headrace
from headrace import App
from headrace.database.postgres.connection import APPLY_SETTINGS
from headrace.database.postgres.dialect import MAX_VALUES_ROWS, bind_params, translate_sql

UNBOUNDED_TABLES = re.compile(
    r"headrace_(jobs|ready|partitions|limits|unique_keys|runs|journal|tags|message_ranges"
    r"|payload_chunks)$"
)
# These hold only the jobs of runs, and only the messages being consumed.
PARTIAL_INDEXES = {"headrace_jobs_run", "headrace_message_ranges_holder"}
# They have no SQL, and importing some of them has side effects.
SKIPPED_PACKAGES = {"__main__", "cli", "django", "web"}


def list_bulk_statements():
    for module in pkgutil.walk_packages(headrace.__path__, "headrace."):
        if module.name.split(".")[1] in SKIPPED_PACKAGES:
            continue
        for name, sql in vars(importlib.import_module(module.name)).items():
            is_statement = isinstance(sql, str) and re.match(
                r"\s*(SELECT|UPDATE|DELETE|WITH) ", sql
            )
            if is_statement and "bulk(:" in sql and "{" not in sql:
                yield f"{module.name}.{name}", sql


def walk_plan(plan):
    yield plan
    for child in plan.get("Plans", ()):
        yield from walk_plan(child)


def list_full_scans(connection, sql, row_count):
    text, names, _ = translate_sql(sql, row_count)
    # `now` is a float8 (OID 701). PostgreSQL infers the types of the other parameters.
    types = [701 if name == "now" else 0 for name in names]
    assert not connection.pgconn.prepare(b"statement", text, types).error_message
    nulls = ", ".join(["NULL"] * len(names))
    [([explained],)] = connection.execute(f"EXPLAIN (FORMAT JSON) EXECUTE statement({nulls})")
    connection.execute("DEALLOCATE statement")
    return [
        node["Relation Name"]
        for node in walk_plan(explained["Plan"])
        if "Scan" in node["Node Type"] and UNBOUNDED_TABLES.match(node.get("Relation Name", ""))
        if "Index Cond" not in node and node.get("Index Name") not in PARTIAL_INDEXES
    ]


@pytest.mark.parametrize("row_count", range(MAX_VALUES_ROWS + 1))
@pytest.mark.parametrize("analyze_sql", ["SELECT", "VACUUM ANALYZE"], ids=["never", "when empty"])
def test_no_bulk_statement_scans_a_whole_table(postgres_url, analyze_sql, row_count):
    with closing(App(postgres_url)) as app:
        app.counts()
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(analyze_sql)
        connection.pgconn.exec_params(
            *bind_params(
                APPLY_SETTINGS, {"local": False, "timeout": "10s", "path": "public", "role": None}
            )
        )
        full_scans = {
            name: list_full_scans(connection, sql, row_count)
            for name, sql in list_bulk_statements()
        }
    assert len(full_scans) > 40
    assert {name: tables for name, tables in full_scans.items() if tables} == {}
