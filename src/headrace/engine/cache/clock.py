"""An estimate of the database's clock, for a cycle that plans before it has the admission lock."""

import math
import time
from typing import Final

MAX_DRIFT_RATE: Final = 1e-4  # Between this host's monotonic clock and the database's clock.


class ClockEstimator:
    """Gives an upper bound, so that no start is recorded in a rate earlier than it happened.

    The commit verifies that the database's clock has reached the estimate, so that no rate is
    tested at a time that has not come.
    """

    def __init__(self) -> None:
        self._offset, self._sampled_at = math.inf, 0.0

    def add_sample(self, database_time: float, sent_at: float) -> None:
        """Add a `database_time` that was read between the monotonic time `sent_at` and now."""
        received_at = time.monotonic()
        offset = self._get_offset(received_at)
        if offset < database_time - received_at:  # The database's clock was set forward.
            offset = math.inf
        self._offset, self._sampled_at = min(offset, database_time - sent_at), received_at

    def estimate_time(self) -> float:
        now = time.monotonic()
        return now + self._get_offset(now)

    def _get_offset(self, now: float) -> float:
        return self._offset + (now - self._sampled_at) * MAX_DRIFT_RATE
