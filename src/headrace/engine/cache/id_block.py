"""Job ids that are allocated before a cycle needs them."""

from collections.abc import Callable
from typing import Final

from headrace.engine.cache.base import TableCache

SPARE_ID_COUNT: Final = 16


class IdBlock(TableCache):
    """Ids order a partition, so the block is discarded when anyone else may have added a job."""

    def clear(self) -> None:
        self._ids: list[int] = []
        self._fetch_ids: Callable[[], list[int]] | None = None

    def discard_ids(self) -> None:
        """Discard the ids of earlier transactions."""
        self._ids = []

    def reserve_ids(self, count: int) -> None:
        """Submit an allocation unless the block has `count` ids for this cycle and for the next."""
        if self.tx.database.is_remote and len(self._ids) < 2 * count and not self._fetch_ids:
            self._fetch_ids = self.direct.submit_id_allocation(2 * count + SPARE_ID_COUNT)

    def allocate_ids(self, count: int) -> list[int]:
        if len(self._ids) < count:
            self.end_transaction()
        if len(self._ids) < count:
            self._ids += self.direct.allocate_ids(count - len(self._ids))
        ids, self._ids = self._ids[:count], self._ids[count:]
        return ids

    def end_transaction(self) -> None:
        if self._fetch_ids:
            self._ids += self._fetch_ids()
            self._fetch_ids = None
