"""Tag each stored cap with its type, and let wait lists store their tenants' offsets."""

from typing import Any, Final

from msgspec import Raw, json

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

ALTER_WAIT_LISTS: Final = """
ALTER TABLE headrace_wait_lists ADD COLUMN tenant_offsets text NOT NULL DEFAULT '[]';
"""


def add_cap_types(connection: Connection) -> None:
    execute_script(connection, ALTER_WAIT_LISTS)
    configured = "SELECT name, body FROM headrace_limits WHERE configured IS NOT NULL"
    for name, body in connection.fetch_rows(configured):
        record = json.decode(body)
        if "overrides" in record:
            record["overrides"] = _tag_caps(record["overrides"])
            update = "UPDATE headrace_limits SET body = :body WHERE name = :name"
            connection.execute(update, name=name, body=json.encode(record).decode())
    for digest, body in connection.fetch_rows("SELECT digest, body FROM headrace_manifests"):
        manifest = json.decode(body, type=dict[str, Raw])
        limits = {key: _tag_caps(value) for key, value in json.decode(manifest["limits"]).items()}
        manifest["limits"] = Raw(json.encode(limits))
        update = "UPDATE headrace_manifests SET body = :body WHERE digest = :digest"
        connection.execute(update, digest=digest, body=json.encode(manifest).decode())


def _tag_caps(settings: dict[str, Any]) -> dict[str, Any]:
    """In format 1, a cap is [meter, period, amount], and a period of 0 means concurrency."""
    return {
        name: [["window" if cap[1] else "concurrency", *cap] for cap in caps]
        for name, caps in settings.items()
    }
