"""The `step_groups` option: groups that a run adds to every job below it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.domain.errors import InvalidValue
from headrace.domain.limit_key import make_group_key
from headrace.domain.validation import format_value
from headrace.serialization import Signature
from headrace.tasks.options import parse_groups
from headrace.tasks.registry import Registry


class StepGroups:
    """Templates over a workflow's parameters, or with no `signature`, over its one dict's keys."""

    def __init__(self, value: object, signature: Signature | None, workflow: str) -> None:
        self._signature, self._label = signature, f'The step_groups of "{workflow}"'
        names = value if isinstance(value, list | tuple) else [] if value is None else [value]
        if not all(isinstance(name, str) for name in names):
            raise InvalidValue(
                f"{self._label} must be a group's name or a list of names, not "
                f"{format_value(value)}."
            )
        parameters = signature.parameters if signature else re.findall(r"\{(\w+)", str(names))
        self._templates = [group for (group,) in parse_groups(names, parameters, self._label)]

    def validate_constants(self, registry: Registry) -> None:
        """Raise `InvalidValue` if a group with a constant name is not declared."""
        for template in self._templates:
            if template.is_constant:
                registry.get_settings(make_group_key(template.render_name({})), self._label)

    def render_names(
        self, registry: Registry, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[str, ...]:
        """Return the groups of a run with these arguments. Each must be declared."""
        if not self._templates:
            return ()
        if signature := self._signature:
            arguments = signature.apply_defaults(signature.bind_arguments(args, kwargs))
        else:
            arguments = (args[0] if args else None) or {}
        names = tuple(dict.fromkeys([group.render_name(arguments) for group in self._templates]))
        for name in names:
            registry.get_settings(make_group_key(name), self._label)
        return names
