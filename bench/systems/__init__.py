"""Each queue under test, behind the few operations that the comparisons need."""

import importlib
from collections.abc import Iterable
from typing import Literal, Protocol

BULK = 10_000  # jobs in one bulk call
LIMIT = 8
HOLD_SECONDS = 0.02

type Purpose = Literal["drain", "latency", "limit"]


class System(Protocol):
    """What each module here offers. Importing one needs a workload's database."""

    def install_schema(self) -> None:
        """Connect and create the tables, so that no measurement includes that."""

    def enqueue_each(self, jobs: Iterable[int]) -> None:
        """Enqueue no-op jobs, each one durable before the next is taken."""

    def fill_queue(self, jobs: range) -> None:
        """Enqueue no-op jobs in the fastest way that there is."""

    def count_waiting(self) -> int: ...

    def build_worker_commands(self, purpose: Purpose) -> list[list[str]]:
        """The commands that run jobs, tuned for this purpose."""

    def is_drained(self) -> bool:
        """Whether the queue has recorded the end of everything that it started."""


class LimitingSystem(System, Protocol):
    def fill_limited(self, jobs: range) -> None:
        """Enqueue jobs of `HOLD_SECONDS`, of which `LIMIT` may run at once."""


def load_system(name: str) -> System:
    system: System = importlib.import_module(f"bench.systems.{name}")
    system.install_schema()
    return system
