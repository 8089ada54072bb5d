"""Prepares the jobs of a `wf.for_each`, encoding the arguments that they share only once."""

from collections.abc import Mapping
from typing import Any

from headrace.domain.errors import InvalidValue
from headrace.domain.records import NewJob
from headrace.domain.validation import validate_integer
from headrace.serialization.bounds import MAX_BYTES, build_size_error
from headrace.tasks.task import Task
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.journal import ItemThresholds, count_bytes


def build_thresholds(
    item_count: int | None, max_failures: int | None, min_successes: int | None
) -> ItemThresholds | None:
    """Validate a fan-out's options. Without `item_count`, only their types and signs."""
    if max_failures is None and min_successes is None:
        return None
    limits = [] if max_failures is None else [validate_integer(max_failures, "max_failures")]
    if min_successes is not None:
        min_successes = validate_integer(min_successes, "min_successes", 1)
        if item_count is not None and min_successes > item_count:
            raise InvalidValue(
                f"min_successes={min_successes:,} cannot be reached with {item_count:,} items."
            )
        limits.append((item_count or min_successes) - min_successes)
    return ItemThresholds(min(limits), min_successes)


class ItemEncoder:
    """Each job has only its item in `args`. The first one sets `command.shared_args`."""

    def __init__(self, task: Task[..., Any], kwargs: Mapping[str, Any], command: Command) -> None:
        self._task, self._kwargs, self._command = task, kwargs, command
        self._shared_size: int | None = None

    def prepare_job(self, item: object) -> NewJob:
        signature = self._task.runner.signature
        arguments = signature.bind_arguments([item], self._kwargs)
        item_name, *shared_names = arguments
        if self._shared_size is None:
            shared = signature.encode_arguments({name: arguments[name] for name in shared_names})
            self._command.shared_args, self._shared_size = shared, count_bytes(shared)
        text = signature.encode_arguments({item_name: arguments[item_name]})
        if shared_names and count_bytes(text) + self._shared_size > MAX_BYTES:
            raise build_size_error(f'The argument "{item_name}", with the kwargs,')
        return self._task.build_job(arguments, text)
