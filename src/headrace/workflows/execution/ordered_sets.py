"""Makes `asyncio.wait` and `asyncio.as_completed` keep their arguments' order in a body.

Both copy their arguments into a `set`. Coroutines hash by address, so `as_completed` would start
them in another order on each replay, and no method of the loop sees the original order.
"""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any

from headrace.workflows.execution.event_loop import BodyLoop


class _OrderedSet(set[Any]):
    """Iterates in insertion order."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._order = dict.fromkeys(items)
        super().__init__(self._order)

    def add(self, item: Any) -> None:
        self._order[item] = None
        super().add(item)

    def __iter__(self) -> Iterator[Any]:
        # Other methods, such as `update` and `discard`, do not maintain `_order`.
        items = self._order | dict.fromkeys(super().__iter__())
        self._order = {item: None for item in items if item in self}
        return iter(list(self._order))

    def pop(self) -> Any:
        while self._order:
            del self._order[item := next(iter(self._order))]
            if item in self:
                self.remove(item)
                return item
        return super().pop()


def _create_set(items: Iterable[Any] = ()) -> set[Any]:
    return _OrderedSet(items) if isinstance(asyncio._get_running_loop(), BodyLoop) else set(items)


def install_ordered_sets() -> None:
    """Shadow `set` in `asyncio.tasks`. On any other loop it still builds a plain set."""
    vars(asyncio.tasks)["set"] = _create_set
