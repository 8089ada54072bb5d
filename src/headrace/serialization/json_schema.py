"""JSON schemas of annotations, with which a process that lacks the user's code checks a value."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Final

import msgspec

from headrace.serialization.decoders import mentions_pydantic

type Schema = Mapping[str, Any]

_CLASSES: Final[dict[str, tuple[type, ...]]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}


@lru_cache(maxsize=256)
def build_schema(annotation: Any) -> str:
    """Return the schema of `annotation` as JSON, or "" if it has none or accepts any value."""
    try:
        if mentions_pydantic(annotation):
            from pydantic import TypeAdapter

            schema = TypeAdapter(annotation).json_schema(by_alias=False)
        else:
            schema = msgspec.json.schema(annotation)
        return msgspec.json.encode(schema).decode() if schema else ""
    except Exception:  # Schema hooks and default factories are user code.
        return ""


def find_mismatch(schema: Schema, value: Any, root: Schema, path: str = "it") -> str | None:
    """Return how `value` breaks `schema`, a part of `root`. Formats and bounds are not checked."""
    if "$ref" in schema:
        schema = root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"), {})
    if members := schema.get("anyOf") or schema.get("oneOf"):
        mismatches = [find_mismatch(member, value, root, path) for member in members]
        return ", or ".join(dict.fromkeys(map(str, mismatches))) if all(mismatches) else None
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices is not None and value not in choices:
        return f"{path} must be one of {msgspec.json.encode(choices).decode()}"
    if isinstance(name := schema.get("type"), str) and type(value) not in _CLASSES.get(name, ()):
        return f"{path} must be a JSON {name}"
    parts = []
    if isinstance(value, list):
        item_schemas = dict(enumerate(schema.get("prefixItems", ())))
        parts = [
            (item_schemas.get(index, schema.get("items")), item, f"{path}[{index}]")
            for index, item in enumerate(value)
        ]
    elif isinstance(value, dict):
        for key in schema.get("required", ()):
            if key not in value:
                return f'{path} must have the key "{key}"'
        properties, default = schema.get("properties", {}), schema.get("additionalProperties")
        parts = [
            (properties.get(key, default), item, f'{path}["{key}"]') for key, item in value.items()
        ]
    for part, item, item_path in parts:
        if isinstance(part, dict) and (mismatch := find_mismatch(part, item, root, item_path)):
            return mismatch
    return None
