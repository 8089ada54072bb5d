"""Execution of DDL scripts."""

from headrace.database.transaction import Connection


def execute_script(connection: Connection, script: str) -> None:
    """Execute each `;`-terminated statement of `script`, which may contain `--` comments."""
    code = "\n".join(line.partition("--")[0] for line in script.splitlines())
    for statement in filter(None, map(str.strip, code.split(";"))):
        connection.execute_ddl(statement)
