"""The demo's tenants, and the requests that they keep sending."""

import random
from collections import Counter
from typing import Any, Final

from msgspec import Struct

from headrace import Task
from headrace.cli.demo.provider import ProviderStats


class Tenant(Struct):
    backlog: int  # How many jobs it keeps waiting.
    tokens: tuple[int, int]  # The minimum and maximum per request.


TENANTS: Final = {
    "noisy": Tenant(3_000, (300, 700)),
    "steady": Tenant(40, (200, 400)),
    "small": Tenant(40, (100, 300)),
}


class Traffic:
    def __init__(self, complete: Task[Any, None]) -> None:
        self._complete = complete
        self._random = random.Random(0)
        self._sent = Counter[str]()

    def count_waiting(self, name: str, stats: ProviderStats) -> int:
        return self._sent[name] - (stats.tenants[name].requests if name in stats.tenants else 0)

    def refill_backlogs(self, stats: ProviderStats) -> None:
        """Enqueue up to each `backlog`. "noisy" goes first, so FIFO would starve the others."""
        for name, tenant in TENANTS.items():
            count = max(tenant.backlog - self.count_waiting(name, stats), 0)
            self._complete.enqueue_many(
                (name, self._random.randint(*tenant.tokens)) for _ in range(count)
            )
            self._sent[name] += count
