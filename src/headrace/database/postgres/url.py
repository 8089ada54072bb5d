"""Parsing of a PostgreSQL URL, including the parameters that libpq does not define."""

import re
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Final
from urllib.parse import quote, unquote

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from headrace.database.schema_name import validate_schema
from headrace.domain.errors import InvalidValue

# As in libpq, a question mark in the credentials does not start the query.
URL_PATTERN: Final = re.compile(r"(postgresql://(?:[^@/]*@)?[^?]*)\??(.*)", re.DOTALL)
# A pooler refuses or drops `options`, so Headrace applies these two settings itself.
SETTING_PATTERN: Final = re.compile(r"(?<!\S)(?:-c\s*|--)(search[_-]path|role)=((?:\\.|\S)*)")
BOOLEANS: Final = {"true": True, "1": True, "false": False, "0": False}
SSL_MODES: Final = {"true": "require", "1": "require", "false": "disable", "0": "disable"}


@dataclass(frozen=True, slots=True)
class PostgresUrl:
    text: str  # Includes the schema, so that another process can open the same installation.
    display_name: str  # Has no password.
    libpq_options: dict[str, Any]
    settings: dict[str, str]  # `role` and `search_path`, if `options` sets them.
    schema: str | None
    is_behind_pooler: bool


def parse_url(url: str, schema: str | None) -> PostgresUrl:
    """Parse `url`. `schema` is the app's, which must not contradict that of the URL."""
    match = URL_PATTERN.fullmatch(url)
    assert match
    address, query = match.groups()
    pairs = [pair for pair in query.split("&") if pair]
    libpq_pairs, extensions = _separate_extensions(pairs)
    options = _parse_libpq_url(f"{address}?{'&'.join(libpq_pairs)}")
    if "ssl" in extensions:
        options.setdefault("sslmode", SSL_MODES.get(extensions["ssl"].lower(), extensions["ssl"]))
    is_behind_pooler = BOOLEANS.get(extensions.get("pgbouncer", "false").lower())
    if is_behind_pooler is None:
        raise InvalidValue('The URL parameter "pgbouncer" must be "true" or "false".')
    if "schema" in extensions:
        if schema not in (None, extensions["schema"]):
            raise InvalidValue(
                f'The app has schema="{schema}", but the URL has schema={extensions["schema"]}. '
                "Remove one of them."
            )
        schema = validate_schema(extensions["schema"])
    elif schema:
        url = f"{address}?{'&'.join([*pairs, f'schema={quote(schema, safe="")}'])}"
    settings = _extract_settings(options)
    display_name = _format_address(options) + (f"?schema={quote(schema)}" if schema else "")
    return PostgresUrl(url, display_name, options, settings, schema, is_behind_pooler)


def _separate_extensions(pairs: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the `name=value` pairs for libpq, and the values of the other supported parameters."""
    libpq_names = {option.keyword.decode() for option in pq.Conninfo.parse(b"")} | {"requiressl"}
    # An unescaped password can spill into the query, and then no name is safe to report.
    may_contain_password = any("@" in pair for pair in pairs)
    libpq_pairs, extensions = [], {}
    for pair in pairs:
        name, _, value = map(unquote, pair.partition("="))
        if name in ("schema", "pgbouncer", "ssl"):
            extensions[name] = value
        elif name in libpq_names or may_contain_password:
            libpq_pairs.append(pair)
        else:
            raise InvalidValue(
                f"The PostgreSQL URL has the unknown parameter {name!r}. Remove it: Headrace "
                'accepts the parameters of libpq, and "schema", "ssl" and "pgbouncer".'
            )
    return libpq_pairs, extensions


def _parse_libpq_url(url: str) -> dict[str, Any]:
    try:
        options = conninfo_to_dict(url)
    except psycopg.Error:
        # libpq's message may quote the password.
        raise InvalidValue(
            'The PostgreSQL URL cannot be read. It should look like "postgresql://user:password'
            '@host:5432/database", with special characters percent-encoded.'
        ) from None
    host, port, name = map(options.get, ("host", "port", "dbname"))
    if "@" in f"{host}{port}{name}" or not re.fullmatch(r"[\d,]*", str(port or "")):
        raise InvalidValue(
            "The PostgreSQL URL has a bad host or port. If its password holds a special "
            "character, percent-encode it: %40 for @, %2F for /."
        )
    return options


def _extract_settings(options: dict[str, Any]) -> dict[str, str]:
    """Remove `role` and `search_path` from the `options` parameter, and return their values."""
    arguments = options.pop("options", "")
    if remainder := SETTING_PATTERN.sub("", arguments).strip():
        options["options"] = remainder
    return {
        name.replace("-", "_"): re.sub(r"\\(.)", r"\1", value)
        for name, value in SETTING_PATTERN.findall(arguments)
    }


def _format_address(options: dict[str, Any]) -> str:
    user, hosts, ports, name = (options.get(key, "") for key in ("user", "host", "port", "dbname"))
    servers = ",".join(
        (f"[{host}]" if ":" in host else host) + (port and f":{port}")
        for host, port in zip_longest(hosts.split(","), ports.split(","), fillvalue="")
    )
    return f"postgresql://{user and f'{user}@'}{servers}/{name}"
