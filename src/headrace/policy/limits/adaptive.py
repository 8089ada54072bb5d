"""`adaptive=True`: a concurrency limit that the consumers' autoscaler learns from `Throttled`."""

from typing import Final

from msgspec import field

from headrace.domain.records import JOBS
from headrace.policy.autoscale import RAMP_SECONDS, Autoscaler, Invocation
from headrace.policy.limits.cap import ConcurrencyCap

MAX_CEILING: Final = 1 << 20
# A failed probe holds the group back for `retry_after`. The next waits for a multiple of that,
# which doubles while probes fail, so that they cost at most 5% of the time at a stable limit.
MIN_PROBE_MULTIPLE: Final = 8
MAX_PROBE_MULTIPLE: Final = 20
MAX_PROBE_DELAY: Final = 600.0  # Seconds.
MAX_HISTORY_LENGTH: Final = 60
HISTORY_RESOLUTION: Final = 1.0  # Seconds. Changes that are closer together share an entry.
RETENTION: Final = 3_600.0  # Seconds for which an unused group keeps its controller.


class AdaptiveCap(ConcurrencyCap, frozen=True, tag="adaptive"):
    """The current ceiling of a `GroupController`. It is never stored."""

    settings = ("adaptive", "adaptive")

    @property
    def key(self) -> str:
        return "adaptive"


class GroupController(Autoscaler):
    """An adaptive group's ceiling. It is stored, and shared by all supervisors.

    A consumer's failure only suggests overload. `Throttled` states it, so each one reduces the
    ceiling, and a burst of them measures by how much the limit was exceeded.
    """

    min_ceiling: int = 1  # The lowest ceiling that the current burst of throttles may cause.
    probe_at: float = 0.0  # Until then, the ceiling stays below `failed_level`.
    probe_multiple: int = MIN_PROBE_MULTIPLE
    history: list[tuple[float, int]] = field(default_factory=list)  # (time, ceiling), oldest first.

    def build_cap(self) -> AdaptiveCap:
        return AdaptiveCap(JOBS, 0, self.ceiling)

    def is_expired(self, now: float) -> bool:
        return now - max(self.needed_at, self.changed_at) > RETENTION

    def get_ramp_time(self, now: float) -> float | None:
        """Return when the ceiling may rise even if no job ends."""
        ramp_at = self.changed_at + RAMP_SECONDS
        return ramp_at if ramp_at > now and not self.failed_level else None

    def record_demand(self, running_count: int, now: float) -> None:
        """Adjust the ceiling for a job that is waiting to start."""
        if not self.history:
            self.changed_at = now
        self.decay_ceiling(now, running_count)
        if running_count >= self.ceiling:
            self.needed_at = now
            self.raise_ceiling(now, MAX_CEILING)
        self._update_history(now)

    def record_success(self, started_at: float, level: int, now: float) -> None:
        self.record_invocation(Invocation(False, started_at, level, (0, 0), False), now)
        self._update_history(now)

    def record_throttle(
        self, started_at: float, level: int, retry_after: float, now: float
    ) -> None:
        """Reduce the ceiling by 1 for an attempt that was refused at the concurrency `level`."""
        if started_at >= self.reduced_at:  # It is the first of its burst.
            level = min(level, self.ceiling)
            if self.ceiling == 1 and not self.has_succeeded:
                self.outage_count = min(self.outage_count + 1, 10)
            is_failed_probe = abs(level - self.failed_level) <= level // 8 and self.has_succeeded
            multiple = 2 * self.probe_multiple if is_failed_probe else MIN_PROBE_MULTIPLE
            self.probe_multiple = min(multiple, MAX_PROBE_MULTIPLE)
            self.probe_at = now + min(retry_after * self.probe_multiple, MAX_PROBE_DELAY)
            self.min_ceiling = max(level // (2 if self.has_succeeded else 4), 1)
            self.ceiling, self.reduced_at, self.has_succeeded = level, now, False
        self.ceiling = max(self.ceiling - 1, min(self.min_ceiling, self.ceiling))
        self.failed_level, self.successes, self.changed_at = self.ceiling + 1, 0, now
        self._update_history(now)

    def _choose_probe_level(self, rounds: int, now: float) -> int:
        return self.ceiling if now < self.probe_at else super()._choose_probe_level(rounds, now)

    def _update_history(self, now: float) -> None:
        history = self.history
        if history and now - history[-1][0] < HISTORY_RESOLUTION:
            history[-1] = (history[-1][0], self.ceiling)
        elif not history or history[-1][1] != self.ceiling:
            self.history = [*history[1 - MAX_HISTORY_LENGTH :], (now, self.ceiling)]
