"""Random values that repeat on replay."""

from collections.abc import Callable
from hashlib import shake_256
from random import Random
from typing import Any


class ReplayRandom(Random):
    """A generator whose values depend on `key`, the journal position, and the draws since then.

    So a value does not change when a patch adds a draw at another position, or when a retry
    changes the order in which branches resume.
    """

    def __init__(self, key: str, get_position: Callable[[], int]) -> None:
        self._key, self._get_position = key, get_position
        self._position, self._draw_count = get_position(), 0
        super().__init__()

    def seed(self, a: Any = None, version: int = 2) -> None:
        """Do nothing, as `SystemRandom` does: the run is the seed."""

    def getrandbits(self, k: int, /) -> int:
        if k < 0:
            raise ValueError("number of bits must be non-negative")
        if (position := self._get_position()) != self._position:
            self._position, self._draw_count = position, 0
        self._draw_count += 1
        byte_count = (k + 7) // 8
        data = shake_256(f"{self._key} {position} {self._draw_count}".encode()).digest(byte_count)
        return int.from_bytes(data) >> (byte_count * 8 - k)

    def random(self) -> float:
        return self.getrandbits(53) / (1 << 53)

    def gauss(self, mu: float = 0.0, sigma: float = 1.0) -> float:
        return self.normalvariate(mu, sigma)  # `Random.gauss` keeps a value for its next call.
