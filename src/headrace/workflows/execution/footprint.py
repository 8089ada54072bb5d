"""Measures the memory that a suspended body keeps alive, by walking its object graph."""

import gc
import sys
from collections.abc import Iterable
from itertools import chain
from logging import Logger
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Final

from headrace.serialization import Codec
from headrace.tasks.app_core import AppCore
from headrace.tasks.registry import Runnable

# The process keeps these and all that they refer to, whether or not a body is cached.
_SHARED_TYPES: Final = (
    *(type, ModuleType, FunctionType, BuiltinFunctionType, CodeType),
    *(Logger, AppCore, Runnable, Codec),
)


def measure_footprint(root: object, shared: Iterable[object], max_bytes: int) -> int:
    """Return the bytes that `root` reaches, not through `shared`. Stop after `max_bytes`."""
    seen_ids, level, total_bytes = set(map(id, shared)), [root], 0
    is_shared: dict[type, bool] = {}
    while level and total_bytes <= max_bytes:
        by_id = dict(zip(map(id, level), level, strict=True))
        objects = list(map(by_id.__getitem__, by_id.keys() - seen_ids))
        # Once for each type, because `issubclass` calls Python code for an abstract base class.
        for new_type in set(map(type, objects)).difference(is_shared):
            is_shared[new_type] = issubclass(new_type, _SHARED_TYPES)
        objects = [value for value in objects if not is_shared[type(value)]]
        seen_ids.update(by_id)
        total_bytes += _sum_sizes(objects)
        # The collector does not visit a dict's keys if they are all strings.
        dicts = [value for value in objects if type(value) is dict]
        level = [*gc.get_referents(*objects), *chain.from_iterable(map(list, dicts))]
    return total_bytes


def _sum_sizes(objects: list[object]) -> int:
    try:
        return sum(map(sys.getsizeof, objects))
    except Exception:  # `__sizeof__` may be user code.
        return sum(map(_get_size, objects))


def _get_size(value: object) -> int:
    try:
        return sys.getsizeof(value)
    except Exception:
        return object.__sizeof__(value)
