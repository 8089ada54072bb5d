"""Group names that depend on the arguments of a call, such as "tenant:{account.id}"."""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, Final
from uuid import UUID

from headrace.domain.errors import InvalidValue
from headrace.domain.records import GroupEntry
from headrace.domain.validation import MAX_NAME_LENGTH, format_value, suggest_name, validate_name

_TOKEN = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]|[^{}]+")

MAX_MEMBERS: Final = 100


class AnyOf:
    """In a `concurrency_group`: each attempt counts in the first of `groups` that has capacity."""

    __slots__ = ("groups",)

    def __init__(self, *groups: str) -> None:
        if not 0 < len(groups) <= MAX_MEMBERS:
            raise InvalidValue(
                f"AnyOf needs from 1 to {MAX_MEMBERS} groups, as in "
                f'AnyOf("key:a", "key:b"), but it has {len(groups)}.'
            )
        self.groups = tuple(validate_name(group, "Each argument of AnyOf") for group in groups)

    def __repr__(self) -> str:
        return f"AnyOf({', '.join(map(repr, self.groups))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyOf) and self.groups == other.groups

    def __hash__(self) -> int:
        return hash(self.groups)


type Groups = str | AnyOf | Sequence[str | AnyOf]
type EntryTemplate = tuple[GroupTemplate, ...]  # Of a `GroupEntry`.


def parse_entry(group: str | AnyOf, label: str) -> GroupEntry:
    """Return the members of an `AnyOf`, or the validated name of one group."""
    return group.groups if isinstance(group, AnyOf) else (validate_name(group, label),)


def render_entries(
    templates: Iterable[EntryTemplate], arguments: Mapping[str, Any]
) -> list[GroupEntry]:
    return [tuple([group.render_name(arguments) for group in entry]) for entry in templates]


def is_constant_entry(template: EntryTemplate) -> bool:
    return all(group.is_constant for group in template)


class GroupTemplate:
    """A group's name, with `{param}` and `{param.field}` filled from a call's arguments.

    `{{` and `}}` are literal braces.
    """

    __slots__ = ("_label", "_parts", "is_constant", "text")

    def __init__(self, text: str, parameters: Iterable[str], label: str) -> None:
        self.text = validate_name(text, label)
        self._label = f"{label} {format_value(text)}"
        parameter_names = tuple(parameters)
        self._parts = [
            self._parse_token(token, parameter_names) for token in _TOKEN.findall(self.text)
        ]
        self.is_constant = all(isinstance(part, str) for part in self._parts)

    def __repr__(self) -> str:
        return f"GroupTemplate({self.text!r})"

    def render_name(self, arguments: Mapping[str, Any]) -> str:
        """Return the group name for one call. `arguments` must include the defaults."""
        name = ""
        for part in self._parts:
            name += part if isinstance(part, str) else self._render_placeholder(part, arguments)
        return validate_name(name, self._label)

    def _parse_token(self, token: str, parameter_names: tuple[str, ...]) -> str | list[str]:
        """Return literal text, or the attribute path of a placeholder."""
        if token in ("{{", "}}"):
            return token[0]
        if token in ("{", "}"):
            raise InvalidValue(f'{self._label} has an unmatched "{token}".')
        if not token.startswith("{"):
            return token
        path = token[1:-1].split(".")
        if not all(segment.isidentifier() for segment in path):
            raise InvalidValue(
                f"{self._label} contains {token}, but only {{param}} and {{param.field}} "
                "can be filled."
            )
        if path[0] not in parameter_names:
            raise InvalidValue(
                f'{self._label} needs the parameter "{path[0]}", which the function does not have.'
                + suggest_name(path[0], parameter_names)
            )
        return path

    def _render_placeholder(self, path: list[str], arguments: Mapping[str, Any]) -> str:
        value: Any = arguments
        for segment in path:
            try:
                is_mapping = type(value) is dict or isinstance(value, Mapping)
                value = value[segment] if is_mapping else getattr(value, segment)
            except KeyError, AttributeError:
                raise InvalidValue(
                    f'{self._label} needs {".".join(path)}, but this call has no "{segment}".'
                ) from None
        if type(value) is str and 0 < len(value) <= MAX_NAME_LENGTH:
            return value
        if isinstance(value, Enum):
            value = value.value
        # None or an empty string would silently put unrelated jobs in one group.
        if isinstance(value, str):
            return validate_name(value, f"{self._label} needs {'.'.join(path)}, which")
        if isinstance(value, UUID) or (isinstance(value, int) and value.bit_length() < 1000):
            return str(value)
        raise InvalidValue(
            f"{self._label} needs {'.'.join(path)} to be text, a whole number, "
            f"a UUID or an enum, not {format_value(value)}."
        )
