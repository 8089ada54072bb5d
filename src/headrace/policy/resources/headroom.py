"""A limit on the pool's memory, and the bytes that remain under it."""

from dataclasses import dataclass
from typing import Self

from headrace.domain.units import format_size

MIB = 2**20


@dataclass(frozen=True, slots=True)
class Headroom:
    """One reading of a memory limit, in bytes."""

    source: str
    limit: int
    used: int
    safety_margin: int = 0  # Never allocated, so that the supervisor acts before the OOM killer.
    scope: str = ""  # Equal for all supervisors under this limit. Empty if it is one pool's own.

    @classmethod
    def from_container(cls, source: str, limit: int, used: int, scope: str = "") -> Self:
        return cls(source, limit, used, max(_compute_safety_margin(limit), limit // 16), scope)

    @classmethod
    def from_host(cls, total: int, available: int, scope: str = "") -> Self:
        return cls("host", total, total - available, _compute_safety_margin(total), scope)

    def __str__(self) -> str:
        return f"{format_size(self.limit)} ({self.source})"

    @property
    def free(self) -> int:
        """Negative once `used` reaches into the safety margin."""
        return self.limit - self.safety_margin - self.used


def _compute_safety_margin(limit: int) -> int:
    return min(limit // 10, 512 * MIB)
