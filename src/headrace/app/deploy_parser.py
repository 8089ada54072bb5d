"""Parses a Headrace or Wrangler deploy file into the overrides that it requests."""

import re
import tomllib
from pathlib import Path
from typing import Any

import json5
from msgspec import Struct

from headrace.domain.errors import InvalidValue
from headrace.domain.limit_key import make_limit_key, make_queue_key
from headrace.domain.units import parse_milliseconds
from headrace.domain.validation import (
    escape_unprintable,
    format_value,
    suggest_name,
    validate_name,
    validate_options,
)
from headrace.engine.plans import PLAN
from headrace.messaging.policy.delivery import validate_setting
from headrace.policy.limits.caps import AUTO
from headrace.policy.limits.settings import list_setting_names, parse_setting

DEFAULT_FILES = ("headrace.toml", "wrangler.json", "wrangler.jsonc", "wrangler.toml")
MAX_FILE_BYTES = 2**20

_SECTIONS = ("queues", "limits")
_CONSUMER_SETTINGS = (
    "max_batch_size",
    "max_batch_timeout",
    "max_retries",
    "retry_delay",
    "dead_letter_queue",
    "max_concurrency",
)
_INTEGER_KEYS = ("max_batch_size", "max_retries", "max_concurrency", "visibility_timeout_ms")
_CONSUMER_KEYS = ("queue", "type", "visibility_timeout_ms", *_CONSUMER_SETTINGS)
_PRODUCER_KEYS = ("binding", "queue", "remote", "delivery_delay")


class Deployment(Struct):
    """`overrides` maps a name such as "queue:events" to its settings and limits."""

    source: str
    overrides: dict[str, dict[str, Any]]


def find_deploy_file() -> Path:
    for name in DEFAULT_FILES:
        if Path(name).is_file():
            return Path(name)
    raise InvalidValue(
        f"The current directory has none of {', '.join(DEFAULT_FILES)}. Name the file."
    )


def read_deployment(path: Path, env: str | None) -> Deployment:
    try:
        document = _require_table(_parse_file(path), "The file")
        return Deployment(
            _make_source_id(document, path, env),
            _parse_overrides(*_select_environment(document, env)),
        )
    except InvalidValue as error:
        raise InvalidValue(f"{escape_unprintable(str(path))}: {error}") from None


