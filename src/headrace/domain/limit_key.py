"""`LimitKey`, the identifier of a queue's or a group's limits: "queue:NAME" or "group:NAME".

Only this module builds or parses that text. A key is a plain `str` at run time, because keys
reach SQL parameters, stored JSON and users' own encoders, and msgspec rejects `str` subclasses.
"""

from collections.abc import Iterable
from typing import NewType

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value, validate_name

LimitKey = NewType("LimitKey", str)


def make_queue_key(name: str) -> LimitKey:
    return LimitKey(f"queue:{name}")


def make_group_key(name: str) -> LimitKey:
    return LimitKey(f"group:{name}")


def make_partition_keys(groups: Iterable[str], queue: str) -> list[LimitKey]:
    """Return the keys of `groups`, then that of `queue`."""
    # Admission calls this for each partition, and calling `LimitKey()` would double its time.
    return [f"group:{group}" for group in groups] + [f"queue:{queue}"]  # type: ignore[return-value]


def make_limit_key(kind: str, name: object) -> LimitKey:
    """Validate a `name` that a user gave, and return its key. `kind` is "queue" or "group"."""
    return LimitKey(f"{kind}:{validate_name(name, f'The name of a {kind}')}")


def parse_limit_key(text: object) -> LimitKey:
    """Validate a key that a user gave."""
    kind, name = split_limit_key(text) if isinstance(text, str) else ("", "")
    if kind not in ("queue", "group"):
        raise InvalidValue(
            f'A limit is named like "queue:providers" or "group:openai", not {format_value(text)}.'
        )
    return make_limit_key(kind, name)


def split_limit_key(key: str) -> tuple[str, str]:
    """Return the kind ("queue" or "group") and the name, which may contain colons."""
    kind, _, name = key.partition(":")
    return kind, name


def is_queue_key(key: str) -> bool:
    return key.startswith("queue:")


def is_pattern(key: str) -> bool:
    """Whether `key` is a group pattern, such as "group:tenant:*"."""
    return "*" in key and key.startswith("group:")


def select_names(keys: Iterable[str], kind: str) -> list[str]:
    """Return the names of the `keys` of this `kind`, in order."""
    return [name for key_kind, name in map(split_limit_key, keys) if key_kind == kind]


def format_limit_key(key: str) -> str:
    """Format "group:openai" as `group "openai"`, for use in a sentence."""
    kind, name = split_limit_key(key)
    return f'{kind} "{name}"'