def _parse_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".json", ".jsonc"):
        raise InvalidValue("The name must end in .toml, .json or .jsonc.")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InvalidValue("The file is larger than 1MiB.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidValue(f"{error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidValue("The file is not UTF-8. Save it as UTF-8.") from None
    try:
        if suffix == ".toml":
            return tomllib.loads(text)
        return json5.loads(text or " ", allow_duplicate_keys=False)
    except RecursionError:
        raise InvalidValue("The file is nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidValue(f"Syntax error on line {error.lineno}: {error.msg}.") from None
    except ValueError as error:
        problem = re.sub(r"^<string>:(\d+)", r"Syntax error on line \1:", str(error))
        raise InvalidValue(f"{escape_unprintable(problem)}.") from None


def _make_source_id(document: dict[str, Any], path: Path, env: str | None) -> str:
    """Identify the deployment, so that the next one with this id can revert removed settings.

    The file's `name` is preferred to its path, which changes with every checkout in CI.
    """
    name = str(path.resolve())
    if "name" in document:
        name = f"{path.stem} named {validate_name(document['name'], 'name')}"
    return escape_unprintable(f"deploy of {name}" + (f" --env {env}" if env is not None else ""))


def _select_environment(document: dict[str, Any], env: str | None) -> tuple[dict[str, Any], str]:
    """Return the section for `env`, and its key path for error messages."""
    envs = _require_table(document.get("env", {}), "env")
    if env is not None:
        if env not in envs:
            hint = f" It has: {escape_unprintable(', '.join(envs))}." if envs else ""
            raise InvalidValue(
                f"There is no env {format_value(env)}.{suggest_name(env, envs) or hint}"
            )
        return _require_table(envs[env], f"env.{env}"), f"env.{env}."
    names = [
        name
        for name, section in envs.items()
        if isinstance(section, dict) and _has_headrace_sections(section)
    ]
    if names and not _has_headrace_sections(document):
        key_paths = escape_unprintable(", ".join(f"env.{name}" for name in names))
        raise InvalidValue(
            f"Its queues are only under {key_paths}. Pass --env {escape_unprintable(names[0])}."
        )
    return document, ""


def _has_headrace_sections(section: dict[str, Any]) -> bool:
    limits = section.get("limits")
    return "queues" in section or (
        isinstance(limits, dict) and bool({"queues", "groups"} & {*limits})
    )


def _parse_overrides(section: dict[str, Any], key_path: str) -> dict[str, dict[str, Any]]:
    for key in section:
        # Ignoring a misspelt section would silently revert everything that the last deploy set.
        if key not in _SECTIONS and key.lower().removesuffix("s") + "s" in _SECTIONS:
            validate_options([key], _SECTIONS, "The file")
    overrides = _parse_consumers(section.get("queues", {}), key_path + "queues")
    for name, limits in _parse_limits(section.get("limits", {}), key_path + "limits").items():
        settings = overrides.setdefault(name, {})
        if duplicates := settings.keys() & limits.keys():
            raise InvalidValue(f"{min(duplicates)} of {format_value(name)} is set twice.")
        settings.update(limits)
    return overrides


def _parse_consumers(section: Any, key_path: str) -> dict[str, dict[str, Any]]:
    validate_options(_require_table(section, key_path), ("consumers", "producers"), key_path)
    for entry_path, producer in _require_table_list(
        section.get("producers", []), f"{key_path}.producers"
    ):
        validate_options(producer, _PRODUCER_KEYS, entry_path)
    overrides: dict[str, dict[str, Any]] = {}
    for entry_path, consumer in _require_table_list(
        section.get("consumers", []), f"{key_path}.consumers"
    ):
        validate_options(consumer, _CONSUMER_KEYS, entry_path)
        if "queue" not in consumer:
            raise InvalidValue(f'{entry_path} needs the key "queue".')
        queue = validate_name(consumer["queue"], f"{entry_path}.queue")
        if make_queue_key(queue) in overrides:
            raise InvalidValue(
                f"{entry_path} is a second consumer of the queue {format_value(queue)}, "
                "which can have one."
            )
        overrides[make_queue_key(queue)] = _parse_consumer_settings(queue, consumer, entry_path)
    return overrides


def _parse_consumer_settings(
    queue: str, consumer: dict[str, Any], entry_path: str
) -> dict[str, Any]:
    if (consumer_type := consumer.get("type", "worker")) not in ("worker", "http_pull"):
        raise InvalidValue(
            f'{entry_path}.type must be "worker" or "http_pull", not {format_value(consumer_type)}.'
        )
    if "max_concurrency" in consumer and consumer["max_concurrency"] is None:
        consumer["max_concurrency"] = AUTO
    for key, value in consumer.items():
        if key in _INTEGER_KEYS and isinstance(value, str) and value.isdecimal():
            raise InvalidValue(
                f"{entry_path}.{key} is the text {format_value(value)}. Remove the quotes."
            )
    settings = {
        key: validate_setting(queue, key, consumer[key], f"{entry_path}.{key}")
        for key in _CONSUMER_SETTINGS
        if consumer.get(key) is not None
    }
    if (timeout_ms := consumer.get("visibility_timeout_ms")) is not None:
        label = f"{entry_path}.visibility_timeout_ms"
        settings["visibility_timeout"] = parse_milliseconds(timeout_ms, label)
    return settings


def _parse_limits(section: Any, key_path: str) -> dict[str, dict[str, Any]]:
    # Wrangler has a `limits` of its own, which holds numbers such as `cpu_ms`.
    tables = [
        key
        for key, value in _require_table(section, key_path).items()
        if isinstance(value, dict | list)
    ]
    validate_options(tables, ("queues", "groups"), key_path)
    overrides: dict[str, dict[str, Any]] = {}
    for kind in ("queue", "group"):
        entry_path = f"{key_path}.{kind}s"
        for name, limits in _require_table(section.get(f"{kind}s", {}), entry_path).items():
            validate_name(name, f"A name in {entry_path}")
            overrides[make_limit_key(kind, name)] = _parse_limit(
                kind, name, limits, f"{entry_path}.{name}"
            )
    return overrides


def _parse_limit(kind: str, name: str, table: Any, key_path: str) -> dict[str, Any]:
    queue_settings = ("max_concurrency", "retention") if kind == "queue" else ()
    limit_settings = list_setting_names(kind, declarable_only=True)
    known_keys = (*limit_settings, PLAN, *queue_settings)
    validate_options(_require_table(table, key_path), known_keys, key_path)
    settings = {key: value for key, value in table.items() if value is not None}
    for key, value in settings.items():
        if key in queue_settings:
            settings[key] = validate_setting(name, key, value, f"{key_path}.{key}")
        elif key == PLAN:
            validate_name(value, f"{key_path}.{key}")
        else:
            parse_setting(key, value, key_path)
    return settings


def _require_table(value: Any, key_path: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidValue(
            f"{key_path} must be a table of keys and values, not {format_value(value)}."
        )
    return value


def _require_table_list(value: Any, key_path: str) -> list[tuple[str, dict[str, Any]]]:
    """Validate a list of tables, and return each with its key path."""
    if not isinstance(value, list):
        raise InvalidValue(
            f"{key_path} must be a list of tables, which TOML writes [[{key_path}]]."
        )
    return [
        (f"{key_path}[{index}]", _require_table(item, f"{key_path}[{index}]"))
        for index, item in enumerate(value)
    ]
